"""The table of op cases: what to call, on which inputs, and the formula that it must equal."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

import dualopt as do
from dualopt.eager.ops import normalizing, pointwise, training
from dualopt.kernels.dtypes import as_dtype
from dualopt.nn import functional as F

FLOATS = ["float64", "float32", "float16", "bfloat16"]


@dataclass(frozen=True)
class Case:
    """`op` takes tensors and `formula` arrays. An input is a shape of floats, or an array."""

    name: str
    op: Callable
    formula: Callable
    inputs: tuple
    positive: bool = False
    free: bool = True
    """Whether a program may declare all the inputs' sizes None."""
    writes: bool = False
    """Whether no gradient flows, as when the op changes a tensor in place."""

    @property
    def op_name(self):
        return self.name.partition(":")[0]

    def arrays(self, dtype):
        rng = np.random.default_rng(7)

        def drawn(shape):
            signs = 1 if self.positive else rng.choice([-1, 1], shape)
            return np.asarray(signs * rng.uniform(0.25, 2, shape)).astype(as_dtype(dtype))

        return [drawn(x) if isinstance(x, tuple) else x for x in self.inputs]

    def __str__(self):
        return f"{self.name}{[getattr(x, 'shape', x) for x in self.inputs]}".replace(" ", "")


CASES = []


def case(name, op, formula, *inputs, **options):
    CASES.append(Case(name, op, formula, inputs, **options))


