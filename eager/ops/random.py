"""Random ops. An element depends only on its op's key and its own position."""

import math
from typing import Any

import numpy as np

from dualopt.eager.arguments import Sizes, checked
from dualopt.eager.dispatch import apply
from dualopt.eager.op import Op, as_given
from dualopt.eager.ops.creation import cast, float_dtype
from dualopt.eager.ops.operands import as_float
from dualopt.eager.ops.placing import placed
from dualopt.eager.ops.ranges import check_number
from dualopt.eager.ops.sorting import ARGSORT
from dualopt.eager.shapes import Shape, as_int, as_shape, is_known
from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import Call
from dualopt.kernels.codecs.noise import unit_interval
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import BOOL, FLOAT64, INT64, INTEGERS, DType, DTypeLike, as_dtype
from dualopt.kernels.ir import trace
from dualopt.kernels.ir.access import index
from dualopt.kernels.ir.elementary import normal_quantile
from dualopt.kernels.ir.trace import Value
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import Formula, bind_pointwise


def _random_op(name: str, formula: Formula, *, trains: bool = False) -> Op:
    """Return the op that gives each element `formula(u, *numbers)`, for a uniform `u`."""

    def keyed(key: Value, *numbers: Value) -> Value:
        return formula(unit_interval(key, index()), *numbers)  # type: ignore[no-any-return]

    def bind(
        device: Device, out: Array, *, key: int | Array, numbers: tuple[float, ...], **attrs: Any
    ) -> Call:
        return bind_pointwise(device, keyed, out, key, *numbers)

    return Op(name, as_given, bind=bind, random=True, trains=trains)


def _normal(u: Value, mean: Value, std: Value, below: Value, within: Value) -> Value:
    return mean + std * normal_quantile(below + within * u)


def _even(u: Value, low: Value, span: Value, first: Value, last: Value) -> Value:
    return trace.minimum(trace.maximum(low + span * u, first), last)


UNIFORM = _random_op("uniform", _even)
NORMAL = _random_op("normal", _normal)
RANDINT = _random_op("randint", lambda u, low, span: low + (u * span).astype(INT64))
SURVIVORS = _random_op("dropout_mask", lambda u, p: u >= p, trains=True)


def survivors(shape: Shape, p: float, beside: Tensor) -> Tensor:
    """Return a mask that is false with probability `p`, which only training draws."""
    return apply(SURVIVORS, on=beside._device, shape=shape, dtype=BOOL, numbers=(float(p),))


def _just_below(high: float, dtype: DType) -> float:
    """Return the largest value of `dtype` below `high`, so that rounding never reaches it."""
    rounded = np.array(high).astype(dtype)
    if float(rounded) >= high:
        rounded = np.nextafter(rounded, np.array(-np.inf).astype(dtype))
    return float(rounded)


def _at_least(low: float, dtype: DType) -> float:
    """Return the smallest value of `dtype` from `low` up, so that rounding never falls below."""
    rounded = np.array(low).astype(dtype)
    if float(rounded) < low:
        rounded = np.nextafter(rounded, np.array(np.inf).astype(dtype))
    return float(rounded)


def _uniform(
    shape: Any, dtype: DType, low: float, high: float, device: Device | None = None
) -> Tensor:
    if not -math.inf < low <= high < math.inf:
        raise ValueError(f"uniform needs finite bounds with min <= max, got {low} and {high}")
    with np.errstate(over="ignore"):
        first, last = _at_least(low, dtype), _just_below(high, dtype)
    if first > last:  # the dtype has no value in the range
        first = last = low
    numbers = (low, high - low, first, last)
    return apply(UNIFORM, on=device, shape=as_shape(shape), dtype=dtype, numbers=numbers)


def unit_draws(shape: Shape, beside: Tensor) -> Tensor:
    """Return float64 values drawn evenly from between 0 and 1, on the device of `beside`."""
    return _uniform(shape, FLOAT64, 0.0, 1.0, beside._device)


@placed
def uniform(
    shape: Any,
    dtype: DTypeLike | None = None,
    min: float = -1.0,
    max: float = 1.0,
    seed: int = 0,
    name: str | None = None,
) -> Tensor:
    """Return values drawn evenly from `[min, max)`."""
    if seed != 0:
        raise ValueError("uniform has no seed of its own: call dualopt.seed() before it")
    return _uniform(shape, float_dtype(dtype), float(min), float(max))


