"""The tracer types and shares expressions, and explains what it cannot trace."""

import math

import numpy as np
import pytest

from dualopt.kernels.dtypes import FLOAT32, FLOAT64, UINT32, as_dtype
from dualopt.kernels.ir.access import index, store
from dualopt.kernels.ir.nodes import Level, ordered
from dualopt.kernels.ir.reductions import fold
from dualopt.kernels.ir.trace import TraceError, typed, where
from tests.kernels.harness import item

X, RATE = item("x", "f4"), item("rate", "f8", Level.TENSOR)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: 1 if X > 0 else 2, "no truth value"),
        (lambda: max(X, 0), "minimum and maximum"),
        (lambda: math.sqrt(X), "not a Python number"),
        (lambda: np.sqrt(X), "numpy.sqrt cannot"),
        (lambda: np.where(X > 0, X, 0), "NumPy cannot"),
        (lambda: X + np.ones(3), "got ndarray"),
        (lambda: X * "2", "got str"),
        (lambda: X & X, "join comparisons"),
        (lambda: where(X, 1, 2), "must be a comparison, got float32"),
        (lambda: index() // 0, "positive Python integer"),
        (lambda: X % 2, "traced integer"),
        (lambda: X.view(UINT32) << 32, "below its width"),
        (lambda: X.view(FLOAT64), "cannot be read as a float64"),
        (lambda: store(RATE, X), "one number for the whole tensor"),
        (lambda: item("x", "f4", offset=index()), "same for a whole block"),
        (lambda: fold("max", X), "got 'max' of float32"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(TraceError, match=message):
        misuse()


def test_equal_expressions_are_one_node_but_signed_zeros_are_two():
    assert (X * 2 + 1).node is (X * 2 + 1).node
    assert typed(0.0, FLOAT32).node is not typed(-0.0, FLOAT32).node


def test_terms_of_hyperparameters_stay_float64_until_they_meet_an_element():
    assert ((1 - RATE).dtype, ((1 - RATE) * X).dtype) == (FLOAT64, FLOAT32)


def test_a_numpy_scalar_acts_as_a_python_number():
    assert (np.float32(2) - X).node is (2.0 - X).node
    assert (np.float64(2) == X).node is (X == 2.0).node


def test_a_long_chain_is_ordered_without_recursion():
    value = X
    for _ in range(5000):
        value = -value
    assert [n.op for n in ordered([value.node])] == ["const", "load", *["neg"] * 5000]


def test_an_unknown_dtype_is_refused_with_the_choices():
    with pytest.raises(TypeError, match=r"one of bfloat16, .* got 'complex64'"):
        as_dtype("complex64")
