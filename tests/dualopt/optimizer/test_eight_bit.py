"""8-bit state in optimizers: its size, its faults, its checkpoints and its presets."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dualopt
from dualopt import optimizer
from dualopt.optimizer import Accumulator, Choice
from tests.bits import assert_same_bits
from tests.dualopt.optimizer.catalog import CASES, both_modes, every_optimizer
from tests.dualopt.optimizer.runs import Stepper, everything, parameters, values
from tests.kernels.test_eight_bit import decode

SHAPES = [(3, 301), (), (0, 3)]
EIGHT = {"optim_bits": 8, "min_8bit_size": 0}
ASGD = next(case for case in CASES if case.kind is optimizer.ASGD)


def train(opt, seeds, mode="eager"):
    """Take a step for each seed, and return the first parameter's state."""
    params = [p for group in opt.param_groups for p in group["params"]]
    step = Stepper(opt, params)
    for seed in seeds:
        step(mode, values([tuple(p.shape) for p in params], params[0].dtype.name, seed))
    return everything(opt)["state"]["0"]


def decoded(opt, name):
    state, declared = everything(opt)["state"]["0"], opt.accumulators[name]
    codes, ranges, signed = state[name], state[name + ".range"], not declared.nonnegative
    if declared.history:
        return np.stack([decode(*row, signed) for row in zip(codes, ranges, strict=True)])
    return decode(codes, ranges, signed)


def through_a_file(opt, folder):
    dualopt.save(opt.state_dict(), folder / "opt.safetensors")
    return dualopt.load(folder / "opt.safetensors")


@pytest.mark.parametrize("count", [4096, 4097, 100_000])
@pytest.mark.parametrize(("kind", "held"), [(optimizer.Adagrad8bit, 1), (optimizer.Adam8bit, 2)])
def test_state_takes_at_most_1_05_bytes_per_value(kind, held, count):
    state = train(kind(parameters([(count,)])), [0])
    assert sum(array.nbytes for array in state.values()) <= 1.05 * held * count


def test_the_size_threshold_and_a_groups_overrides_choose_the_bits():
    p = parameters([(4095,), (4096,), (4096,), (10,)])
    groups = [
        {"params": p[:2]},
        {"params": p[2], "optim_bits": 32},
        {"params": p[3], "min_8bit_size": 10},
    ]
    opt = optimizer.Adam8bit(groups)
    train(opt, [0])
    dtypes = [state["moment1"].dtype.name for state in everything(opt)["state"].values()]
    assert dtypes == ["float32", "uint8", "float32", "uint8"]


@pytest.mark.parametrize("outlier", [0.0, 1e6, 1e12])
@pytest.mark.parametrize("kind", [optimizer.Adagrad8bit, optimizer.Adam8bit])
def test_a_zero_block_rests_and_an_outlier_blows_up_no_neighbour(kind, outlier):
    p = dualopt.Parameter(np.zeros(4096, np.float32))
    step = Stepper(kind([p], 1.0), [p])
    for at in range(20):
        g, before = values([(4096,)], seed=at)[0], p.numpy().copy()
        g[:256], g[300] = 0, outlier
        step("eager", [g])
        assert abs(p.numpy() - before).max() < 1.5  # either rule moves by about the rate at most
    assert not p.numpy()[:256].any()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_second_moment_never_vanishes_under_its_first(dtype):
    (p,) = parameters([(4096,)], dtype)
    opt = optimizer.Adam8bit([p])
    sizes = np.random.default_rng(0).permutation(np.logspace(-15, 15, 4096)).astype(dtype)
    for g in [sizes, *[0 * sizes] * 20]:
        Stepper(opt, [p])("eager", [g])
        assert (decoded(opt, "moment2") > 0).all()


@every_optimizer
def test_a_first_step_with_decay_has_the_bits_of_32_bit_state(case):
    results = []
    for options in ({}, EIGHT):
        (p,) = parameters([(300,)])
        decay = {"weight_decay": 0.25} if case.takes_regularizer else {}
        # Gradients of one size are stored exactly, which ASGD's first step needs.
        p.set_value(np.full(300, 2, np.float32))
        Stepper(case.make([p], **decay, **options), [p])("eager", [np.ones(300, np.float32)])
        results.append(p.numpy())
    assert_same_bits(*results)
    assert (results[0] < 2).all() or case.kind is optimizer.SOAP  # its first step only looks


