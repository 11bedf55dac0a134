"""`PyLayer`: the user's gradient is the one that counts, in every mode."""

import numpy as np
import pytest

import dualopt as do
from dualopt import static
from dualopt.autograd import PyLayer, recompute
from tests.bits import assert_same_bits
from tests.dualopt.autograd.modes import WAYS, leaf, trained, two_layers

pytestmark = pytest.mark.not_emulated


def layer_of(forward, backward):
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Mine", (PyLayer,), members).apply


class Quantized(PyLayer):
    """A product with a rounded weight, whose gradient passes through the rounding."""

    @staticmethod
    def forward(ctx, x, steps, *, weight):
        ctx.save_for_backward(x, weight)
        return x @ ((weight * steps).round() / steps), steps

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensor()
        return dy @ weight.T, x.T @ dy


def quantized_loss(layers, x):
    y, _ = recompute(Quantized.apply, layers[0](x), 4, weight=layers[1].weight)
    return y.square().mean()


def test_backward_gives_the_gradients_of_the_tensor_arguments():
    x, weight = leaf([[2.0]]), leaf([[0.3]])
    y, steps = Quantized.apply(x, 4, weight=weight)
    y.backward()
    assert (y.item(), steps, x.grad.item(), weight.grad.item()) == (0.5, 4, weight.item(), 2)


@pytest.mark.parametrize("way", WAYS)
def test_training_has_the_bits_of_eager_mode(way):
    assert_same_bits(
        trained(way, two_layers, quantized_loss), trained("eager", two_layers, quantized_loss)
    )


@pytest.mark.parametrize("way", ["eager", "whole step"])
def test_a_step_in_backward_waits_for_a_saved_weight(way):
    def keep(ctx, x, layer):
        ctx.weight = layer.weight
        return x * 2

    def loss_of(layers, x):
        h = layer_of(keep, lambda ctx, dy: dy @ ctx.weight)(layers[0](x), layers[1])
        return layers[1](h).square().mean()

    actual = trained(way, two_layers, loss_of, prepare=lambda _, opt: opt.step_in_backward(1))
    assert_same_bits(actual, trained("eager", two_layers, loss_of))


def test_a_gradient_in_half_precision_is_cast_for_its_input():
    x, weight = leaf([[2.0]]), leaf([[1.0]])
    with do.amp.auto_cast():
        y = layer_of(lambda ctx, x: x @ weight, lambda ctx, dy: dy * 3)(x)
    y.backward()
    assert (y.dtype, x.grad.dtype, x.grad.item()) == ("float16", "float32", 3)


@pytest.mark.parametrize("materializes", [True, False])
def test_unused_and_non_differentiable_results_get_zeros_or_none(materializes):
    given = []

    def forward(ctx, x):
        results = x * 2, x * 3, x * 4, x.astype("int64")
        ctx.mark_non_differentiable(results[0])
        ctx.set_materialize_grads(materializes)
        return results

    def backward(ctx, *grads):
        given.extend(None if g is None else g.item() for g in grads)
        return grads[1]

    results = layer_of(forward, backward)(leaf(1.0))
    assert [y.stop_gradient for y in results] == [True, False, False, True]
    (results[0] + results[1] * 5).backward()
    assert given == ([0, 5, 0, 0] if materializes else [None, 5, None, None])


def test_lists_of_tensors_have_lists_of_gradients():
    x, y = leaf(1.0), leaf(2.0)
    apply = layer_of(lambda ctx, pair: (pair[::-1], "text"), lambda ctx, pair: [pair[1], None])
    (a, b), _ = apply([x, y])
    (a * 3 + b * 7).backward()
    assert (x.grad.item(), y.grad, x.is_leaf) == (7, None, True)


def test_backward_may_run_a_backward_pass_of_its_own():
    w = do.Parameter(3.0)

    def backward(ctx, dy):
        (x := ctx.saved_tensor()[0].detach()).stop_gradient = False
        with do.enable_grad():
            do.autograd.backward(x * w, dy)
        return x.grad

    x = leaf(2.0)
    (layer_of(lambda ctx, x: ctx.save_for_backward(x) or x * w, backward)(x) * w).backward()
    assert (x.grad.item(), w.grad.item()) == (9, 12)