@placed
def rand(shape: Sizes, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """Return values drawn evenly from `[0, 1)`."""
    return uniform(shape, dtype, 0.0, 1.0)


def truncated_normal(
    shape: Any,
    dtype: DTypeLike | None,
    mean: float,
    std: float,
    low: float = -math.inf,
    high: float = math.inf,
    device: Device | None = None,
) -> Tensor:
    """Return values from a normal distribution, restricted to `[low, high]`."""
    if not 0 <= std < math.inf:
        raise ValueError(f"std must be at least 0, got {std}")
    # Work in the lower tail, mirrored if need be: only there are probabilities precise.
    scale = float(-std if high - mean > mean - low else std)
    ends = sorted((bound - mean) / (scale or 1) for bound in (low, high))
    below, upto = (0.5 * math.erfc(-end / math.sqrt(2)) for end in ends)
    if not (low < high and below < upto):
        raise ValueError(f"[{low}, {high}] holds no values of N({mean}, {std}²)")
    numbers = (float(mean), scale, below, upto - below)
    return apply(
        NORMAL, on=device, shape=as_shape(shape), dtype=float_dtype(dtype), numbers=numbers
    )


@checked
def normal(
    mean: float | Tensor = 0.0, std: float | Tensor = 1.0, shape: Any = (), name: str | None = None
) -> Tensor:
    """Return values from a normal distribution, in the default dtype.

    Without a `shape`, `mean` and `std` may be tensors. It then returns `mean + std * noise` in
    their dtype, with a draw for each element of the shape to which they broadcast.
    """
    sizes = as_shape(() if shape is None else shape)
    given = [x for x in (mean, std) if isinstance(x, Tensor)]
    if sizes and any(x.size != 1 for x in given):
        raise ValueError("normal takes its shape from a tensor of means or stds. Leave shape out.")
    if sizes or not given:
        return truncated_normal(sizes, None, float(mean), float(std))
    if not isinstance(std, Tensor) and not 0 <= std < math.inf:
        raise ValueError(f"std must be at least 0, got {std}")
    return mean + std * randn_like(as_float(given[0].detach() + given[-1].detach()))


@placed
def randn(shape: Sizes, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """Return values from the standard normal distribution."""
    return truncated_normal(shape, dtype, 0.0, 1.0)


@placed
def randn_like(x: Tensor, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """Return `randn` in the shape of `x`, on its device, and by default in its dtype."""
    chosen = x._dtype if dtype is None else dtype
    return truncated_normal(x._shape, chosen, 0.0, 1.0, device=x._device)


@placed
def rand_like(input: Tensor, name: str | None = None, *, dtype: DTypeLike | None = None) -> Tensor:
    """Return `rand` in the shape of `input`, on its device, and by default in its dtype."""
    return uniform_like(input if dtype is None else cast(input, dtype), 0.0, 1.0)


def uniform_like(x: Tensor, min: float = 0.0, max: float = 1.0) -> Tensor:
    """Return values drawn evenly from `[min, max)`, in the form of `x`."""
    return _uniform(x._shape, float_dtype(x._dtype), float(min), float(max), x._device)


def normal_like(x: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Return values from a normal distribution, in the form of `x`."""
    return truncated_normal(x._shape, x._dtype, float(mean), float(std), device=x._device)


@checked
def randint(
    low: int = 0,
    high: int | None = None,
    shape: Any = (1,),
    dtype: DTypeLike | None = None,
    name: str | None = None,
) -> Tensor:
    """Return integers drawn evenly from `[low, high)`, or from `[0, low)` if `high` is None."""
    low, high = (
        (0, as_int(low, "low")) if high is None else (as_int(low, "low"), as_int(high, "high"))
    )
    chosen = INT64 if dtype is None else as_dtype(dtype)
    if chosen not in INTEGERS:
        raise TypeError(f"randint's dtype must be an integer type, got {chosen.name}")
    limits = np.iinfo(chosen)
    if not (limits.min <= low < high <= limits.max + 1 and high - low <= 2**52):
        raise ValueError(
            f"randint needs low < high, at most 2**52 apart, and values that fit {chosen.name}, "
            f"got [{low}, {high})"
        )
    return apply(RANDINT, shape=as_shape(shape), dtype=chosen, numbers=(low, float(high - low)))


@placed
def randperm(n: int, dtype: DTypeLike = "int64", name: str | None = None) -> Tensor:
    """Return 0 to `n - 1` in a random order."""
    if is_known(n := as_int(n, "n")) and n > 0:
        check_number(n - 1, as_dtype(dtype))
    return cast(apply(ARGSORT, rand([n], FLOAT64)), dtype)


@checked
def bernoulli(x: Tensor, p: float | None = None, name: str | None = None) -> Tensor:
    """Return 1 with the probability in `x`, or `p` if given, and else 0, in the dtype of `x`."""
    if p is not None and not 0 <= p <= 1:
        raise ValueError(f"p must be in [0, 1], got {p}")
    return cast(unit_draws(x._shape, x) < (x if p is None else p), x._dtype)
