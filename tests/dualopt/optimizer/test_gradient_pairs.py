"""`backward` and `apply_gradients`, clips that are called, and the clips of `nn.utils`."""

import math

import numpy as np
import pytest

import dualopt
from dualopt import amp, jit, nn, optimizer, static
from dualopt.nn import utils
from tests.bits import assert_same_bits
from tests.dualopt.optimizer.runs import SHAPES, everything, parameters, values

every_mode = pytest.mark.parametrize("mode", ["eager", "static", "to_static"])
CLIPS = {
    "value": nn.ClipGradByValue(0.3, -0.1),
    "norm": nn.ClipGradByNorm(3.0),
    "global": nn.ClipGradByGlobalNorm(3.0),
}


def runner(mode, function, like):
    """Return `function` of some tensors as a call on arrays, recorded once where `mode` records."""
    if mode == "static":
        with static.program_guard(main := static.Program()):
            fetches = function(
                *(static.data(f"x{k}", a.shape, a.dtype) for k, a in enumerate(like))
            )
        executor = static.Executor()
        return lambda arrays: executor.run(
            main, dict(zip(main._feeds, arrays, strict=True)), fetches
        )
    called = jit.to_static(function) if mode == "to_static" else function
    return lambda arrays: [x.numpy() for x in called(*map(dualopt.to_tensor, arrays)) or []]


def trained(mode, update, shapes=SHAPES, dtype="float32", **options):
    """Return all that three AdamW steps leave, each made by `update(opt, loss)`."""
    params = parameters(shapes, dtype)
    params[0].need_clip = False
    opt = optimizer.AdamW(0.1, parameters=params, **options)

    def step(*gradients):
        update(opt, sum((p * g).sum() for p, g in zip(params, gradients, strict=True)))
        opt.clear_gradients()

    run = runner(mode, step, values(shapes, dtype))
    for at in range(3):
        run(values(shapes, dtype, seed=at))
    return everything(opt)


@every_mode
@pytest.mark.not_emulated
def test_backward_and_apply_gradients_have_the_bits_of_minimize_in_any_order(mode):
    options = {"grad_clip": CLIPS["global"]}
    halves = trained(
        mode, lambda opt, loss: opt.apply_gradients(opt.backward(loss)[::-1]), **options
    )
    assert_same_bits(halves, trained("eager", optimizer.AdamW.minimize, **options))


@every_mode
@pytest.mark.parametrize("kind", CLIPS)
@pytest.mark.not_emulated
def test_a_called_clip_has_the_bits_of_the_fused_one(mode, kind):
    clip, shapes = CLIPS[kind], [*SHAPES, (70_001,)]
    called = trained(mode, lambda opt, loss: opt.apply_gradients(clip(opt.backward(loss))), shapes)
    assert_same_bits(called, trained("eager", optimizer.AdamW.minimize, shapes, grad_clip=clip))


@every_mode
@pytest.mark.not_emulated
def test_a_called_global_clip_reaches_the_next_step(mode):
    def update(opt, loss):
        CLIPS["global"](opt.backward(loss))
        opt.step()

    fused = trained("eager", optimizer.AdamW.minimize, grad_clip=CLIPS["global"])
    assert_same_bits(trained(mode, update), fused)


@every_mode
def test_a_called_clip_takes_mixed_dtypes_and_strides_and_leaves_its_input(mode):
    params = [dualopt.Parameter(dualopt.zeros([3, 2], dtype)) for dtype in ("float16", "float32")]
    given = [np.full((2, 3), 60000, "float16"), np.arange(6, dtype="float32").reshape(2, 3)]

    def clipped(*gradients):
        pairs = [(params[0], None), *zip(params, (g.T for g in gradients), strict=True)]
        return [*(g for _, g in CLIPS["global"](pairs)), *gradients]

    found = runner(mode, clipped, given)(given)
    factor = np.float32(3 / math.sqrt(6 * 60000**2 + 55))
    assert_same_bits(found, [*((g.T * factor).astype(g.dtype) for g in given), *given])


@pytest.mark.not_emulated
def test_backward_chooses_parameters_and_an_optimizer_without_any_adopts_them():
    a, b, c = (dualopt.Parameter([1.0]) for _ in range(3))
    opt = optimizer.SGD(1.0)
    pairs = opt.backward((a * 2 + b * 3).sum(), no_grad_set={a})
    assert [(p is b, g.item()) for p, g in pairs] == [(True, 3)] and b.item() == 1
    assert opt.apply_gradients([*pairs, (a, None), (c, c)]) == []
    assert (a.item(), b.item(), c.item()) == (1, -2, 0)


