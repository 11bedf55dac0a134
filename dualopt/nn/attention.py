"""Scaled dot-product attention, as a function and with several heads as a layer."""

from functools import partial
from typing import Any, NamedTuple

from dualopt.eager import shapes
from dualopt.eager.arguments import checked
from dualopt.eager.autocast import cast_for, without_casts
from dualopt.eager.dispatch import apply_all
from dualopt.eager.ops.attention import ATTENTION, DROPPING_ATTENTION
from dualopt.eager.ops.attention_weights import (
    HEADS_FIRST,
    attention_in_ops,
    attention_weights,
    check_mask,
    repeated_heads,
)
from dualopt.eager.ops.creation import cast, full_beside
from dualopt.eager.ops.layout import flatten, reshape_to, transpose
from dualopt.eager.ops.matmul import matmul
from dualopt.eager.ops.operands import as_float, as_tensor, promoted
from dualopt.eager.ops.slicing import concat
from dualopt.eager.tensor import Tensor
from dualopt.kernels.cuda.paths import is_plain
from dualopt.kernels.dtypes import BOOL, FLOATS
from dualopt.nn.dropout import dropout
from dualopt.nn.layer import Layer
from dualopt.nn.linear import Linear
from dualopt.nn.parameters import AttrLike
from dualopt.options import fraction, positive, refuse


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: float | None, p: float, *, causal: bool
) -> Tensor:
    """Return attention with dropout `p`. All are `[batch, length, heads, size]`."""
    mask = None if mask is None else as_tensor(mask, q)
    learned = mask is not None and mask._dtype in FLOATS and not mask.stop_gradient
    if learned:  # its gradient is that of the scores, so they are all kept
        return attention_in_ops(
            q, k, v, mask, scale=scale, causal=causal, drop=partial(dropout, p=p)
        )
    if shapes.differ(k._shape[2], v._shape[2]):
        k, v = (repeated_heads(x, q._shape[2]) for x in (k, v))
    inputs = promoted(*cast_for("matmul", as_float(q), k, v))
    with without_casts():
        if mask is not None:
            if mask.ndim > 4:
                check_mask(mask._shape, (q._shape[0], q._shape[2], q._shape[1], k._shape[1]))
            mask = cast(mask, inputs[0]._dtype if mask._dtype in FLOATS else BOOL)
            inputs.append(reshape_to(mask, shapes.padded(mask._shape, 4)))
        attrs: dict[str, Any] = {"causal": causal, "scale": scale, "plain": is_plain()}
        if p:
            return apply_all(DROPPING_ATTENTION, *inputs, p=p, **attrs)[0]
        return apply_all(ATTENTION, *inputs, **attrs)[0]


@checked
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    training: bool = True,
    backend: None = None,
    scale: float | None = None,
    enable_gqa: bool = True,
    name: str | None = None,
) -> Tensor:
    """Return `softmax(scale * q @ kᵀ + mask) @ v` for each head.

    Args:
        query, key, value: Each, like the result, is `[batch, length, heads, size]`.
        attn_mask: Broadcasts to `[batch, heads, queries, keys]`. Floats are added to the scores;
            booleans and integers are true where a query may see a key. A query that may see no key
            gives zeros.
        is_causal: Whether query `i` sees only the keys up to `i`.
        scale: By default, `1 / sqrt(size)`.
        enable_gqa: Whether groups of query heads may share a head of keys and values.

    >>> x = dualopt.to_tensor([1.0, 3.0]).reshape([1, 2, 1, 1])
    >>> attend = nn.functional.scaled_dot_product_attention
    >>> attend(x * 0, x, x, is_causal=True).flatten().tolist()
    [1.0, 2.0]
    """
    refuse("backend", backend, "there is one implementation")
    if any(x.ndim != 4 for x in (query, key, value)):
        found = ", ".join(str(x._shape) for x in (query, key, value))
        raise ValueError(f"attention takes tensors of [batch, length, heads, size], got {found}")
    heads = query._shape[2]
    for own in (key._shape[2], value._shape[2]):
        if shapes.differ(own, heads) and not (enable_gqa and own and heads % own == 0):
            raise ValueError(f"queries with {heads} heads cannot attend to keys with {own}")
    p = float(fraction("dropout_p", dropout_p)) * bool(training)
    return _attend(query, key, value, attn_mask, scale, p, causal=bool(is_causal))


