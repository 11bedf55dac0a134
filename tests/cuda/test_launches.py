"""Launches get the arguments that their PTX declares, and a steady step only queues work."""

from contextlib import nullcontext

import numpy as np
import pytest

import dualopt
from dualopt import nn
from dualopt.kernels.cuda.mirror import CudaMirror
from dualopt.kernels.places import device_at
from tests.bits import assert_same_bits
from tests.cuda.emulator import machine, modules
from tests.cuda.emulator.machine import RefusedError
from tests.dualopt.optimizer.catalog import CASES, every_optimizer
from tests.dualopt.optimizer.runs import SHAPES, everything, parameters, values

pytestmark = pytest.mark.usefixtures("emulated_cupy")


class Training:
    """Clipped steps, each with a new rate and with gradients at new addresses."""

    def __init__(self, case, place="gpu", shapes=SHAPES):
        dualopt.set_device(place)
        self.params = parameters(shapes)
        self.opt = case.make(self.params, grad_clip=nn.ClipGradByGlobalNorm(1.0))
        self.gradients = [list(map(dualopt.to_tensor, values(shapes, seed=k))) for k in range(6)]

    def step(self, *numbers):
        for number in numbers:
            for p, g in zip(self.params, self.gradients[number], strict=True):
                p.grad = g
            self.opt.set_lr(0.1 / (1 + number))
            self.opt.step()
        return self


_FILLED = [shape for shape in SHAPES if 0 not in shape]


def _expected(case):
    return everything(Training(case, "cpu", _FILLED).step(*range(6)).opt)


@every_optimizer
def test_a_steady_step_allocates_nothing_and_never_waits(case):
    training = Training(case).step(0, 1)
    with machine.counting() as counts:
        training.step(2, 3, 4, 5)
    assert set(counts) == {"copies", "launches"}
    assert counts["copies"] == 2 * 4


def test_a_scaled_step_and_the_scales_update_never_wait():
    training = Training(CASES[0], shapes=_FILLED).step(0)
    scaler = dualopt.amp.GradScaler()
    for _ in range(2):  # the first round plans
        with machine.counting() as counts:
            scaler.step(training.opt)
            scaler.update()
    assert counts["launches"] > 0
    assert counts["waits"] == 0


def test_many_tensors_take_no_more_launches_than_one():
    launches = []
    for count in (1, 50):
        training = Training(CASES[0], shapes=[(300,)] * count).step(0)
        with machine.counting() as counts:
            training.step(1)
        launches.append(counts["launches"])
    assert launches[0] == launches[1] > 0


def test_a_step_that_changes_no_address_or_number_copies_nothing():
    training = Training(CASES[0], shapes=_FILLED).step(0)
    with machine.counting() as counts:
        training.step(0)
    assert set(counts) == {"launches"}


def _ahead_of_the_gpu(case, streams=()):
    training = Training(case, shapes=_FILLED).step(0, 1)
    with machine.held(), machine.counting() as counts:
        for number in range(2, 6):
            with streams[number % len(streams)] if streams else nullcontext():
                training.step(number)
    assert counts["waits"] == 0
    return everything(training.opt)


@every_optimizer
def test_the_host_may_run_steps_ahead_of_the_gpu(case):
    assert_same_bits(_ahead_of_the_gpu(case), _expected(case))


@every_optimizer
def test_steps_keep_their_order_when_the_stream_changes(case):
    streams = [machine.Stream(), machine.Stream()]
    assert_same_bits(_ahead_of_the_gpu(case, streams), _expected(case))


def test_reusing_pinned_memory_mid_copy_is_caught(monkeypatch):
    right = CudaMirror._free_staging
    monkeypatch.setattr(
        CudaMirror, "_free_staging", lambda m: m._staging.popleft() if m._staging else right(m)
    )
    with pytest.raises(AssertionError, match="is not"):
        assert_same_bits(_ahead_of_the_gpu(CASES[0]), _expected(CASES[0]))


def test_streams_that_do_not_wait_for_each_other_are_caught(monkeypatch):
    monkeypatch.setattr(machine.Stream, "wait_event", lambda stream, event: None)
    streams = [machine.Stream(), machine.Stream()]
    with pytest.raises(AssertionError, match="is not"):
        assert_same_bits(_ahead_of_the_gpu(CASES[1], streams), _expected(CASES[1]))


def test_a_mirror_outlives_its_pending_copy():
    mirror = device_at("gpu").mirror(np.zeros(3))
    array = mirror.array
    with machine.held(), machine.counting() as counts:
        mirror.host[1] = 5
        mirror.push()
        del mirror
    assert counts["waits"] == 1 and array.get().tolist() == [0, 5, 0]


def _number(change):
    return lambda grid, args: (grid, [change(x) if np.isscalar(x) else x for x in args])


_MISTAKES = {
    "python-int": (_number(int), "expected a NumPy scalar, got int"),
    "narrow-int": (_number(np.int32), "expected .u64, got int32"),
    "float-for-int": (_number(np.float64), "expected .u64, got float64"),
    "missing": (lambda grid, args: (grid, args[:1]), "expected 2 arguments, got 1"),
    "host-table": (lambda grid, args: (grid, (args[0].get(), args[1])), "a device array"),
    "strided-table": (lambda grid, args: (grid, (args[0][::2], args[1])), "ignores strides"),
    "no-grid": (lambda grid, args: ((0,), args), "a grid of 0"),
}


@pytest.mark.parametrize("mistake", _MISTAKES)
def test_a_planted_mistake_in_a_launch_is_refused(mistake, monkeypatch):
    (spoil, message), launch = _MISTAKES[mistake], modules.Function.__call__

    def spoiled(kernel, grid, block, args):
        grid, args = spoil(grid, args)
        launch(kernel, grid, block, args)

    monkeypatch.setattr(modules.Function, "__call__", spoiled)
    with pytest.raises(RefusedError, match=message):
        Training(CASES[0]).step(0)
