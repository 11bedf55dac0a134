"""Which ops run in half precision, and which in float32."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from dualopt.eager.arguments import checked
from dualopt.eager.autocast import casting, policy
from dualopt.eager.op import OPS
from dualopt.eager.ops.creation import cast
from dualopt.eager.tensor import Scalar, Tensor
from dualopt.kernels.dtypes import FLOAT32, HALVES, DType, DTypeLike, as_dtype

_PRODUCTS = frozenset({"matmul", "linear"})
_WHITE = _PRODUCTS | {"conv2d"}
_BLACK = frozenset({"exp", "expm1", "log", "log1p", "log2", "log10", "pow"})
_BLACK |= {"sum", "mean", "cumsum", "cumprod", "softmax", "log_softmax"}
_MASKED = "masked_softmax"  # attention's softmax, which goes by the plain one's name
_BY_OTHER_NAMES = frozenset({"affine", "attention", "attention_with_dropout", _MASKED})
_BY_OTHER_NAMES |= {"batch_norm", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"}
_BY_OTHER_NAMES |= {"cross_entropy", "layer_normalization", "rms_norm"}
_BY_OTHER_NAMES |= {"binary_cross_entropy", "lstm", "gru", "rnn_tanh", "rnn_relu"}
_RETIRED = frozenset({"unfold", "first_max"})  # they only select values, so no cast bears on them
_PADDLE_NAMES = {
    "matmul_v2": "matmul",
    "elementwise_add": "add",
    "elementwise_sub": "subtract",
    "elementwise_mul": "multiply",
    "elementwise_div": "divide",
    "elementwise_pow": "pow",
    "reduce_sum": "sum",
    "reduce_mean": "mean",
}


def half_dtype(dtype: DTypeLike) -> DType:
    """Return float16 or bfloat16, as the user named it."""
    if (chosen := as_dtype(dtype)) not in HALVES:
        raise ValueError(f"dtype must be float16 or bfloat16, got {chosen.name}")
    return chosen


def _castable() -> frozenset[str]:
    return _WHITE | {name for name, op in OPS.items() if op.computes} - _BY_OTHER_NAMES


def _with_variants(names: frozenset[str]) -> frozenset[str]:
    return names | {_MASKED} if "softmax" in names else names


def _names(given: Iterable[str] | None, option: str) -> frozenset[str]:
    if isinstance(given, str):
        raise TypeError(f"{option} must be a list of names, got {given!r}")
    names = frozenset(_PADDLE_NAMES.get(name, name) for name in given or ())
    if unknown := names and names - _castable() - _RETIRED:
        raise ValueError(
            f"{option} has unknown ops {sorted(unknown)}; the ops are {sorted(_castable())}"
        )
    return names


def _converted(x: Tensor, dtype: DType) -> Tensor:
    if x._dtype != FLOAT32 and x._dtype not in HALVES:
        return x
    # A number stays float32, in which half-precision ops compute.
    return Scalar(FLOAT32.type(x._data)) if isinstance(x, Scalar) else cast(x, dtype)


@dataclass(frozen=True)
class _Lists:
    half: DType
    white: frozenset[str]
    black: frozenset[str]
    otherwise: DType | None

    def __call__(self, name: str, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        dtype = (
            FLOAT32 if name in self.black else self.half if name in self.white else self.otherwise
        )
        return inputs if dtype is None else tuple(_converted(x, dtype) for x in inputs)


@checked
def auto_cast(
    enable: bool = True,
    custom_white_list: Iterable[str] | None = None,
    custom_black_list: Iterable[str] | None = None,
    level: str = "O1",
    dtype: DTypeLike = "float16",
    use_promote: bool = True,
) -> AbstractContextManager[None]:
    """Run or record the body's matrix products in half precision, and sensitive ops in float32.

    `matmul`, `linear` and `conv2d` are white-listed. Exponentials, logarithms, powers, sums, means,
    norms, `cumsum`, `cumprod`, `prod` and the softmax are black-listed. Other ops take their
    inputs' widest dtype, and float64 is never cast. A loss is computed and returned in float32.

    Args:
        custom_white_list, custom_black_list: Names of ops, as a program prints them.
        level: "O1"; "O2", for a model that `decorate` has made half precision; "OD", in which all
            that is not white-listed runs in float32; or "O0", which casts nothing.
        use_promote: If False, at "O2" all that is not black-listed runs in half precision.

    >>> with dualopt.amp.auto_cast(dtype="bfloat16"):
    ...     y = dualopt.ones([2, 2]) @ dualopt.ones([2, 2])
    ...     y.dtype.name, y.sum().dtype.name
    ('bfloat16', 'float32')
    """
    half = half_dtype(dtype)
    otherwise = {"O0": None, "OD": FLOAT32, "O1": None, "O2": None if use_promote else half}
    if level not in otherwise:
        raise ValueError(f"level must be one of {list(otherwise)}, got {level!r}")
    if not use_promote and level != "O2":
        raise ValueError(f"use_promote=False needs level 'O2', got {level!r}")
    white = _names(custom_white_list, "custom_white_list")
    black = _names(custom_black_list, "custom_black_list")
    if white & black:
        raise ValueError(
            f"{sorted(white & black)} cannot be in both custom_white_list and custom_black_list"
        )
    if black & _PRODUCTS:  # a linear layer's product is a matmul
        black |= _PRODUCTS
    white, black = _WHITE | white, (_BLACK - white) | black
    lists = _Lists(half, _with_variants(white), _with_variants(black), otherwise[level])
    return casting(lists if enable and level != "O0" else None)


def is_autocast_enabled(device_type: str | None = None) -> bool:
    """Return whether `auto_cast` is on in this thread. It is the same for every `device_type`."""
    return policy.get() is not None


def get_autocast_dtype(device_type: str | None = None) -> str:
    """Return the name of `auto_cast`'s half-precision dtype. Outside a block that is "float16"."""
    return lists.half.name if isinstance(lists := policy.get(), _Lists) else "float16"


def is_float16_supported(device: object = None) -> bool:
    """Return True: every op takes float16 on every device."""
    return True


def is_bfloat16_supported(device: object = None) -> bool:
    """Return True: every op takes bfloat16 on every device."""
    return True
