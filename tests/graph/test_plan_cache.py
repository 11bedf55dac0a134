"""A plan lasts until one of its own tensors is converted, or its update writes others."""

import gc
import weakref

import pytest

import dualopt as do
from dualopt import jit, nn, static
from dualopt.eager import op
from dualopt.eager.dispatch import apply_write
from dualopt.eager.tensor import Revision
from dualopt.graph import plan


@pytest.fixture
def planned(monkeypatch):
    """A list that grows with each plan that is made."""
    made, optimize = [], plan.optimize
    monkeypatch.setattr(plan, "optimize", lambda *given: made.append(1) or optimize(*given))
    return made


def with_executor(layer):
    with static.program_guard(main := static.Program()):
        y = layer(static.data("x", [1, 2]))
    executor = static.Executor()
    return lambda x: executor.run(main, {"x": x}, [y], return_numpy=False)[0]


def with_backward(layer):
    captured = jit.to_static(lambda x: layer(x))
    return lambda x: (y := captured(x), y.sum().backward())[0]


@pytest.mark.parametrize("prepare", [with_executor, with_backward])
def test_only_a_plans_own_tensors_outdate_it(prepare, planned):
    layer, x = nn.Linear(2, 2), do.ones([1, 2])
    run = prepare(layer)
    run(x)
    first = len(planned)
    nn.Linear(2, 2).to(dtype="float64")
    run(x)
    assert len(planned) == first
    layer.to(dtype="float64").to(dtype="float32")
    layer.bias.set_value([5.0, 6.0])
    assert run(x).tolist() == layer(x).tolist()
    assert len(planned) == 2 * first


def test_an_outdated_plan_lets_go_of_its_arrays_when_another_program_runs():
    layer, executor = nn.Linear(2, 2), static.Executor()
    with static.program_guard(main := static.Program()):
        y = layer.weight * 2
    executor.run(main, fetch_list=[y])
    old = weakref.ref(layer.weight._data)
    layer.to(dtype="float64")
    executor.run(static.Program())
    gc.collect()
    assert old() is None


def test_a_plan_follows_an_update_that_comes_to_write_more(monkeypatch):
    monkeypatch.setattr(op, "OPS", {})
    targets, later, executor = [do.ones([1])], do.ones([1]), static.Executor()
    update = op.Op("update", forward=lambda device, out: None, writes=lambda: targets)
    with static.program_guard(main := static.Program()):
        apply_write(update, [])
    executor.run(main)
    targets.append(later)
    Revision.number += 1
    executor.run(main)
    assert later._memory.written == targets[0]._memory.written > 0
