"""Each class of dualopt.torch gives torch.optim's numbers, and trades state dicts with it."""

import copy
import inspect
import io
import pickle
import re

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR, OneCycleLR

import dualopt
import dualopt.torch as ours
from dualopt import optimizer

DECOUPLED = {"decoupled_weight_decay": True, "weight_decay": 0.1}
OPTIONS = {
    "SGD": [{"momentum": 0.9, "dampening": 0.3}, {"momentum": 0.8, "nesterov": True}],
    "Adam": [{"amsgrad": True, "betas": (0.8, 0.9), "eps": 1e-3}, DECOUPLED],
    "AdamW": [{"amsgrad": True, "betas": (0.8, 0.9), "eps": 1e-3}],
    "Adagrad": [{"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 1e-3}],
    "RMSprop": [{"centered": True, "momentum": 0.5, "alpha": 0.9, "eps": 1e-3}],
    "Adadelta": [{"rho": 0.5, "eps": 1e-3}],
    "Adamax": [{"betas": (0.8, 0.9), "eps": 1e-3}],
    "NAdam": [{"momentum_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-3}, DECOUPLED],
    "RAdam": [{"betas": (0.8, 0.9), "eps": 1e-3}, DECOUPLED],
    "ASGD": [{"lambd": 0.1, "alpha": 0.5, "t0": 3}],
    "Rprop": [{"etas": (0.3, 1.5), "step_sizes": (0.002, 0.02)}],
}
CASES = [
    (name, options)
    for name, own in OPTIONS.items()
    for options in [
        {},
        {"maximize": True} | ({} if name == "Rprop" else {"weight_decay": 0.1}),
        *own,
    ]
]


def weights(dtype=torch.float32, memory_format=torch.channels_last):
    torch.manual_seed(0)
    first, *rest = (torch.randn(s).to(dtype) for s in [(8, 5, 11, 11), (33,), (), (0,), (3,)])
    return [torch.nn.Parameter(t) for t in (first.contiguous(memory_format=memory_format), *rest)]


def parameters_of(opt):
    return [p for group in opt.param_groups for p in group["params"]]


def train(opt, steps, scheduler=None):
    """Step on seeded gradients. The last parameter never has one, and the second only at times."""
    for step in steps:
        torch.manual_seed(step)
        for at, p in enumerate(parameters_of(opt)[:-1]):
            p.grad = None if at == 1 and step % 3 == 0 else torch.randn(p.shape).to(p.dtype)
        opt.step()
        if scheduler:
            scheduler.step()
    return parameters_of(opt)


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_same_bits(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_a_class_matches_torch_with_groups_and_a_scheduler(name, options):
    def run(library):
        first, *rest = weights()
        groups = [{"params": [first]}, {"params": rest, "lr": 0.02, "weight_decay": 0.03}]
        opt = getattr(library, name)(groups, **options)
        return train(opt, range(12), ExponentialLR(opt, 0.9))

    torch.testing.assert_close(run(ours), run(torch.optim))


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop", "NAdam"])
def test_a_scheduler_that_cycles_the_momentum_is_followed(name):
    def run(library):
        opt = getattr(library, name)(weights())
        return train(opt, range(10), OneCycleLR(opt, 0.01, total_steps=12))

    torch.testing.assert_close(run(ours), run(torch.optim))


def test_a_momentum_may_be_turned_on_and_off():
    def run(library):
        opt = library.SGD(weights(), 0.1, dampening=0.5)
        for step, momentum in enumerate([0, 0, 0.9, 0.9, 0]):
            opt.param_groups[0]["momentum"] = momentum
            train(opt, [step + 1])
        return train(copy.deepcopy(opt), [7])

    torch.testing.assert_close(run(ours), run(torch.optim))


def test_a_tensor_rate_is_followed_before_and_after_a_load():
    def run(library):
        opt = library.AdamW(weights(), torch.tensor(0.1))
        scheduler = ExponentialLR(opt, 0.5)
        train(opt, range(3), scheduler)
        opt.load_state_dict(through_a_file(opt.state_dict()))
        return train(opt, range(3, 6), scheduler)

    torch.testing.assert_close(run(ours), run(torch.optim))


@pytest.mark.parametrize("name", OPTIONS)
def test_a_signature_is_torchs_with_keyword_options_added(name):
    def described(library):
        found = inspect.signature(getattr(library, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in found if p.kind != p.VAR_KEYWORD]

    assert described(ours) == described(torch.optim)


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_a_run_can_switch_to_torch_and_back(name, options):
    params, saved = weights(), None
    for leg, library in enumerate([ours, torch.optim, ours]):
        opt = getattr(library, name)(params, **({} if saved else options))
        if saved:
            opt.load_state_dict(through_a_file(saved))
        train(opt, range(4 * leg, 4 * leg + 4))
        saved = opt.state_dict()
    unbroken = getattr(torch.optim, name)(weights(), **options)
    torch.testing.assert_close(params, train(unbroken, range(12)))


SPOILERS = {
    "shape": lambda saved: saved["state"][2].update(exp_avg=torch.zeros(7)),
    "holds": lambda saved: saved["state"][2].pop("step"),
    "step count": lambda saved: saved["state"][2].update(step=torch.tensor(-1.0)),
    "must be a dict": lambda saved: saved["state"].update({2: 5}),
    "no group lists": lambda saved: saved["state"].update({9: {}}),
    "groups have .4. parameters": lambda saved: saved["param_groups"][0]["params"].pop(),
    "another optimizer": lambda saved: saved["param_groups"][0].pop("betas"),
    r"betas\[0\]": lambda saved: saved["param_groups"][0].update(betas=(2.0, 0.9)),
}


@pytest.mark.parametrize("cause", SPOILERS)
def test_a_bad_state_dict_names_its_cause_and_changes_nothing(cause):
    opt = ours.Adam(weights())
    train(opt, range(2))
    saved = through_a_file(opt.state_dict())
    saved["param_groups"][0]["lr"] = 1.0
    SPOILERS[cause](saved)
    train(opt, [2])
    with pytest.raises(ValueError, match=cause):
        opt.load_state_dict(saved)
    assert_same_bits(train(opt, [3]), train(ours.Adam(weights()), range(4)))


@pytest.mark.parametrize("kind", [ours.AdamW, ours.AdamW8bit])
@pytest.mark.parametrize("option", ["multi_precision", "stochastic_rounding"])
def test_half_precision_runs_keep_their_state_dtypes_and_resume_exactly(kind, option):
    opt = kind(weights(torch.bfloat16), **{option: True})
    resumed = kind(copy.deepcopy(train(opt, range(3))), **{option: True})
    resumed.load_state_dict(through_a_file(opt.state_dict()))
    state = resumed.state_dict()["state"]
    key, dtype = (
        ("exp_avg", torch.float32) if kind is ours.AdamW else ("exp_avg.codes", torch.uint8)
    )
    assert state[0][key].dtype == dtype
    assert_same_bits(state, opt.state_dict()["state"])
    assert_same_bits(train(resumed, range(3, 6)), train(opt, range(3, 6)))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_8_bit_state_means_the_same_in_another_memory_format(layout):
    opt = ours.Adam8bit(weights(memory_format=layout))
    train(opt, range(3))
    decoded = []
    for other in (torch.contiguous_format, torch.channels_last):
        wide = ours.Adam(weights(memory_format=other))
        wide.load_state_dict(through_a_file(opt.state_dict()))
        decoded.append(wide.state_dict()["state"])
    assert_same_bits(*decoded)


class Drift(optimizer.Optimizer):
    hyperparameters = {"keep": optimizer.Number(0.5)}
    accumulators = {"trail": optimizer.Accumulator()}

    def rule(self, p, g, state, hyper):
        trail = hyper.keep * state.trail + g
        return p - hyper.lr * trail, {"trail": trail}


@pytest.mark.parametrize("kind", [ours.NAdam, ours.AdamW8bit, ours.from_rule(Drift)])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda opt: pickle.loads(pickle.dumps(opt))])
def test_a_copy_goes_on_alone_with_the_same_bits(kind, clone):
    opt = kind(weights())
    train(opt, range(3))
    assert_same_bits(train(clone(opt), range(3, 6)), train(opt, range(3, 6)))


def test_an_own_rule_takes_its_hyperparameters_and_the_shared_options():
    opt = ours.from_rule(Drift)(weights(), 0.1, keep=0.8, weight_decay=0.1, maximize=True)
    peer = torch.optim.SGD(weights(), 0.1, momentum=0.8, weight_decay=0.1, maximize=True)
    torch.testing.assert_close(train(opt, range(5)), train(peer, range(5)))


@pytest.mark.parametrize(
    "name", ["Lion", "Lamb", *(name for name in ours.__all__ if name.endswith("bit"))]
)
def test_a_class_that_torch_lacks_gives_the_bits_of_dualopts_own(name):
    torch.manual_seed(0)
    theirs = torch.nn.Parameter(torch.randn(5000))
    own = dualopt.Parameter(theirs.detach().numpy().copy())
    opt = getattr(ours, name)([theirs])
    if hasattr(optimizer, name) and name.endswith("bit"):
        native = getattr(optimizer, name)([own])
    else:
        kind, bits = re.fullmatch(r"(\D+)(\d*).*", name).groups()
        native = getattr(optimizer, kind)(parameters=[own], optim_bits=int(bits or 32))
    for _ in range(4):
        theirs.grad = torch.randn(5000)
        opt.step()
        native.minimize((own * dualopt.to_tensor(theirs.grad.numpy())).sum())
        native.clear_grad()
    assert_same_bits(theirs.detach(), torch.tensor(own.numpy()))
