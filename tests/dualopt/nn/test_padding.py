"""Padding, against NumPy's."""

import numpy as np
import pytest

import dualopt
from dualopt import jit, nn, static
from dualopt.nn import functional as F
from tests.bits import assert_same_bits
from tests.dualopt.nn.checks import assert_gradient_matches_differences, recorded

X = np.random.default_rng(0).normal(size=(1, 2, 3, 4))
NUMPYS = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@pytest.mark.parametrize("mode", NUMPYS)
def test_each_mode_is_numpys_with_fixed_or_free_sizes(mode):
    expected = np.pad(X, [(0, 0), (0, 0), (2, 0), (1, 3)], NUMPYS[mode])
    assert_same_bits(nn.Pad2D([1, 3, 2, 0], mode)(dualopt.to_tensor(X)), expected)
    assert_same_bits(recorded(lambda x: [F.pad(x, [1, 3, 2, 0], mode)], X), [expected])
    assert_gradient_matches_differences(lambda x: F.pad(x, [1, 3], mode), X[0, :1])


def test_a_circle_may_be_gone_round_more_than_once():
    expected = np.pad(X[0], [(0, 0), (0, 0), (9, 4)], "wrap")
    assert_same_bits(F.pad(dualopt.to_tensor(X[0]), [9, 4], "circular"), expected)


def test_a_negative_width_cuts_and_integers_stay_integers():
    labels = dualopt.to_tensor([[1, 2, 3]])
    assert_same_bits(F.pad(labels, [-1, 1], value=-100), np.int64([[2, 3, -100]]))


def test_a_width_may_be_a_free_size():
    (padded,) = recorded(lambda x: [F.pad(x, [0, 6 - x.shape[1]])], X[0, 0])
    assert_same_bits(padded, np.pad(X[0, 0], [(0, 0), (0, 2)]))


@pytest.mark.parametrize("mode", NUMPYS)
def test_a_free_width_may_be_zero_or_cut(mode):
    def padded(x):
        return [F.pad(x, [x.shape[2] % 2, 3 - x.shape[2]], mode)]

    assert_same_bits(recorded(padded, X[0]), [X[0, ..., :3]])


def test_a_run_cannot_cut_more_than_its_free_axis_has():
    with pytest.raises(ValueError, match="expand"):
        recorded(lambda x: [F.pad(x, [-3, -2])], X[0])


@pytest.mark.parametrize("mode", ["replicate", "circular"])
def test_margins_as_wide_as_the_axis_have_one_gradient_for_fixed_and_free_sizes(mode):
    layer, found = nn.Conv1D(4, 2, 5, padding="same", padding_mode=mode, data_format="NLC"), []
    for call in (layer, jit.to_static(layer.forward, [static.InputSpec([None, None, 4])])):
        dualopt.seed(0)
        x = dualopt.to_tensor(dualopt.randn([8, 2, 4]), stop_gradient=False)
        call(x).square().sum().backward()
        found.append(x.grad)
    assert_same_bits(*found)


def test_a_free_axis_that_is_too_short_to_reflect_fails_in_the_run():
    with pytest.raises(ValueError, match="reshape"):
        recorded(lambda x: [F.pad(x, [4, 0], "reflect")], X[0])


def test_a_value_that_the_mode_does_not_use_is_warned_of():
    with pytest.warns(UserWarning, match="does not use value=1") as caught:
        F.pad(dualopt.to_tensor(X[0]), [1, 1], "circular", 1)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.pad(x, [1, 2, 3]), "widths in pairs"),
        (lambda x: F.pad(x, [1] * 10), "5 pairs of widths, too many"),
        (lambda x: F.pad(x, [1, 1], "reflect"), "a pair of widths for each axis but the batch"),
        (lambda x: F.pad(x, [4, 0, 0, 0], "reflect"), "needs at least 5 items on axis 3"),
        (lambda x: F.pad(x[..., :0], [1] * 4, "replicate"), "cannot pad the empty axis 3"),
        (lambda x: F.pad(x, [-3, -2]), "cuts more than the 4 items"),
        (lambda x: F.pad(x, [1] * 4, data_format="NCL"), "NCL has 3 axes"),
        (lambda x: F.pad(x, [1, 1], data_format="HWC"), "data_format must be one of"),
        (lambda x: F.pad(x, [1, 1], "edge"), "mode must be one of"),
        (lambda x: F.pad(x.astype("uint8"), [1, 1], value=-1), "value"),
        (lambda x: F.pad(x.astype("int64"), [1, 1], value=0.5), "must be a whole number"),
        (lambda x: nn.Pad1D(1)(x), "NCL has 3 axes"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises((ValueError, OverflowError), match=message):
        call(dualopt.to_tensor(X))
