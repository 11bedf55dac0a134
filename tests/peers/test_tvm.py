"""The functions of SGD and MomentumSGD beside TVM Relax's: parameters and state, for 20 steps."""

import pytest
import tvm
from numpy.testing import assert_allclose
from tvm import relax
from tvm.relax.training import optimizer as tvm_optimizer

import dualopt
from dualopt import optimizer, static
from tests.dualopt.optimizer.catalog import RATE
from tests.dualopt.optimizer.runs import values

SHAPES = [(7, 5), (300,)]


def _train(function, state, tensor):
    params = [tensor(start) for start in values(SHAPES, seed=99)]
    for at in range(20):
        params, state = function(params, [tensor(g) for g in values(SHAPES, seed=at)], state)
    return [result.numpy() for result in (*params, *state)]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("SGD", {}),
        ("SGD", {"weight_decay": 0.125}),
        ("MomentumSGD", {"momentum": 0.875}),
        ("MomentumSGD", {"momentum": 0.75, "dampening": 0.25, "weight_decay": 0.125}),
        ("MomentumSGD", {"momentum": 0.75, "dampening": 0.25, "nesterov": True}),
        ("MomentumSGD", {"momentum": 0.5, "weight_decay": 0.125, "nesterov": True}),
    ],
)
def test_twenty_calls_match_tvm(name, arguments):
    opt = getattr(optimizer, name)(RATE, **arguments).init([static.InputSpec(s) for s in SHAPES])
    ours = _train(opt.get_function(), opt.state, dualopt.to_tensor)

    variables = [relax.Var(f"p{at}", relax.TensorType(s, "float32")) for at, s in enumerate(SHAPES)]
    peer = getattr(tvm_optimizer, name)(RATE, **arguments).init(variables)
    module = tvm.IRModule({"main": peer.get_function().with_attr("global_symbol", "main")})
    machine = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    theirs = _train(machine["main"], peer.state, tvm.runtime.tensor)

    for mine, other in zip(ours, theirs, strict=True):
        assert_allclose(mine, other, rtol=0, atol=2e-5, strict=True)
