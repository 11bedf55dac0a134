"""The ops that select, repeat, scatter, contract and measure, against Paddle's eager mode."""

import math
import warnings

import numpy as np
import pytest

import dualopt

with warnings.catch_warnings(action="ignore"):  # it looks for ccache, which nothing here needs
    import paddle

X = np.float32([[-1.5, 0.5, 2.4, 0.3], [2.5, -0.7, 1.1, -2.2], [0.9, 1.6, -0.4, 1.9]])
Y = np.float32([[0.2, -1.2, 0.8, 2.1], [1.3, 0.6, -2.6, 0.1], [-0.9, 2.8, 1.7, -0.6]])
PLACES = [[0, 0, 3, 0], [1, 2, 2, 3], [3, 1, 0, 2]]

EXPRESSIONS = """
x.topk(2)
m.topk(x, 2, axis=0, largest=False)
m.topk(x.flatten(), ints(3))
x.log().topk(3)[1]
x.cumsum()
m.cumsum(x, 0)
x.cumsum(-1, "float64")
ints([[1, 2], [3, 4]]).astype("int32").cumsum(1)
x.cumprod(1)
m.cumprod(x.round(), 1)
x.prod(0, True)
m.searchsorted(x.detach().sort(), y.detach(), right=True)
x.tile([2, 1, 2])
x.repeat(2, 3)
x.repeat([2, 1, 2])
m.empty(2, 3).zero_()
x.view(4, 3)
x.view([-1])
m.tile(x, ints([1, 2]))
x.chunk(2, -1)
x.unbind(1)
m.unstack(x)
x.masked_fill(y > 0, -9.0)
x[0].masked_fill(y > 0, 2)
x.repeat_interleave(2)
x.repeat_interleave(3, 1)
x.repeat_interleave(ints([2, 0, 1]), 0)
m.bmm(x.reshape(2, 3, 2), y.reshape(2, 2, 3))
x.mm(y.T)
m.dot(x, y)
x[0].dot(y[1])
m.dot(ints([1, 2]), ints([3, 4]))
m.outer(x, y[0])
m.add_n([x, y, x])
m.einsum("ij,kj->ik", x, y)
m.einsum("ij,ij", x, y)
m.einsum("ij,ij->j", x, y)
m.einsum("i, j", x[0], y[:, 0])
m.einsum("ij->", x)
m.einsum("bA", x)
m.einsum("ii", x[:, :3])
m.einsum("ii->i", x[:, :3])
m.einsum("ij,kl,jl->ik", x, y, x.T @ y)
m.einsum("...j,...j->...", x[:, None], y)
m.einsum("bqhd,bkhd->bhqk", x.reshape(1, 3, 2, 2), y.reshape(1, 3, 2, 2))
m.einsum("i...,ij->j...", x.reshape(3, 2, 2), y)
x.norm()
m.norm(x, axis=1, keepdim=True)
m.norm(x, "fro", [0, 1])
m.norm(x, "nuc")
m.norm(x, 1)
m.norm(x, 2, keepdim=True)
m.norm(x, math.inf)
m.norm(x, dtype="float64")
m.norm(x - x.detach())
[m.linalg.norm(x, p, 0) for p in (1, 3, 0.5, -1, math.inf, -math.inf)]
[m.linalg.norm(x, p, [0, 1]) for p in (1, -1, 2, -2, math.inf, -math.inf)]
[m.linalg.matrix_norm(x.reshape(2, 2, 3), p, [2, 0], True) for p in (1, math.inf, "fro")]
m.linalg.vector_norm(x.reshape(2, 2, 3), 3, [0, 2])
m.linalg.vector_norm(x.detach().round(), 0)
[m.dist(x, y[0], p) for p in (2, 1, math.inf)]
m.isclose(x, y, 0.5, 0.4)
[m.allclose(x, x + gap) for gap in (1e-7, 1e-3)]
[m.allclose(x.log(), x.log(), equal_nan=flag) for flag in (False, True)]
m.isclose(1 / x.round(), 1 / x.round())
[m.equal_all(x, other) for other in (x + 0, y, x[0])]
x.flip([0, -1])
x.flip([])
x.roll(5)
m.roll(x, [1, -1], [0, 1])
x[None].permute(2, 0, 1)
m.moveaxis(x[None], [0, 1], [2, 0])
m.broadcast_to(x, [2, -1, 4])
x[0].expand_as(y)
m.meshgrid(x[0], y[:, 0])
m.meshgrid([x[0], y[:, 0], x[1, :2]], indexing="xy")
[m.diag(x[0], offset) for offset in (0, 2, -1)]
m.diag(x[0].detach(), 1, 7)
m.diag(x, 1)
m.trace(x, 1)
x.abs().log2() + y.abs().log10()
x.mean(0, dtype="float64")
x.unsqueeze(ints([0, 2]))
x.sum(ints([0, 1]))
[m.numel(x), m.shape(x), m.shape(x[0, 0])]
m.index_select(x, ints([3, 3, 0]), 1)
m.index_sample(x, ints(PLACES))
m.gather_nd(x, ints([[[2, 1], [0, 3]]]))
m.gather_nd(x, ints([[2], [2]]))
m.take_along_axis(x, ints([[3, 1]]), 1, broadcast=False)
x.masked_select(y[0] > 0)
m.nonzero(x > 0)
m.where(x > 0)
m.unique(ints(PLACES), True, True, True)
m.unique(ints(PLACES) // 2, False, True, True, 1)
m.slice(x, [1, 0], [-3, ints([1])], [9, 2])
m.nan_to_num(x.detach().round().log() - y.detach().round().abs().log())
m.nan_to_num(x + m.to_tensor([math.nan, math.inf, -math.inf, 0]), 1.0, 2.0, 3.0)
[x.round().detach().amax(1), m.amin(x + (x.round() - x).detach())]
m.tensor.triu(x)
x.repeat(2)
m.scatter(x, ints([2, 0]), y[:2])
m.scatter(x, ints([1, 1, 0]), y.detach())
m.scatter(x, ints([1, 1, 0]), y, overwrite=False)
m.scatter_nd_add(x, ints([[1, 2], [0, 0], [1, 2]]), y[0, :3])
m.index_add(x, ints([3, 3, 0, 1]), 1, y)
x.put_along_axis(ints([[1], [3], [0]]), 9.0, 1)
x.put_along_axis(ints(PLACES), y, 1)
x.put_along_axis(ints([[2, 0]]), y.detach(), 1, broadcast=False)
[x.put_along_axis(ints(PLACES), y, 1, how) for how in ("add", "mul", "mean", "amax", "amin")]
[x.put_along_axis(ints(PLACES), y, 1, how, False) for how in ("add", "mul", "mean", "amax")]
[ints(PLACES).put_along_axis(ints(PLACES), ints(PLACES) + 2, 1, how) for how in ("add", "mul")]
ints(PLACES).put_along_axis(ints(PLACES), ints(PLACES) * 3 - 8, 1, "mean")
m.ones(2, 4, device="cpu", requires_grad=True) * x[0]
"""