def alike(name, function, *inputs, **options):
    """Add an expression that tensors and arrays both understand."""
    case(name, function, function, *inputs, **options)


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def _gelu_tanh(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


_erf = np.vectorize(math.erf, otypes=[float])

_OF_POSITIVES = {"sqrt": np.sqrt, "rsqrt": lambda x: x**-0.5, "log": np.log, "log1p": np.log1p}
_UNARY = {
    **{n: getattr(np, n) for n in ["abs", "sign", "floor", "ceil", "round", "square", "exp"]},
    **{n: getattr(np, n) for n in ["expm1", "sin", "cos", "tanh", "reciprocal", "logical_not"]},
    **_OF_POSITIVES,
    "neg": np.negative,
    "sigmoid": _sigmoid,
    "erf": _erf,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
}
for name, formula in _UNARY.items():
    for shape in [(3, 5), (), (0, 2)]:
        case(name, getattr(pointwise, name), formula, shape, positive=name in _OF_POSITIVES)
for name in ["floor", "ceil", "round"]:
    case(f"{name}:integers", getattr(do, name), np.copy, np.int64([2**40 + 1]))
case("gelu:tanh", partial(pointwise.gelu, approximate=True), _gelu_tanh, (3, 5))
case("sigmoid:strided", lambda x: x.T[::2].sigmoid(), lambda x: _sigmoid(x.T[::2]), (3, 5))
for name in ["isnan", "isinf", "isfinite"]:
    case(name, getattr(do, name), getattr(np, name), np.float32([0, np.nan, np.inf, -np.inf]))

_BINARY = {
    **{n: getattr(np, n) for n in ["add", "subtract", "multiply", "divide", "floor_divide"]},
    **{n: getattr(np, n) for n in ["remainder", "maximum", "minimum", "pow", "equal", "not_equal"]},
    **{n: getattr(np, n) for n in ["less_equal", "greater_equal"]},
    "less_than": np.less,
    "greater_than": np.greater,
}
for name, formula in _BINARY.items():
    for shapes in [((3, 4), (3, 4)), ((2, 1, 4), (3, 1)), ((), (3,)), ((), ()), ((0, 3), (3,))]:
        case(name, getattr(do, name), formula, *shapes, positive=name == "pow")
for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge"]:
    function = getattr(operator, name)
    alike(f"__{name}__", lambda x, f=function: f(x, 0.75), (2, 3), positive=name == "pow")
    alike(f"__r{name}__", lambda x, f=function: f(1.5, x), (2, 3))
for name in ["eq", "ne"]:
    alike(f"__{name}__", getattr(operator, name), np.int64([1, 2, 3]), np.int64([[2], [3]]))
alike("__pow__:2", lambda x: x**2, (2, 3))
alike("__pow__:3", lambda x: x**3, (2, 3))
alike("__neg__", operator.neg, (2, 3))
alike("__abs__", abs, (2, 3))

_TRUTHS = np.array([True, False]), np.array([[True], [False]])
for name in ["and", "or", "xor"]:
    case(f"logical_{name}", *(getattr(m, f"logical_{name}") for m in (do, np)), *_TRUTHS)
    alike(f"__{name}__", getattr(operator, f"__{name}__"), *_TRUTHS)
alike("__invert__", operator.invert, _TRUTHS[0])
case("where", do.where, np.where, _TRUTHS[1], (2, 3), (3,))
case("where:number", lambda x: do.where(x > 0, x, 0.5), lambda x: np.where(x > 0, x, 0.5), (6,))
alike("clip", lambda x: x.clip(-1, 0.5), (3, 4))
alike("clip:above", lambda x: x.clip(max=0.5), (3, 4))
case("scale", lambda x: x.scale(3.0, 1.0), lambda x: x * 3 + 1, (4,))
case("scale:before", lambda x: x.scale(3.0, 1.0, False), lambda x: (x + 1) * 3, (4,))

_REDUCTIONS = {
    **{n: getattr(np, n) for n in ["sum", "mean", "max", "min"]},
    "var": partial(np.var, ddof=1),
    "std": partial(np.std, ddof=1),
    "logsumexp": lambda x, **how: np.log(np.sum(np.exp(x), **how)),
    "all": np.all,
    "any": np.any,
    "argmax": np.argmax,
    "argmin": np.argmin,
}
for name, formula in _REDUCTIONS.items():
    source = np.arange(24).reshape(2, 3, 4) % 5 > 2 if name in ("all", "any") else (2, 3, 4)
    several = 0 if name.startswith("arg") else (0, -1)
    for axis, keep in [(None, False), (None, True), (1, True), (several, False)]:
        op = partial(getattr(do, name), axis=axis, keepdim=keep)
        case(f"{name}:{axis},{keep}", op, partial(formula, axis=axis, keepdims=keep), source)
    case(name, partial(getattr(do, name), axis=1), partial(formula, axis=1), (0, 3))
    if name not in ("var", "std"):
        case(name, getattr(do, name), formula, ())
alike("sum", lambda x: x.sum(0), (0, 3))
alike("sum:transposed", lambda x: x.T.sum(0), (9, 17))
alike("sum:bool", lambda x: x.sum(), _TRUTHS[0])
case("var:biased", lambda x: x.var(unbiased=False), np.var, (5,))
for axis, shape in [(-1, (3, 4)), (0, (3, 4)), (-1, (0, 4)), (-1, ())]:
    exact = partial(_softmax, axis=axis)
    case(f"softmax:{axis}", partial(normalizing.softmax, axis=axis), exact, shape)
    logarithm = partial(normalizing.log_softmax, axis=axis)
    case(f"log_softmax:{axis}", logarithm, lambda x, f=exact: np.log(f(x)), shape)


def _standardized(x, axes):
    over = {"axis": tuple(range(-axes, 0)), "keepdims": True}
    return (x - x.mean(**over)) / np.sqrt(x.var(**over) + 0.125)


for axes, shape in [(1, (3, 5)), (1, (0, 5)), (2, (2, 3, 2))]:
    op = partial(normalizing.normalize, axes=axes, epsilon=0.125)
    plain = partial(_standardized, axes=axes)
    case("normalize", op, lambda x, w, b, f=plain: f(x) * w + b, shape, *[shape[-axes:]] * 2)
    case("normalize:plain", partial(op, weight=None, bias=None), plain, shape)
case(
    "rms_norm",
    lambda x, w: F.rms_norm(x, [5], w, 0.125)[0],
    lambda x, w: x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.125) * w,
    (3, 5),
    (5,),
    free=False,
)
case(
    "binary_cross_entropy",
    lambda x: F.binary_cross_entropy(x.sigmoid(), do.ones_like(x), reduction="none"),
    lambda x: -np.log(_sigmoid(x)),
    (2, 3),
)
case("when_training", lambda x: training.when_training(x * 2, x), lambda x: x * 2, (2, 3))


