"""Second derivatives of every op: against finite differences, and against the other mode."""

from functools import partial

import numpy as np
import pytest

import dualopt as do
from dualopt import nn, static
from dualopt.eager.dispatch import apply, apply_all
from dualopt.eager.op import OPS, Op, like_input
from dualopt.eager.ops.recurrent import recur
from dualopt.nn import functional as F
from tests.bits import assert_same_bits
from tests.eager.cases import CASES, Case

_LABELS, _IGNORING = np.int64([2, 0, 1]), np.int64([2, -100, 1])
_SEEN = np.array([[True, False, True], [False, False, False]])
_STATISTICS = np.float64([0.5, -1]), np.float64([2, 0.5])


def _more(name, op, *inputs, free=True):
    return Case(name, op, None, inputs, free=free)


def _attention(**options):
    return partial(F.scaled_dot_product_attention, **options)


def _in_evaluation(x, weight, bias):
    return F.batch_norm(x, *(do.to_tensor(s, x.dtype) for s in _STATISTICS), weight, bias)


def _vectors(x):
    return do.linalg.eigh(x + x.mT)[1].square()


def _gru(x, weight, bias, lengths, h):
    return recur("gru", x, weight, bias, lengths, [h], reverse=True)[0]


_NHWC = {"data_format": "NHWC"}
LAYERS = [
    _more("cross_entropy", F.cross_entropy, (3, 4), _IGNORING),
    _more("cross_entropy:each", partial(F.cross_entropy, reduction="none"), (3, 4), _LABELS),
    _more("cross_entropy:soft", partial(F.cross_entropy, soft_label=True), (3, 4), (3, 4)),
    _more("cross_entropy:smooth", partial(F.cross_entropy, label_smoothing=0.1), (3, 4), _LABELS),
    _more("mse_loss", F.mse_loss, (3,), (3,)),
    _more("bce", lambda x: F.binary_cross_entropy(F.sigmoid(x), [0, 0.5, 1]), (3,), free=False),
    _more("gru", _gru, (2, 3, 6), (6, 2), (6,), _LABELS, (3, 2), free=False),
    _more("embedding", lambda w, ids: F.embedding(ids, w, 1), (3, 2), _LABELS, free=False),
    _more("dropout", F.dropout, (3, 4)),
    _more("rms_norm", lambda x, w: F.rms_norm(x, [4], w)[0], (3, 4), (4,), free=False),
    _more("batch_norm:evaluation", _in_evaluation, (3, 2), (2,), (2,), free=False),
    _more(
        "conv2d:options",
        partial(F.conv2d, stride=2, padding=1, dilation=(1, 2), groups=2, **_NHWC),
        *((2, 4, 4, 2), (4, 1, 2, 2), (4,)),
        free=False,
    ),
    _more("max_pool2d:last", lambda x: F.max_pool2d(x, 3, 2, 1, **_NHWC), (2, 4, 3, 2)),
    _more("avg_pool2d:padded", lambda x: F.avg_pool2d(x, 3, 2, 1, True), (1, 2, 4, 3)),
    _more(
        "attention:grouped",
        _attention(is_causal=True, dropout_p=0.25),
        *((2, 3, 4, 2), (1, 3, 2, 2), (1, 3, 2, 3)),
        free=False,
    ),
    _more("attention:masked", _attention(), (1, 2, 1, 2), *[(1, 3, 1, 2)] * 2, _SEEN, free=False),
    _more("attention:itself", lambda x: _attention()(x, x, x), (1, 3, 2, 2), free=False),
    _more("attention:packed", lambda x: _attention()(*x.split(3, 2)), (1, 3, 3, 2), free=False),
    _more("eigh:vectors", _vectors, (3, 3)),
]
_WITH_ZERO = np.float64([0, -1, 2])  # where a formula that is made of pieces has its seam


def _unrolled(x):
    return nn.RNN(nn.LSTMCell(2, 2).to(dtype="float64"))(x)[0]


OF_PLAIN_OPS = [
    _more("nll_loss", F.nll_loss, (3, 4), _IGNORING),
    _more("binary", lambda x: F.binary_cross_entropy(x.sigmoid(), [1, 0, 0.25]), (3,)),
    _more("binary:logits", F.binary_cross_entropy_with_logits, _WITH_ZERO, _SEEN[0]),
    _more("kl_div", lambda x: F.kl_div(x, [0.25, 0, 0.75]), (3,)),
    *(_more(name, getattr(F, name), (4,), (4,)) for name in ("l1_loss", "smooth_l1_loss")),
    *(_more(name, getattr(F, name), (2, 3)) for name in ("elu", "leaky_relu", "normalize")),
    _more("smooth_l1_loss:exact", F.smooth_l1_loss, _WITH_ZERO, _WITH_ZERO),
    _more("pow:polynomial", lambda x: x[:, None] ** do.arange(3, dtype="float64"), _WITH_ZERO),
    _more("pow:exponent_0", do.pow, np.float64([0.5, 2, 3]), _WITH_ZERO),
    _more("pow:base_0", lambda y: do.zeros([1], "float64") ** y, np.float64([2])),
    _more("softplus", F.softplus, _WITH_ZERO),
    _more("pad", lambda x: F.pad(x, [1, 2], "reflect", data_format="NCL"), (1, 2, 3)),
    _more("conv1d", F.conv1d, (1, 2, 4), (2, 2, 2)),
    _more("group_norm", lambda x, w: F.group_norm(x, 2, weight=w), (2, 4, 2, 1), (4,)),
    _more("cell", _unrolled, (1, 2, 2)),
]
_FIRST_SHAPES = {case.name: case for case in reversed(CASES) if not case.writes}
WITH_GRADIENTS = [*_FIRST_SHAPES.values(), *LAYERS, *OF_PLAIN_OPS]