@both_modes
def test_asgds_sum_stays_that_of_its_stored_history(mode):
    opt = ASGD.make(parameters(SHAPES), **EIGHT)
    state = train(opt, range(200), mode)
    assert (state["d"].dtype, state["y"].dtype) == (np.float32, np.uint8)
    assert_allclose(state["d"], decoded(opt, "y").sum(0), rtol=0, atol=2e-5)


def test_asgds_sum_follows_a_history_that_loading_rounds():
    wide, narrow = (ASGD.make(parameters(SHAPES), **options) for options in ({}, EIGHT))
    train(wide, range(4))
    narrow.set_state_dict(wide.state_dict())
    assert_allclose(train(narrow, range(5))["d"], decoded(narrow, "y").sum(0), rtol=0, atol=2e-5)


@pytest.mark.parametrize("centered", [False, True])
def test_a_steady_gradient_blows_up_no_step_of_rmsprop(centered):
    ends = []
    for bits in (32, 8):
        p = dualopt.Parameter(np.zeros(4096, np.float32))
        opt = optimizer.RMSProp(1.0, centered=centered, parameters=[p], optim_bits=bits)
        sizes = np.exp(values([(4096,)], seed=1000)[0])
        for at in range(200):
            Stepper(opt, [p])("eager", [sizes * (10 + values([(4096,)], seed=at)[0])])
        ends.append(p.numpy())
    assert (train(opt, [])["mean_square"].dtype == np.uint8) != centered
    assert_allclose(ends[1], ends[0], rtol=0.1)


def test_a_users_rule_gets_8_bits_and_its_slow_sum_keeps_growing():
    class Counting(optimizer.Optimizer):
        accumulators = {"total": Accumulator(initial=1.0, nonnegative=True)}

        def rule(self, p, g, state, hyper):
            return state.total + g, {"total": state.total + g}

    (p,) = parameters([(4096,)])
    opt, g = Counting(1.0, [p], optim_bits=8), np.full(4096, 0.002, np.float32)
    g[::256], g[1::256] = 100, 0  # these hold the ends of each block far apart
    step = Stepper(opt, [p])
    for _ in range(500):
        step("eager", [g])
    assert decoded(opt, "total").reshape(-1, 256)[:, 2:].mean() == pytest.approx(2, rel=0.02)


def test_a_master_follows_the_float32_run():
    (half,) = parameters([(4096,)], "bfloat16")
    full = dualopt.Parameter(half.numpy().astype(np.float32))
    mastered, plain = optimizer.AdamW8bit([half], multi_precision=True), optimizer.AdamW8bit([full])
    for at in range(5):
        (g,) = values([(4096,)], "bfloat16", at)
        Stepper(mastered, [half])("eager", [g])
        Stepper(plain, [full])("eager", [g.astype(np.float32)])
    assert_same_bits(everything(mastered)["state"]["0"]["master"], full.numpy())


@pytest.mark.parametrize("rounding", ["multi_precision", "stochastic_rounding"])
@pytest.mark.parametrize("kind", [optimizer.AdamW, optimizer.ASGD])
def test_a_checkpoint_keeps_8_bits_and_resumes_bit_for_bit(kind, rounding, tmp_path):
    options = EIGHT | {rounding: True, "percentile_clipping": 50}
    params = parameters(SHAPES, "bfloat16")
    first = kind(0.01, parameters=params, **options)
    train(first, range(4))
    dualopt.seed(99)
    second = kind(0.01, parameters=[dualopt.Parameter(p.numpy().copy()) for p in params], **options)
    saved = through_a_file(first, tmp_path)
    assert any(t.dtype == np.uint8 for t in saved["state"]["0"].values())
    second.set_state_dict(saved)
    train(first, range(4, 8))
    train(second, range(4, 8), "static")
    assert_same_bits(everything(second), everything(first))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "case", [c for c in CASES if c.id in ("ASGD", "Adam-amsgrad")], ids=["y", "m"]
)
def test_state_loads_from_8_bits_into_32_and_back(case, dtype, tmp_path):
    narrow, wide = (case.make(parameters(SHAPES, dtype), **options) for options in (EIGHT, {}))
    names = [name for name, array in train(narrow, range(4)).items() if array.dtype == np.uint8]
    assert names
    wide.set_state_dict(through_a_file(narrow, tmp_path))
    for name in names:
        assert_same_bits(train(wide, [])[name], decoded(narrow, name).astype(dtype))
    exact = train(wide, range(4))
    narrow.set_state_dict(through_a_file(wide, tmp_path))
    for name in names:  # half of the widest gap is 12/126 of an octave, or under 10%
        assert_allclose(decoded(narrow, name), exact[name], rtol=0.1)
    assert train(narrow, [0])["step"] == 9


