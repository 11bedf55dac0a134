"""Loss scaling: the skip, the scale's changes, and `unscale_`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dualopt
from dualopt import amp, nn, optimizer, static
from tests.bits import assert_same_bits
from tests.dualopt.optimizer.catalog import both_modes, every_optimizer
from tests.dualopt.optimizer.runs import Stepper, everything, parameters, values


@both_modes
@every_optimizer
def test_overflowing_steps_are_skipped_whole_and_the_rest_are_as_without_a_scaler(case, mode):
    scaler, clip = amp.GradScaler(incr_every_n_steps=1), nn.ClipGradByGlobalNorm(1.0)
    scaled, plain = (
        Stepper(case.make(params := parameters(), grad_clip=clip), params, s)
        for s in (scaler, None)
    )
    for at, bad in enumerate([None, np.inf, None, np.nan, None]):
        gradients = values(seed=at)
        if bad is None:
            plain(mode, gradients)
        else:
            gradients[3][-1] = bad
        scaled(mode, gradients)
        assert scaler.last_step_skipped() == (bad is not None)
        assert_same_bits(everything(scaled.opt), everything(plain.opt))


@both_modes
@pytest.mark.parametrize(
    ("dynamic", "expected"), [(True, [4, 12, 12, 12, 12, 3, 3, 1]), (False, [4] * 8)]
)
def test_the_scale_follows_runs_of_finite_and_of_overflowing_steps(mode, dynamic, expected):
    w, scaler = dualopt.Parameter([0.0]), amp.GradScaler(True, 4.0, 3.0, 0.25, 2, 2, dynamic)
    step, scales = Stepper(optimizer.SGD(1.0, [w]), [w], scaler), []
    for g in [1, 1, np.inf, 1, np.inf, np.inf, np.inf, np.inf]:
        step(mode, [np.float32([g])])
        scales.append(scaler.get_scale())
    assert (scales, w.item()) == (expected, -3)


@both_modes
@pytest.mark.parametrize(("g", "moved"), [(3.0, -1), (np.inf, 0)])
def test_unscale_rewrites_gradients_once_and_remembers_an_overflow(mode, g, moved):
    w, scaler, main = dualopt.Parameter([0.0]), amp.GradScaler(), static.Program()
    opt = optimizer.SGD(1.0, [w])

    def train():
        scaler.scale((w * g).sum()).backward()
        scaler.unscale_(opt)
        with pytest.raises(RuntimeError, match="already"):
            scaler.unscale_(opt)
        seen = w.grad.clone()
        w.grad.clip_(-1, 1)
        scaler.step(opt)
        scaler.update()
        return seen

    if mode == "eager":
        seen = train()
    else:
        with static.program_guard(main):
            recorded = train()
        (seen,) = static.Executor().run(main, fetch_list=[recorded])
    assert (seen.item(), w.item(), scaler.get_scale()) == (g, moved, 2**16 if moved else 2**15)


def test_a_step_leaves_the_scaled_gradient_and_each_optimizer_skips_by_itself():
    a, b, scaler = dualopt.Parameter([0.0]), dualopt.Parameter([0.0]), amp.GradScaler()
    scaler.scale((a * np.inf + b).sum()).backward()
    for p in (a, b):
        scaler.step(optimizer.SGD(1.0, [p]))
    scaler.update()
    assert (a.item(), b.item(), b.grad.item(), scaler.get_scale()) == (0, -1, 2**16, 2**15)


def test_a_disabled_scaler_passes_everything_through():
    w, scaler = dualopt.Parameter([0.0]), amp.GradScaler(enable=False)
    Stepper(optimizer.SGD(1.0, [w]), [w], scaler)("eager", [np.float32([np.inf])])
    assert (w.item(), scaler.get_scale()) == (-np.inf, 1)


def test_a_scaler_loads_its_state_whole_or_not_at_all():
    scaler, state = amp.GradScaler(), amp.GradScaler(init_loss_scaling=4).state_dict()
    with pytest.raises(ValueError, match="incr_count"):
        scaler.load_state_dict(state | {"incr_count": -1})
    assert scaler.get_scale() == 2**16
    scaler.load_state_dict(state | {"incr_count": 7})
    assert scaler.state_dict() == state | {"incr_count": 7}


@pytest.mark.parametrize(("accumulate_steps", "expected"), [(1, 0.0), (2, 0.5)])
def test_the_step_after_one_that_the_user_skipped_is_taken(accumulate_steps, expected):
    w, scaler = dualopt.Parameter([1.0]), amp.GradScaler(init_loss_scaling=4.0)
    opt = optimizer.SGD(0.25, [w], accumulate_steps=accumulate_steps)
    for slope in (1.0, np.inf, 3.0):
        scaler.scale((w * slope).sum()).backward()
        if slope != 3.0:  # the last step does without unscale_
            scaler.unscale_(opt)
        if w.grad.isfinite().all():
            scaler.step(opt)
        scaler.update()
        opt.clear_grad()
    assert (w.item(), scaler.get_scale(), scaler.last_step_skipped()) == (expected, 2.0, False)


def test_a_step_that_a_subclass_overrides_is_still_unscaled():
    class Counting(optimizer.SGD):
        steps = 0

        def step(self):
            self.steps += 1
            super().step()

    w, scaler = dualopt.Parameter([1.0]), amp.GradScaler()
    scaler.scale(w.sum()).backward()
    scaler.step(opt := Counting(0.25, [w]))
    assert (w.item(), opt.steps) == (0.75, 1)


def test_a_word_is_not_a_flag():
    with pytest.raises(TypeError, match="enable must be True or False"):
        amp.GradScaler("False")


def test_an_overflow_in_unscale_drops_one_accumulation_of_the_optimizers_own_steps():
    w, scaler = dualopt.Parameter([1.0]), amp.GradScaler()
    opt = optimizer.SGD(0.25, [w], accumulate_steps=2)
    for slope in (1.0, np.inf):
        scaler.scale((w * slope).sum()).backward()
        scaler.unscale_(opt)
        opt.step()
        scaler.update()
        opt.clear_grad()
    assert w.item() == 1.0
    w.sum().backward()
    opt.step()
    opt.step()
    assert w.item() == 0.75


def test_a_step_that_an_optimizer_hands_to_a_worker_thread_is_still_unscaled():
    class InWorker(optimizer.SGD):
        def step(self):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(super().step).result()

    w, scaler = dualopt.Parameter([1.0]), amp.GradScaler()
    scaler.scale(w.sum()).backward()
    scaler.step(InWorker(0.25, [w]))
    assert w.item() == 0.75