def tensors_of(arrays):
    return [do.to_tensor(array, stop_gradient=array.dtype.kind in "biu") for array in arrays]


def first_gradients(case, inputs, *, create_graph):
    """The sine makes the op's incoming gradient depend on the inputs too."""
    do.seed(3)
    floats = [x for x in inputs if x.is_floating_point()]
    result = case.op(*inputs)
    if not floats or result.stop_gradient:
        return floats, []
    return floats, do.grad(result.sin(), floats, create_graph=create_graph, allow_unused=True)


def along(directions, gradients):
    """Return the gradient of which the gradient is the Hessian times the directions."""
    pairs = zip(directions, gradients, strict=True)
    return sum((g * do.to_tensor(d, g.dtype)).sum() for d, g in pairs if g is not None)


def values(gradients, like):
    pairs = zip(gradients, like, strict=True)
    return [np.zeros(x.shape) if g is None else g.numpy() for g, x in pairs]


def directions_for(arrays):
    rng = np.random.default_rng(2)
    return [rng.normal(size=a.shape) for a in arrays if a.dtype.kind not in "biu"]


@pytest.mark.parametrize("case", WITH_GRADIENTS, ids=str)
@pytest.mark.not_emulated
def test_hessian_vector_products_match_finite_differences(case):
    arrays = case.arrays("float64")
    directions = directions_for(arrays)

    def gradients_at(step):
        steps = iter(directions)
        moved = [a if a.dtype.kind in "biu" else np.asarray(a + step * next(steps)) for a in arrays]
        floats, found = first_gradients(case, tensors_of(moved), create_graph=False)
        return found and values(found, floats)

    floats, first = first_gradients(case, tensors_of(arrays), create_graph=True)
    assert len(first) == len(gradients_at(0))  # none for a comparison, say
    if not first:
        return
    second = do.grad(along(directions, first), floats, allow_unused=True)
    for actual, expected in zip(values(first, floats), gradients_at(0), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=1e-12)
    sides = zip(values(second, floats), gradients_at(1e-6), gradients_at(-1e-6), strict=True)
    for actual, above, below in sides:
        np.testing.assert_allclose(actual, (above - below) / 2e-6, rtol=1e-5, atol=1e-6)


_RECORDED = {
    "normalize",
    "conv2d",
    "max_pool2d:last",
    "gather",
    "cross_entropy",
    "attention:grouped",
}


@pytest.mark.parametrize("case", [c for c in WITH_GRADIENTS if c.name in _RECORDED], ids=str)
@pytest.mark.not_emulated
def test_a_program_gives_the_second_derivatives_of_eager_mode(case):
    arrays = case.arrays("bfloat16" if case.name == "cross_entropy" else "float64")

    def second_derivatives(inputs):
        floats, first = first_gradients(case, inputs, create_graph=True)
        return [*first, *do.grad(along(directions_for(arrays), first), floats)]

    with static.program_guard(main := static.Program()):
        feeds = [
            static.data(f"x{k}", [None] * a.ndim if case.free else a.shape, a.dtype)
            for k, a in enumerate(arrays)
        ]
        for feed in feeds:
            feed.stop_gradient = False
        fetches = second_derivatives(feeds)
    expected = [x.numpy() for x in second_derivatives(tensors_of(arrays))]
    do.seed(3)
    feed = {f"x{k}": array for k, array in enumerate(arrays)}
    assert_same_bits(static.Executor().run(main, feed, fetches), expected)


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "silu", "gelu", "softmax", "log_softmax"])
@pytest.mark.not_emulated
def test_third_derivatives_match_finite_differences(name):
    def derivative(array, order):
        x = do.to_tensor(array, stop_gradient=False)
        y = getattr(F, name)(x)
        for _ in range(order):
            (y,) = do.grad(y, x, do.to_tensor([1.0, -2.0, 0.5], "float64"), create_graph=True)
        return y.numpy()

    at, step = np.float64([0.3, -1.2, 2.0]), np.float64([1.0, -2.0, 0.5]) * 1e-6
    expected = (derivative(at + step, 2) - derivative(at - step, 2)) / 2e-6
    np.testing.assert_allclose(derivative(at, 3), expected, rtol=1e-6, atol=1e-8)


@pytest.fixture
def own_ops():
    before = dict(OPS)
    yield
    OPS.clear()
    OPS.update(before)


def _copy(device, out, x):
    for array in out if isinstance(out, tuple) else [out]:
        array[...] = x


def test_a_gradient_kernel_without_a_gradient_raises_and_loses_no_term(own_ops):
    kernel = Op("opaque", like_input, _copy)
    op = Op("squares", like_input, _copy, lambda k, g, out, x: g * apply(kernel, x))
    x = do.to_tensor([1.0], stop_gradient=False)
    (first,) = do.grad(apply(op, x) * x, x, create_graph=True)
    with pytest.raises(NotImplementedError, match="cannot be differentiated: opaque has no"):
        do.grad(first, x)


def test_a_gradient_that_reads_a_saved_statistic_raises_and_loses_no_term(own_ops):
    op = Op(
        "saving",
        lambda x: [like_input(x)] * 2,
        _copy,
        several=True,
        saves=1,
        gradients=lambda wanted, grads, outs, x: [grads[0] * outs[1] * x],
    )
    x = do.to_tensor([1.0], stop_gradient=False)
    (first,) = do.grad(apply_all(op, x)[0], x, create_graph=True)
    with pytest.raises(NotImplementedError, match="the gradient of saving has none"):
        first.backward()
