"""dualopt.torch accepts what torch.optim accepts, on memory that stays torch's."""

import copy
import enum
import functools
import gc
import sys
import weakref
from collections import UserList
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

import dualopt
import dualopt.torch as ours
from dualopt.torch.bridge import Bridge
from tests.peers.test_torch_adapters import assert_same_bits, through_a_file, train, weights
from tests.peers.test_torch_integration import loss_of, network


def ones(*shape, **options):
    p = nn.Parameter(torch.ones(shape or 4, **options))
    p.grad = torch.ones_like(p)
    return p


def assert_as_in_torch(run):
    torch.testing.assert_close(run(ours), run(torch.optim))


@pytest.fixture
def bridges(monkeypatch):
    """A list that grows whenever an optimizer plans its steps anew."""
    built, build = [], Bridge.__init__
    monkeypatch.setattr(Bridge, "__init__", lambda *given: built.append(build(*given)))
    return built


class Flag(enum.IntEnum):
    ON = 1


TYPED = {
    "NumPy scalars": {"lr": np.float32(0.25), "eps": np.float64(0.01), "amsgrad": np.True_},
    "an array of betas": {"betas": np.array([0.5, 0.75])},
    "a config's list": {"betas": UserList([0.5, 0.75])},
    "ints and fractions": {"lr": 1, "weight_decay": Fraction(1, 4), "maximize": Flag.ON},
    "tensors": {"lr": torch.tensor([0.25]), "betas": tuple(torch.tensor([0.5, 0.75]))},
    "a tensor decay": {"weight_decay": torch.tensor(0.25)},
    "capturable": {"capturable": True},
}


@pytest.mark.parametrize("case", TYPED)
def test_options_of_any_number_type_act_as_plain_ones_and_save_plainly(case):
    def as_float(value):
        return tuple(map(float, value)) if np.size(value) == 2 else float(value)

    plain = {name: as_float(value) for name, value in TYPED[case].items() if name != "capturable"}
    opt = ours.AdamW(weights(), **TYPED[case])
    resumed = ours.AdamW(train(opt, range(2)))
    resumed.load_state_dict(through_a_file(opt.state_dict()))
    wanted = train(torch.optim.AdamW(weights(), **plain), range(4))
    torch.testing.assert_close(train(resumed, range(2, 4)), wanted)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("lr", "1e-3", "lr must"),
        ("lr", float("nan"), "lr must"),
        ("lr", torch.ones(2), "as lr"),
        ("betas", (0.9,), "betas must hold 2"),
        ("betas", (0.9, 1.0), r"betas\[1\]"),
        ("eps", -1, "eps must"),
        ("weight_decay", -1, "weight_decay must"),
        ("amsgrad", "false", "amsgrad must"),
        ("max_grad_norm", 0, "max_grad_norm must"),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_torchs_name_wherever_it_is_given(name, value, cause):
    refused = functools.partial(pytest.raises, (TypeError, ValueError), match=cause)
    with refused():
        ours.AdamW([ones()], **{name: value})
    (opt := ours.AdamW([p := ones()])).step()
    with refused():
        opt.add_param_group({"params": [ones()], name: value})
    before, good = p.detach().clone(), opt.param_groups[0][name]
    opt.param_groups[0][name] = value
    with refused():
        opt.step()
    assert len(opt.param_groups) == 1 and torch.equal(p, before)
    opt.param_groups[0][name] = good
    opt.step()
    assert opt.state[p]["step"] == 2


@pytest.mark.parametrize("betas", [[0.5, 0.9], np.array([0.5, 0.9]), torch.tensor([0.5, 0.9])])
def test_betas_changed_in_place_are_followed(betas):
    opt = ours.Adam([p := ones()], betas=(betas := copy.deepcopy(betas)))
    opt.step()
    betas[0] = 0.75
    opt.step()
    assert opt.state[p]["exp_avg"].tolist() == [0.75 * 0.5 + 0.25] * 4


def test_a_rate_that_a_scheduler_leaves_below_zero_steps_and_loads():
    def run(library):
        opt = library.AdamW([p := ones()], 0.1)
        schedule = lr_scheduler.OneCycleLR(opt, 0.1, 20, anneal_strategy="linear")
        for _ in range(20):
            opt.step(), schedule.step()
        assert opt.param_groups[0]["lr"] < 0
        opt.load_state_dict(opt.state_dict())
        opt.step()
        return p

    assert_as_in_torch(run)


