"""Branches, loops, and layers as functions, which make new parameters in each call."""

import operator
from collections.abc import Sequence
from functools import reduce

from dualopt.eager.arguments import checked
from dualopt.eager.ops.layout import flatten
from dualopt.eager.shapes import as_int, is_known
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import DTypeLike
from dualopt.nn.activations import activation_named
from dualopt.nn.embedding import Embedding
from dualopt.nn.parameters import AttrLike, new_parameter, numbered
from dualopt.options import refuse
from dualopt.static.control_flow import case, cond, switch_case, while_loop

__all__ = ["case", "cond", "embedding", "fc", "switch_case", "while_loop"]


def _as_features(x: Tensor, num_flatten_dims: int) -> Tensor:
    first = x.ndim - 1 if num_flatten_dims == -1 else num_flatten_dims
    if not 0 < first < x.ndim:
        raise ValueError(
            f"num_flatten_dims must be -1 or in [1, {x.ndim}) for shape {x._shape}, "
            f"got {num_flatten_dims}"
        )
    if not is_known(*x._shape[first:]):
        raise ValueError(f"fc needs fixed sizes from axis {first} on, got shape {x._shape}")
    return x if first == x.ndim - 1 else flatten(x, first)


@checked
def fc(
    x: Tensor | Sequence[Tensor],
    size: int,
    num_flatten_dims: int = 1,
    weight_attr: AttrLike | Sequence[AttrLike] = None,
    bias_attr: AttrLike = None,
    activation: str | None = None,
    name: str | None = None,
) -> Tensor:
    """Return `activation(sum(x[i] @ weight[i]) + bias)`, with new weights and a new bias.

    Args:
        x: One input, or a list of them.
        size: The number of output features.
        num_flatten_dims: How many leading axes are kept; the rest become the input features.
        weight_attr: A `ParamAttr`, or a list with one for each input.
        bias_attr: A `ParamAttr`, or False for no bias.
        activation: The name of an activation in `nn.functional`.
        name: What the generated names of the parameters begin with.

    >>> with static.program_guard(static.Program(), static.Program()):
    ...     static.nn.fc(static.data("x", [None, 8, 8]), 10, activation="relu").shape
    [None, 10]
    """
    activate = None if activation is None else activation_named(activation)
    given = list(x) if isinstance(x, list | tuple) else [x]
    tensors = [item for item in given if isinstance(item, Tensor)]
    if not tensors or len(tensors) < len(given):
        raise TypeError(f"x must be a tensor or a non-empty list of tensors, got {x!r}")
    inputs = [_as_features(t, as_int(num_flatten_dims, "num_flatten_dims")) for t in tensors]
    if isinstance(weight_attr, Sequence) and not isinstance(weight_attr, str):
        attrs = list(weight_attr)
    else:
        attrs = [weight_attr] * len(inputs)
    if len(attrs) != len(inputs):
        raise ValueError(f"weight_attr has {len(attrs)} entries for {len(inputs)} inputs")

    owner = name or numbered("fc")
    products = [
        features @ new_parameter(owner, [features._shape[-1], size], features._dtype, attr)
        for features, attr in zip(inputs, attrs, strict=True)
    ]
    out: Tensor = reduce(operator.add, products)
    if bias_attr is not False:
        out = out + new_parameter(owner, [size], out._dtype, bias_attr, is_bias=True)
    return out if activate is None else activate(out)


@checked
def embedding(
    input: Tensor,
    size: Sequence[int],
    is_sparse: bool = False,
    is_distributed: bool = False,
    padding_idx: int | None = None,
    param_attr: AttrLike = None,
    dtype: DTypeLike = "float32",
) -> Tensor:
    """Return the row of a new `nn.Embedding` for each id.

    Args:
        size: The table's number of rows, and their width.
        is_sparse: Whether the table's gradient keeps only the rows that were looked up.

    >>> with static.program_guard(static.Program(), static.Program()):
    ...     static.nn.embedding(static.data("ids", [None, 5], "int64"), [100, 8]).shape
    [None, 5, 8]
    """
    refuse("is_distributed", is_distributed, "each process holds the whole table")
    if not isinstance(size, list | tuple) or len(size) != 2:
        raise ValueError(f"size must be [rows, width], got {size!r}")
    rows, width = size
    table = Embedding(
        rows, width, padding_idx, sparse=is_sparse, dtype=dtype, weight_attr=param_attr
    )
    return table.forward(input)