def _saving(what):
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward({"input": x, "result": y, "another": y * 1}[what])
        ctx.kept = {"y": y}
        return y

    return forward


@pytest.mark.parametrize(
    ("what", "backward"),
    [
        ("input", lambda ctx, dy: dy * ctx.saved_tensor()[0].exp()),
        ("result", lambda ctx, dy: dy * ctx.saved_tensor()[0]),
        ("another", lambda ctx, dy: dy * ctx.kept["y"]),
    ],
)
def test_a_second_derivative_flows_through_saved_inputs_and_results(what, backward):
    x = leaf(0.5)
    (slope,) = do.grad(layer_of(_saving(what), backward)(x).square(), x, create_graph=True)
    assert do.grad(slope, x)[0].item() == pytest.approx(4 * np.e)


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda ctx, dy: dy * ctx.saved_tensor()[0], "uses a tensor that forward computed"),
        (lambda ctx, dy: dy * ctx.kept["y"].item(), "takes values out of tensors"),
    ],
)
def test_a_second_derivative_that_would_lose_a_term_is_an_error(backward, message):
    x = leaf(0.5)
    (slope,) = do.grad(layer_of(_saving("another"), backward)(x) * x, x, create_graph=True)
    with pytest.raises(NotImplementedError, match=message):
        do.grad(slope, x)


def test_numpy_works_eagerly_and_is_refused_in_a_program():
    apply = layer_of(lambda ctx, x: x * 2, lambda ctx, dy: do.to_tensor(dy.numpy() * 5))
    x = leaf(1.0)
    assert do.grad(apply(x), x)[0].item() == 5
    y = do.jit.to_static(apply)(x)
    with pytest.raises(RuntimeError, match="has values only while"):
        y.backward()


def test_a_saved_tensor_that_has_changed_is_an_error():
    y, _ = Quantized.apply(x := do.ones([1, 1]), 4, weight=leaf([[1.0]]))
    x.add_(1)
    with pytest.raises(RuntimeError, match="after Quantized used it"):
        y.backward()


@pytest.mark.parametrize(
    ("forward", "backward", "error", "message"),
    [
        (lambda ctx, x: x, lambda ctx, dy: (dy, dy), ValueError, r"Mine.backward must return 1"),
        (lambda ctx, x: x, lambda ctx, dy: dy.sum(), ValueError, "for input 0: .* has shape"),
        (lambda ctx, x: x, lambda ctx, dy: 1.0, TypeError, "floats or None, got float"),
        (lambda ctx, x: {"y": x}, None, TypeError, "Mine.forward must return a tensor"),
        (lambda ctx, x: ctx.set_grad_in_dtype_consistent(False), None, ValueError, "Cast it"),
    ],
)
def test_mistakes_are_named(forward, backward, error, message):
    with pytest.raises(error, match=message):
        layer_of(forward, backward)(leaf([1.0])).backward()


def test_a_tensor_that_could_get_no_gradient_is_refused():
    with pytest.raises(TypeError, match="inside a dict or a mixed list"):
        layer_of(lambda ctx, given: given["x"], None)({"x": leaf(1.0)})


def test_a_program_that_holds_one_is_not_saved(tmp_path):
    def function(x):
        return Quantized.apply(x, 4, weight=weight)[0]

    weight, refusal = do.Parameter([[1.0]]), r"the PyLayer Quantized .* files run no code"
    with static.program_guard(main := static.Program()):
        y = function(x := static.data("x", [None, 1]))
    with pytest.raises(ValueError, match=refusal):
        static.save_inference_model(tmp_path / "m", x, y, static.Executor(), program=main)
    with pytest.raises(ValueError, match=refusal):
        do.jit.save(function, tmp_path / "m", [do.ones([1, 1])])
    assert not list(tmp_path.iterdir())
