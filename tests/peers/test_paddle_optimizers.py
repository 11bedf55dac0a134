"""Each optimizer beside Paddle's eager mode, for 20 steps."""

import paddle
import pytest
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


def _train(lib, case, around):
    own = [{}, {"learning_rate": 0.5}, {"need_clip": False}]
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


@pytest.mark.parametrize(
    ("case", "around"),
    [
        pytest.param(case, around, id=f"{case.id}-{around}")
        for case in CASES
        for around in AROUND
        if case.like_paddle and (case.takes_regularizer or around not in ("l1", "l2"))
    ],
)
def test_twenty_steps_match_paddle(case, around):
    for ours, theirs in zip(
        _train(dualopt, case, around), _train(paddle, case, around), strict=True
    ):
        assert_allclose(ours, theirs, rtol=0, atol=2e-5)
