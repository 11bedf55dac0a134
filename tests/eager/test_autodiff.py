"""The reverse walk, and the gradients that it leaves."""

import gc
import weakref

import numpy as np
import pytest

import dualopt as do
from dualopt.eager.autodiff import propagate
from dualopt.eager.leaves import gradients
from dualopt.eager.tensor import tick
from dualopt.eager.tracking import walking
from tests.bits import assert_same_bits


@pytest.fixture
def w():
    return do.Parameter([1.0, 2.0])


def test_gradients_add_up_over_uses_and_over_calls(w):
    (w * w + w).sum().backward()
    (3 * w).sum().backward()
    assert w.grad.tolist() == [6, 8]


def test_leaves_never_share_a_gradient_with_each_other_or_the_seed(w):
    other, seed = do.Parameter([0.0, 0.0]), do.ones([2])
    (w + other).backward(seed)
    w.grad.zero_()
    assert other.grad.tolist() == seed.tolist() == [1, 1]


def test_a_broadcast_gradient_can_be_written_element_by_element(w):
    w.sum().backward()
    w.grad[0] = 5
    assert w.grad.tolist() == [5, 1]


def test_a_gradient_that_was_set_is_added_to(w):
    w.grad = [10.0, 20.0]
    w.sum().backward()
    assert w.grad.tolist() == [11, 21]
    w.grad = None
    assert w.grad is None


def test_a_parameter_set_as_a_gradient_is_copied(w):
    w.grad = w
    w.set_value([0.0, 0.0])
    assert w.grad.tolist() == [1, 2]


def test_a_gradient_of_the_wrong_shape_or_dtype_is_refused(w):
    with pytest.raises(ValueError, match=r"shape \(3,\), but its tensor has \(2,\)"):
        w.grad = do.ones([3])
    with pytest.raises(TypeError, match="float64, but its tensor has float32"):
        (w * 2).backward(do.ones([2], "float64"))
    assert w.grad is None


def test_a_cleared_gradient_reads_as_zeros_but_counts_only_once_written(w):
    w.sum().backward()
    w.clear_gradient()
    assert w.grad.tolist() == [0, 0]
    assert gradients([w]) == [None]
    w.grad[1] = 4
    assert gradients([w])[0].tolist() == [0, 4]
    w.clear_gradient(set_to_zero=False)
    assert w.grad is None


def test_a_negative_zero_survives_a_cleared_gradient(w):
    for _ in range(2):
        (w * -0.0).sum().backward()
        assert_same_bits(w.grad.numpy(), np.float32([-0.0, -0.0]))
        w.clear_gradient()
        assert_same_bits(w.grad.numpy(), np.float32([0.0, 0.0]))


def test_no_gradient_flows_through_detach_or_stop_gradient(w):
    stopped = w * 5
    stopped.stop_gradient = True
    (w * w.detach() + stopped).sum().backward()
    assert w.grad.tolist() == [1, 2]


@pytest.mark.parametrize("decorator", [do.no_grad, do.no_grad()])
def test_no_grad_decorates_with_or_without_parentheses(w, decorator):
    assert decorator(lambda: w * 2)().stop_gradient
    assert not (w * 2).stop_gradient


def test_no_grad_nests_and_ends_on_an_error(w):
    with pytest.raises(RuntimeError, match="depends on nothing"), do.no_grad():
        with do.set_grad_enabled(True):
            assert not (w * 2).stop_gradient
        w.sum().backward()
    assert do.is_grad_enabled()


def test_set_grad_enabled_acts_at_once_except_as_a_decorator():
    decorated = do.set_grad_enabled(False)(do.is_grad_enabled)
    assert do.is_grad_enabled()
    assert not decorated()
    with do.set_grad_enabled(True):
        do.set_grad_enabled(False)
        assert not do.is_grad_enabled()


def test_a_second_backward_needs_retain_graph(w):
    loss = (w * w).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        loss.backward()
    assert w.grad.tolist() == [4, 8]


