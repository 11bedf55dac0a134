"""`step_in_backward()` leaves an ordinary step's bits, and holds one bucket of gradients."""

import copy
import gc
import pickle
import tracemalloc

import numpy as np
import pytest

import dualopt
from dualopt import nn, optimizer, static
from dualopt.jit import to_static
from dualopt.optimizer.step.plan import UpdatePlan
from tests.bits import assert_same_bits
from tests.dualopt.optimizer.catalog import ADAMW, CASES, both_modes
from tests.dualopt.optimizer.runs import Stepper, build, everything, parameters, values

ALONE = [case for case in CASES if not case.joint]


def stepped(case, setup, dtype, modes, bucket_bytes):
    opt, schedule = build(case, setup, params := parameters(dtype=dtype))
    if bucket_bytes is not None:
        opt.step_in_backward(bucket_bytes)
    step = Stepper(opt, params)
    for at, mode in enumerate(modes):
        gradients = values(dtype=dtype, seed=at)
        step(mode, [*gradients[:-1], None] if at == 2 else gradients)
        schedule.step()
    return everything(opt)


@pytest.mark.parametrize(
    "setup", ["bfloat16-stochastic-8bit-percentile", "bfloat16-24bit-masters-4bit"]
)
@pytest.mark.not_emulated
def test_no_format_changes_a_bit(setup):
    ordinary = stepped(ADAMW, setup, "bfloat16", ["eager"] * 6, None)
    assert_same_bits(stepped(ADAMW, setup, "bfloat16", ["static", "eager"] * 3, 1100), ordinary)


@pytest.mark.host_only
@pytest.mark.parametrize("case", ALONE, ids=lambda case: case.id)
def test_no_rule_changes_a_bit(case):
    ordinary = stepped(case, "float32", "float32", ["eager"] * 4, None)
    assert_same_bits(stepped(case, "float32", "float32", ["eager"] * 4, 2000), ordinary)


def matrices(count=3, size=8):
    return [dualopt.Parameter(w / size**0.5) for w in values([(size, size)] * count)]


def tangled(weights, x):
    """Uses the first weight twice, the second through a view, and the third detached first."""
    tied, viewed, detached = weights
    x = ((x @ tied) @ detached.detach()).tanh()
    x = (x @ viewed.transpose([1, 0])).tanh() @ detached
    return (x @ tied).square().mean()


def runner(mode, weights, opt, loss_of=tangled):
    """Return a training step in one mode."""

    def forward(x):
        return loss_of(weights, x)

    def step(x, forward=forward):
        (loss := forward(x)).backward()
        opt.step()
        opt.clear_grad()
        return loss

    if mode == "static":
        with static.program_guard(program := static.Program()):
            loss = step(static.data("x", [None, weights[0].shape[0]]))
        executor = static.Executor()
        return lambda x: executor.run(program, {"x": x}, [loss])[0]
    captured = to_static(forward)
    steps = {"eager": step, "whole": to_static(step), "forward": lambda x: step(x, captured)}
    return lambda x: steps[mode](dualopt.to_tensor(x)).numpy()


def trained(mode, bucket_bytes, make=optimizer.AdamW, **options):
    schedule = optimizer.lr.ExponentialDecay(0.1, 0.5)
    opt = make(schedule, parameters=(weights := matrices()), **options)
    if bucket_bytes is not None:
        opt.step_in_backward(bucket_bytes)
    step, losses = runner(mode, weights, opt), []
    for x in values([(4, 8)] * 5):
        losses.append(np.asarray(step(x)))
        schedule.step()
    assert bucket_bytes is None or all(w.grad is None for w in weights)
    return everything(opt), losses


@pytest.mark.parametrize("bucket_bytes", [0, 512])
@pytest.mark.parametrize("mode", ["eager", "static", "whole", "forward"])
def test_a_weight_waits_for_all_that_still_reads_it(mode, bucket_bytes):
    assert_same_bits(trained(mode, bucket_bytes), trained("eager", None))


def test_offloaded_state_changes_no_bit():
    assert_same_bits(trained("whole", 0, offload=True), trained("eager", None))


