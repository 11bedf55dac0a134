"""Each optimizer beside Paddle's eager mode, and three beside PyTorch, for 20 steps."""

import inspect

import paddle
import pytest
import torch
from numpy.testing import assert_allclose

import dualopt
from tests.dualopt.optimizer.catalog import CASES, RATE
from tests.dualopt.optimizer.runs import values

SHAPES = [(7, 5), (300,), (2, 3)]
AROUND = {
    "plain": lambda lib: {},
    "value": lambda lib: {"grad_clip": lib.nn.ClipGradByValue(0.5)},
    "norm": lambda lib: {"grad_clip": lib.nn.ClipGradByNorm(4.0)},
    "global": lambda lib: {"grad_clip": lib.nn.ClipGradByGlobalNorm(4.0)},
    "l2": lambda lib: {"weight_decay": 0.125},
    "l1": lambda lib: {"weight_decay": lib.regularizer.L1Decay(0.125)},
}


BY_ID = {case.id: case for case in CASES}


def _train(lib, case, around, own_rate=0.5):
    own = [{}, {"learning_rate": own_rate}, {"need_clip": False}]
    params = [
        lib.create_parameter(
            list(start.shape),
            "float32",
            attr=lib.ParamAttr(initializer=lib.nn.initializer.Assign(start), **attributes),
        )
        for start, attributes in zip(values(SHAPES, seed=99), own, strict=True)
    ]
    kind = getattr(lib.optimizer, case.kind.__name__)
    opt = kind(learning_rate=RATE, parameters=params, **case.arguments, **AROUND[around](lib))
    for at in range(20):
        pairs = zip(params, values(SHAPES, seed=at), strict=True)
        sum((p * lib.to_tensor(g)).sum() for p, g in pairs).backward()
        opt.step()
        opt.clear_grad()
    return [p.numpy() for p in params]


def _paddle_takes_regularizer(case):
    # Paddle's Rprop and Lamb have no such argument.
    signature = inspect.signature(getattr(paddle.optimizer, case.kind.__name__))
    return case.takes_regularizer and "weight_decay" in signature.parameters


def _assert_close(ours, theirs):
    for mine, other in zip(ours, theirs, strict=True):
        assert_allclose(mine, other, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("case", "around"),
    [
        pytest.param(case, around, id=f"{case.id}-{around}")
        for case in CASES
        for around in AROUND
        if case.like_paddle and (around not in ("l1", "l2") or _paddle_takes_regularizer(case))
    ],
)
def test_twenty_steps_match_paddle(case, around):
    # Paddle's Rprop starts every step size at the optimizer's rate, whatever the ParamAttr says.
    own_rate = 1.0 if case.id == "Rprop" else 0.5
    _assert_close(*(_train(lib, case, around, own_rate) for lib in (dualopt, paddle)))


def test_paddles_rprop_ignores_a_parameters_own_rate():
    _assert_close(*(_train(paddle, BY_ID["Rprop"], "plain", own_rate) for own_rate in (0.5, 1.0)))


def _torch_arguments(arguments):
    renamed = {"epsilon": "eps", "learning_rate_range": "step_sizes"}
    given = {renamed.get(name, name): value for name, value in arguments.items()}
    if "beta1" in given:
        given["betas"] = given.pop("beta1"), given.pop("beta2")
    return given


@pytest.mark.parametrize(
    ("name", "around"),
    [("NAdam", "plain"), ("NAdam", "l2"), ("RAdam", "plain"), ("RAdam", "l2"), ("Rprop", "plain")],
)
def test_twenty_steps_match_torch(name, around):
    case, params = BY_ID[name], [torch.tensor(start) for start in values(SHAPES, seed=99)]
    groups = [{"params": params[::2]}, {"params": params[1:2], "lr": RATE * 0.5}]
    arguments = _torch_arguments(case.arguments) | AROUND[around](torch)
    opt = getattr(torch.optim, name)(groups, RATE, **arguments)
    for at in range(20):
        for p, g in zip(params, values(SHAPES, seed=at), strict=True):
            p.grad = torch.tensor(g)
        opt.step()
    _assert_close(_train(dualopt, case, around), [p.numpy() for p in params])
