"""Define an optimizer once; run it as a fused kernel, eagerly or in a static program."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from dualopt import linalg, nn, optimizer, regularizer
from dualopt.eager.generator import get_rng_state, seed, set_rng_state
from dualopt.eager.ops.arithmetic import (
    add,
    clip,
    divide,
    equal,
    floor_divide,
    greater_equal,
    greater_than,
    less_equal,
    less_than,
    logical_and,
    logical_or,
    logical_xor,
    masked_fill,
    maximum,
    minimum,
    multiply,
    not_equal,
    pow,
    remainder,
    scale,
    subtract,
    where,
)
from dualopt.eager.ops.creation import (
    arange,
    cast,
    clone,
    eye,
    from_dlpack,
    full,
    full_like,
    get_default_dtype,
    linspace,
    ones,
    ones_like,
    set_default_dtype,
    to_tensor,
    zeros,
    zeros_like,
)
from dualopt.eager.ops.indexing import gather, take_along_axis
from dualopt.eager.ops.layout import expand, flatten, reshape, squeeze, t, transpose, unsqueeze
from dualopt.eager.ops.matmul import matmul
from dualopt.eager.ops.pointwise import (
    abs,
    ceil,
    cos,
    erf,
    exp,
    expm1,
    floor,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    logical_not,
    neg,
    reciprocal,
    round,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sqrt,
    square,
    tanh,
)
from dualopt.eager.ops.random import bernoulli, normal, rand, randint, randn, randperm, uniform
from dualopt.eager.ops.reductions import (
    all,
    any,
    argmax,
    argmin,
    logsumexp,
    max,
    mean,
    min,
    std,
    sum,
    var,
)
from dualopt.eager.ops.repeats import repeat_interleave, tile
from dualopt.eager.ops.sampling import multinomial
from dualopt.eager.ops.scans import cumprod, cumsum, prod
from dualopt.eager.ops.sections import chunk, unbind, unstack
from dualopt.eager.ops.slicing import concat, split, stack
from dualopt.eager.ops.sorting import argsort, searchsorted, sort, topk
from dualopt.eager.ops.triangles import diagonal, tril, triu
from dualopt.eager.ops.writes import assign
from dualopt.eager.parameter import Parameter
from dualopt.eager.tensor import Tensor
from dualopt.eager.tracking import is_grad_enabled, no_grad, set_grad_enabled
from dualopt.graph.recording import disable_static, enable_static, in_dynamic_mode
from dualopt.kernels import dtypes as _dtypes
from dualopt.kernels.cpu.threads import get_num_threads, set_num_threads
from dualopt.kernels.device import CPUPlace, CUDAPlace
from dualopt.kernels.places import get_device, set_device
from dualopt.nn.parameters import ParamAttr, create_parameter

if TYPE_CHECKING:
    from dualopt import amp, distributed, io, jit, kvstore, metric, module, static, testing
    from dualopt.checkpoint import load, save
else:

    def __getattr__(name: str) -> object:
        """Import a package on first use, so that a script starts without those it does not need."""
        if name in ("load", "save"):
            return getattr(_import_module("dualopt.checkpoint"), name)
        if name not in (*__all__, "checkpoint"):
            raise AttributeError(f"module 'dualopt' has no attribute {name!r}")
        return _import_module(f"dualopt.{name}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.1.0"

bool = _dtypes.BOOL
uint8 = _dtypes.UINT8
int8 = _dtypes.INT8
int16 = _dtypes.INT16
int32 = _dtypes.INT32
int64 = _dtypes.INT64
float16 = _dtypes.FLOAT16
bfloat16 = _dtypes.BFLOAT16
float32 = _dtypes.FLOAT32
float64 = _dtypes.FLOAT64

__all__ = [
    "CPUPlace",
    "CUDAPlace",
    "ParamAttr",
    "Parameter",
    "Tensor",
    "abs",
    "add",
    "all",
    "amp",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "assign",
    "bernoulli",
    "bfloat16",
    "bool",
    "cast",
    "ceil",
    "chunk",
    "clip",
    "clone",
    "concat",
    "cos",
    "create_parameter",
    "cumprod",
    "cumsum",
    "diagonal",
    "disable_static",
    "distributed",
    "divide",
    "enable_static",
    "equal",
    "erf",
    "exp",
    "expand",
    "expm1",
    "eye",
    "flatten",
    "float16",
    "float32",
    "float64",
    "floor",
    "floor_divide",
    "from_dlpack",
    "full",
    "full_like",
    "gather",
    "get_default_dtype",
    "get_device",
    "get_num_threads",
    "get_rng_state",
    "greater_equal",
    "greater_than",
    "in_dynamic_mode",
    "int8",
    "int16",
    "int32",
    "int64",
    "io",
    "is_grad_enabled",
    "isfinite",
    "isinf",
    "isnan",
    "jit",
    "kvstore",
    "less_equal",
    "less_than",
    "linalg",
    "linspace",
    "load",
    "log",
    "log1p",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logsumexp",
    "masked_fill",
    "matmul",
    "max",
    "maximum",
    "mean",
    "metric",
    "min",
    "minimum",
    "module",
    "multinomial",
    "multiply",
    "neg",
    "nn",
    "no_grad",
    "normal",
    "not_equal",
    "ones",
    "ones_like",
    "optimizer",
    "pow",
    "prod",
    "rand",
    "randint",
    "randn",
    "randperm",
    "reciprocal",
    "regularizer",
    "remainder",
    "repeat_interleave",
    "reshape",
    "round",
    "rsqrt",
    "save",
    "scale",
    "searchsorted",
    "seed",
    "set_default_dtype",
    "set_device",
    "set_grad_enabled",
    "set_num_threads",
    "set_rng_state",
    "sigmoid",
    "sign",
    "sin",
    "sort",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "static",
    "std",
    "subtract",
    "sum",
    "t",
    "take_along_axis",
    "tanh",
    "testing",
    "tile",
    "to_tensor",
    "topk",
    "transpose",
    "tril",
    "triu",
    "uint8",
    "unbind",
    "uniform",
    "unsqueeze",
    "unstack",
    "var",
    "where",
    "zeros",
    "zeros_like",
]
