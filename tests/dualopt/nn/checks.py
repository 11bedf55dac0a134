"""Two checks of a function of tensors: against finite differences, and against the other mode."""

import numpy as np

import dualopt
from dualopt import static
from tests.bits import assert_same_bits


def assert_gradient_matches_differences(function, x):
    """The gradient of a random mixture of the outputs, at the float64 array `x`."""
    leaf = dualopt.to_tensor(x, stop_gradient=False)
    out = function(leaf)
    mixture = np.random.default_rng(1).normal(size=out.shape)
    out.backward(np.asarray(mixture))
    expected = np.zeros_like(x)
    for at in np.ndindex(x.shape):
        step = np.zeros_like(x)
        step[at] = 1e-6
        up, down = (function(dualopt.to_tensor(x + s)).numpy() for s in (step, -step))
        expected[at] = ((up - down) * mixture).sum() / 2e-6
    np.testing.assert_allclose(leaf.grad.numpy(), expected, rtol=1e-6, atol=1e-8)


def recorded(function, *arrays):
    """Record `function`, with every size of every input free, and run it on the arrays."""
    main = static.Program()
    with static.program_guard(main):
        inputs = [static.data(f"x{k}", [None] * a.ndim, a.dtype) for k, a in enumerate(arrays)]
        fetches = function(*inputs)
    return static.Executor().run(main, {f"x{k}": a for k, a in enumerate(arrays)}, fetches)


def assert_modes_agree(function, *arrays):
    """The result, and its gradient by the first array."""

    def with_gradient(x, *rest):
        x.stop_gradient = False
        out = function(x, *rest)
        out.backward()
        return [out, x.grad]

    eager = with_gradient(*map(dualopt.to_tensor, arrays))
    assert_same_bits(recorded(with_gradient, *arrays), eager)
