"""Factorizations against NumPy and finite differences, and sorting against Python's `sorted`."""

import math
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

import dualopt as do
from dualopt import linalg, static
from dualopt.kernels.cpu.lapack import Lapack
from dualopt.kernels.dtypes import as_dtype
from tests.bits import assert_same_bits

FORMS = {
    "eigh": (linalg.eigh, np.linalg.eigh),
    "eigh:upper": (partial(linalg.eigh, UPLO="U"), partial(np.linalg.eigh, UPLO="U")),
    "qr": (linalg.qr, np.linalg.qr),
    "qr:complete": (partial(linalg.qr, mode="complete"), partial(np.linalg.qr, mode="complete")),
    "qr:r": (lambda x: [linalg.qr(x, "r")], lambda x: [np.linalg.qr(x, "r")]),
    "svd": (linalg.svd, partial(np.linalg.svd, full_matrices=False)),
    "svd:full": (partial(linalg.svd, full_matrices=True), np.linalg.svd),
}
each_form = pytest.mark.parametrize("form", FORMS)
each_method = pytest.mark.parametrize("method", [linalg.eigh, linalg.qr, linalg.svd])


def drawn(*shape, dtype="float64"):
    return np.random.default_rng(0).normal(size=shape).astype(dtype)


def factors(method, x):
    return [factor.numpy() for factor in method(do.to_tensor(x))]


@each_form
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_factors_are_numpys_but_for_their_signs(form, dtype):
    ours, numpys = FORMS[form]
    shapes = [(1, 1), (2, 3, 4, 4), (0, 2, 2), (2, 0, 0)]
    for shape in shapes if "eigh" in form else [*shapes, (4, 3), (2, 3, 4), (3, 0), (0, 3)]:
        x = drawn(*shape, dtype=dtype)
        for actual, expected in zip(factors(ours, x), numpys(x), strict=True):
            bound = 100 * np.finfo(dtype).eps
            np.testing.assert_allclose(abs(actual), abs(expected), 0, bound, strict=True)


def test_the_factors_multiply_back_to_the_matrix():
    x = drawn(2, 70, 40)
    gram = x.mT @ x
    (w, v), (q, r) = factors(linalg.eigh, gram), factors(linalg.qr, x)
    u, s, vh = factors(linalg.svd, x)
    np.testing.assert_allclose(v * w[:, None] @ v.mT, gram, 0, 1e-12)
    np.testing.assert_allclose([q @ r, u * s[:, None] @ vh], [x, x], 0, 1e-13)


@each_method
@pytest.mark.parametrize("size", [5, 67])
def test_a_matrix_is_untouched_by_its_neighbours_and_one_that_is_not_finite_gets_nan(method, size):
    x = drawn(5, size, size, dtype="float32")
    x[0, 1, 0], x[2, 0, 1], x[3] = np.nan, np.inf, 3e38
    stacked = factors(method, x)
    assert all(np.isnan(factor[[0, 2]]).all() for factor in stacked)
    for at in (1, 4):
        assert_same_bits([factor[at] for factor in stacked], factors(method, x[at]))


@pytest.mark.host_only
@each_method
def test_the_bits_depend_neither_on_threads_nor_on_strides(method):
    x = drawn(2, 200, 200, dtype="float32")
    do.set_num_threads(1)
    expected = factors(method, x)
    do.set_num_threads(3)
    assert_same_bits([f.numpy() for f in method(do.to_tensor(x.mT.copy()).mT)], expected)


@pytest.mark.host_only
def test_a_matrix_that_does_not_converge_in_float32_is_tried_in_float64(monkeypatch):
    def failing(self, *args, call=Lapack._call, **keywords):
        if self._dtype == np.float32:
            raise np.linalg.LinAlgError
        call(self, *args, **keywords)

    x = drawn(4, 4, dtype="float32")
    monkeypatch.setattr(Lapack, "_call", failing)
    wide = factors(linalg.eigh, x.astype("float64"))
    assert_same_bits(factors(linalg.eigh, x), [factor.astype("float32") for factor in wide])