@pytest.mark.host_only
@pytest.mark.parametrize(
    "options",
    [
        {"make": optimizer.Muon},
        {"grad_clip": nn.ClipGradByNorm(0.01)},
        {"grad_clip": nn.ClipGradByValue(0.01)},
    ],
    ids=["muon", "by-norm", "by-value"],
)
def test_matrix_rules_and_clips_by_tensor_change_no_bit(options):
    assert_same_bits(trained("static", 0, **options), trained("eager", None, **options))


@pytest.mark.parametrize("mode", ["eager", "whole"])
def test_it_can_be_turned_on_and_off_around_a_load_and_an_earlier_gradient(mode):
    def run(early):
        opt = optimizer.AdamW(0.1, parameters=(weights := matrices())[:2])
        step, (x,) = runner(mode, weights, opt), values([(4, 8)])
        step(x)
        handle = opt.step_in_backward(0) if early else None
        weights[1].grad = dualopt.ones([8, 8])
        step(x)
        opt.set_state_dict(copy.deepcopy(opt.state_dict()))
        opt.add_param_group({"params": weights[2:]})
        step(x)
        assert (weights[2].grad is None) == early
        if early:
            handle.remove()
        step(x)
        assert weights[2].grad is not None
        return everything(opt)

    assert_same_bits(run(early=True), run(early=False))


def chain(weights, x):
    for weight in weights:
        x = x @ weight
    return x.sum()


@pytest.mark.host_only
@both_modes
@pytest.mark.parametrize(("bucket", "alive"), [(1, 1), (3, 3), (None, 12)])
def test_the_peak_holds_one_bucket_of_gradients(mode, bucket, alive):
    weights, x, each = matrices(12, 256), np.ones((1, 256), "float32"), 4 * 256 * 256
    opt = optimizer.SGD(0.01, weights)
    if bucket is not None:
        opt.step_in_backward(bucket * each)
    runner(mode, weights, opt, chain)(x)  # which compiles
    step = runner(mode, weights, opt, chain)
    tracemalloc.start()
    try:
        step(x)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    planning = 2 * each if mode == "static" else each / 2  # it lays out views on a blank array
    assert alive * each <= peak < alive * each + planning


@pytest.mark.host_only
def test_buckets_that_vary_need_no_new_plans_and_send_only_their_own_addresses(monkeypatch):
    opt = optimizer.SGD(0.01, weights := matrices(6))
    opt.step_in_backward(2 * 4 * 64)
    plans, make = [], UpdatePlan.__init__
    monkeypatch.setattr(UpdatePlan, "__init__", lambda *own: plans.append(own[0]) or make(*own))
    for used in (weights, weights[:5], weights[::2], weights):
        opt.minimize(chain(used, dualopt.ones([1, 8])))
    assert [len(plan._planned) for plan in plans] == [2, 2, 2]


@pytest.mark.host_only
def test_every_bucket_reports():
    class Reporting(optimizer.Optimizer):
        def rule(self, p, g, state, hyper):
            optimizer.rules.report("sum", optimizer.rules.total(g))
            return p - g, {}

    opt = Reporting(1.0, (weights := [dualopt.Parameter([1.0]) for _ in range(2)]))
    opt.step_in_backward(0)
    opt.minimize(2 * weights[0] + 3 * weights[1])
    assert {key: x.item() for key, x in opt.reported()["sum"].items()} == {"0": 2, "1": 3}


@pytest.mark.host_only
@pytest.mark.parametrize(
    ("make", "options", "name"),
    [
        (optimizer.SGD, {"grad_clip": nn.ClipGradByGlobalNorm(1.0)}, "ClipGradByGlobalNorm"),
        (optimizer.SGD, {"accumulate_steps": 2}, "accumulate_steps"),
        (optimizer.Prodigy, {}, r"Prodigy, which has overall\(\) sums"),
    ],
)
def test_what_needs_all_gradients_is_refused_by_name(make, options, name):
    opt = make(0.1, parameters=(weights := matrices()), **options)
    with pytest.raises(RuntimeError, match=name):
        opt.step_in_backward()
    weights[0].sum().backward()
    assert weights[0].grad is not None


