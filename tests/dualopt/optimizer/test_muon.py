"""Muon against its formula, in both modes, in each format, and on many matrices."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest

import dualopt
from dualopt import nn, optimizer
from tests.bits import assert_same_bits
from tests.dualopt.optimizer.catalog import Case
from tests.dualopt.optimizer.runs import Stepper, everything, parameters, run, values

RATE, QUINTIC = 0.02, (3.4445, -4.775, 2.0315)
TABLE = [
    QUINTIC,
    (3.2, -4.2, 1.7),
    (2.8, -3.2, 1.3),
    (2.4, -2.2, 0.8),
    (2, -1.5, 0.5),
    (1.5, -0.5, 0),
]


def follow(start, gradients, **options):
    """Return the weights of one `[inputs, outputs]` matrix after these steps, in float64."""
    get, w, m, v = options.get, start.astype(float), 0, 0
    mu, (inputs, outputs) = get("momentum", 0.95), w.shape
    for g in (g.astype(float) for g in gradients):
        m = mu * m + (1 - mu) * g
        x = mu * m + (1 - mu) * g if get("nesterov", True) else m
        left, s, right = np.linalg.svd(x / max(np.linalg.norm(x), get("epsilon", 1e-7)), False)
        for a, b, c in np.broadcast_to(get("ns_coefficients", QUINTIC), (get("ns_steps", 5), 3)):
            s = a * s + b * s**3 + c * s**5
        u = left * s @ right
        if get("normuon"):
            v += (1 - get("beta2", 0.95)) * (np.mean(u * u, axis=0) - v)
            even = u / (np.sqrt(v) + 1e-8)
            u = even * np.linalg.norm(u) / np.linalg.norm(even)
        scale = max(1, outputs / inputs) ** 0.5
        if get("adjust_lr_fn") == "match_rms_adamw":
            scale = 0.2 * max(inputs, outputs) ** 0.5
        w = w * (1 - RATE * get("weight_decay", 0.1)) - RATE * scale * u
    return w


def muon(params, **options):
    return optimizer.Muon(RATE, parameters=params, **options)


def stepped(opt, *gradients):
    params = [p for group in opt.param_groups for p in group["params"]]
    for given in gradients:
        for p, g in zip(params, given, strict=True):
            p.grad = None if g is None else dualopt.to_tensor(g)
        opt.step()
    return [p.numpy() for p in params]


def errors(shapes, dtype="float64", cut=lambda w: [w], scale=1, **options):
    """Return the largest distance from the formula after 3 steps, over the distance moved."""
    params = parameters(shapes, dtype)
    starts = [p.numpy() for p in params]
    gradients = [[g * scale for g in values(shapes, dtype, seed)] for seed in range(3)]
    found = []
    for arrays in zip(
        stepped(muon(params, **options), *gradients), starts, *gradients, strict=True
    ):
        for end, start, *given in zip(*map(cut, arrays), strict=True):
            expected = follow(start, given, **options)
            found.append(np.linalg.norm(end - expected) / np.linalg.norm(expected - start))
    return np.max(found)


@pytest.mark.not_emulated
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 2},
        {"ns_coefficients": TABLE, "ns_steps": 6, "gram": True, "weight_decay": 0.0},
        {"normuon": True, "beta2": 0.7, "epsilon": 5.0},
    ],
    ids=["defaults", "torch's options", "table and gram", "normuon"],
)
def test_wide_tall_and_square_matrices_follow_the_formula(options):
    assert errors([(5, 12), (12, 5), (6, 6), (5, 12)], **options) < 1e-12


@pytest.mark.not_emulated
@pytest.mark.parametrize(
    ("shape", "options", "cut"),
    [
        ((6, 2, 2, 2), {"num_heads": 2}, lambda w: np.split(w.reshape(6, 8).T, 2, axis=1)),
        ((3, 4, 6), {"stacked": True, "epsilon": 0.6}, list),
        ((2, 3, 9), {"stacked": True, "num_heads": 3}, lambda w: np.vstack(np.split(w, 3, 2))),
        ((1, 4, 6), {"stacked": True}, list),
    ],
    ids=["convolution", "experts", "experts' heads", "one expert"],
)
def test_each_part_of_a_weight_is_a_matrix_of_its_own(shape, options, cut):
    assert errors([shape] * 2, cut=cut, normuon=True, **options) < 1e-12


@pytest.mark.parametrize("gram", [False, True])
def test_the_device_decides_the_precision(gram):
    error = errors([(16, 40)] * 2, "float32", gram=gram)
    assert error < 2e-5 if dualopt.get_device() == "cpu" else 1e-4 < error < 5e-3


@pytest.mark.not_emulated
@pytest.mark.parametrize("scale", [1e-12, 1e30])
def test_tiny_and_huge_gradients_follow_the_formula(scale):
    options = {"cut": lambda w: np.split(w, 2, 1), "num_heads": 2, "ns_dtype": "float32"}
    assert errors([(8, 12)], "float32", scale=np.float32(scale), **options) < 1e-4


@pytest.mark.not_emulated
def test_a_zero_gradient_only_decays_and_an_infinite_one_spoils_its_own_matrix():
    shapes = [(8, 12)] * 3 + [(0, 4)]
    params, gradients = parameters(shapes), values(shapes)
    gradients[0][:], gradients[1][0, 0], start = 0, np.inf, params[0].numpy()
    zero, spoiled, sound, _ = stepped(muon(params, normuon=True, num_heads=2), gradients)
    np.testing.assert_allclose(zero, start * (1 - RATE * 0.1), rtol=2e-7)
    assert np.isnan(spoiled[:, :6]).all() and np.isfinite(sound).all()


@pytest.mark.host_only
def test_a_matrix_has_the_same_bits_whatever_it_is_stacked_with():
    shapes = [(131, 203)] * 5
    gradients, options = values(shapes), {"normuon": True, "gram": True}
    together = stepped(muon(parameters(shapes), **options), gradients)
    assert_same_bits(stepped(muon(parameters(shapes[:1]), **options), gradients[:1]), together[:1])


SHAPES = [(16, 40), (16, 40), (24, 16)]
FORMATS = {
    "float32": ("float32", {"gram": True}),
    "masters, 8 bits": (
        "bfloat16",
        {"multi_precision": True, "optim_bits": 8, "min_8bit_size": 0, "normuon": True},
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param("float32", marks=pytest.mark.not_emulated), "masters, 8 bits"]
)
def test_modes_copies_and_resumed_runs_end_on_the_same_bits(name, tmp_path):
    dtype, options = FORMATS[name]

    def made(params):
        return muon(params, grad_clip=nn.ClipGradByGlobalNorm(1.0), **options)

    def go(opt, mode, seeds):
        step = Stepper(opt, opt.param_groups[0]["params"])
        for seed in seeds:
            first, *others = values(SHAPES, dtype, seed)
            step(mode, [None if seed == 1 else first, *others])
        return opt

    expected = everything(go(made(parameters(SHAPES, dtype)), "eager", range(4)))
    halfway = go(made(parameters(SHAPES, dtype)), "static", range(2))
    dualopt.save(halfway.state_dict(), tmp_path / "state")
    resumed = made(copy.deepcopy(halfway.param_groups[0]["params"]))
    resumed.set_state_dict(dualopt.load(tmp_path / "state"))
    for opt in (pickle.loads(pickle.dumps(halfway)), resumed, halfway):
        assert_same_bits(everything(go(opt, "static", range(2, 4))), expected)


@pytest.mark.not_emulated
def test_the_modes_agree_under_accumulation_and_a_loss_scale_that_overflows():
    case, shapes = Case(optimizer.Muon, follow), [(7, 5)] * 4
    setup = "float16-masters-accumulated-scaled"
    mixed = run(case, setup, ["static", "eager"] * 3, shapes)
    assert_same_bits(mixed, run(case, setup, ["eager"] * 6, shapes))


@pytest.mark.not_emulated
def test_masters_take_the_steps_of_float32_weights():
    halves, gradients = parameters(SHAPES, "bfloat16"), values(SHAPES, "bfloat16")
    wide = muon([dualopt.Parameter(p.numpy().astype("float32")) for p in halves])
    expected = stepped(wide, *[[g.astype("float32") for g in gradients]] * 3)
    found = stepped(muon(halves, multi_precision=True), *[gradients] * 3)
    assert_same_bits(found, [w.astype(dualopt.bfloat16) for w in expected])


@pytest.mark.not_emulated
def test_8_bit_momentum_stays_near_the_formula():
    assert 1e-3 < errors([(16, 40)], "float32", optim_bits=8, min_8bit_size=0) < 0.03


@pytest.mark.host_only
@pytest.mark.parametrize("count", [48, pytest.param(1000, marks=pytest.mark.huge)])
def test_the_workspace_is_under_512_mb_and_smaller_than_the_weights(count):
    shape = (8, 65536)
    weights = [dualopt.Parameter(dualopt.zeros(shape)) for _ in range(count)]
    opt, gradient = muon(weights, ns_steps=1), dualopt.ones(shape)
    for weight in weights:
        weight.grad = gradient
    tracemalloc.start()
    try:
        opt.step()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    state = count * gradient.size * 4
    assert 0 < peak - state < min(state, 512e6)
    assert_same_bits(weights[-1], weights[0])
    assert weights[-1].numpy().all()


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [((6,), {}, "needs a matrix"), ((4, 6), {"num_heads": 4}, "num_heads=4 divides")],
)
def test_a_shape_that_does_not_fit_is_named_and_nothing_changes(shape, options, message):
    shapes = [(4, 4), shape]
    params = parameters(shapes)
    with pytest.raises(ValueError, match=message) as caught:
        stepped(muon(list(zip(["fits", "odd"], params, strict=True)), **options), values(shapes))
    assert "'odd'" in str(caught.value) and "rule" in str(caught.value)
    assert_same_bits(params, parameters(shapes))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ns_coefficients": (1, 2)}, ValueError, "must be three numbers"),
        ({"ns_coefficients": [QUINTIC, (1, 2, np.nan)]}, ValueError, r"coefficients\[1\]\[2\]"),
        ({"ns_coefficients": 3.0}, TypeError, "must be a list of numbers"),
        ({"ns_coefficients": TABLE}, ValueError, "has 6 rows, and ns_steps is 5"),
        ({"adjust_lr_fn": "rms"}, ValueError, "adjust_lr_fn must be one of"),
        ({"ns_dtype": "int8"}, ValueError, "ns_dtype must be one of"),
        ({"ns_steps": 0}, ValueError, "ns_steps must be at least 1"),
    ],
)
def test_a_bad_option_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        muon(parameters([(2, 2)]), **options)


@pytest.mark.not_emulated
def test_the_mix_for_a_model_is_muon_and_adamw_each_at_its_rate():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 8), nn.Linear(8, 9))
    table, hidden, bias, head, last_bias = copy.deepcopy(model).parameters()
    ratios = {"adamw_ratio": 0.25, "embedding_ratio": 2.0, "head_ratio": 0.5}
    mix = optimizer.Muon.for_model(model, RATE, momentum=0.5, adamw={"beta2": 0.9}, **ratios)
    groups = [
        {"params": [table], "learning_rate": 2.0},
        {"params": [head], "learning_rate": 0.5},
        {"params": [bias, last_bias], "learning_rate": 0.25, "weight_decay": 0.0},
    ]
    adamw = optimizer.AdamW(RATE, beta2=0.9, parameters=groups, weight_decay=0.1)
    shapes = [p.shape for p in (hidden, table, head, bias, last_bias)]
    gradients = [values(shapes, seed=seed) for seed in range(3)]
    expected = stepped(muon([hidden], momentum=0.5), *(g[:1] for g in gradients))
    expected += stepped(adamw, *(g[1:] for g in gradients))
    assert_same_bits(stepped(mix, *gradients), expected)
    with pytest.raises(ValueError, match="pass adamw_ratio"):
        optimizer.Muon.for_model(model, RATE, adamw={"learning_rate": 1e-3})
