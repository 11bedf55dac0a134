"""What any rule gets around its update: the average, the cautious forms and the global norm."""

import math

import numpy as np
import pytest

import dualopt
from dualopt import nn, optimizer, static
from tests.bits import assert_same_bits
from tests.dualopt.optimizer.catalog import both_modes
from tests.dualopt.optimizer.runs import Stepper, everything, parameters, values

SHAPES = [(3, 100), (), (0, 2)]


@both_modes
def test_the_average_follows_the_masters_and_its_block_restores_every_bit(mode):
    def trained(looks):
        params = parameters(SHAPES, "bfloat16")
        opt = optimizer.AdamW(0.01, parameters=params, multi_precision=True, ema_decay=0.75)
        step, average = Stepper(opt, params), None
        for at in range(4):
            step(mode, values(SHAPES, "bfloat16", at))
            master = everything(opt)["state"]["0"]["master"]
            average = master if average is None else average + np.float32(0.25) * (master - average)
            if looks:
                with opt.averaged():
                    assert_same_bits(params[0].numpy(), average.astype(dualopt.bfloat16))
                    with pytest.raises(RuntimeError, match=r"leave `with opt.averaged\(\)`"):
                        step(mode, values(SHAPES, "bfloat16", at))
                opt.clear_grad()
        return everything(opt)

    assert_same_bits(trained(looks=True), trained(looks=False))


class Lookahead(optimizer.Optimizer):
    hyperparameters = {"ema_decay": optimizer.Number(2.0), "cautious": optimizer.Number(3.0)}
    accumulators = {"z": optimizer.Accumulator(initial="parameter")}

    def rule(self, p, g, state, hyper):
        return p - hyper.cautious * g, {"z": state.z + g}

    def evaluation_weights(self, p, state, hyper):
        return hyper.ema_decay * state.z + hyper.step


def test_a_rule_gives_its_own_weights_and_keeps_its_own_names():
    used, frozen, idle = params = [dualopt.Parameter([1.0]) for _ in range(3)]
    opt = Lookahead(1.0, params)
    opt.minimize((used - frozen).sum())
    frozen.stop_gradient = True
    with pytest.raises(ZeroDivisionError), opt.averaged():
        assert (used.item(), frozen.item(), idle.item()) == (5, 1, 1)
        raise ZeroDivisionError
    assert [p.item() for p in params] == [-2, 4, 1]
    with pytest.raises(RuntimeError, match="Pass ema_decay="):
        optimizer.SGD(1.0, params).averaged().__enter__()


def test_state_starts_as_the_weights_of_the_first_update_and_not_of_a_skipped_one():
    w = dualopt.Parameter([1.0])
    step = Stepper(opt := Lookahead(1.0, [w]), [w], dualopt.amp.GradScaler())
    step("eager", [np.float32([np.inf])])
    w.set_value([5.0])
    step("eager", [np.float32([1.0])])
    assert opt.state_dict()["state"]["0"]["z"].item() == 6


@pytest.mark.parametrize(("update", "decay"), [(True, False), (False, True), (True, True)])
def test_the_cautious_forms_follow_their_formulas(update, decay):
    params, p, m, v = parameters([(700,)], "float64"), values([(700,)], "float64", 1000)[0], 0, 0
    options = {"cautious": update, "cautious_decay": decay, "weight_decay": 0.5}
    step = Stepper(optimizer.AdamW(0.125, parameters=params, **options), params)
    for t, mode in enumerate(["eager", "static", "eager", "static"], 1):
        step(mode, [g := values([(700,)], "float64", t)[0]])
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        u = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        decayed = 0.5 * p * (u * p >= 0 if decay else 1)
        p = p - 0.125 * (decayed + (u * (u * g > 0) / np.mean(u * g > 0) if update else u))
    np.testing.assert_allclose(params[0].numpy(), p, rtol=0, atol=1e-13)


@pytest.mark.parametrize("clip", [nn.ClipGradByGlobalNorm(math.inf), nn.ClipGradByNorm(1.0)])
def test_the_global_norm_is_read_in_its_turn_in_both_modes(clip):
    a, b = dualopt.Parameter([1.0]), dualopt.Parameter([1.0])
    opt, main = optimizer.SGD(1.0, [a, b], grad_clip=clip), static.Program()
    with static.program_guard(main):
        opt.minimize((static.data("x", [1]) * (3 * a + 4 * b)).sum())
        norm = opt.grad_norm()
    run = static.Executor().run
    assert [run(main, {"x": [x]}, [norm])[0] for x in (1.0, 2.0, 3.0, 4.0)] == [5, 10, 15, 20]
    assert (opt.grad_norm().item(), opt.grad_norm().place) == (20, a.place)
    assert a.item() == (-29 if clip.clip_norm == math.inf else -3)


def test_the_global_norm_is_the_last_updates_and_never_a_guess():
    w = dualopt.Parameter([1.0, 1.0])
    opt = optimizer.SGD(1.0, [w], grad_clip=nn.ClipGradByGlobalNorm(1.0), accumulate_steps=2)
    step, seen = Stepper(opt, [w]), []
    for g in ([6, 0], [0, 8], [1, 1]):
        step("eager", [np.float32(g)])
        seen.append(opt.grad_norm().item())
    np.testing.assert_equal(seen, [math.nan, 5, 5])
    (plain := optimizer.SGD(1.0, [w])).minimize(w.sum())
    with pytest.raises(RuntimeError, match="did not measure all gradients"):
        plain.grad_norm()
