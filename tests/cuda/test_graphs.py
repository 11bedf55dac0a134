"""A steady captured step is one graph launch, and the checks of that can fail."""

import gc

import numpy as np
import pytest

import dualopt as do
from dualopt import jit, optimizer, static
from dualopt.graph.recent import KEPT
from dualopt.kernels.calls import Joinable
from dualopt.kernels.cuda import mirror, paths
from dualopt.kernels.places import device_at
from dualopt.optimizer.step.op import _BoundUpdate
from tests.bits import assert_same_bits
from tests.cuda.emulator import machine
from tests.dualopt.nn.test_models import Cnn, Transformer, training_step
from tests.graph.test_segments import CHANGES, STEADY, Run, changed


@pytest.fixture(autouse=True)
def _on_the_gpu(emulated_cupy):
    do.set_device("gpu:1")


@pytest.mark.parametrize("kind", [Transformer, Cnn])
def test_a_steady_step_is_one_graph_launch_that_allocates_nothing_and_never_waits(kind):
    _, opt, step = training_step(kind, half=True)
    rng = np.random.default_rng(0)
    batch = [do.to_tensor(x) for x in (kind.batch(rng, 4), rng.integers(5, size=4))]
    captured = jit.to_static(lambda x, y: step(x, y) and None)  # a result would be a new tensor
    for at in range(STEADY):
        opt.set_lr(0.1 / (1 + at))
        with machine.counting() as counts:
            captured(*batch)
    assert counts.pop("graphs") == 1
    assert set(counts) <= {"copies"}  # of the feeds, the rate and the keys of dropout


def test_the_executor_makes_one_graph_too():
    w, main, executor = do.Parameter([1.0, 2.0]), static.Program(), static.Executor()
    with static.program_guard(main):
        optimizer.Adam(0.1, parameters=[w]).minimize((w * static.data("x", [2])).sum())
    feed = {"x": do.ones([2])}
    for _ in range(STEADY):
        with machine.counting() as counts:
            executor.run(main, feed)
    assert counts.pop("graphs") == 1 and set(counts) <= {"copies"}
    assert executor.profile(main, feed).replay == "1 CUDA graph"


def test_a_scheduler_between_two_updates_parts_two_graphs():
    w, schedule = do.Parameter([1.0]), optimizer.lr.StepDecay(0.1, 1)
    opt = optimizer.SGD(schedule, [w])

    @jit.to_static
    def step():
        for _ in range(2):
            opt.minimize(w * w)
            opt.clear_grad()
            schedule.step()

    for _ in range(STEADY):
        step()
    assert step.profile().replay == "2 CUDA graphs and 2 separate calls (on_host)"


def test_the_plain_path_captures_nothing_and_leaves_the_same_bits(monkeypatch):
    expected = changed(jit.to_static, CHANGES["rate"]).left()
    monkeypatch.setenv(paths.SWITCH, "1")
    with machine.counting() as counts:
        run = changed(jit.to_static, CHANGES["rate"])
    assert_same_bits(run.left(), expected)
    assert "graphs" not in counts and "graph" not in run.step.profile(*run.batch()).replay


def living_graphs():
    gc.collect()
    return len(machine.Graph.living)


def test_graphs_are_bounded_and_go_with_their_plans():
    before = living_graphs()
    doubled = jit.to_static(lambda x: x + x, [static.InputSpec([None])])
    for size in range(KEPT + 8, 0, -1):
        for _ in range(2):
            doubled(do.ones([size]))
    assert living_graphs() - before == KEPT
    del doubled
    assert living_graphs() == before


def test_a_capture_refuses_a_call_that_allocates_or_waits():
    device = device_at(None)
    array = device.zeros((3,), do.float32)
    for call in (array.copy, array.get, device.wait):
        with device.active(), pytest.raises(machine.RefusedError, match="capture"):
            device.join([Joinable(call)])


def freeze_the_keys(monkeypatch):
    push = mirror.CudaMirror.push

    def stale(self):  # the keys' is the only mirror of one word
        if self.host.size > 1 or not machine.Graph.living:
            push(self)

    monkeypatch.setattr(mirror.CudaMirror, "push", stale)


def keep_the_first_launches(monkeypatch):
    prepare = _BoundUpdate.prepare

    def stale(self):
        if isinstance(launches := prepare(self), Joinable):
            vars(self).setdefault("first", (launches, self._engine._plan))
        return vars(self).get("first", [launches])[0]

    monkeypatch.setattr(_BoundUpdate, "prepare", stale)


@pytest.mark.parametrize(
    ("plant", "change"), [(freeze_the_keys, "seed"), (keep_the_first_launches, "loaded state")]
)
def test_a_frozen_seed_and_a_stale_address_are_caught(plant, change, monkeypatch):
    expected = changed(lambda step: step, CHANGES[change]).left()
    assert living_graphs() == 0
    plant(monkeypatch)
    with pytest.raises(AssertionError):
        assert_same_bits(changed(jit.to_static, CHANGES[change]).left(), expected)


def test_a_graph_runs_on_the_current_stream(emulated_cupy):
    run = Run(jit.to_static)
    run.train()
    batch = run.batch()
    with emulated_cupy.cuda.Stream() as stream, machine.held():
        queued, submit = [], stream.submit
        stream.submit = lambda work, kind=None: (queued.append(kind), submit(work, kind))
        run.step(*batch)
    assert queued.count("graphs") == 1