def test_groups_made_by_torchs_class_can_take_the_place_of_ours():
    def run(library):
        (opt := library.AdamW([p := ones()])).step()
        opt.param_groups = torch.optim.AdamW([p], 0.5, amsgrad=False).param_groups
        opt.step()
        opt.load_state_dict(through_a_file(opt.state_dict()))
        opt.step()
        return p

    assert_as_in_torch(run)


def test_other_peoples_keys_come_back_from_a_file():
    opt = ours.AdamW([{"params": [p := ones()], "ratio": np.float32(0.5), "log": {}}])
    opt.state[p]["seen"], opt.state["calls"] = np.int64(3), 7
    opt.step()
    (resumed := ours.AdamW([p])).load_state_dict(through_a_file(opt.state_dict()))
    assert (resumed.state[p]["seen"], resumed.state["calls"]) == (3, 7)
    assert (resumed.param_groups[0]["ratio"], resumed.param_groups[0]["log"]) == (0.5, {})


def test_an_object_that_could_not_be_loaded_safely_is_named_and_left_out_of_a_group():
    opt = ours.AdamW([{"params": [ones()], "schedule": (schedule := lambda step: step)}])
    with pytest.warns(UserWarning, match="'schedule' is not saved"):
        opt.load_state_dict(through_a_file(opt.state_dict()))
    assert opt.param_groups[0]["schedule"] is schedule


def test_an_object_in_the_state_is_named_and_kept():
    opt = ours.AdamW([p := ones()])
    opt.state[p]["projector"] = projector = nn.Identity()
    with pytest.warns(UserWarning, match="'projector' has the type Identity"):
        assert opt.state_dict()["state"][0]["projector"] is projector


def test_a_wrappers_noise_is_kept_or_else_refused_by_name():
    opt = ours.AdamW([p := ones(64, 128)])
    opt.state[p]["noise"] = noise = torch.rand(64, 128)
    opt.step()
    opt.load_state_dict(through_a_file(opt.state_dict()))
    opt.step()
    assert torch.equal(opt.state[p]["noise"], noise)
    (small := ours.AdamW8bit([p])).state[p]["noise"] = noise
    with pytest.raises(ValueError, match="'noise'"):
        small.step()


def test_a_checkpoint_of_a_capturable_or_fused_run_loads():
    (theirs := torch.optim.AdamW([p := ones()], fused=True)).step()
    saved = through_a_file(theirs.state_dict())
    saved["param_groups"][0]["capturable"] = True
    (opt := ours.AdamW([q := copy.deepcopy(p)])).load_state_dict(saved)
    q.grad = p.grad
    theirs.step(), opt.step()
    torch.testing.assert_close(q, p)


def test_a_schedule_plans_only_once(bridges):
    first, *rest = weights()
    opt = ours.AdamW([{"params": [first], "max_grad_norm": 2.0}, {"params": rest}], max_grad_norm=1)
    train(opt, range(6), lr_scheduler.OneCycleLR(opt, 0.1, 10))
    assert len(bridges) == 1


def test_a_groups_clip_may_change_between_steps():
    opt = ours.SGD([p := ones()], 1.0, max_grad_norm=1.0)
    for limit in (1.0, 0.5, 0.25, None, 1.0):
        opt.param_groups[0]["max_grad_norm"], before = limit, p.detach().clone()
        opt.step()
        assert (before - p).norm().item() == pytest.approx(limit or 2, rel=1e-5)


@pytest.mark.parametrize("kind", [ours.AdamW, ours.AdamW8bit, ours.Lamb])
def test_no_memory_that_torch_lets_go_is_kept_alive(kind):
    (opt := kind([p := ones(64, 128)], torch.tensor(0.1))).step()
    held = [p, p.grad, opt.param_groups[0]["lr"], *opt.state[p].values()]
    memory = [StorageWeakRef(tensor.untyped_storage()) for tensor in held]
    gc.disable()
    try:
        for tensor in held:
            tensor.data = tensor.data.clone()
        assert all(old.expired() for old in memory)
        del held, tensor
        opt.step()
        state = [StorageWeakRef(tensor.untyped_storage()) for tensor in opt.state[p].values()]
        opt.state.clear()
        assert all(old.expired() for old in state)
        optimizer = weakref.ref(opt)
        del opt
        assert optimizer() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", [ours.AdamW, ours.AdamW8bit])
