"""Replicas train to the result of one device on the whole batch, whoever updates."""

import numpy as np
import pytest

import dualopt
from dualopt import amp, kvstore, nn, optimizer
from dualopt.io import DataBatch
from dualopt.module import Module
from tests.bits import assert_same_bits
from tests.dualopt.parallel.setups import (
    OPTIMIZERS,
    arrays,
    assert_close,
    batches,
    bound,
    contexts,
    everything,
    loss_of,
    network,
    train,
    train_eagerly,
)

UNEVEN = [12, 12, 7, 3, 1]  # the last have fewer rows than there are replicas
PLACES = [
    (None, None),
    *((kind, on) for kind in ("local", "device", "dist_sync") for on in (True, False)),
]


def adam(net):
    clip = nn.ClipGradByGlobalNorm(0.1)
    return optimizer.AdamW(0.01, parameters=net.named_parameters(), grad_clip=clip)


@pytest.mark.parametrize("loads", [[1], [1, 1], [3, 1], [1, 1, 1, 1], [1, 4, 0, 2]])
def test_any_replicas_and_store_give_one_devices_result_and_the_same_bits(loads):
    given, results = batches(UNEVEN, "float64"), []
    for kind, on_store in PLACES:
        module = bound(net := network("float64"), len(loads), work_load_list=loads)
        module.init_optimizer(kind, adam(net), update_on_kvstore=on_store)
        results.append(train(module, given))
    expected = train_eagerly(net := network("float64"), adam(net), given)
    assert_close(results[0]["weights"], expected["weights"])
    assert [state["step"] for state in results[0]["state"].values()] == [len(given)] * 4
    for result in results[1:]:
        assert_same_bits(result, results[0])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_one_replica_has_eager_bits_and_both_places_agree_on_three(name):
    (dtype, make), results = OPTIMIZERS[name], []
    given = batches([9, 9, 4, 9], dtype)
    for replicas, on_store in ((1, False), (3, True), (3, False)):
        module = bound(net := network(dtype), replicas)
        module.init_optimizer("device", make(net.parameters()), update_on_kvstore=on_store)
        results.append(train(module, given))
    assert_same_bits(
        results[0], train_eagerly(net := network(dtype), make(net.parameters()), given)
    )
    assert_same_bits(results[1], results[2])


@pytest.mark.parametrize(
    ("replicas", "given", "large", "kind", "on_store"),
    [
        (1, "local", False, None, False),
        (1, "device", False, None, False),
        (1, "dist_sync", False, "dist_sync", True),
        (1, kvstore.create, False, "local", True),
        (2, None, False, None, False),
        (2, "local", False, "local", True),
        (2, "local", True, "local", False),
        (2, "device", True, "device", True),
    ],
)
@pytest.mark.host_only
def test_the_rule_chooses_the_store_and_who_updates(replicas, given, large, kind, on_store):
    net = nn.Layer()
    net.weight = dualopt.Parameter(dualopt.zeros([2**24 + large], "float16"))
    module = bound(net, replicas)
    module.init_optimizer(given() if callable(given) else given)
    updater = module._updater
    assert (updater.store and updater.store.type, updater.on_store) == (kind, on_store)


def test_a_store_that_is_given_holds_the_current_weights():
    module, store, out = bound(net := network()), kvstore.create("local"), dualopt.zeros([5])
    module.init_optimizer(store, "adam", {"learning_rate": 0.1})
    train(module, batches([8]))
    store.pull("2.bias", out)
    assert out.numpy().all()
    assert_same_bits(out, net[2].bias)
    with pytest.raises(RuntimeError, match="push.. or update"):
        module.optimizer.minimize(loss_of(net, batches([8])[0]))


@pytest.mark.parametrize("on_store", [True, False])
def test_an_overflow_on_one_replica_skips_the_step_on_all(on_store):
    module, scaler = bound(net := network("float64")), amp.GradScaler()
    module.init_optimizer("local", adam(net), update_on_kvstore=on_store, scaler=scaler)
    good, bad, after = batches([8, 8, 8], "float64")
    bad.data[0][-1, 0] = np.nan
    before = train(module, [good])
    assert_same_bits(train(module, [bad]), before)
    assert (scaler.last_step_skipped(), scaler.get_scale()) == (True, 2.0**15)
    expected = train_eagerly(net := network("float64"), adam(net), [good, after, after])
    assert_close(train(module, [after, after])["weights"], expected["weights"])


def test_replicas_draw_different_masks_and_a_seed_repeats_them():
    def masks():
        dualopt.seed(3)
        module = Module(nn.Dropout(0.5), label_names=None, context=contexts(2))
        module.bind([("data", (2, 200))])
        module.init_params()
        for _ in range(2):
            module.forward(DataBatch([np.ones((2, 200), "float32")]), is_train=True)
            yield from module.get_outputs()[0].numpy()

    drawn = list(masks())
    assert len({mask.tobytes() for mask in drawn}) == 4
    assert_same_bits(list(masks()), drawn)