def _windows(x):
    return np.lib.stride_tricks.sliding_window_view(x, (2, 2), (2, 3))


def _batch_normalized(x, weight, bias):
    mean, variance = do.zeros([3], x.dtype), do.ones([3], x.dtype)
    return F.batch_norm(x, mean, variance, weight, bias, training=True, epsilon=0.125)


def _attended(q, k, v):
    weights = _softmax(np.einsum("bqhs,bkhs->bhqk", q, k) / math.sqrt(q.shape[-1]), -1)
    return np.einsum("bhqk,bkhs->bqhs", weights, v)


_IMAGES = (1, 2, 3, 3)
case(
    "conv2d",
    F.conv2d,
    lambda x, w: np.einsum("nchwij,ocij->nohw", _windows(x), w),
    _IMAGES,
    (2, 2, 2, 2),
    free=False,
)
case("max_pool2d", lambda x: F.max_pool2d(x, 2, 1), lambda x: _windows(x).max((4, 5)), _IMAGES)
for name, sizes in [("avg_pool2d", (2, 1)), ("adaptive_avg_pool2d", (2,))]:
    pool = getattr(F, name)
    case(name, lambda x, f=pool, s=sizes: f(x, *s), lambda x: _windows(x).mean((4, 5)), _IMAGES)
case(
    "batch_norm",
    _batch_normalized,
    lambda x, w, b: _standardized(x.T, 1).T * w + b,
    (4, 3),
    (3,),
    (3,),
    free=False,
)
case("attention", F.scaled_dot_product_attention, _attended, *[(1, 3, 2, 2)] * 3, free=False)

for shapes in [
    ((3, 4), (4, 2)),
    ((4,), (4,)),
    ((4,), (2, 4, 3)),
    ((2, 3, 4), (4,)),
    ((2, 3, 4), (4, 2)),
    ((2, 1, 3, 2), (3, 2, 2)),
    ((0, 4), (4, 2)),
    ((2, 3, 0), (0, 2)),
]:
    case("matmul", do.matmul, np.matmul, *shapes)
case("matmul:flags", lambda x, y: x.matmul(y, True, True), lambda x, y: x.T @ y.T, (4, 3), (2, 4))
alike("__matmul__:itself", lambda x: x @ x.T, (5, 7))

alike("reshape", lambda x: x.reshape([-1, 2]), (3, 4))
alike("reshape:copying", lambda x: x.T.reshape([2, 6]), (3, 4))
alike("reshape:by_size", lambda x: x.reshape([x.shape[0], -1]), (2, 3, 2))
alike("reshape:square", lambda x: (x * x[:, None]).reshape([x.shape[0], x.shape[0]]), (3,))
alike("reshape", lambda x: x.reshape([1, 1]), ())
alike("reshape", lambda x: x.reshape([-1, 2]), (0, 4))
case("reshape:keeping", lambda x: x.reshape([0, -1]), lambda x: x.reshape(2, 6), (2, 3, 2))
case("flatten", lambda x: x.flatten(1), lambda x: x.reshape(2, 6), (2, 3, 2))
alike("flatten", lambda x: x.flatten(), ())
alike("squeeze", lambda x: x.squeeze(), (1, 3, 1), free=False)
alike("squeeze:one", lambda x: x.squeeze(-1), (1, 3, 1), free=False)
case("unsqueeze", lambda x: x.unsqueeze([0, -1]), lambda x: x[None, ..., None], (2, 3))
alike("transpose", lambda x: x.transpose([1, -1, 0]), (2, 3, 4))
alike("T", lambda x: x.T, (2, 3, 4))
alike("mT", lambda x: x.mT, (2, 3, 4))
case("t", do.t, np.transpose, (2, 3))
case("expand", lambda x: x.expand([2, -1, 4]), lambda x: np.broadcast_to(x, (2, 3, 4)), (3, 1))
case("contiguous", lambda x: x.T.contiguous(), np.transpose, (2, 3))
case("clone", do.clone, np.copy, (2, 3))
case("assign", do.assign, np.copy, (2, 3))
case("to_tensor", do.to_tensor, np.copy, np.int32([1, 2]))
case("cast", lambda x: x.cast("float64").cast(x.dtype), np.copy, (2, 3))
case("checked_cast", lambda x: do.to_tensor(x, "int8"), lambda x: x.astype("int8"), (2, 3))
case("masked_softmax", normalizing.masked_softmax, partial(_softmax, axis=-1), (2, 3))
alike("astype", lambda x: x.astype("int32"), (2, 3))
case("concat", lambda *x: do.concat(x, 1), lambda *x: np.concat(x, 1), (2, 3), (2, 0), (2, 1))
case("stack", lambda *x: do.stack(x, -1), lambda *x: np.stack(x, -1), (2, 3), (2, 3))
case("stack", lambda *x: do.stack(x), lambda *x: np.stack(x), (), ())
case("split", lambda x: operator.mul(*x.split(2)), lambda x: x[:2] * x[2:], (4, 3))
case("split:sizes", lambda x: x.split([1, -1, 2], 1)[1], lambda x: x[:, 1:-2], (2, 6))
case("split:by_size", lambda x, y: x.split([y.size, -1])[1], lambda x, y: x[2:], (5,), (2,))

