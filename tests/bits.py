"""The comparison that holds two results to the same bits."""

import numpy as np


def assert_same_bits(actual, expected, what=""):
    """Arrays, tensors, or dicts and lists of them. Any NaN equals any NaN; -0.0 is not 0.0."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected), what
        for key in expected:
            assert_same_bits(actual[key], expected[key], f"{what}/{key}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), what
        for at, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same_bits(*pair, f"{what}/{at}")
    elif isinstance(expected, str | None):
        assert actual == expected, what
    else:
        a, b = np.asarray(actual), np.asarray(expected)
        assert (a.dtype, a.shape) == (b.dtype, b.shape), what
        bits = f"u{a.dtype.itemsize}"
        with np.errstate(invalid="ignore"):
            differs = (a.view(bits) != b.view(bits)) & ~((a != a) & (b != b))
        assert not differs.any(), f"{what}: {a[differs][:4]} is not {b[differs][:4]}"