class MultiHeadAttention(Layer):
    """Attention between projections of `[batch, length, features]` inputs.

    Call it with `(query, key=None, value=None, attn_mask=None, cache=None)`. Key and value default
    to the query, and the mask is as in `functional.scaled_dot_product_attention`. With
    `need_weights` or a cache it returns a tuple: the output, then the weights, then the new cache.

    Args:
        dropout: The probability of dropping an attention weight.
        kdim, vdim: The features of the keys and the values, if they are not `embed_dim`.

    >>> nn.MultiHeadAttention(8, 2)(dualopt.ones([3, 5, 8])).shape
    [3, 5, 8]
    """

    class Cache(NamedTuple):
        """The projected keys and values so far, to which each call adds its own."""

        k: Tensor
        v: Tensor

    class StaticCache(NamedTuple):
        """Projected keys and values that stand in for those of each call."""

        k: Tensor
        v: Tensor

    @checked
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        kdim: int | None = None,
        vdim: int | None = None,
        need_weights: bool = False,
        weight_attr: AttrLike = None,
        bias_attr: AttrLike = None,
    ) -> None:
        super().__init__()
        if positive("embed_dim", embed_dim) % positive("num_heads", num_heads):
            raise ValueError(
                f"embed_dim, {embed_dim}, must be a multiple of num_heads, {num_heads}"
            )
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.dropout, self.need_weights = fraction("dropout", dropout), need_weights
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            Linear(embed_dim if inputs is None else inputs, embed_dim, weight_attr, bias_attr)
            for inputs in (None, kdim, vdim, None)
        )

    def _heads(self, projection: Linear, x: Tensor) -> Tensor:
        if x.ndim != 3:
            raise ValueError(f"attention takes [batch, length, features], got shape {x._shape}")
        split = reshape_to(projection(x), (*x._shape[:2], self.num_heads, self.head_dim))
        return transpose(split, HEADS_FIRST)

    def compute_kv(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the projected keys and values, each as `[batch, heads, length, size]`."""
        return self._heads(self.k_proj, key), self._heads(self.v_proj, value)

    def gen_cache(self, key: Tensor, value: Tensor | None = None, type: Any = Cache) -> Any:
        """Return a `StaticCache` of these inputs, or a `Cache`.

        That is empty, for the batch of `key`, unless projected keys and values are both given.
        """
        if type is self.StaticCache:
            return self.StaticCache(*self.compute_kv(key, key if value is None else value))
        if type is not self.Cache:
            raise ValueError(f"type must be this class's Cache or StaticCache, got {type!r}")
        if value is None:
            shape = (key._shape[0], self.num_heads, 0, self.head_dim)
            key = value = full_beside(key, shape, 0)
        return self.Cache(key, value)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        attn_mask: Tensor | None = None,
        cache: Cache | StaticCache | None = None,
    ) -> Any:
        q = self._heads(self.q_proj, query)
        if isinstance(cache, self.StaticCache):
            k, v = cache
        else:
            k, v = self.compute_kv(query if key is None else key, query if value is None else value)
            if cache is not None:
                k, v = cache = self.Cache(concat([cache.k, k], 2), concat([cache.v, v], 2))
        extras: list[Any] = [] if cache is None else [cache]
        if self.need_weights:
            weights = attention_weights(q, k, attn_mask, None, causal=False)
            extras.insert(0, weights := dropout(weights, self.dropout, training=self.training))
            attended = transpose(matmul(weights, v), HEADS_FIRST)
        else:
            q, k, v = (transpose(x, HEADS_FIRST) for x in (q, k, v))
            p = float(fraction("dropout", self.dropout)) * bool(self.training)
            attended = _attend(q, k, v, attn_mask, None, p, causal=False)
        output = self.out_proj(flatten(attended, 2))
        return (output, *extras) if extras else output