def test_a_state_dict_sent_through_a_queue_leaves_later_ones_fresh(kind):
    opt, untouched = kind(weights()), kind(weights())
    train(opt, range(2))
    for entry in opt.state_dict()["state"].values():
        for tensor in entry.values():
            tensor.share_memory_()
    train(opt, range(2, 4)), train(untouched, range(4))
    assert_same_bits(opt.state_dict()["state"], untouched.state_dict()["state"])


@pytest.mark.parametrize("which", ["parameter", "gradient", "exp_avg"])
def test_freed_storage_is_an_error_and_not_a_crash(which):
    (opt := ours.Adam([p := ones()])).step()
    {"parameter": p, "gradient": p.grad, **opt.state[p]}[which].untyped_storage().resize_(0)
    with pytest.raises((RuntimeError, ValueError), match="memory"):
        opt.step()


@pytest.mark.parametrize(
    "view", [lambda t: t[:2], lambda t: t.view(2, 2), lambda t: t.view(torch.int32)]
)
def test_state_of_another_form_at_the_same_address_is_an_error(view):
    (opt := ours.Adam([p := ones()])).step()
    opt.state[p]["exp_avg"] = view(opt.state[p]["exp_avg"])
    with pytest.raises(ValueError, match="exp_avg"):
        opt.step()


def test_two_parameters_on_one_memory_are_refused():
    first, second = ones(), ones()
    second.data = first.data
    with pytest.raises((RuntimeError, ValueError), match="memory"):
        ours.SGD([first, second], 0.25).step()
    assert first.tolist() == [1] * 4


@pytest.mark.parametrize("shared", ["entry", "moments", "parameter"])
def test_state_that_shares_memory_is_refused(shared):
    (opt := ours.Adam([p := ones(), q := ones()])).step()
    if shared == "entry":
        opt.state[q] = opt.state[p]
    else:
        opt.state[q]["exp_avg"] = opt.state[q]["exp_avg_sq"] if shared == "moments" else p.data
    with pytest.raises(ValueError, match="shares its memory"):
        opt.step()
    assert opt.state[p]["step"] == 1


def test_state_of_a_parameter_without_a_gradient_may_be_offloaded():
    (opt := ours.SGD([idle := ones(), p := ones()], 0.25, momentum=0.5)).step()
    idle.grad = None
    opt.state[idle]["momentum_buffer"].untyped_storage().resize_(0)
    opt.step()
    assert (idle.tolist(), p.tolist()) == ([0.75] * 4, [0.375] * 4)


FORMATS = [torch.contiguous_format, torch.channels_last]


@pytest.mark.parametrize(("old", "new"), [FORMATS, FORMATS[::-1]], ids=str)
def test_live_8_bit_state_means_the_same_after_a_change_of_memory_format(old, new):
    def decoded():
        (wide := ours.Adam(params)).load_state_dict(opt.state_dict())
        return wide.state_dict()["state"]

    params = train(opt := ours.Adam8bit(weights(memory_format=old)), range(3))
    before = decoded()
    for tensor in (params[0], *opt.state[params[0]].values()):
        if tensor.dim() == 4:
            tensor.data = tensor.data.contiguous(memory_format=new)
    assert_same_bits(decoded(), before)


def test_8_bit_state_may_be_reset_by_zeroing_every_tensor():
    (opt := ours.Adam8bit([p := ones(64, 128)])).step()
    for tensor in opt.state[p].values():
        tensor.zero_()
    opt.step()
    (wide := ours.Adam([p])).load_state_dict(opt.state_dict())
    torch.testing.assert_close(wide.state[p]["exp_avg"], torch.full_like(p, 0.1), rtol=0.01, atol=0)


def test_adagrad_shares_its_sums_before_the_first_step():
    def run(library):
        opt = library.Adagrad([p := ones()], initial_accumulator_value=0.5)
        opt.share_memory()
        opt.step()
        assert opt.state[p]["sum"].is_shared()
        return p, opt.state[p]["sum"]

    assert_as_in_torch(run)