def test_backward_frees_the_activations_while_the_loss_lives(w):
    hidden = w.exp()
    loss, alive = hidden.sum(), weakref.ref(hidden)
    del hidden
    assert alive() is not None
    loss.backward()
    assert alive() is None


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.set_value([5.0, 5.0]),
        lambda w: w.scale_(2.0),
        lambda w: w.detach()[:1].zero_(),
        lambda w: w.__setitem__([0], 3.0),
        lambda w: do.assign([5.0, 5.0], w),
    ],
)
def test_a_write_between_forward_and_backward_is_an_error_that_leaves_no_gradient(w, write):
    bias = do.Parameter(0.0)
    loss = (w * w).sum() + bias
    write(w)
    with pytest.raises(RuntimeError, match=f"{w.name} was changed.*before backward"):
        loss.backward()
    assert w.grad is None and bias.grad is None


@pytest.mark.parametrize(
    "write",
    [
        lambda w: do.zeros([2]).add_(w),
        lambda w: (w * 2).zero_(),
        lambda w: do.zeros([2]).__setitem__(..., w),
        lambda w: do.assign(w * 2, do.zeros([2])),
    ],
)
def test_a_write_that_would_lose_a_gradient_needs_no_grad(w, write):
    with pytest.raises(RuntimeError, match="do not flow through a write"):
        write(w)
    do.no_grad(write)(w)


def test_set_value_takes_another_parameter(w):
    w.set_value(do.Parameter([3.0, 4.0]))
    assert w.tolist() == [3, 4]


@pytest.mark.parametrize(
    ("function", "at", "expected"),
    [
        (do.max, [2.0, 2.0, 1.0], [0.5, 0.5, 0]),
        (lambda x: do.maximum(x, 1), [0.0, 1.0, 2.0], [0, 0.5, 1]),
        (lambda x: x.clip(0, 1), [0.0, 1.0, 2.0], [1, 1, 0]),
        (do.abs, [0.0], [0]),
        (lambda x: x**0, [0.0], [0]),
        (lambda x: 0**x, [2.0], [0]),
    ],
)
def test_gradients_at_ties_and_corners_are_finite(function, at, expected):
    x = do.Parameter(at)
    function(x).sum().backward()
    assert x.grad.tolist() == expected


def test_a_gradient_has_the_dtype_of_its_leaf():
    half, wide = do.Parameter(do.ones([2], "bfloat16")), do.Parameter(do.ones([], "float64"))
    (half * wide).sum().backward()
    assert (half.grad.dtype, wide.grad.dtype) == (do.bfloat16, do.float64)


@pytest.mark.not_emulated
@pytest.mark.parametrize("differentiate", [False, True])
def test_a_chain_of_10000_ops_differentiates_and_is_freed(w, differentiate):
    y = w * 1
    first = weakref.ref(y)
    for _ in range(5000):
        y = -(y + w)
    if differentiate:
        y.sum().backward(retain_graph=True)
        assert y.tolist() == [1, 2] and w.grad.tolist() == [1, 1]
    del y
    gc.collect()
    assert first() is None


def test_a_partial_walk_hands_over_each_share_of_what_was_computed_before_its_time():
    x = do.to_tensor([3.0], stop_gradient=False)
    early = x * 2
    since, found = tick(), []
    late = early * early
    propagate([(late, do.ones([1]))], lambda *pair: found.append(pair), since)
    assert [(tensor is early, share.item()) for tensor, share in found] == [(True, 6.0)] * 2


def test_a_walk_inside_another_shares_its_token():
    x, tokens = do.to_tensor([3.0], stop_gradient=False), []

    def outer(leaf, share):
        tokens.append(walking.get())
        propagate([(x, share)], lambda *pair: tokens.append(walking.get()))

    for _ in range(2):
        propagate([(x, do.ones([1]))], outer)
    assert tokens[0] is tokens[1] is not None
    assert tokens[1] is not tokens[2] is tokens[3]
    assert walking.get() is None
