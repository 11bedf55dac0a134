"""Define an optimizer once; run it as a fused kernel, eagerly or in a static program."""

from importlib import import_module as _import_module
from math import inf, nan, pi
from typing import TYPE_CHECKING

from dualopt import autograd, device, framework, linalg, nn, optimizer, regularizer
from dualopt import scope as _scope
from dualopt.autograd import grad
from dualopt.device import get_device, is_compiled_with_cuda, set_device
from dualopt.eager.generator import get_rng_state, seed, set_rng_state
from dualopt.eager.ops.arithmetic import (
    add,
    add_n,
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
from dualopt.eager.ops.closeness import allclose, equal_all, isclose
from dualopt.eager.ops.creation import (
    arange,
    cast,
    clone,
    empty,
    empty_like,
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
from dualopt.eager.ops.einsum import einsum
from dualopt.eager.ops.indexing import (
    gather,
    gather_nd,
    index_sample,
    index_select,
    take_along_axis,
)
from dualopt.eager.ops.layout import expand, flatten, reshape, squeeze, t, transpose, unsqueeze
from dualopt.eager.ops.masks import masked_select, nonzero, unique
from dualopt.eager.ops.matmul import matmul
from dualopt.eager.ops.norms import dist, norm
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
    log2,
    log10,
    logical_not,
    nan_to_num,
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
from dualopt.eager.ops.products import bmm, dot, mm, outer
from dualopt.eager.ops.queries import finfo, iinfo, is_tensor, numel, shape
from dualopt.eager.ops.random import (
    bernoulli,
    normal,
    rand,
    rand_like,
    randint,
    randn,
    randn_like,
    randperm,
    uniform,
)
from dualopt.eager.ops.reductions import (
    all,
    amax,
    amin,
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
from dualopt.eager.ops.reordering import flip, moveaxis, permute, roll
from dualopt.eager.ops.repeats import broadcast_to, expand_as, meshgrid, repeat_interleave, tile
from dualopt.eager.ops.sampling import multinomial
from dualopt.eager.ops.scans import cumprod, cumsum, prod
from dualopt.eager.ops.scatters import index_add, put_along_axis, scatter, scatter_nd_add
from dualopt.eager.ops.sections import chunk, slice, unbind, unstack
from dualopt.eager.ops.slicing import concat, split, stack
from dualopt.eager.ops.sorting import argsort, searchsorted, sort, topk
from dualopt.eager.ops.triangles import diag, diagonal, trace, tril, triu
from dualopt.eager.ops.writes import assign
from dualopt.eager.parameter import Parameter
from dualopt.eager.tensor import Tensor
from dualopt.eager.tracking import enable_grad, is_grad_enabled, no_grad, set_grad_enabled
from dualopt.graph.recording import disable_static, enable_static, in_dynamic_mode
from dualopt.kernels import dtypes as _dtypes
from dualopt.kernels.cpu.threads import get_num_threads, set_num_threads
from dualopt.kernels.device import CPUPlace, CUDAPlace
from dualopt.nn.parameters import ParamAttr, create_parameter

if TYPE_CHECKING:
    from dualopt import amp, distributed, io, jit, kvstore, metric, module, static, testing
    from dualopt.amp import get_autocast_dtype, is_autocast_enabled
    from dualopt.checkpoint import load, save
else:

    def __getattr__(name: str) -> object:
        """Import a package on first use, so that a script starts without those it does not need."""
        if name in ("load", "save"):
            return getattr(_import_module("dualopt.checkpoint"), name)
        if name in ("get_autocast_dtype", "is_autocast_enabled"):
            return getattr(_import_module("dualopt.amp"), name)
        if name not in (*__all__, "checkpoint", "tensor"):
            why = _scope.explanation(name)
            raise AttributeError(why) if why else _scope.no_attribute(__name__, name)
        return _import_module(f"dualopt.{name}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


_scope.explain_imports()

__version__ = "0.1.0"

mod = floor_mod = remainder
is_floating_point = Tensor.is_floating_point
tolist = Tensor.tolist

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
    "add_n",
    "all",
    "allclose",
    "amax",
    "amin",
    "amp",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "assign",
    "autograd",
    "bernoulli",
    "bfloat16",
    "bmm",
    "bool",
    "broadcast_to",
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
    "device",
    "diag",
    "diagonal",
    "disable_static",
    "dist",
    "distributed",
    "divide",
    "dot",
    "einsum",
    "empty",
    "empty_like",
    "enable_grad",
    "enable_static",
    "equal",
    "equal_all",
    "erf",
    "exp",
    "expand",
    "expand_as",
    "expm1",
    "eye",
    "finfo",
    "flatten",
    "flip",
    "float16",
    "float32",
    "float64",
    "floor",
    "floor_divide",
    "floor_mod",
    "framework",
    "from_dlpack",
    "full",
    "full_like",
    "gather",
    "gather_nd",
    "get_autocast_dtype",
    "get_default_dtype",
    "get_device",
    "get_num_threads",
    "get_rng_state",
    "grad",
    "greater_equal",
    "greater_than",
    "iinfo",
    "in_dynamic_mode",
    "index_add",
    "index_sample",
    "index_select",
    "inf",
    "int8",
    "int16",
    "int32",
    "int64",
    "io",
    "is_autocast_enabled",
    "is_compiled_with_cuda",
    "is_floating_point",
    "is_grad_enabled",
    "is_tensor",
    "isclose",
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
    "log2",
    "log10",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logsumexp",
    "masked_fill",
    "masked_select",
    "matmul",
    "max",
    "maximum",
    "mean",
    "meshgrid",
    "metric",
    "min",
    "minimum",
    "mm",
    "mod",
    "module",
    "moveaxis",
    "multinomial",
    "multiply",
    "nan",
    "nan_to_num",
    "neg",
    "nn",
    "no_grad",
    "nonzero",
    "norm",
    "normal",
    "not_equal",
    "numel",
    "ones",
    "ones_like",
    "optimizer",
    "outer",
    "permute",
    "pi",
    "pow",
    "prod",
    "put_along_axis",
    "rand",
    "rand_like",
    "randint",
    "randn",
    "randn_like",
    "randperm",
    "reciprocal",
    "regularizer",
    "remainder",
    "repeat_interleave",
    "reshape",
    "roll",
    "round",
    "rsqrt",
    "save",
    "scale",
    "scatter",
    "scatter_nd_add",
    "searchsorted",
    "seed",
    "set_default_dtype",
    "set_device",
    "set_grad_enabled",
    "set_num_threads",
    "set_rng_state",
    "shape",
    "sigmoid",
    "sign",
    "sin",
    "slice",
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
    "tolist",
    "topk",
    "trace",
    "transpose",
    "tril",
    "triu",
    "uint8",
    "unbind",
    "uniform",
    "unique",
    "unsqueeze",
    "unstack",
    "var",
    "where",
    "zeros",
    "zeros_like",
]