def test_a_gradient_of_zeros_without_memory_counts_as_zeros():
    (opt := ours.SGD([p := ones()], 0.25, momentum=0.5)).step()
    (p.grad,) = torch.autograd.grad(p.sgn().sum(), p)
    assert p.grad._is_zerotensor()
    opt.step()
    assert p.tolist() == [0.625] * 4


def test_a_lazily_negated_gradient_counts_with_its_sign():
    opt = ours.SGD([p := ones(1)], 0.25)
    opt.step()
    p.grad = torch.tensor([1j]).conj().imag
    assert p.grad.is_neg()
    opt.step()
    assert p.item() == 1


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("meta")])
def test_the_first_step_may_run_in_any_of_torchs_modes(mode):
    opt = ours.AdamW8bit([p := ones(64, 128)])
    with mode():
        opt.step()
    opt.step()
    opt.load_state_dict(opt.state_dict())
    (plain := ours.AdamW8bit([q := ones(64, 128)])).step(), plain.step()
    assert_same_bits(p, q)


def test_float32_gradients_of_bfloat16_weights_are_not_rounded():
    p, exact = ones(dtype=torch.bfloat16), ones()
    pair = ours.AdamW([p], multi_precision=True), ours.AdamW([exact])
    for step, dtype in enumerate([torch.bfloat16, torch.float32, torch.float32, torch.bfloat16]):
        p.grad = None
        p.grad_dtype = dtype
        p.grad = (torch.arange(4) + step + 0.001).to(dtype)
        exact.grad = p.grad.float()
        for opt in pair:
            opt.step()
    assert_same_bits(pair[0].state[p]["master"], exact.detach())


@pytest.mark.parametrize("threads", [1, 2])
def test_subnormal_state_survives_when_torch_flushes_its_own(threads):
    dualopt.set_num_threads(threads)
    p = ones(1 << 20)
    p.grad.fill_(1e-19)
    opt = ours.Adam([p])
    torch.set_flush_denormal(True)
    try:
        opt.step()
        assert (torch.tensor(1e-19) ** 2 * 1e-3).item() == 0  # and torch's mode is left as it was
    finally:
        torch.set_flush_denormal(False)
    assert opt.state[p]["exp_avg_sq"].min() > 0


@pytest.mark.parametrize("tensor_rate", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_a_compiled_step_works_from_the_first_call_and_compiles_once(tensor_rate, whole):
    def run(compiled):
        model = network()
        opt = ours.AdamW(model.parameters(), torch.tensor(0.1) if tensor_rate else 0.1)
        schedule = lr_scheduler.ExponentialLR(opt, 0.5)

        def step():
            opt.step()
            return model[0].bias * 2

        call = compiled(step if whole else opt.step)
        for at in range(4):
            opt.zero_grad()
            loss_of(model).backward()
            with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
                call()
            schedule.step()
        return list(model.parameters())

    torch.compiler.reset()
    counter = CompileCounter()
    assert_same_bits(run(functools.partial(torch.compile, backend=counter)), run(lambda f: f))
    assert counter.frame_count == whole


def scaled_training(opt, model, *, unscale=False):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for factor in (torch.inf, 1, 1, torch.nan, 1):
        opt.zero_grad()
        scaler.scale(loss_of(model) * factor).backward()
        if unscale:
            scaler.unscale_(opt)
        scaler.step(opt)
        scaler.update()
    assert scaler.get_scale() == 256
    return list(model.parameters())


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        functools.partial(ours.SGD, lr=0.1, momentum=0.9, dampening=0.5, weight_decay=0.1),
        functools.partial(ours.AdamW8bit, min_8bit_size=8, max_grad_norm=0.1),
        functools.partial(ours.Lamb, percentile_clipping=5),
        ours.NAdam,
    ],
)
def test_under_a_grad_scaler_the_steps_are_those_that_did_not_overflow(make, unscale):
    model, plain = network(), network()
    got = scaled_training(opt := make(model.parameters()), model, unscale=unscale)
    peer = make(plain.parameters())
    for _ in range(3):
        peer.zero_grad()
        loss_of(plain).backward()
        peer.step()
    assert_same_bits(got, list(plain.parameters()))
    assert_same_bits(opt.state_dict()["state"], peer.state_dict()["state"])


