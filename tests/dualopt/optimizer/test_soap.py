"""SOAP with its rotations. The shared tests run it without them."""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dualopt
from dualopt import optimizer
from tests.bits import assert_same_bits
from tests.dualopt.checkpoint.training import SAVED_AT, STEPS, Run
from tests.dualopt.optimizer.catalog import RATE, SOAP, Case, both_modes, soap
from tests.dualopt.optimizer.runs import Stepper, everything, parameters, run, values

CASE = Case(optimizer.SOAP, soap, SOAP | {"max_precondition_dim": 8})
SQUARES = [(6, 6)] * 3


def trained(shapes, gradients, dtype="float32", **options):
    params = parameters(shapes, dtype)
    step = Stepper(CASE.make(params, **options), params)
    for given in gradients:
        step("eager", given)
    return step.opt


def staggered(shapes, dtype):
    """The second parameter starts late and the third rests once, so they refresh at other steps."""
    gradients = [values(shapes, dtype, seed) for seed in range(8)]
    gradients[0][1] = gradients[2][2] = None
    return gradients


@pytest.mark.parametrize(
    "shapes", [SQUARES, pytest.param([(20, 3), (1, 2), (3, 2, 4)], marks=pytest.mark.not_emulated)]
)
def test_each_parameter_follows_the_formula_by_its_own_count(shapes):
    gradients = staggered(shapes, "float64")
    follow = CASE.followers([p.numpy() for p in parameters(shapes, "float64")])
    *_, expected = map(follow, gradients)
    found = everything(trained(shapes, gradients, "float64"))["parameters"]
    for actual, wanted in zip(found, expected, strict=True):
        assert_allclose(actual, wanted, rtol=0, atol=1e-12)


def test_a_neighbour_that_is_not_finite_changes_no_bit():
    gradients = staggered(SQUARES, "float32")
    alone = everything(trained(SQUARES[:1], [given[:1] for given in gradients]))["parameters"]
    gradients[1][1][0, 0] = np.inf
    first, spoiled, _ = everything(trained(SQUARES, gradients))["parameters"]
    assert_same_bits([first], alone)
    assert np.isnan(spoiled).all()


@pytest.mark.parametrize(
    "setup",
    [
        "float32",
        pytest.param("bfloat16-stochastic-8bit-percentile", marks=pytest.mark.not_emulated),
    ],
)
def test_the_modes_agree(setup):
    eager = run(CASE, setup, ["eager"] * 6, SQUARES)
    assert_same_bits(run(CASE, setup, ["static", "eager"] * 3, SQUARES), eager)
    assert all(np.isfinite(p).all() for p in eager["parameters"])


@pytest.mark.not_emulated
def test_masters_take_the_float32_steps_and_8_bit_state_nearly_does():
    gradients = [values(SQUARES, "bfloat16", seed) for seed in range(6)]
    opt = trained(SQUARES, gradients, "bfloat16", multi_precision=True)
    masters = np.array([state["master"] for state in everything(opt)["state"].values()])
    start = np.float32(values(SQUARES, "bfloat16", seed=1000))

    def in_float32(**options):
        params = [dualopt.Parameter(p) for p in start]
        step = Stepper(CASE.make(params, **options), params)
        for given in gradients:
            step("eager", np.float32(given))
        return np.array([p.numpy() for p in params])

    assert_same_bits(masters, in_float32())
    error = np.linalg.norm(in_float32(optim_bits=8, min_8bit_size=0) - masters)
    assert 0 < error < 0.05 * np.linalg.norm(masters - start)


@pytest.mark.not_emulated
@both_modes
def test_a_saved_run_resumes_to_the_same_bits(mode, tmp_path):
    dualopt.save(Run(CASE, seed=1).train("eager", range(SAVED_AT)).state(), tmp_path / "run")
    resumed = Run(CASE, seed=2).restore(dualopt.load(tmp_path / "run"))
    resumed = resumed.train(mode, range(SAVED_AT, STEPS)).state()
    assert_same_bits(resumed, Run(CASE, seed=1).train("eager", range(STEPS)).state())


@pytest.mark.not_emulated
def test_an_oblong_matrix_follows_the_formula_from_its_own_first_basis():
    shapes = [(8, 3)]
    gradients = [values(shapes, "float64", seed) for seed in range(8)]
    (started,) = everything(trained(shapes, gradients[:1], "float64"))["state"].values()
    basis, factor = started["basis0"], started["factor0"]
    assert_allclose(basis * np.linalg.eigvalsh(factor)[::-1] @ basis.T, factor, 0, 1e-14)
    expected = SimpleNamespace(p=parameters(shapes, "float64")[0].numpy(), t=0, s=defaultdict(int))
    for given in gradients:
        CASE.advance([expected], given, [RATE], {})
        if expected.t == 1:
            expected.s["Q", 0] = basis
    (found,) = everything(trained(shapes, gradients, "float64"))["parameters"]
    assert_allclose(found, expected.p, rtol=0, atol=1e-12)


@pytest.mark.not_emulated
def test_only_rotated_axes_have_square_state():
    shapes = [(20, 3), (5,)]
    states = everything(trained(shapes, [values(shapes)]))["state"].values()
    moments = {"step", "moment1", "moment2"}
    assert [set(state) - moments for state in states] == [{"factor1", "basis1"}, set()]


def test_what_it_cannot_do_is_refused():
    with pytest.raises(ValueError, match="at most 5 axes"):
        trained([(2,) * 6], [values([(2,) * 6])])
    with pytest.raises(TypeError, match="precondition_1d"):
        trained(SQUARES, [], precondition_1d=True)
    with pytest.raises(ValueError, match=r"shampoo_beta must be in \[0, 1\)"):
        trained(SQUARES, [], shampoo_beta=1)
