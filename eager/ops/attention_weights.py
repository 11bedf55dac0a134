"""Attention in other ops, with all its weights stored: to return them, or to differentiate more."""

import math
from collections.abc import Callable
from typing import Any

from dualopt.eager import shapes
from dualopt.eager.ops.arithmetic import where
from dualopt.eager.ops.creation import cast
from dualopt.eager.ops.layout import expand, flatten, transpose, unsqueeze
from dualopt.eager.ops.matmul import matmul
from dualopt.eager.ops.normalizing import masked_softmax, softmax
from dualopt.eager.ops.operands import as_tensor
from dualopt.eager.ops.triangles import diagonals
from dualopt.eager.shapes import Shape, differ
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import BOOL, FLOATS

HEADS_FIRST = (0, 2, 1, 3)


def check_mask(mask: Shape, scores: Shape) -> None:
    """Raise unless a mask broadcasts to the scores."""
    sizes = zip(shapes.padded(mask, 4), scores, strict=False)
    if len(mask) > 4 or any(size != 1 and differ(size, wanted) for size, wanted in sizes):
        raise ValueError(
            f"a mask of shape {mask} does not broadcast to [batch, heads, queries, keys], "
            f"which is {scores}"
        )


def _masked(scores: Tensor, mask: Tensor) -> Tensor:
    check_mask(mask._shape, scores._shape)
    if mask._dtype in FLOATS:
        return scores + cast(mask, scores._dtype)
    return where(cast(mask, BOOL), scores, -math.inf)


def attention_weights(
    q: Tensor, k: Tensor, mask: Any, scale: float | None, *, causal: bool
) -> Tensor:
    """Return how much each query attends to each key. Both are [batch, heads, length, size]."""
    scaled = q * (1 / math.sqrt(q._shape[-1]) if scale is None else scale)
    scores = matmul(scaled, k, transpose_y=True)
    if mask is not None:
        scores = _masked(scores, as_tensor(mask, q))
    if causal:
        scores = _masked(scores, diagonals(scores) <= 0)
    return softmax(scores) if mask is None else masked_softmax(scores)


def repeated_heads(x: Tensor, heads: int) -> Tensor:
    """Return keys or values with each head repeated for the queries that share it."""
    own = x._shape[2]
    if not shapes.differ(own, heads):
        return x
    return flatten(expand(unsqueeze(x, 3), [-1, -1, -1, heads // own, -1]), 2, 3)


def attention_in_ops(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None,
    causal: bool,
    drop: Callable[[Tensor], Tensor],
) -> Tensor:
    """Return attention on `[batch, length, heads, size]`. `drop` does dropout on the weights."""
    k, v = (repeated_heads(x, q._shape[2]) for x in (k, v))
    q, k, v = (transpose(x, HEADS_FIRST) for x in (q, k, v))
    weights = drop(attention_weights(q, k, mask, scale, causal=causal))
    return transpose(matmul(weights, v), HEADS_FIRST)