@pytest.mark.parametrize(
    ("preset", "plain", "options"),
    [
        (optimizer.Adagrad32bit, optimizer.Adagrad, {"epsilon": 1e-10}),
        (optimizer.Adagrad8bit, optimizer.Adagrad, {"epsilon": 1e-10, "optim_bits": 8}),
        (optimizer.Adam8bit, optimizer.Adam, {"optim_bits": 8}),
        (optimizer.AdamW8bit, optimizer.AdamW, {"optim_bits": 8}),
    ],
)
def test_a_preset_is_its_plain_class_and_loads_into_it(preset, plain, options):
    ours = preset(parameters([(4096,)]), 0.1)
    same, fresh = (plain(0.1, parameters=parameters([(4096,)]), **options) for _ in range(2))
    assert_same_bits(train(ours, range(3)), train(same, range(3)))
    assert_same_bits(everything(ours), everything(same))
    fresh.set_state_dict(ours.state_dict())
    assert_same_bits(train(fresh, []), train(ours, []))


@pytest.mark.parametrize("kind", [optimizer.Adagrad32bit, optimizer.Adagrad8bit])
def test_adagrads_rate_decays_and_its_sum_starts_at_the_initial_value(kind):
    p, signs = dualopt.Parameter(np.zeros(4096, np.float32)), np.sign(values([(4096,)])[0])
    step, moved = Stepper(kind([p], 0.5, 0.25, 0, 3.0), [p]), 0
    for t in range(1, 9):
        step("eager", [2 * signs])
        moved += 0.5 / (1 + (t - 1) * 0.25) * 2 / np.sqrt(3 + 4 * t)
        assert_allclose(p.numpy(), -moved * signs, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optim_bits": 12}, "4, 8, 16, 32"),
        ({"optim_bits": 8, "block_wise": False}, "single large value"),
        ({"min_8bit_size": -1}, "min_8bit_size"),
        ({"percentile_clipping": 101}, "percentile_clipping"),
        ({"stochastic_rounding": True, "multi_precision": True}, "trains without master weights"),
    ],
)
def test_bad_storage_options_are_refused_for_an_optimizer_and_a_group(options, message):
    with pytest.raises(ValueError, match=message):
        optimizer.Adam(parameters=parameters(), **options)
    with pytest.raises(ValueError, match=message):
        optimizer.Adam(parameters=[{"params": parameters(), **options}])


@pytest.mark.parametrize(("name", "value"), [("optim_bits", 32), ("args", {})])
def test_a_preset_refuses_what_it_cannot_honour(name, value):
    with pytest.raises(ValueError, match=name):
        optimizer.Adam8bit(parameters(), **{name: value})


@pytest.mark.parametrize("total", [Accumulator(sum_of="y"), Accumulator(exact=True, sum_of="d")])
def test_a_sum_must_be_exact_and_of_a_history(total):
    class Summing(optimizer.Optimizer):
        hyperparameters = {"n": Choice(2, at_least=1)}
        accumulators = {"d": total, "y": Accumulator(history="n")}

    with pytest.raises(TypeError, match="sum_of"):
        Summing(0.1, parameters())


def test_exact_must_name_a_choice():
    class Unsure(optimizer.Optimizer):
        accumulators = {"m": Accumulator(exact="centered")}

    with pytest.raises(TypeError, match="name a Choice"):
        Unsure(0.1, parameters())


def test_saved_ranges_of_another_size_are_refused():
    opt = optimizer.Adagrad8bit(parameters([(4096,)]))
    state = train(opt, [0])
    short = state | {"sum.range": state["sum.range"][:, 1:]}
    with pytest.raises(ValueError, match=r"sum\.range of '0' has shape"):
        opt.set_state_dict({"optimizer": "Adagrad", "state": {"0": short}})