_ROWS = np.int64([2, 0, 2, -1])
alike("__getitem__:slices", lambda x: x[1:, None, ::-2], (3, 5))
alike("__getitem__:element", lambda x: x[-1, 2], (3, 5))
alike("__getitem__:dots", lambda x: x[...], ())
alike("__getitem__:by_size", lambda x, y: x[-y.shape[0] :], (5,), (2,))
alike("__getitem__:rows", lambda x, i: x[i], (3, 2), _ROWS)
alike("__getitem__:no_rows", lambda x, i: x[i], (3, 2), _ROWS[:0])
alike("__getitem__:middle", lambda x, i: x[:, i], (2, 3, 2), _ROWS.reshape(2, 2))
alike("__getitem__:apart", lambda x, i: x[x.shape[0] - 1, :, i], (2, 2, 3), _ROWS)
alike("__getitem__:mask", lambda x: x[np.array([True, False, True])], (3, 2))
case("gather", lambda x, i: x.gather(i, 1), lambda x, i: x[:, i], (2, 3), _ROWS.astype("int32"))
case("tril", partial(do.tril, diagonal=1), partial(np.tril, k=1), (2, 3, 4))
case(
    "affine",
    do.nn.functional.linear,
    lambda x, w, b: x @ w + b,
    (2, 2, 3),
    (3, 4),
    (4,),
    free=False,
)
case("triu", do.triu, np.triu, (3, 2))
_along = (partial(module.take_along_axis, axis=1) for module in (do, np))
case("take_along_axis", *_along, (2, 3), _ROWS.reshape(2, 2))
for how in [(0, 0, 1), (1, -1, 0), (-1, 1, 2), (5, 0, 1)]:
    alike(f"diagonal:{how}", lambda x, how=how: x.diagonal(*how), (2, 3, 4))
case("sort", do.sort, np.sort, (2, 5))
case("sort:down", lambda x: x.sort(0, True), lambda x: -np.sort(-x, 0), (3, 2))
case("argsort", do.argsort, partial(np.argsort, stable=True), (2, 5))
case("argsort", do.argsort, np.argsort, (2, 0))
case("topk", lambda x: x.topk(2).values, lambda x: -np.sort(-x)[:, :2], (2, 5))
case("topk:one", lambda x: x.topk(1, 0)[0], lambda x: x.max(0, keepdims=True), (3, 2))
case(
    "topk:least", lambda x: x.topk(2, 0, False)[1], lambda x: x.argsort(0, stable=True)[:2], (3, 2)
)
case("searchsorted", do.searchsorted, np.searchsorted, np.int64([0, 2, 2, 5]), _ROWS.reshape(2, 2))
for name in ["cumsum", "cumprod"]:
    for axis, shape in [(None, (2, 3)), (0, (7, 2)), (1, (2, 0))]:
        alike(f"{name}:{axis}", operator.methodcaller(name, axis), shape)