def outcome(library, expression):
    x, y = (library.to_tensor(values, stop_gradient=False) for values in (X, Y))
    names = {"m": library, "ints": library.to_tensor, "x": x, "y": y}
    found = eval(expression, {**globals(), **names})
    results = list(found) if isinstance(found, list | tuple) else [found]
    rng, terms = np.random.default_rng(0), []
    for result in results:
        if result.is_floating_point() and not result.stop_gradient:
            weights = library.to_tensor(np.asarray(rng.uniform(0.5, 2, result.shape), "float32"))
            terms.append((result.astype("float32") * weights).sum())
    if terms:
        sum(terms[1:], terms[0]).backward()
    gradients = [np.zeros_like(X) if t.grad is None else t.grad.numpy() for t in (x, y)]
    return [*(result.numpy() for result in results), *gradients]


@pytest.mark.parametrize("expression", EXPRESSIONS.strip().splitlines())
def test_values_dtypes_and_gradients_are_paddles(expression):
    for ours, theirs in zip(outcome(dualopt, expression), outcome(paddle, expression), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_draws_each_pair_as_often_as_paddle(replacement):
    rows, shares = 20_000, []
    for library in (dualopt, paddle):
        library.seed(0)
        weights = library.to_tensor([1.0, 0.0, 3.0, 6.0]).tile([rows, 1])
        drawn = library.multinomial(weights, 2, replacement).numpy()
        assert drawn.dtype == np.int64
        shares.append(np.bincount(drawn @ [4, 1], minlength=16) / rows)
    np.testing.assert_array_equal(shares[0] > 0, shares[1] > 0)
    np.testing.assert_allclose(*shares, atol=4 * math.sqrt(2 * 0.25 / rows))


def test_the_limits_of_dtypes_are_paddles():
    for dtype in ("float16", "bfloat16", "float32", "float64"):
        ours, theirs = (library.finfo(getattr(library, dtype)) for library in (dualopt, paddle))
        assert ours.dtype == theirs.dtype
        for name in vars(ours).keys() - {"dtype"}:
            value = getattr(ours, name)
            assert value == pytest.approx(getattr(theirs, name), rel=1e-6, abs=0), (dtype, name)


@pytest.mark.parametrize("library", [dualopt, paddle])
def test_uniform_in_place_draws_from_0_to_1(library):
    drawn = library.zeros([1000]).uniform_().numpy()
    assert 0 <= drawn.min() < 0.1 < 0.9 < drawn.max() < 1
