"""Compact masters, and state in 16 and 4 bits: their bytes, and loading one into another."""

import itertools

import numpy as np
import pytest

import dualopt
from dualopt import optimizer
from tests.bits import assert_same_bits
from tests.dualopt.optimizer.runs import Stepper, everything, parameters, values

SHAPES = [(3, 171), (0,), ()]
MASTERS = [{"multi_precision": True}, {"master_bits": 32}, {"master_bits": 24}]
MIXED = {"moment1": 4, "moment2": 8}


def trained(steps=3, dtype="bfloat16", kind=optimizer.AdamW, **options):
    params = parameters(SHAPES, dtype)
    opt = kind(0.01, parameters=params, min_8bit_size=0, **options)
    for at in range(steps):
        Stepper(opt, params)("eager", values(SHAPES, dtype, at))
    return opt, params


def masters_of(opt):
    return [tensor.numpy() for tensor in opt.master_weights().values()]


def test_a_32_bit_compact_master_follows_a_float32_master_exactly():
    apart, compact = (trained(5, **options)[0] for options in MASTERS[:2])
    assert_same_bits(masters_of(compact), masters_of(apart))
    assert_same_bits(masters_of(apart)[0], everything(apart)["state"]["0"]["master"])
    assert everything(compact)["state"]["0"]["master remainder16"].dtype == np.int16


def test_every_float32_is_kept_whole_and_any_remainder_stays_near_a_written_weight():
    uppers = np.array([0, 1, 0x3F80, 0x3F81, 0x7F7F, 0x8000, 0xBF80, 0xFF7F], np.uint32) << 16
    lowers = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    full = np.append((uppers[:, None] + lowers).view(np.float32), np.float32([np.inf, np.nan]))
    w = dualopt.Parameter(dualopt.zeros(full.shape, "bfloat16"))
    opt = optimizer.SGD(1.0, [w], master_bits=32)
    opt.set_master_weights({"0": full})
    assert_same_bits(masters_of(opt)[0], full)
    for written, low, high in [
        (0.0, 0, 1e-40),
        (1.0, 1 - 2**-9, 1 + 2**-8),
        (np.inf, 3e38, np.inf),
    ]:
        w.set_value(np.full(full.shape, written, dualopt.bfloat16))
        assert low <= masters_of(opt)[0].min() <= masters_of(opt)[0].max() <= high


def test_updates_too_small_for_24_bits_add_up():
    w = dualopt.Parameter(dualopt.ones([4096], "bfloat16"))
    opt = optimizer.SGD(2.0**-20, [w], master_bits=24)
    w.grad = dualopt.full([4096], -1.0, "bfloat16")
    for _ in range(64):
        opt.step()
    assert (masters_of(opt)[0].astype("f8") - 1).mean() == pytest.approx(64 * 2.0**-20, rel=0.03)


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(MASTERS, 2)))
def test_a_master_loads_into_any_other_form_before_its_weights_do(old, new):
    source, weights = trained(**old)
    opt, params = trained(0, **new)
    opt.set_state_dict(source.state_dict())
    for param, weight in zip(params, weights, strict=True):
        param.set_value(weight)
    opt.set_lr(0.0)
    Stepper(opt, params)("eager", values(SHAPES, "bfloat16"))
    rtol = 2.0**-15 if new == MASTERS[2] else 2.0**-23
    np.testing.assert_allclose(masters_of(opt)[0], masters_of(source)[0], rtol=rtol)
    assert sum(name.startswith("master") for name in everything(opt)["state"]["0"]) == 1


@pytest.mark.parametrize("old", MASTERS)
def test_a_master_is_dropped_for_stochastic_rounding_but_not_for_nothing(old):
    source, opt = trained(**old)[0], trained(0, stochastic_rounding=True)[0]
    opt.set_state_dict(saved := source.state_dict())
    assert_same_bits(*(everything(own)["state"]["0"]["moment1"] for own in (opt, source)))
    with pytest.raises(ValueError, match="holds .'master"):
        trained(0)[0].set_state_dict(saved)


def test_full_precision_weights_are_out_of_reach_while_the_average_is_swapped_in():
    opt, _ = trained(master_bits=32, ema_decay=0.5)
    before = masters_of(opt)
    for call in opt.master_weights, lambda: opt.set_master_weights({"2": 0.1}):
        with opt.averaged(), pytest.raises(RuntimeError, match="hold the averaged weights"):
            call()
    assert_same_bits(masters_of(opt), before)


def test_parameters_can_be_given_each_others_values():
    a, b = dualopt.Parameter([1.0]), dualopt.Parameter([2.0])
    optimizer.SGD(0.1, [a, b]).set_master_weights({"0": b, "1": a})
    assert (a.item(), b.item()) == (2.0, 1.0)