class Overriding(ours.SGD):
    def step(self, closure=None):
        return super().step(closure)


class Forwarding:
    def __init__(self, opt):
        self.opt = opt

    def __getattr__(self, name):
        return getattr(self.opt, name)


def scaled_step(scaler, opt, p, gradient=1.0):
    p.grad = None
    scaler.scale(p.sum() * gradient).backward()
    scaler.step(opt)
    scaler.update()


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize(
    "reader", [None, "pre-hook", "post-hook", "subclass", "patch", "wrapper", "fused=False"]
)
def test_a_grad_scaler_leaves_unscaling_to_the_kernel_unless_gradients_may_be_read(
    reader, scheduled
):
    kind = Overriding if reader == "subclass" else ours.SGD
    opt = kind([p := ones()], 0.25, fused=False if reader == "fused=False" else None)
    if scheduled:
        lr_scheduler.StepLR(opt, 10)
    if reader == "pre-hook":
        opt.register_step_pre_hook(lambda *_: None)
    if reader == "post-hook":
        opt.register_step_post_hook(lambda *_: None)
    if reader == "patch":
        opt.step = functools.wraps(step := opt.step)(lambda: step())
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    scaled_step(scaler, Forwarding(opt) if reader == "wrapper" else opt, p)
    assert (p.tolist(), p.grad.tolist()) == ([0.75] * 4, [1 if reader else 8] * 4)
    opt.step()  # without the scaler
    assert p.tolist() == [0.5 if reader else -1.25] * 4


@pytest.mark.parametrize("name", ["Rprop", "ASGD"])
def test_a_first_step_that_overflows_makes_no_state_from_its_rate(name):
    def run(library):
        opt, scaler = getattr(library, name)([p := ones()], 1e-5), torch.amp.GradScaler("cpu")
        scaled_step(scaler, opt, p, float("inf"))
        assert not opt.state
        opt.param_groups[0]["lr"] = 0.1
        scaled_step(scaler, opt, p)
        return p

    assert_as_in_torch(run)


def test_a_rules_constructor_may_set_the_options_that_all_rules_share():
    class Climbing(dualopt.optimizer.SGD):
        def __init__(self, rate):
            super().__init__(rate, maximize=True, multi_precision=True)

    opt = ours.from_rule(Climbing)([p := ones(dtype=torch.bfloat16)], 2**-10)
    opt.step()
    assert opt.state[p]["master"].tolist() == [1 + 2**-10] * 4


class Inheriting(Overriding):
    pass


class Decorated(ours.SGD):
    step = functools.wraps(ours.SGD.step)(lambda self: ours.SGD.step(self))


@pytest.mark.parametrize("kind", [ours.SGD, Overriding, Inheriting, Decorated])
def test_step_hooks_run_once_in_subclasses_and_under_a_scheduler(kind):
    opt, calls = kind([ones()]), []
    lr_scheduler.StepLR(opt, 1)
    opt.register_step_pre_hook(lambda *_: calls.append("before"))
    with register_optimizer_step_post_hook(lambda *_: calls.append("after")):
        opt.step()
    assert calls == ["before", "after"]


def test_a_profile_shows_the_step():
    opt = ours.SGD([ones()])
    with torch.autograd.profiler.profile() as profile:
        opt.step()
    assert [e.name for e in profile.function_events].count("Optimizer.step#SGD.step") == 1


def test_explain_reports_the_step_and_makes_no_state():
    opt = ours.AdamW8bit([ones(64, 128), ones()])
    before = opt.explain()
    assert "AdamW8bit" in before and not opt.state
    opt.step()
    assert opt.explain() == before


def test_a_steady_small_step_makes_at_most_half_the_python_calls_of_the_release():
    """The release made 44, beside its launch. Ours is a native call, and counts for nothing."""
    opt, calls = ours.AdamW(params := [ones(64, 128), ones(128), ones(128, 10), ones(10)]), []
    opt.step(), opt.step()
    for p in params:
        p.grad = p.grad.clone()
    gc.collect()  # or a collection's callbacks might fall into the step, and be counted
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        opt.step()
    finally:
        sys.setprofile(None)
    assert len(calls) <= 22, calls