alike("cumsum:integers", lambda x: x.cumsum(0), np.int8([100, 100, -3]))
alike("prod", lambda x: x.prod((0, 2)), (2, 3, 2))
alike("prod", lambda x: x.prod(1), (2, 0))
case("masked_fill", do.masked_fill, lambda x, m, v: np.where(m, v, x), (2, 3), _TRUTHS[1], ())
case("tile", lambda x: x.tile([2, 1, 2]), lambda x: np.tile(x, (2, 1, 2)), (2, 3))
case("repeat", lambda x: x.repeat(2, 2), lambda x: np.tile(x, (2, 2)), (3,))
case("view", lambda x: x.view(-1, 2), lambda x: x.reshape(-1, 2), (2, 3))
case("repeat_interleave", lambda x: x.repeat_interleave(2, 0), lambda x: x.repeat(2, 0), (2, 3))
case(
    "repeat_interleave:counts",
    partial(do.repeat_interleave, axis=1, output_size=5),
    partial(np.repeat, axis=1),
    (2, 3),
    np.int64([2, 0, 3]),
)
case("chunk", lambda x: operator.sub(*x.chunk(2, -1)), lambda x: x[:, :2] - x[:, 2:], (3, 4))
case("unbind", lambda x: x.unbind(1)[2], lambda x: x[:, 2], (2, 3), free=False)
case("unstack", lambda x: operator.mul(*x.unstack(num=2)), lambda x: x[0] * x[1], (2, 3))
for name in ["log2", "log10"]:
    case(name, getattr(do, name), getattr(np, name), (2, 3), positive=True)
for name in ["mod", "floor_mod"]:
    case(name, getattr(do, name), np.remainder, np.int64([-7, 7]), np.int64([3, -3]))
case("add_n", lambda *x: do.add_n(x), lambda *x: sum(x), (2, 3), (2, 3), (2, 3))
case("slice", lambda x: x.slice([1, 0], [-2, 1], [9, 2]), lambda x: x[1:2, -2:], (3, 4))
case("amax", do.amax, np.max, (2, 3))
case("amin", do.amin, np.min, (2, 3))
case("nan_to_num", do.nan_to_num, np.nan_to_num, (2, 3))
case("mm", do.mm, np.matmul, (2, 3), (3, 2))
case("bmm", do.bmm, np.matmul, (2, 2, 3), (2, 3, 1))
case("dot", do.dot, np.vecdot, (2, 3), (2, 3))
case("outer", do.outer, np.outer, (2, 2), (3,))
for equation, *shapes in [
    ("bqhd,bkhd->bhqk", (2, 3, 2, 2), (2, 2, 2, 2)),
    ("...ij,k,jil->l...k", (2, 2, 3), (2,), (3, 2, 2)),
    ("iij", (3, 3, 2)),
]:
    case(f"einsum:{equation}", partial(do.einsum, equation), partial(np.einsum, equation), *shapes)
for p, axis in [(None, None), (3, 1), (-math.inf, 0), (1, (1, 0))]:
    formula = partial(np.linalg.norm, ord=p, axis=axis)
    case(f"norm:{p}", partial(do.norm, p=p, axis=axis), formula, (2, 3))
case("dist", partial(do.dist, p=1), lambda x, y: abs(x - y).sum(), (2, 3), (3,))
_NEAR = np.float32([1, 1, np.inf, np.inf, np.nan]), np.float32([1 + 1e-6, 1.1, np.inf, 1, np.nan])
case("isclose", do.isclose, np.isclose, *_NEAR)
case("allclose", do.allclose, np.allclose, *(x[:1] for x in _NEAR))
for other in [np.ones((2, 3), "int64"), np.ones((3, 2), "int64"), np.ones((2, 2), "int64")]:
    case("equal_all", do.equal_all, np.array_equal, np.ones((2, 3), "int64"), other)
