"""A module's calls: their order, shapes, outputs, states, files and monitor."""

import numpy as np
import pytest

import dualopt
from dualopt import metric, nn, optimizer
from dualopt.io import DataBatch, DataDesc, NDArrayIter
from dualopt.module import BucketingModule, Module, Monitor
from tests.bits import assert_same_bits
from tests.dualopt.parallel.setups import (
    arrays,
    assert_close,
    batches,
    bound,
    contexts,
    loss_of,
    network,
    train,
)

(BATCH,) = batches([7], "float64")


def test_a_call_out_of_order_names_the_missing_one():
    module = Module(network("float64"), nn.CrossEntropyLoss(), context=contexts(2))
    for early, missing in [
        (module.init_params, lambda: module.bind([("data", (7, 23))], [("label", (7,))])),
        (lambda: module.forward(BATCH), module.init_params),
        (module.backward, lambda: module.forward(BATCH)),
        (module.update, module.init_optimizer),
        (module.update, module.backward),
    ]:
        with pytest.raises(RuntimeError, match="call .* before") as caught:
            early()
        name = missing.__name__ if missing.__name__ != "<lambda>" else missing.__code__.co_names[0]
        assert name in str(caught.value).partition("before")[0]
        missing()
    module.update()
    with pytest.raises(RuntimeError, match="forward and backward before update"):
        module.update()
    module.forward(BATCH, is_train=False)
    with pytest.raises(RuntimeError, match="is_train=True"):
        module.backward()
    for again in (lambda: module.bind([("data", (7, 23))]), module.init_optimizer):
        with pytest.warns(UserWarning, match="is ignored"):
            again()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: bound(network(), work_load_list=[1]), "each of the 2 contexts"),
        (lambda m: bound(network(), work_load_list=[1, -1]), "a work load must be"),
        (lambda m: bound(network(), fixed_param_names=["w"]), "no parameter 'w'"),
        (lambda m: bound(network(), data_names=["x"]), "data_names are"),
        (lambda m: bound(network(), bind={"grad_req": "sum"}), "grad_req must be"),
        (lambda m: m.forward(DataBatch([BATCH.data[0]] * 2)), "2 data arrays"),
        (lambda m: m.forward(DataBatch([BATCH.data[0][0]])), "described as"),
        (
            lambda m: m.forward(DataBatch(BATCH.data, [BATCH.label[0][:3]])),
            "same number of samples",
        ),
        (lambda m: m.forward(DataBatch(BATCH.data, pad=8)), "pad must be"),
        (lambda m: m.init_optimizer(optimizer="adm"), "'adam'"),
        (lambda m: m.init_optimizer("dist_async"), "kind must be"),
        (lambda m: m.init_optimizer(None, update_on_kvstore=True), "needs a store"),
        (lambda m: m.init_optimizer(optimizer=optimizer.SGD(), optimizer_params={"a": 1}), "name"),
        (
            lambda m: m.init_optimizer("local", optimizer.SGD(1, network().parameters())),
            "network's",
        ),
        (lambda m: m.set_params({}, {}), "lacks"),
        (lambda m: m.set_params({"0.bias": np.ones(70), "w": 1}, {}, True), "has no .'w'"),
        (lambda m: m.set_params({"0.bias": np.ones(70), "2.bias": np.ones(4)}, {}, True), "shape"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(call, message):
    module = bound(net := network("float64"))
    before = arrays(net.state_dict())
    with pytest.raises(ValueError, match=message):
        call(module)
    assert_same_bits(arrays(net.state_dict()), before)
    assert not module.optimizer_initialized


def test_a_dtype_comes_from_the_first_batch_and_later_ones_are_converted():
    module = bound(net := network())
    module.forward(BATCH)  # float64, for a float32 network
    assert [d.dtype for d in (*module.data_shapes, *module.label_shapes)] == ["float32", "int64"]
    module.forward(DataBatch([dualopt.ones([3, 23], "int32")]), is_train=False)
    assert module.data_shapes == [("data", (3, 23))]
    np.testing.assert_allclose(
        module.get_outputs()[0], net(dualopt.ones([3, 23])).numpy(), atol=1e-6
    )
    with pytest.raises(TypeError, match="bound as int64"):
        module.forward(DataBatch(BATCH.data, [np.ones(7)]))


def test_an_initializer_fills_the_matrices_that_are_not_given():
    module = bound(net := network())
    given = {"0.weight": np.full((23, 70), 2.0)}
    module.init_params(nn.initializer.Constant(3), given, allow_missing=True, force_init=True)
    parameters, buffers = module.get_params()
    assert (list(parameters), buffers) == (list(net.state_dict()), {})
    assert [np.unique(p.numpy()).tolist() for p in parameters.values()] == [[2], [0], [3], [0]]
    module.forward(DataBatch([np.ones((2, 23))]))
    assert module.get_outputs()[0].tolist() == [[210] * 5] * 2


@pytest.mark.parametrize("seeded", [False, True])
def test_outputs_and_gradients_are_those_of_the_whole_batch(seeded):
    module = bound(network("float64"), 3, {"inputs_need_grad": True}, work_load_list=[4, 2, 1])
    module.init_optimizer(optimizer_params={"learning_rate": 1.0})
    seed = np.random.default_rng(0).standard_normal((7, 5))
    module.forward(BATCH)
    module.backward([seed] if seeded else None)
    net, x = network("float64"), dualopt.to_tensor(BATCH.data[0], stop_gradient=False)
    out, labels = net(x), dualopt.to_tensor(BATCH.label[0])
    out.backward(seed) if seeded else nn.functional.cross_entropy(out, labels).backward()
    assert [part.shape[0] for part in module.get_outputs(False)[0]] == [4, 2, 1]
    assert [part.shape[0] for part in module.get_input_grads(False)[0]] == [4, 2, 1]
    np.testing.assert_allclose(module.get_outputs()[0], out.numpy(), atol=1e-13)
    np.testing.assert_allclose(module.get_input_grads()[0], x.grad.numpy(), atol=1e-13)
    module.update()
    optimizer.SGD(1.0, net.parameters()).step()
    assert_close(arrays(module.get_params()[0]), arrays(net.state_dict()))


def test_without_gradients_for_parameters_the_inputs_still_get_theirs():
    module = bound(network("float64"), bind={"grad_req": "null", "inputs_need_grad": True})
    module.init_optimizer()
    module.forward_backward(BATCH)
    assert module.get_input_grads()[0].numpy().all()
    with pytest.raises(RuntimeError, match="grad_req='null'"):
        module.update()


class Recurrent(nn.Layer):
    """Reads a time-major batch, and returns scores for each step and its last state."""

    def __init__(self):
        super().__init__()
        self.read, self.mix, self.score = nn.Embedding(6, 4), nn.Linear(4, 4), nn.Linear(4, 6)
        self.to(dtype="float64")

    def forward(self, tokens, state):
        states = []
        for step in self.read(tokens):
            states.append(state := (step + self.mix(state)).tanh())
        return self.score(dualopt.stack(states)), state


def sequence_loss(outputs, labels):
    return nn.functional.cross_entropy(outputs[0], labels)


def sequences(lengths):
    for length in lengths:
        tokens = np.random.default_rng(length).integers(6, size=(length + 1, 5))
        descs = ([DataDesc(name, (length, 5), layout="TN")] for name in ("data", "label"))
        yield DataBatch([tokens[:-1]], [tokens[1:]], 0, None, length, *descs)


@pytest.mark.parametrize("fresh", [False, True])
def test_buckets_share_weights_optimizer_and_carried_state(fresh):
    dualopt.seed(1)
    net, made, given = Recurrent(), [], list(sequences([7, 3, 4, 3, 7]))

    def generate(key):
        made.append(key)
        return Recurrent() if fresh and key != 7 else net, ["data"], ["label"]

    module = BucketingModule(generate, 7, contexts(2), loss=sequence_loss, state_names=["h"])
    module.bind([*given[0].provide_data, DataDesc("h", (5, 4), "float64")], given[0].provide_label)
    module.init_params()
    module.init_optimizer(optimizer="adam")
    module.set_states(value=0.5)
    accuracy = metric.Accuracy()
    for at, batch in enumerate(given):
        module.forward_backward(batch)
        module.update()
        module.update_metric(accuracy, batch.label)
        module.set_states(module.get_outputs(merge_multi_context=at % 2)[1:])

    dualopt.seed(1)
    other, state, right = Recurrent(), dualopt.full([5, 4], 0.5, "float64"), 0
    opt = optimizer.Adam(0.01, parameters=other.parameters())
    for batch in given:
        outputs = other(dualopt.to_tensor(batch.data[0]), state)
        opt.minimize(sequence_loss(outputs, dualopt.to_tensor(batch.label[0])))
        opt.clear_grad()
        state = outputs[1].detach()
        right += (outputs[0].numpy().argmax(-1) == batch.label[0]).sum()
    assert (made, accuracy.get()[1]) == ([7, 3, 4], right / 120)
    assert_close(arrays(module.get_params()[0]), arrays(other.state_dict()))
    np.testing.assert_allclose(module.get_states()[0], state.numpy(), atol=1e-12)
    assert [part.shape for part in module.get_states(False)[0]] == [[3, 4], [2, 4]]
    assert module.get_outputs()[0].shape == [7, 5, 6]
    module.switch_bucket(4, given[2].provide_data, given[2].provide_label)
    assert module.get_outputs()[0].shape == [4, 5, 6]


def test_inputs_and_labels_are_matched_by_name_whatever_the_iterators_order():
    class Pair(nn.Layer):
        def forward(self, a, b):
            return a, 2 * b

    a, b = np.arange(5.0), np.ones(5)
    data = NDArrayIter({"b": b, "a": a}, {"twice": 2 * b, "same": a}, 3)
    module = Module(Pair(), None, ["a", "b"], ["same", "twice"], contexts(2))
    module.bind(data.provide_data, data.provide_label, for_training=False)
    module.init_params()
    assert module.score(data, "mse") == [("mse", 0)]
    with pytest.raises(TypeError, match="list of arrays"):
        module.update_metric(metric.MSE(), a)


def test_a_state_needs_a_shape_and_keeps_it():
    module = Module(Recurrent(), context=contexts(2), state_names=["h"])
    (batch,) = sequences([3])
    module.bind(batch.provide_data)
    module.init_params()
    with pytest.raises(RuntimeError, match="shape of state 'h' is unknown"):
        module.forward(batch)
    module.set_states([np.ones((5, 4))])
    module.forward(batch)
    with pytest.raises(ValueError, match="bound as"):
        module.set_states([np.ones((5, 3))])


def test_a_module_that_borrows_an_optimizer_takes_the_same_steps():
    given, lender, alone = batches([8] * 4), bound(network()), bound(network())
    for module in (lender, alone):
        module.init_optimizer(optimizer="adam")
    borrower = bound(network(seed=9))
    borrower.borrow_optimizer(lender)
    for module, batch in zip([lender, borrower] * 2, given, strict=True):
        result = train(module, [batch])
    assert_same_bits(result, train(alone, given))
    with pytest.raises(ValueError, match="no tensor that matches 'weight'"):
        bound(nn.Linear(23, 5), bind={"shared_module": lender})


def test_scoring_and_predicting_leave_padding_rows_out():
    (x,), (y,), module = BATCH.data, BATCH.label, bound(net := network("float64"), 3)
    data, expected = NDArrayIter(x, y, 5), net(dualopt.to_tensor(x)).numpy()
    for given in (data, x):
        np.testing.assert_allclose(module.predict(given), expected, atol=1e-13)
    assert [o.shape for (o,) in module.predict(data, merge_batches=False)] == [[5, 5], [2, 5]]
    assert module.predict(data, 1, always_output_list=True)[0].shape == [5, 5]
    scores = dict(module.score(data, ["acc", "ce"]))
    assert scores["accuracy"] == (expected.argmax(1) == y).mean()
    assert scores["cross-entropy"] == pytest.approx(loss_of(net, BATCH).item(), rel=1e-12)


def test_a_checkpoint_is_one_file_whoever_updates_and_resumes_on_other_replicas(tmp_path):
    given = batches([8] * 4, "float64")
    for on_store in (True, False):
        module = bound(network("float64"))
        module.init_optimizer("local", "adam", update_on_kvstore=on_store)
        train(module, given[:2])
        module.save_checkpoint(tmp_path / str(on_store), 2, save_optimizer_states=True)
    for kind in ("params", "states"):
        assert len({(tmp_path / f"{on}-0002.{kind}").read_bytes() for on in (True, False)}) == 1
    net, loss = network("float64", seed=5), nn.CrossEntropyLoss()
    resumed = Module.load(tmp_path / "True", 2, True, network=net, loss=loss, context=contexts(3))
    resumed.bind([("data", (8, 23))], [("label", (8,))])
    resumed.init_optimizer(None, "adam")
    assert_close(train(resumed, given[2:])["weights"], train(module, given[2:])["weights"])


def test_a_monitor_reports_the_whole_batch_and_changes_no_bit():
    def run(monitor):
        module = bound(network("float64", noisy=noisy), 2, work_load_list=[2, 1])
        module.init_optimizer()
        module.install_monitor(monitor) if monitor else None
        for _ in range(3):
            monitor.tic() if monitor else None
            module.forward_backward(BATCH)
            reports.append(monitor and monitor.toc())
            module.update()
        return arrays(module.network.state_dict())

    noisy, reports = True, []
    assert_same_bits(run(Monitor(2)), run(None))
    assert [{step for step, _, _ in report} for report in reports[:3]] == [{1}, set(), {3}]
    noisy, reports, net = False, [], network("float64")
    run(Monitor(1, pattern="0", sort=True))
    loss_of(net, BATCH).backward()
    weight, bias = net[0].weight, net[0].bias
    tensors = [bias, bias.grad, weight, weight.grad, net[0](dualopt.to_tensor(BATCH.data[0]))]
    names = ["0.bias", "0.bias_grad", "0.weight", "0.weight_grad", "0_output"]
    assert [name for _, name, _ in reports[0]] == names
    expected = [np.sqrt(np.mean(tensor.numpy() ** 2)) for tensor in tensors]
    assert [value for *_, value in reports[0]] == pytest.approx(expected, rel=1e-12)
