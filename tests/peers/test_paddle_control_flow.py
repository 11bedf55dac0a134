"""Branches and loops against Paddle's: the same function, run by each library."""

import warnings

import numpy as np
import pytest

import dualopt

with warnings.catch_warnings(action="ignore"):  # it looks for ccache, which nothing here needs
    import paddle


def branching(m, x, n):
    return m.static.nn.cond(n > 1, lambda: (x * x, [x.sin()]), lambda: (x.exp(), [-x]))[1][0] * x


def first_true(m, x, n):
    return m.static.nn.case([(n > 2, x.sin), (n > 1, x.cos), (n > 5, x.exp)])


def numbered(m, x, n):
    return m.static.nn.switch_case(n, {9: lambda: x**3, 0: lambda: x.tanh(), 2: lambda: 2 * x})


def looping(m, x, n):
    def body(i, h):
        return [i + 1, m.static.nn.cond(i % 2 == 0, lambda: (h @ x).tanh(), lambda: h * x)]

    values = [m.zeros([1], "int64"), x + 1]
    if m is paddle and not x.stop_gradient:  # its eager loop overwrites what gradients need
        while values[0] < n:
            values = body(*values)
        return values[1]
    return m.static.nn.while_loop(lambda i, h: i < n, body, values)[1]


@pytest.mark.parametrize("function", [branching, first_true, numbered, looping])
def test_values_and_gradients_are_paddles(function):
    values = np.random.default_rng(0).normal(size=(3, 3))
    captured = dualopt.jit.to_static(lambda x, n: function(dualopt, x, n))
    for n in range(4):
        found = []
        for m, call in ((paddle, lambda *args: function(paddle, *args)), (dualopt, captured)):
            x = m.to_tensor(values, stop_gradient=False)
            (out := call(x, m.to_tensor([n]))).sum().backward()
            found.append([out.numpy(), x.grad.numpy(), call(x.detach(), m.to_tensor([n])).numpy()])
        np.testing.assert_allclose(found[1], found[0], rtol=1e-12)