def moments(opt):
    wide, _ = trained(0, "float32")
    wide.set_state_dict(opt.state_dict())
    return [everything(wide)["state"]["0"][name].reshape(-1) for name in ("moment1", "moment2")]


def test_four_bits_decode_as_the_format_says():
    opt, _ = trained(dtype="float32", optim_bits=4)
    state, block = everything(opt)["state"]["0"], np.arange(513) // 256
    first, second = (
        np.stack([state[name] & 15, state[name] >> 4], 1).reshape(-1).astype(np.int32)
        for name in ("moment1", "moment2")
    )
    assert first[513] == second[513] == 0
    top, gap = state["moment2.range4"][:, block]
    v = np.where(second[:513], top - (15 - second[:513]) * gap, 0).view(np.float32)
    m = (first[:513] - 8).astype(np.float32) * state["moment1.scale"][0, block] * np.sqrt(v)
    assert_same_bits(moments(opt), [m, v])


@pytest.mark.parametrize(
    ("old", "new"), [(32, 4), (4, MIXED), (MIXED, 16), (16, 8), (8, 4), (4, 4)]
)
def test_any_width_loads_into_any_other_within_its_rounding(old, new):
    source, _ = trained(dtype="float32", optim_bits=old)
    opt, _ = trained(0, "float32", optim_bits=new)
    opt.set_state_dict(source.state_dict())
    most = {"4": 0.25, str(MIXED): 0.12, "8": 0.05, "16": 2.0**-8}[str(new)] * (old != new)
    for found, wanted in zip(moments(opt), moments(source), strict=True):
        assert np.linalg.norm(found - wanted) <= most * np.linalg.norm(wanted)


def test_a_float64_second_moment_below_the_range_of_16_bits_does_not_vanish():
    w = dualopt.Parameter(np.zeros(3))
    opt = optimizer.Adam(1.0, epsilon=1e-100, parameters=[w], optim_bits=16, min_8bit_size=0)
    for g in 1e-30, 0.0:
        w.grad = dualopt.to_tensor(np.full(3, g))
        opt.step()
    assert (abs(w.numpy()) < 2).all()  # each of Adam's two steps is at most the rate


@pytest.mark.not_emulated
@pytest.mark.parametrize("bits", [4, 16])
@pytest.mark.parametrize("declared", [{}, {"nonnegative": True}, {"relative_to": "v"}], ids=str)
def test_rounding_has_no_bias_in_the_value(bits, declared):
    class Keeps(optimizer.Optimizer):
        accumulators = {
            "x": optimizer.Accumulator(**declared),
            "v": optimizer.Accumulator(nonnegative=True),
        }

        def rule(self, p, g, state, hyper):
            return state.x, {"x": g, "v": 0.01 + g * g}

    block = np.geomspace(1e-3, 1, 256, dtype=np.float32)
    block *= 1 if "nonnegative" in declared else np.resize(np.float32([1, -1]), 256)
    w = dualopt.Parameter(np.zeros((4096, 256), np.float32))
    opt, w.grad = Keeps(1.0, [w], optim_bits=bits), dualopt.to_tensor(np.tile(block, (4096, 1)))
    opt.step()
    opt.step()
    read = w.numpy().astype("f8")
    assert (abs(read.mean(0) - block) <= 5 * read.std(0) / 64 + 1e-4 * abs(block)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optim_bits": 2}, r"one of \[4, 8, 16, 32\]"),
        ({"optim_bits": {"exp_avg": 4}}, "'exp_avg', but AdEMAMix's accumulators are"),
        ({"optim_bits": {"slow_moment": 8}}, "needs it in full precision"),
        ({"master_bits": 16}, r"one of \[24, 32\]"),
        ({"master_bits": 24, "stochastic_rounding": True}, "combined with master_bits"),
        ({"master_bits": 24, "dtype": "float16"}, "is for bfloat16, but '0' is float16"),
    ],
)
def test_a_format_that_cannot_be_had_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        trained(1, kind=optimizer.AdEMAMix, **options)


def test_full_precision_weights_are_checked_before_any_is_set():
    opt, params = trained(0, master_bits=24)
    with pytest.raises(ValueError, match=r"'2' has the shape \[\], but its new values have \[2\]"):
        opt.set_master_weights({"0": np.ones(SHAPES[0]), "2": [1.0, 2.0]})
    assert_same_bits(params[0].numpy(), values(SHAPES, "bfloat16", 1000)[0])
    with pytest.raises(ValueError, match="no master weights, so the values would be rounded"):
        trained(0, stochastic_rounding=True)[0].set_master_weights({"2": 1.0})
