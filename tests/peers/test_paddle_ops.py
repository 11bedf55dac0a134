"""Ops and conventions against Paddle's eager mode: the same expression, run by each library."""

import warnings

import numpy as np
import pytest

import dualopt

with warnings.catch_warnings(action="ignore"):  # it looks for ccache, which nothing here needs
    import paddle


def scaled_vectors(values, vectors):
    return (vectors.abs() + 1) * values


def inverse(u, s, vh):
    return (u / s) @ vh + 1


EXPRESSIONS = {
    "broadcast": lambda m, x: x[:, None] * x / (2 + x.abs()) - 1,
    "matmul": lambda m, x: m.matmul(x, x, transpose_y=True),
    "reshape keeps an axis for 0": lambda m, x: x.reshape([0, 2, -1]),
    "flatten": lambda m, x: x.unsqueeze([0, -1]).flatten(1, 2),
    "squeeze ignores a longer axis": lambda m, x: x[None].squeeze([0, 1]),
    "expand": lambda m, x: x.expand([2, -1, -1]),
    "split": lambda m, x: m.split(x, [1, -1], axis=1)[1],
    "stack": lambda m, x: m.stack([x, m.concat([x[1:], x[:1]])], axis=1),
    "an empty list of axes is all": lambda m, x: x.sum([]),
    "mean": lambda m, x: x.mean(0, True),
    "var is unbiased": lambda m, x: x.var(1) + x.std(),
    "logsumexp": lambda m, x: m.logsumexp(x, 1),
    "argmax": lambda m, x: x.argmax(keepdim=True),
    "remainder": lambda m, x: x % 1.25,
    "floor_divide": lambda m, x: (x * 4).astype("int64") // 3,
    "round": lambda m, x: x.round(),
    "scale": lambda m, x: m.scale(x, 2.0, 1.0, False),
    "clip": lambda m, x: x.clip(-1.2, 1.2),
    "where": lambda m, x: m.where(x > 0, x.exp(), x.tanh()),
    "gather": lambda m, x: m.gather(x, m.to_tensor([3, 0, 3]), axis=1),
    "take_along_axis": lambda m, x: m.take_along_axis(x, m.to_tensor([[1], [0], [1]]), 1),
    "diagonal": lambda m, x: m.diagonal(x, 1) + x[None].diagonal(-1, 2, 1),
    "sort": lambda m, x: m.sort(x, 0, descending=True) * x.sort(),
    "argsort": lambda m, x: m.argsort(x.round(), descending=True, stable=True),
    "argsort puts NaN last": lambda m, x: x.log().argsort(0, stable=True),
    "eigh": lambda m, x: scaled_vectors(*m.linalg.eigh(x @ x.T / 8)),
    "eigh of a triangle": lambda m, x: m.linalg.eigh(x[:, :3].detach(), "U")[0],
    "qr": lambda m, x: m.concat(m.linalg.qr(x.detach().T)),
    "complete qr": lambda m, x: m.concat(m.linalg.qr(x.detach().T, "complete"), 1),
    "r alone": lambda m, x: m.linalg.qr(x.detach(), mode="r"),
    "svd": lambda m, x: inverse(*m.linalg.svd(x)),
    "integers divide into floats": lambda m, x: m.arange(5) / 2,
    "booleans add up in int64": lambda m, x: (x > 0).sum(),
    "promotion": lambda m, x: x + x.astype("float64"),
    "full is float32": lambda m, x: m.full([2], 3),
    "ties in maximum": lambda m, x: m.maximum(x, m.full_like(x, 0.5)),
    "ties in max": lambda m, x: x.max(),
    "bounds of clip": lambda m, x: x.clip(-1.5, 0.5),
}
VALUES = np.float32([[-1.5, 0.5, 2.5, 0.3], [2.5, -0.7, 1.1, -2.2], [0.9, 1.5, -0.5, 1.9]])


def outcome(library, expression):
    x = library.to_tensor(VALUES, stop_gradient=False)
    result = expression(library, x)
    if not result.is_floating_point() or result.stop_gradient:
        return [result.numpy()]
    (result * result).sum().backward()
    return [result.numpy(), x.grad.numpy()]


@pytest.mark.parametrize("expression", EXPRESSIONS.values(), ids=EXPRESSIONS)
def test_values_dtypes_and_gradients_are_paddles(expression):
    pairs = zip(outcome(dualopt, expression), outcome(paddle, expression), strict=True)
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize("library", [dualopt, paddle])
def test_a_cleared_gradient_reads_as_zeros_or_none(library):
    x = library.to_tensor([1.0], stop_gradient=False)
    x.sum().backward()
    x.clear_gradient()
    assert x.grad.tolist() == [0]
    x.clear_gradient(False)
    assert x.grad is None


@pytest.mark.parametrize("library", [dualopt, paddle])
def test_set_grad_enabled_acts_without_a_with_block(library):
    with library.set_grad_enabled(True):
        library.set_grad_enabled(False)
        assert not library.is_grad_enabled()


@pytest.mark.parametrize(
    "call",
    [
        lambda p, x: x.reshape(-1, 3),
        lambda p, x: p.reshape(x, 4, 6),
        lambda p, x: x[:1].expand(5, 3, 4),
        lambda p, x: x.transpose(0, -1),
        lambda p, x: p.ones(2, 3, dtype="int32"),
        lambda p, x: p.zeros(2, 3),
        lambda p, x: p.round(x, 2),
        lambda p, x: x.round(decimals=-1),
    ],
)
def test_separate_sizes_and_decimals_mean_what_they_do_in_paddle(call):
    x = np.random.default_rng(0).normal(0, 30, (2, 3, 4)).astype("float32")
    ours, theirs = (call(p, p.to_tensor(x)).numpy() for p in (dualopt, paddle))
    np.testing.assert_array_equal(ours, theirs, strict=True)
