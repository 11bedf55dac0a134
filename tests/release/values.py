"""Inputs that no library's version changes, and comparisons with what the release gave."""

import hashlib
from collections.abc import Mapping

import numpy as np

from tests.release import SAMPLES


def numbers(shape, seed=0, dtype="float32"):
    """NumPy freezes the stream of `RandomState`, and no other."""
    return np.asarray(np.random.RandomState(seed).standard_normal(shape), dtype)


def expected(topic, name):
    with np.load(SAMPLES / topic / "expected.npz") as kept:
        return kept[name]


def leaves(tree, path=""):
    """Return the text of each value in nested state, by its path. An array's has every bit."""
    if isinstance(tree, Mapping | list | tuple):
        inner = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
        return {k: v for key, node in inner for k, v in leaves(node, f"{path}/{key!r}").items()}
    if not hasattr(tree, "dtype"):
        return {path: repr(tree)}
    array = np.asarray(tree)
    return {path: f"{array.dtype.name}{array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"}


def digest(tree):
    return hashlib.sha256(repr(leaves(tree)).encode()).hexdigest()


def assert_holds(state, saved):
    """Today's state may have more entries than the release saved."""
    found, wanted = leaves(state), leaves(saved)
    assert {path: found.get(path) for path in wanted} == wanted


def joined(arrays):
    return np.concatenate([np.asarray(array).astype("float64").ravel() for array in arrays])


def deviation(start, end, expected_end):
    """Return how far a run ended from the release's, relative to how far that one moved."""
    return np.linalg.norm(end - expected_end) / np.linalg.norm(expected_end - start)