@each_form
def test_a_saved_program_of_free_sizes_gives_the_bits_of_eager_mode(form, tmp_path):
    def function(x):
        return [*FORMS[form][0](x), x.sort(1, descending=True), x.diagonal(0, 1, 2)]

    executor, x = static.Executor(), drawn(2, 4, 4 if "eigh" in form else 3, dtype="float32")
    with static.program_guard(static.Program()):
        feed = static.data("x", [None] * 3)
        static.save_inference_model(tmp_path / "m", feed, function(feed), executor)
    program, _, fetches = static.load_inference_model(tmp_path / "m", executor)
    for _ in range(3):
        assert_same_bits(executor.run(program, {"x": x}, fetches), factors(function, x))


def _symmetric_eigh(x):
    return linalg.eigh(x + x.mT)


@pytest.mark.not_emulated
@pytest.mark.parametrize(
    ("method", "shape"),
    [(_symmetric_eigh, (2, 3, 3)), *((linalg.svd, s) for s in [(3, 3), (2, 4, 2), (2, 4)])],
)
def test_gradients_through_the_vectors_match_finite_differences(method, shape):
    def loss(x):
        found = method(x)
        unsigned = sum((f * f * do.to_tensor(drawn(*f.shape))).sum() for f in found)
        return unsigned + (found[0] @ found[2]).sum() if len(found) == 3 else unsigned

    x, expected = drawn(*shape), np.zeros(shape)
    for at in np.ndindex(shape):
        step = np.zeros(shape)
        step[at] = 1e-6
        expected[at] = (loss(do.to_tensor(x + step)) - loss(do.to_tensor(x - step))).item() / 2e-6
    loss(tensor := do.to_tensor(x, stop_gradient=False)).backward()
    np.testing.assert_allclose(tensor.grad.numpy(), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (linalg.eigh, ValueError, r"eigh: the matrices must be square, got shape \(2, 3\)"),
        (lambda x: linalg.eigh(x[:, :2], "l"), ValueError, "UPLO must be 'L' or 'U', got 'l'"),
        (lambda x: linalg.qr(x, "raw"), ValueError, "mode must be one of .* got 'raw'"),
        (lambda x: linalg.svd(x[0]), ValueError, "svd: a matrix needs at least 2 axes"),
        (lambda x: linalg.svd(x > 0), TypeError, "only floats can be factorized, got bool"),
        (lambda x: linalg.qr(x)[1].sum().backward(), NotImplementedError, "qr has no gradient"),
        (lambda x: linalg.svd(x, True)[1].sum().backward(), NotImplementedError, "full_matrices"),
        (lambda x: x.sort(2), ValueError, r"axis must be in \[-2, 2\), got 2"),
        (lambda x: x.diagonal(0, 1, -1), ValueError, "must be different axes"),
        (lambda x: x[0].diagonal(), ValueError, "at least 2 axes"),
    ],
)
@pytest.mark.parametrize("recording", [False, True])
def test_what_cannot_be_done_is_refused_alike_in_both_modes(call, error, message, recording):
    x = do.Parameter(do.ones([2, 3]))
    mode = static.program_guard(static.Program()) if recording else nullcontext()
    with mode, pytest.raises(error, match=message):
        call(x)


_FLOATS = [1, math.nan, -0.0, math.inf, 0.0, -math.nan, 1e-40, -math.inf, 1, -0.0, -2]


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        *((dtype, _FLOATS) for dtype in ("float32", "float64", "bfloat16")),
        ("int64", [0, 2**63 - 1, -(2**63), 0, 2**63 - 2]),
        ("uint8", [255, 0, 128, 0]),
        ("bool", [True, False, True]),
    ],
)
def test_sorting_is_stable_with_nan_largest_and_the_zeros_equal(dtype, values, descending):
    x = np.array(values * 5, as_dtype(dtype))
    keys = [(math.isnan(value), 0 if math.isnan(value) else value) for value in x.tolist()]
    order = np.array(sorted(range(len(x)), key=keys.__getitem__, reverse=descending))
    column = do.to_tensor(x[:, None])
    assert_same_bits(column.argsort(0, descending).numpy()[:, 0], order)
    assert_same_bits(column.sort(0, descending).numpy()[:, 0], x[order])


def test_a_single_number_is_sorted_already():
    x = do.to_tensor(2.5)
    assert (x.sort().tolist(), x.argsort().tolist()) == (2.5, 0)