def test_batch_statistics_are_averaged_by_rows_and_constants_are_left_alone():
    net = nn.Sequential(nn.BatchNorm1D(23, momentum=0.5), nn.Linear(23, 5))
    net.register_buffer("constant", dualopt.rand([50]))
    constant, module = net.constant.numpy(), bound(net, 3, work_load_list=[3, 2, 2])
    module.init_optimizer()
    first, second = batches([7, 7])
    train(module, [first, second])
    expected = 0.25 * first.data[0].mean(0) + 0.5 * second.data[0].mean(0)
    np.testing.assert_allclose(module.get_params()[1]["0._mean"].numpy(), expected, atol=1e-6)
    assert_same_bits(net.constant, constant)
    module.forward(DataBatch([np.ones((7, 23), "float32")]), is_train=False)
    np.testing.assert_allclose(np.ptp(module.get_outputs()[0].numpy(), axis=0), 0, atol=1e-6)


def test_padding_rows_do_not_reach_the_gradient():
    (whole,), module = batches([8], "float64"), bound(net := network("float64"))
    module.init_optimizer(optimizer=adam(net))
    real = DataBatch([whole.data[0][:5]], [whole.label[0][:5]])
    whole.pad, whole.data[0][5:] = 3, np.nan
    expected = train_eagerly(net := network("float64"), adam(net), [real])
    assert_close(train(module, [whole])["weights"], expected["weights"])
    assert module.get_outputs()[0].shape == [8, 5]


@pytest.mark.parametrize("on_store", [True, False])
def test_added_gradients_last_until_the_update(on_store):
    given, module = (
        batches([8, 5, 6], "float64"),
        bound(network("float64"), bind={"grad_req": "add"}),
    )
    module.init_optimizer("local", "sgd", {"learning_rate": 0.5}, update_on_kvstore=on_store)
    module.forward_backward(given[0])
    net = network("float64")
    loss_of(net, given[0]).backward()
    expected = train_eagerly(net, optimizer.SGD(0.5, net.parameters()), given[1:])
    assert_close(train(module, given[1:])["weights"], expected["weights"])


def test_fixed_parameters_stay_even_under_decay_and_remain_trainable():
    module = bound(net := network(), fixed_param_names=["0.weight"])
    before = arrays(net.state_dict())
    module.init_optimizer(optimizer="adamw", optimizer_params={"weight_decay": 0.5})
    after = train(module, batches([8, 8]))["weights"]
    assert [name for name in before if np.array_equal(before[name], after[name])] == ["0.weight"]
    assert net[0].weight.trainable


@pytest.mark.parametrize("on_store", [True, False])
def test_weights_and_state_that_are_loaded_behind_the_modules_back_reach_all_replicas(on_store):
    def started():
        module = bound(net := network(), 3)
        module.init_optimizer("local", adam(net), update_on_kvstore=on_store)
        return module

    given, source, other = batches([9] * 4), started(), started()
    train(source, given[:2])
    train(other, given[3:])
    other.network.set_state_dict(source.network.state_dict())
    other.optimizer.set_state_dict(source.optimizer.state_dict())
    assert_same_bits(train(other, given[2:]), train(source, given[2:]))


@pytest.mark.parametrize("on_store", [True, False])
def test_a_group_that_is_added_later_trains_on_all_replicas(on_store):
    def run(net, step):
        opt = optimizer.Adam(0.01, parameters=net[0].parameters())
        step(opt, given[:2])
        opt.add_param_group({"params": net[2].parameters(), "learning_rate": 0.5})
        step(opt, given[2:])
        return everything(net, opt)["weights"]

    def on_replicas(opt, some):
        if not module.optimizer_initialized:
            module.init_optimizer("local", opt, update_on_kvstore=on_store)
        train(module, some)

    def eagerly(opt, some):
        net.clear_gradients()
        train_eagerly(net, opt, some)

    given, module, net = batches([8] * 4, "float64"), bound(network("float64")), network("float64")
    assert_close(run(module.network, on_replicas), run(net, eagerly))


def test_a_loss_that_holds_the_network_itself_loses_no_gradient():
    def penalized(net):
        return lambda out, y: nn.functional.cross_entropy(out, y) + net[0].weight.square().sum()

    (batch,), net = batches([8], "float64"), network("float64")
    module = Module(net, penalized(net), context=contexts(2))
    module.fit([batch], num_epoch=1)
    other, (x, y) = network("float64"), map(dualopt.to_tensor, (*batch.data, *batch.label))
    optimizer.SGD(0.01, other.parameters()).minimize(penalized(other)(other(x), y))
    assert_close(arrays(net.state_dict()), arrays(other.state_dict()))