case("flip", lambda x: x.flip([0, -1]), lambda x: np.flip(x, (0, -1)), (2, 2, 3))
case("roll", lambda x: x.roll([1, -4], [0, 1]), lambda x: np.roll(x, (1, -4), (0, 1)), (2, 3))
case("permute", lambda x: x.permute(1, 0), np.transpose, (2, 3))
_moved = (partial(m.moveaxis, source=[0, 1], destination=[2, 0]) for m in (do, np))
case("moveaxis", *_moved, (1, 2, 3))
case("broadcast_to", lambda x: x.broadcast_to([2, 3]), lambda x: np.tile(x, (2, 1)), (3,))
case("expand_as", do.expand_as, lambda x, y: np.broadcast_to(x, y.shape), (1,), _ROWS)
case("meshgrid", lambda *x: do.meshgrid(x)[1], lambda x, y: np.tile(y, (2, 1)), _ROWS[:2], (3,))
case("diag", partial(do.diag, offset=-1), partial(np.diag, k=-1), (3,))
case("trace", do.trace, np.trace, (2, 3))
case("numel", do.numel, np.size, (2, 3))
case("shape", do.shape, np.shape, (2, 3))
case("empty", lambda x: do.empty(x.shape, x.dtype), np.zeros_like, (2,))
case("empty_like", do.empty_like, np.zeros_like, (2,))
case("index_select", do.index_select, operator.getitem, (3, 2), _ROWS)
case("index_sample", do.index_sample, partial(np.take_along_axis, axis=1), (4, 3), _ROWS[:, None])
_PAIRS = np.int64([[1, 2], [0, 0], [1, -1]])
case("gather_nd", do.gather_nd, lambda x, i: x[tuple(i.T)], (2, 3, 2), _PAIRS, free=False)


def _at(ufunc, x, key, values):
    ufunc.at(changed := x.copy(), key, values)
    return changed


def _with_rows(x, rows, value):
    changed = x.copy()
    changed[rows] = value
    return changed


case("scatter", do.scatter, _with_rows, (4, 2), _ROWS, (4, 2))
case(
    "scatter:sums",
    partial(do.scatter, overwrite=False),
    lambda x, i, v: _at(np.add, _with_rows(x, i, 0), i, v),
    (4, 2),
    _ROWS,
    (4, 2),
)
case(
    "scatter_nd_add",
    do.scatter_nd_add,
    lambda x, i, v: _at(np.add, x, tuple(i.T), v),
    (2, 3),
    _PAIRS,
    (3,),
    free=False,
)
case(
    "index_add",
    lambda x, i, v: x.index_add(i, 1, v),
    lambda x, i, v: _at(np.add, x, (slice(None), i), v),
    (2, 3),
    _ROWS,
    (2, 4),
)
case(
    "put_along_axis",
    partial(do.put_along_axis, axis=0, reduce="mul"),
    partial(_at, np.multiply),
    (3,),
    _ROWS,
    (4,),
    free=False,
)
# Only what the factors' signs leave alone. test_linalg.py has the rest.
case(
    "eigh", lambda x: do.linalg.eigh(x + x.mT)[0], lambda x: np.linalg.eigh(x + x.mT)[0], (2, 3, 3)
)
case("svd", lambda x: do.linalg.svd(x)[1], lambda x: np.linalg.svd(x)[1], (2, 3, 2))
case(
    "qr",
    lambda x: abs(do.linalg.qr(x.detach())[1]),
    lambda x: abs(np.linalg.qr(x)[1]),
    (2, 3, 2),
    writes=True,
)