@pytest.mark.host_only
@pytest.mark.parametrize("mode", ["eager", "static", "whole"])
def test_a_global_clip_that_is_set_later_is_refused_before_any_update(mode):
    weights, (x,) = matrices(), values([(4, 8)])
    opt = optimizer.SGD(0.1, [{"params": weights[:1]}, {"params": weights[1:]}])
    opt.step_in_backward(0)
    step = runner(mode, weights, opt)
    for _ in range(4):
        step(x)
    before = everything(opt)
    opt.param_groups[0]["grad_clip"] = nn.ClipGradByGlobalNorm(1.0)
    with pytest.raises(RuntimeError, match="ClipGradByGlobalNorm"):
        step(x)
    assert_same_bits(everything(opt), before)


@pytest.mark.host_only
def test_scalers_stores_and_other_misuses_are_refused_before_any_update():
    opt = optimizer.SGD(0.1, [w := dualopt.Parameter([1.0])])
    scaler = dualopt.amp.GradScaler()
    with opt.step_in_backward():
        with pytest.raises(RuntimeError, match="GradScaler"):
            scaler.scale(w * w).backward()
        with pytest.raises(RuntimeError, match="GradScaler"):
            to_static(lambda: scaler.scale(w * w))().backward()
        with pytest.raises(RuntimeError, match="GradScaler"):
            scaler.minimize(opt, w * w)
        with pytest.raises(ValueError, match="neither parameters nor no_grad_set"):
            opt.minimize(w * w, no_grad_set=[w])
        with pytest.raises(RuntimeError, match="distributed_optimizer"):
            dualopt.distributed.distributed_optimizer(opt)
        (store := dualopt.kvstore.create("local")).init("0", dualopt.ones([1]))
        with pytest.raises(RuntimeError, match="a KVStore"):
            store.set_optimizer(opt)
        for other in (opt, optimizer.SGD(0.1, [w])):
            with pytest.raises(RuntimeError, match="already on"):
                other.step_in_backward()
    assert w.item() == 1
    with pytest.raises(RuntimeError, match="distributed_optimizer"):
        dualopt.distributed.distributed_optimizer(opt).step_in_backward()
    with pytest.raises(ValueError, match=r"parameters=model\.parameters"):
        optimizer.SGD(0.1).step_in_backward()


@pytest.mark.host_only
@pytest.mark.parametrize("capture", [lambda f: f, to_static], ids=["eager", "to_static"])
def test_a_second_gradient_before_the_step_is_an_error(capture):
    opt = optimizer.SGD(0.25, [("w", w := dualopt.Parameter([1.0]))])
    opt.step_in_backward()
    backward = capture(lambda: (w * w).backward())
    for expected in (0.5, 0.25):
        backward()
        with pytest.raises(RuntimeError, match="'w' got a second gradient"):
            backward()
        opt.step()
        assert w.item() == expected


@pytest.mark.host_only
@pytest.mark.parametrize("in_place", [False, True])
def test_a_rate_that_is_set_after_backward_gets_a_warning(in_place):
    opt = optimizer.SGD(rate := dualopt.to_tensor(0.25), [w := dualopt.Parameter([1.0])])
    opt.step_in_backward()
    (w * w).backward()
    (rate.set_value if in_place else opt.set_lr)(0.5)
    with pytest.warns(UserWarning, match=r"changed between backward\(\) and step\(\)"):
        opt.step()


@pytest.mark.host_only
def test_it_is_off_in_a_copy_and_for_an_optimizer_that_is_dropped():
    opt = optimizer.SGD(0.25, [w := dualopt.Parameter([1.0])])
    opt.step_in_backward()
    copies = [copy.deepcopy((w, opt)), pickle.loads(pickle.dumps((w, opt)))]
    del opt
    gc.collect()
    for twin, _ in [(w, None), *copies]:
        (twin * twin).backward()
        assert (twin.item(), twin.grad.item()) == (1, 2)
    for twin, other in copies:
        other.step()
        assert twin.item() == 0.5
