"""`grad`, hooks and `PyLayer` against Paddle's eager mode: the same code, run by each library."""

import warnings

import numpy as np
import pytest

import dualopt

with warnings.catch_warnings(action="ignore"):  # it looks for ccache, which nothing here needs
    import paddle

RANDOM = np.random.default_rng(0)
IMAGES, FILTERS = RANDOM.normal(size=(2, 3, 4, 4)), RANDOM.normal(size=(3, 3, 2, 2))


def _batch_norm(m, x, w):
    mean, variance = m.zeros([3], "float64"), m.ones([3], "float64")
    weight, bias = w.mean([1, 2, 3]), w.sum([0, 2, 3])
    return m.nn.functional.batch_norm(x, mean, variance, weight, bias, training=True)


# Those of which Paddle has a second derivative.
EXPRESSIONS = {
    "arithmetic": lambda m, x, w: (x * x - w.mean()) / (2 + x.abs()) ** 1.5,
    "exp and log": lambda m, x, w: ((x * w.mean()).exp() + 1).log().sqrt(),
    "tanh and sigmoid": lambda m, x, w: (x * w.sum()).tanh() * m.nn.functional.sigmoid(x),
    "relu": lambda m, x, w: m.nn.functional.relu(x * w.sum()) * m.nn.functional.leaky_relu(x),
    "silu": lambda m, x, w: m.nn.functional.silu(x * w.sum()),
    "matmul": lambda m, x, w: m.matmul(x, w.reshape([9, 4]), transpose_y=True),
    "layout": lambda m, x, w: m.concat([x.transpose([0, 1, 3, 2]), x[:1]]) * w.sum(),
    "gather": lambda m, x, w: m.gather(x * w.sum(), m.to_tensor([1, 1, 0])),
    "conv2d": lambda m, x, w: m.nn.functional.conv2d(x, w, stride=2, padding=1),
    "avg_pool2d": lambda m, x, w: m.nn.functional.avg_pool2d(x * w.sum(), 2),
    "batch_norm": _batch_norm,
}


def leaves(m, *arrays):
    return [m.to_tensor(array, stop_gradient=False) for array in arrays]


def penalty_gradients(m, expression):
    x, w = leaves(m, IMAGES, FILTERS)
    (slope,) = m.grad(expression(m, x, w).sin().sum(), x, create_graph=True)
    (slope * slope).sum().backward()
    return slope, x.grad, w.grad


def assert_alike(script, *arguments):
    pairs = zip(script(dualopt, *arguments), script(paddle, *arguments), strict=True)
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-6, atol=1e-9, strict=True)


@pytest.mark.parametrize("expression", EXPRESSIONS.values(), ids=EXPRESSIONS)
def test_a_gradient_penalty_has_paddles_gradients(expression):
    assert_alike(penalty_gradients, expression)


def test_hooks_and_retained_gradients_are_paddles():
    def script(m):
        (x,) = leaves(m, [2.0])
        x.register_hook(lambda g: g * 10)
        h = x * x
        h.register_hook(lambda g: g + 1)
        h.retain_grads()
        y = h * 3 + h + x
        found = [*m.grad(y, [x, h], retain_graph=True), h.grad.clone()]
        for seed in (1.0, 2.0):
            m.autograd.backward([y], [m.to_tensor([seed])], retain_graph=True)
        return [*found, h.grad, x.grad]

    assert_alike(script)


def test_a_py_layer_has_paddles_first_and_second_derivatives():
    def script(m):
        class Pair(m.autograd.PyLayer):
            @staticmethod
            def forward(ctx, x, power, w):
                ctx.save_for_backward(x, w)
                return x**power * w.sum(), x + 1

            @staticmethod
            def backward(ctx, dy, unused):
                x, w = ctx.saved_tensor()
                return dy * x * w.sum() + unused, w * dy.sum()

        x, w = leaves(m, IMAGES, FILTERS)
        slopes = m.grad(Pair.apply(x, 2, w)[0].sum(), [x, w], create_graph=True)
        return [*slopes, *m.grad(slopes[0].square().sum(), [x, w])]

    assert_alike(script)