case("zeros", lambda x: do.zeros(x.shape, x.dtype), np.zeros_like, (2, 3))
case("ones", lambda x: do.ones(x.shape, x.dtype), np.ones_like, (0, 3))
case("full", lambda x: do.full(x.shape, 2.5, x.dtype), lambda x: np.full(x.shape, 2.5), ())
case("zeros_like", do.zeros_like, np.zeros_like, ())
case("ones_like", do.ones_like, np.ones_like, (2, 3))
case("full_like", lambda x: do.full_like(x, 2.5), lambda x: np.full_like(x, 2.5), (2, 3))
case("arange", lambda x: do.arange(x.shape[0]), lambda x: np.arange(4), (4,))
case("arange:down", lambda x: do.arange(2, 0, -0.5, x.dtype), lambda x: np.arange(2, 0, -0.5), ())
case("linspace", lambda x: do.linspace(0, 1, 4, x.dtype), lambda x: np.linspace(0, 1, 4), ())
case("eye", lambda x: do.eye(2, 3, x.dtype), lambda x: np.eye(2, 3), ())


def _writing(name, write, formula, *inputs):
    def op(x, *others):
        target = x.detach().clone()
        with do.no_grad():
            write(target, *others)
        return target

    case(name, op, formula, *inputs, writes=True)


_writing("divide_", do.Tensor.divide_, np.divide, (2, 3), (3,))
_writing("masked_fill_", lambda x: x.masked_fill_(x < 0, 0), lambda x: x.clip(0), (2, 3))
_writing("add_", do.Tensor.add_, np.add, (2, 3), (3,))
_writing("subtract_", do.Tensor.subtract_, np.subtract, (2, 3), (3,))
_writing("multiply_", do.Tensor.multiply_, np.multiply, (2, 3), ())
_writing("scale_", lambda x: x.scale_(2.0), lambda x: 2 * x, (2, 3))
_writing("clip_", lambda x: x.clip_(-1, 1), lambda x: x.clip(-1, 1), (2, 3))
_writing("fill_", lambda x: x.T.fill_(3), lambda x: np.full_like(x, 3), (2, 3))
_writing("zero_", do.Tensor.zero_, np.zeros_like, (2, 3))
_writing("assign:into", lambda x, y: do.assign(y, x), lambda x, y: y, (2, 3), (2, 3))
_writing(
    "assign:narrowing",
    lambda x, y: do.assign(y, x),
    lambda x, y: y.astype("int8"),
    np.int8([1, 2]),
    np.int64([-128, 127]),
)
_writing("assign:overlapping", lambda x: do.assign(x[::-1], x), lambda x: x[::-1], (300,))
_writing("keep_statistic", lambda x, y: training.keep_statistic(y, x), lambda x, y: y, (3,), (3,))
_writing("__setitem__", operator.setitem, _with_rows, (3, 2), _ROWS[:2], (2,))
_writing(
    "__setitem__:one_row",
    lambda x, y: x.__setitem__(0, y[None]),
    lambda x, y: _with_rows(x, 0, y),
    (3, 2),
    (2,),
)

DRAWS = {
    "rand": lambda dtype: do.rand([5, 7], dtype),
    "uniform": lambda dtype: do.uniform([5, 7], dtype, -2, 3),
    "randn": lambda dtype: do.randn([5, 7], dtype),
    "normal": lambda dtype: do.normal(1.0, 2.0, [5, 7]),
    "normal:of tensors": lambda dtype: do.normal(do.ones([5, 1], dtype), do.ones([7], dtype)),
    "rand_like": lambda dtype: do.rand_like(do.ones([5, 7], dtype)),
    "randn_like": lambda dtype: do.randn_like(do.ones([5, 7], dtype)),
    "uniform_": lambda dtype: do.ones([5, 7], dtype).uniform_(-2, 3),
    "normal_": lambda dtype: do.ones([5, 7], dtype).normal_(1, 2),
    "randint": lambda dtype: do.randint(-5, 50, [5, 7]),
    "randperm": lambda dtype: do.randperm(35),
    "bernoulli": lambda dtype: do.bernoulli(do.full([5, 7], 0.5, dtype)),
    "multinomial": lambda dtype: do.multinomial(do.ones([5, 9], dtype), 7),
    "multinomial:again": lambda dtype: do.multinomial(do.ones([5, 3], dtype), 7, True),
}
"""Random ops have no formula for their values, so they have a table of their own."""