@pytest.mark.not_emulated
def test_a_gradient_on_a_parameters_memory_is_read_before_the_step():
    a, b = dualopt.Parameter([1.0]), dualopt.Parameter([4.0])
    optimizer.SGD(0.5, [a, b]).apply_gradients([(a, b), (b, a)])
    assert (a.item(), b.item()) == (-1, 3.5)


@pytest.mark.parametrize(
    ("pair", "error", "message"),
    [
        (lambda a, b, g: (a, g), ValueError, r"params_grads\[1\] repeats"),
        (lambda a, b, g: (b, dualopt.ones([3])), ValueError, r"params_grads\[1\].*has shape"),
        (lambda a, b, g: (b, g.astype("float64")), TypeError, "has dtype float64"),
        (lambda a, b, g: (b, [1.0, 1.0]), TypeError, r"got \(Parameter, list\)"),
        (lambda a, b, g: b, TypeError, r"pair of tensors, got \(Parameter\)"),
        (lambda a, b, g: (dualopt.Parameter(g), g), ValueError, "does not have"),
    ],
)
def test_a_bad_pair_is_named_and_changes_nothing(pair, error, message):
    a, b, g = dualopt.Parameter([1.0, 1.0]), dualopt.Parameter([1.0, 1.0]), dualopt.ones([2])
    with pytest.raises(error, match=message):
        optimizer.SGD(1.0, [a, b]).apply_gradients([(a, g), pair(a, b, g)])
    assert a.tolist() == b.tolist() == [1, 1]


def test_what_would_come_after_the_update_is_refused_under_step_in_backward():
    w = dualopt.Parameter([1.0])
    opt = optimizer.SGD(1.0, [w])
    with opt.step_in_backward():
        with pytest.raises(ValueError, match="Call minimize"):
            opt.backward(w.sum())
        for clip in (utils.clip_grad_norm_, utils.clip_grad_value_):
            with pytest.raises(RuntimeError, match="comes too late"):
                clip([w], 1.0)
    assert w.item() == 1


def clipped_in_place(mode, clip, gradients):
    params = [dualopt.Parameter(np.zeros_like(g)) for g in gradients]

    def run(*given):
        sum((p * g).sum() for p, g in zip(params, given, strict=True)).backward()
        norm = clip(
            iter([*params, params[0], dualopt.Parameter([0.0])] if mode == "eager" else params)
        )
        found = [p.grad.clone() for p in params]
        optimizer_.clear_grad()
        return found if norm is None else [*found, norm]

    optimizer_ = optimizer.SGD(1.0, params)
    return runner(mode, run, gradients)(gradients)


@pytest.mark.parametrize(("order", "size"), [(2, 1e30), (2, 1e-3), (3.5, 1e30), (math.inf, 1)])
@pytest.mark.not_emulated
def test_clip_grad_norm_follows_its_formula_with_the_same_bits_in_every_mode(order, size):
    gradients = [np.asarray(g * np.float32(size)) for g in values([(7, 5), (), (0, 3)])]
    norm = np.linalg.norm(np.concatenate([g.ravel() for g in gradients]).astype(float), order)

    def clip(params):
        return utils.clip_grad_norm_(params, 0.5, order, error_if_nonfinite=True)

    eager, *others = (
        clipped_in_place(m, clip, gradients) for m in ("eager", "static", "to_static")
    )
    assert_same_bits(others, [eager, eager])
    factor = min(1, 0.5 / (norm + 1e-6))
    for found, expected in zip(eager, [*(g * factor for g in gradients), norm], strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6)


@every_mode
@pytest.mark.parametrize("change", ["clip", "unscale"])
def test_gradients_that_overlap_change_once_and_in_place(mode, change):
    a, b, c = (dualopt.Parameter([0.0, 0.0]) for _ in range(3))
    opt, scaler = optimizer.SGD(1.0, [a, b, c]), amp.GradScaler(init_loss_scaling=2.0)

    def halved(x):
        flat = x + 0
        a.grad = b.grad = flat[:2]
        c.grad = flat[1:]
        scaler.unscale_(opt) if change == "unscale" else utils.clip_grad_norm_([a, b, c], 4, "inf")
        return [a.grad, b.grad, c.grad, flat]

    given = [np.float32([2, 4, 8])]
    found = np.concatenate(runner(mode, halved, given)(given))
    np.testing.assert_allclose(found, [1, 2, 1, 2, 2, 4, 1, 2, 4], rtol=1e-6)


