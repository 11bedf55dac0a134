"""Sparse gradients and `lazy_mode`. The oracle is the dense step, kept only in the listed rows."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest

import dualopt
from dualopt import nn, optimizer, static
from dualopt.jit import to_static
from dualopt.nn import functional as F
from dualopt.nn import utils
from dualopt.optimizer import rules
from tests.bits import assert_same_bits
from tests.dualopt.optimizer.catalog import ADAMW, every_optimizer
from tests.dualopt.optimizer.runs import everything, values

ROWS = 11
BATCHES = [[3, 1, 3, 10], [0, 3], [], [7, 7, 7, 1, 0], [2]]
MODES = ["eager", "program", "to_static"]
NOT_ELEMENTWISE = (optimizer.Lamb, optimizer.Adafactor, optimizer.Prodigy)


def table(width=5, dtype="float32"):
    return dualopt.Parameter(values([(ROWS, width)], dtype, seed=1000)[0])


def batch(weight, at, batches=BATCHES):
    ids = np.array(batches[at], np.int64)
    return ids, values([(len(ids), weight.shape[1])], weight.dtype.name, seed=at)[0]


def loss_of(weight, ids, slopes, sparse=True):
    return (F.embedding(ids, weight, sparse=sparse) * slopes).sum()


def backward(weight, at, sparse=True):
    loss_of(weight, *map(dualopt.to_tensor, batch(weight, at)), sparse).backward()


def in_mode(mode, function, weight):
    """Return the call that runs `function(ids, slopes)` on arrays of any length."""
    specs = [
        static.InputSpec([None], "int64"),
        static.InputSpec([None, weight.shape[1]], weight.dtype),
    ]
    if mode != "program":
        run = function if mode == "eager" else to_static(function, specs)
        return lambda *arrays: run(*map(dualopt.to_tensor, arrays))
    program, executor = static.Program(), static.Executor()
    with static.program_guard(program):
        function(*(static.data(str(k), spec.shape, spec.dtype) for k, spec in enumerate(specs)))
    return lambda ids, slopes: executor.run(program, {"0": ids, "1": slopes})


def trained(make, weight, mode="eager", sparse=True, batches=BATCHES):
    opt = make([weight])

    def step(ids, slopes):
        loss_of(weight, ids, slopes, sparse).backward()
        opt.step()
        opt.clear_grad()

    run = in_mode(mode, step, weight)
    for at in range(len(batches)):
        run(*batch(weight, at, batches))
    return everything(opt)


def lazily_by_dense_steps(make, weight):
    """Take dense steps, and after each put back the rows that were not looked up."""
    opt = make([weight])
    weight.grad = dualopt.zeros_like(weight)
    optimizer.base.custody_of(opt).engine.plan_for([weight])
    for at, ids in enumerate(BATCHES):
        opt.clear_grad()
        tensors = [weight, *opt.state_dict()["state"]["0"].values()]
        before, others = [t.numpy() for t in tensors], np.setdiff1d(np.arange(ROWS), ids)
        backward(weight, at, sparse=False)
        opt.step()
        for tensor, old in zip(tensors, before, strict=True):
            if old.size % ROWS == 0:
                shape = old.shape if old.ndim > 1 else (ROWS, -1)
                new = tensor.numpy().reshape(shape)
                new[..., others, :] = old.reshape(shape)[..., others, :]
                tensor.set_value(new.reshape(old.shape))
    return everything(opt)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.not_emulated
def test_a_sparse_gradient_reads_as_the_dense_one(dtype):
    ids = np.random.default_rng(0).integers(0, 3, (4, 50)) * 3
    slopes = dualopt.to_tensor(values([(4, 50, 5)], dtype)[0])
    found = []
    for sparse in (False, True):
        layer = nn.Embedding(ROWS, 5, padding_idx=3, sparse=sparse, dtype=dtype)
        for _ in range(2):
            ((layer(ids) * slopes).sum() + layer(ids[0] + 1).sum()).backward()
        found.append(layer.weight.grad.numpy())
    assert_same_bits(*found)
    assert np.flatnonzero(found[1].any(1)).tolist() == [0, 1, 4, 6, 7]


@every_optimizer
def test_lazy_mode_is_the_dense_step_on_the_rows_that_were_looked_up(case):
    def make(params):
        return case.make(params, lazy_mode=True)

    if case.kind in NOT_ELEMENTWISE:
        with pytest.raises(
            ValueError, match=f"{case.kind.__name__}, whose rule is not elementwise"
        ):
            trained(make, table())
    else:
        assert_same_bits(trained(make, table()), lazily_by_dense_steps(make, table()))


EIGHT_BIT = "stochastic-8bit"
LOW = {"min_8bit_size": 0}
OPTIONS = {
    "decay-value-clip": (300, "float64", {"grad_clip": nn.ClipGradByValue(0.5), "maximize": True}),
    "masters": (16, "float16", {"multi_precision": True, "cautious_decay": True}),
    EIGHT_BIT: (70, "bfloat16", {"stochastic_rounding": True, "optim_bits": 8} | LOW),
    "24bit-4bit": (258, "bfloat16", {"master_bits": 24, "optim_bits": 4} | LOW),
    "16bit": (3, "float32", {"optim_bits": 16} | LOW),
}


@pytest.mark.in_turns("setup", always=EIGHT_BIT)
@pytest.mark.parametrize("setup", OPTIONS)
def test_lazy_mode_takes_the_shared_options(setup):
    width, dtype, options = OPTIONS[setup]

    def make(params):
        return ADAMW.make(params, lazy_mode=True, **options)

    expected = lazily_by_dense_steps(make, table(width, dtype))
    assert_same_bits(trained(make, table(width, dtype)), expected)


class Nudge(optimizer.Optimizer):
    accumulators = {"visits": optimizer.Accumulator()}

    def rule(self, p, g, state, hyper):
        scale = 0.5 if rules.ndim() > 1 else 1.0
        return p - scale * hyper.lr * rules.sign(g), {"visits": state.visits + 1}


@pytest.mark.not_emulated
def test_a_users_rule_is_lazy_too():
    state = trained(lambda params: Nudge(0.5, params, lazy_mode=True), table())["state"]["0"]
    visits = [sum(row in ids for ids in BATCHES) for row in range(ROWS)]
    assert state["visits"].tolist() == [[count] * 5 for count in visits]
    assert state["step"] == len(BATCHES)


class ByFanIn(optimizer.Optimizer):
    accumulators = {"m": optimizer.Accumulator()}

    def rule(self, p, g, state, hyper):
        m = state.m / 2 + g
        return p - hyper.lr * m / rules.fan_in(), {"m": m}


@pytest.mark.not_emulated
def test_a_rule_that_reads_the_shape_keeps_blocks_by_rows():
    def make(params):
        return ByFanIn(0.5, params, lazy_mode=True, optim_bits=8, **LOW)

    assert_same_bits(trained(make, table(70)), lazily_by_dense_steps(make, table(70)))


def test_the_padding_row_is_never_updated():
    layer = nn.Embedding(4, 2, padding_idx=1, sparse=True)
    opt = Nudge(0.5, layer.parameters(), lazy_mode=True)
    opt.minimize(layer([1, 2, 1]).sum())
    assert opt.state_dict()["state"]["0"]["visits"].numpy()[:, 0].tolist() == [0, 0, 1, 0]


AS_DENSE = {
    "sgd": (True, lambda p: optimizer.SGD(0.1, p, weight_decay=0.0)),
    "adagrad": (True, lambda p: optimizer.Adagrad(0.1, parameters=p, lr_decay=0.1)),
    "decayed": (False, lambda p: optimizer.SGD(0.1, p, weight_decay=0.1)),
    "adam": (False, lambda p: optimizer.Adam(parameters=p, grad_clip=nn.ClipGradByNorm(1.0))),
    "accumulated": (False, lambda p: optimizer.SGD(0.1, p, accumulate_steps=2)),
}


@pytest.mark.parametrize("name", AS_DENSE)
@pytest.mark.not_emulated
def test_without_lazy_mode_the_step_is_the_dense_one(name):
    by_rows, make = AS_DENSE[name]
    assert_same_bits(trained(make, table()), trained(make, table(), sparse=False))
    opt = make([weight := table()])
    backward(weight, 0)
    opt.step()
    assert ("sparse rows" in opt.explain()) == by_rows


@pytest.mark.not_emulated
def test_a_decay_that_is_set_later_reaches_every_row():
    opt = optimizer.SGD(0.5, [weight := table()], weight_decay=0.0)
    start = weight.numpy()
    for decay in (0.0, 1.0):
        opt.param_groups[0]["weight_decay"] = decay
        backward(weight, 4)
        opt.step()
    assert_same_bits(weight.numpy()[5], start[5] / 2)


@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.parametrize("mode", MODES[1:])
def test_all_modes_leave_the_same_bits(mode, lazy):
    batches = [*[[3, 1, 3, 10]] * 4, [], list(range(1, 9)) * 9, [0, 5, 5, 2]]

    def make(params):
        return ADAMW.make(params, lazy_mode=lazy, grad_clip=nn.ClipGradByGlobalNorm(1.0))

    assert_same_bits(
        trained(make, table(), mode, batches=batches), trained(make, table(), batches=batches)
    )


def lazy_adam(weight, *others, **options):
    return optimizer.Adam(0.1, parameters=[weight, *others], lazy_mode=True, **options)


@pytest.mark.parametrize("captured", ["forward", "backward", "step", "pairs"])
@pytest.mark.not_emulated
def test_rows_pass_between_eager_code_and_to_static(captured):
    def run(capture):
        opt = lazy_adam(weight := table())
        parts = {
            "forward": lambda *arrays: loss_of(weight, *arrays),
            "backward": lambda *arrays: parts["forward"](*arrays).backward(),
            "pairs": lambda *arrays: opt.backward(parts["forward"](*arrays)),
            "step": opt.step,
        }
        parts[captured] = capture(parts[captured])
        for at in (0, 3, 0):
            first, second = (list(map(dualopt.to_tensor, batch(weight, k))) for k in (at, at + 1))
            parts["backward"](*first)
            parts["backward"](*second)
            parts["step"]()
            opt.clear_grad()
            opt.apply_gradients(parts["pairs"](*second))
            opt.clear_grad()
        return everything(opt)

    assert_same_bits(run(to_static), run(lambda function: function))


@pytest.mark.not_emulated
def test_a_sparse_gradient_is_no_argument_of_to_static():
    backward(weight := table(), 0)
    with pytest.raises(TypeError, match="sparse gradient cannot be an argument"):
        to_static(lambda g: g * 2)(weight.grad)


@pytest.mark.not_emulated
def test_a_global_clip_spans_sparse_and_dense_gradients():
    weight, bias = table(), dualopt.Parameter([0.0])
    opt = optimizer.SGD(1.0, [weight, bias], grad_clip=nn.ClipGradByGlobalNorm(1.0))
    start = weight.numpy()
    opt.minimize(F.embedding([2, 4, 2], weight, sparse=True).sum() + 12 * bias.sum())
    assert opt.grad_norm().item() == 13  # 5 * 2**2 + 5 * 1**2 + 12**2 is its square
    moved = np.zeros((ROWS, 5))
    moved[2], moved[4] = 2 / 13, 1 / 13
    np.testing.assert_allclose(start - weight.numpy(), moved, atol=2e-7)


@pytest.mark.parametrize("how", ["unscale_", "norm_", "value_", "called"])
@pytest.mark.not_emulated
def test_clips_and_unscaling_keep_a_gradient_sparse(how):
    found = []
    for sparse in (False, True):
        opt, scaler = Nudge(0.5, [weight := table()], lazy_mode=True), dualopt.amp.GradScaler()
        backward(weight, 0, sparse)
        if how == "called":
            weight.grad = nn.ClipGradByGlobalNorm(0.5)([(weight, weight.grad)])[0][1]
        elif how == "unscale_":
            scaler.unscale_(opt)
        else:
            getattr(utils, f"clip_grad_{how}")([weight], 0.5)
        found.append(weight.grad.numpy())
    np.testing.assert_allclose(*found, rtol=1e-6)
    opt.step()
    assert np.flatnonzero(everything(opt)["state"]["0"]["visits"][:, 0]).tolist() == [1, 3, 10]


@pytest.mark.not_emulated
def test_a_scaler_skips_a_step_whose_rows_overflow():
    opt, scaler = lazy_adam(weight := table()), dualopt.amp.GradScaler()
    plain = lazy_adam(twin := table())
    for at, factor in ((0, 1.0), (1, np.inf), (3, 1.0)):
        ids, slopes = map(dualopt.to_tensor, batch(weight, at))
        scaler.minimize(opt, scaler.scale(loss_of(weight, ids, slopes * factor)))
        assert scaler.last_step_skipped() == (factor != 1)
        if factor == 1:
            plain.minimize(loss_of(twin, ids, slopes))
        opt.clear_grad()
        plain.clear_grad()
    assert_same_bits(everything(opt), everything(plain))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("cause", ["tied", "written"])
@pytest.mark.not_emulated
def test_a_gradient_that_has_become_dense_updates_every_row(cause, mode):
    opt = Nudge(0.5, [weight := table()], lazy_mode=True)

    def step(ids, slopes):
        (loss_of(weight, ids, slopes) + (weight.sum() if cause == "tied" else 0)).backward()
        if cause == "written":
            weight.grad[5] = 1.0
        opt.step()
        opt.clear_grad()

    backward(weight, 4)
    opt.step()
    opt.clear_grad()
    start = weight.numpy()
    in_mode(mode, step, weight)(*batch(weight, 0))
    assert everything(opt)["state"]["0"]["visits"][:, 0].tolist() == [1, 1, 2, *[1] * 8]
    assert_same_bits(weight.numpy()[5], start[5] - 0.25)


@pytest.mark.not_emulated
def test_a_step_in_backward_and_an_interpreted_one_have_the_same_bits():
    (early := lazy_adam(weight := table())).step_in_backward()
    expected = trained(lambda params: lazy_adam(*params), table())
    assert_same_bits(trained(lambda params: early, weight), expected)
    assert "sparse rows" in early.explain()
    with rules.interpreted():
        assert_same_bits(trained(lambda params: lazy_adam(*params), table()), expected)


@pytest.mark.not_emulated
def test_the_interpreter_shows_the_gradient_of_the_whole_table():
    seen = []

    class Looks(optimizer.Optimizer):
        def rule(self, p, g, state, hyper):
            if rules.parameter_name():
                seen.append(np.asarray(g))
            return p - g, {}

    opt = Looks(1.0, [weight := table()])
    backward(weight, 0)
    with rules.interpreted():
        opt.step()
    assert_same_bits(seen, [weight.grad.numpy()])


@pytest.mark.not_emulated
def test_copies_and_loaded_state_go_on_alike():
    options = {"optim_bits": 8, "min_8bit_size": 0}
    opt = lazy_adam(weight := table(64), **options)
    backward(weight, 0)
    opt.step()
    opt.clear_grad()
    loaded = lazy_adam(twin := dualopt.Parameter(weight.numpy()), **options)
    loaded.set_state_dict(opt.state_dict())
    runs = [(weight, opt), (twin, loaded), copy.deepcopy((weight, opt))]
    for own, _ in runs:
        backward(own, 1)
    runs.append(pickle.loads(pickle.dumps(runs[0])))
    for _, own in runs:
        own.step()
    assert_same_bits([everything(own) for _, own in runs[1:]], [everything(opt)] * 3)


@pytest.mark.not_emulated
@pytest.mark.parametrize("lazy", [True, False])
def test_low_bit_state_loads_whether_or_not_it_was_lazy(lazy):
    def loaded(saved, lazy, bits):
        opt = ByFanIn(0.5, [table(70)], lazy_mode=lazy, optim_bits=bits, **LOW)
        opt.set_state_dict(saved)
        return opt.state_dict()

    opt = ByFanIn(0.5, [weight := table(70)], lazy_mode=lazy, optim_bits=8, **LOW)
    backward(weight, 0, sparse=False)
    opt.step()
    for saved in (opt.state_dict(), loaded(opt.state_dict(), not lazy, 8)):
        moment = loaded(saved, lazy, 32)["state"]["0"]["m"].numpy()
        np.testing.assert_allclose(moment, weight.grad.numpy(), rtol=0.1, atol=0.01)


@pytest.mark.host_only
def test_a_write_through_dlpack_to_a_view_of_the_gradient_counts():
    opt = optimizer.SGD(1.0, [weight := table()])
    start = weight.numpy()
    backward(weight, 0)
    np.from_dlpack(weight.grad[5]).fill(1)
    opt.step()
    assert_same_bits(weight.numpy()[5], start[5] - 1)


@pytest.mark.host_only
@pytest.mark.parametrize("off", [None, 0])
def test_lazy_mode_is_turned_off_by_any_false_value(off):
    for kind in (optimizer.Adam, optimizer.AdamW):
        assert kind(parameters=[table()], lazy_mode=off).param_groups[0]["lazy_mode"] is False


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"accumulate_steps": 2}, "accumulate_steps"),
        ({"ema_decay": 0.5}, "ema_decay"),
        ({"cautious": True}, "cautious"),
        ({"optim_bits": 8, "min_8bit_size": 0}, "rows of at least 64"),
    ],
)
@pytest.mark.not_emulated
def test_what_lazy_mode_cannot_do_is_refused_before_anything_moves(options, cause):
    opt = lazy_adam(weight := table(), bias := dualopt.Parameter([1.0]), **options)
    backward(weight, 0)
    bias.sum().backward()
    with pytest.raises(ValueError, match=f"lazy_mode=True cannot be used with .*{cause}"):
        opt.step()
    assert_same_bits([weight, bias], [table(), np.ones(1, "float32")])


@pytest.mark.not_emulated
def test_what_has_only_dense_gradients_refuses_lazy_mode():
    with pytest.raises(ValueError, match="get_function"):
        lazy_adam(weight := table()).init([weight])
    with pytest.raises(ValueError, match="distributed_optimizer"):
        dualopt.distributed.distributed_optimizer(lazy_adam(table()))


@pytest.mark.not_emulated
def test_ranks_take_a_sparse_gradient_as_a_dense_one():
    def make(params):
        return dualopt.distributed.distributed_optimizer(optimizer.Adam(parameters=params))

    assert_same_bits(trained(make, table()), trained(make, table(), sparse=False))


@pytest.mark.not_emulated
def test_a_sparse_embedding_is_saved_and_its_gradient_fetched(tmp_path):
    weight, program, executor = table(), static.Program(), static.Executor()
    with static.program_guard(program):
        rows = F.embedding(ids := static.data("ids", [None], "int64"), weight, sparse=True)
        ((_, gradient),) = static.append_backward(rows.sum())
    feed = {"ids": np.array([4, 4])}
    (found,) = executor.run(program, feed, [gradient])
    assert found[:, 0].tolist() == [0] * 4 + [2] + [0] * 6
    static.save_inference_model(str(tmp_path / "m"), [ids], [rows], executor, program=program)
    loaded, _, fetches = static.load_inference_model(str(tmp_path / "m"), executor)
    assert_same_bits(executor.run(loaded, feed, fetches), [weight.numpy()[[4, 4]]])


@pytest.mark.host_only
@pytest.mark.parametrize("mode", MODES)
def test_a_step_makes_nothing_of_the_tables_size(mode):
    weight = dualopt.Parameter(np.zeros((1 << 18, 16), "float32"))
    opt = optimizer.SGD(0.5, [weight])

    def step(ids, slopes):
        opt.minimize(loss_of(weight, ids, slopes) + loss_of(weight, ids + 1, slopes))
        opt.clear_grad()

    tracemalloc.start()
    try:
        in_mode(mode, step, weight)(*batch(weight, 0))
        assert tracemalloc.get_traced_memory()[1] < weight.size * 2
    finally:
        tracemalloc.stop()
    assert np.flatnonzero(weight.numpy().any(1)).tolist() == [1, 2, 3, 4, 10, 11]


@pytest.mark.not_emulated
def test_tables_of_several_widths_and_rules_share_an_optimizer():
    def groups(weights):
        return [{"params": weights[:2]}, {"params": weights[2:], "rule": Nudge, "lazy_mode": False}]

    together, alone = ([table(width) for width in (5, 16, 5)] for _ in range(2))
    opts = [optimizer.Adam(0.1, parameters=groups(together), lazy_mode=True)]
    opts += [lazy_adam(alone[0]), lazy_adam(alone[1]), Nudge(0.1, alone[2:])]
    for at in range(len(BATCHES)):
        for weights in (together, alone):
            for k, weight in enumerate(weights):
                if k != at:  # each misses a step
                    backward(weight, (at + k) % len(BATCHES))
        for opt in opts:
            opt.step()
            opt.clear_grad()
    assert_same_bits(together, alone)


@pytest.mark.not_emulated
@pytest.mark.parametrize("way", ["recomputed", "loaded"])
def test_a_recomputed_or_loaded_layer_gives_rows(way, tmp_path):
    layer = nn.Embedding(ROWS, 5, padding_idx=1, sparse=True)
    ids = dualopt.to_tensor([4, 1, 2])
    if way == "loaded":
        dualopt.jit.save(layer, tmp_path / "m", [static.InputSpec([None], "int64")])
        rows = (layer := dualopt.jit.load(tmp_path / "m"))(ids)
    else:
        rows = dualopt.autograd.recompute(layer, ids)
    (opt := Nudge(0.5, layer.parameters(), lazy_mode=True)).minimize(rows.sum())
    (state,) = everything(opt)["state"].values()
    assert np.flatnonzero(state["visits"][:, 0]).tolist() == [2, 4]


@pytest.mark.host_only
@pytest.mark.parametrize("mode", ["eager", "to_static"])
def test_a_lookup_of_many_rows_copies_each(mode):
    weight = table(37, "bfloat16")
    ids = np.random.default_rng(0).integers(-ROWS, ROWS, (3, 700))
    look_up = weight.__getitem__ if mode == "eager" else to_static(lambda ids: weight[ids])
    assert_same_bits(look_up(dualopt.to_tensor(ids)), weight.numpy()[ids])
    with pytest.raises(IndexError, match="11"):
        look_up(dualopt.to_tensor(ids + 1))