def test_pairs_that_have_missed_the_clip_of_a_sparse_gradient_are_refused():
    table = nn.Embedding(3, 2, sparse=True)
    opt = optimizer.SGD(1.0, table.parameters())
    pairs = opt.backward(table(dualopt.to_tensor([1])).sum())
    utils.clip_grad_value_(table.weight, 0.5)
    with pytest.raises(ValueError, match="from before a clip"):
        opt.apply_gradients(pairs)


def test_a_program_takes_the_norm_of_a_sparse_gradient_with_any_number_of_rows():
    table = nn.Embedding(3, 2, sparse=True)
    with static.program_guard(main := static.Program()):
        table(static.data("ids", [None], "int64")).sum().backward()
        norm = utils.clip_grad_norm_(table.weight, 1.0, "inf")
        table.clear_gradients()
    for ids, wanted in (([1, 1, 2], 2), ([], 0)):
        assert static.Executor().run(main, {"ids": np.int64(ids)}, [norm]) == [wanted]


def test_a_broadcast_gradient_is_clipped():
    w, one = dualopt.Parameter([0.0, 0.0]), dualopt.ones([1])
    w.grad = one.expand([2])
    utils.clip_grad_value_(w, 0.5)
    assert (w.grad.tolist(), one.item()) == ([0.5, 0.5], 1)


@every_mode
def test_clip_grad_value_clamps(mode):
    found = clipped_in_place(mode, lambda p: utils.clip_grad_value_(p, 0.5), values([(9,)]))
    assert_same_bits(found, [values([(9,)])[0].clip(-0.5, 0.5)])


@every_mode
@pytest.mark.not_emulated
def test_a_nonfinite_norm_can_stop_the_step(mode):
    w = dualopt.Parameter([0.0])
    opt = optimizer.SGD(1.0, [w])

    def step(g):
        opt.clear_grad()
        (w * g).sum().backward()
        utils.clip_grad_norm_(w, 5, error_if_nonfinite=True)
        opt.step()
        opt.clear_grad()

    run = runner(mode, step, [np.float32([1])])
    for _ in range(3):
        run([np.float32([1])])
    with pytest.raises(RuntimeError, match="total norm is inf"):
        run([np.float32([np.inf])])
    assert w.item() == -3


@every_mode
@pytest.mark.not_emulated
def test_parameters_go_to_a_vector_and_back(mode):
    params = parameters()
    flat = np.concatenate([p.numpy().ravel() for p in params])

    def swap(new):
        old = utils.parameters_to_vector(params)
        utils.vector_to_parameters(new, params)
        return [old, utils.parameters_to_vector(params)]

    assert_same_bits(runner(mode, swap, [flat])([-flat]), [flat, -flat])
    assert_same_bits(params[0], -parameters()[0])
    with pytest.raises(ValueError, match=rf"must have shape \[{flat.size}\]"):
        utils.vector_to_parameters(dualopt.to_tensor(flat[1:]), params)


@every_mode
@pytest.mark.not_emulated
def test_the_scalers_setters_reach_what_is_already_recorded(mode):
    w, scaler = dualopt.Parameter([0.0]), amp.GradScaler(init_loss_scaling=4.0)
    opt, scales = optimizer.SGD(1.0, [w]), []

    def step(g):
        scaler.minimize(opt, scaler.scale((w * g).sum()))
        opt.clear_grad()

    run = runner(mode, step, [np.float32([1])])
    for _ in range(3):
        run([np.float32([1])])
    chosen = {"incr_ratio": 3, "decr_ratio": 0.25, "init_loss_scaling": 16}
    chosen |= {"incr_every_n_steps": 5, "decr_every_n_nan_or_inf": 2}
    for name, value in chosen.items():
        getattr(scaler, f"set_{name}")(value)
        with pytest.raises(ValueError, match=name):
            getattr(scaler, f"set_{name}")(0)
    for g in [1, 1, np.inf, np.inf]:
        run([np.float32([g])])
        scales.append(scaler.get_scale())
    assert scales == [16, 48, 48, 12]
    assert {name: getattr(scaler, f"get_{name}")() for name in chosen} == chosen
    with pytest.raises(RuntimeError, match=r"set_incr_ratio\(\) inside a to_static"):
        jit.to_static(lambda: scaler.set_incr_ratio(2))()


def test_the_state_of_auto_cast_can_be_read():
    with amp.auto_cast(dtype="bfloat16"):
        assert (amp.is_autocast_enabled(), amp.get_autocast_dtype()) == (True, "bfloat16")
    assert (amp.is_autocast_enabled(), amp.get_autocast_dtype()) == (False, "float16")
