"""The transformer's encoder: self-attention and a feed-forward network, each with a residual."""

from collections.abc import Sequence
from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.tensor import Tensor
from dualopt.nn.activations import activation_named
from dualopt.nn.attention import MultiHeadAttention
from dualopt.nn.containers import LayerList
from dualopt.nn.dropout import Dropout
from dualopt.nn.layer import Layer
from dualopt.nn.layer_norm import LayerNorm
from dualopt.nn.linear import Linear
from dualopt.nn.parameters import AttrLike
from dualopt.options import positive


def _for_both(name: str, attr: AttrLike | Sequence[AttrLike]) -> list[AttrLike]:
    both = list(attr) if isinstance(attr, list | tuple) else [attr, attr]
    if len(both) != 2:
        raise ValueError(f"{name} must be one attribute or a list of two, got {len(both)}")
    return both  # type: ignore[return-value]


class TransformerEncoderLayer(Layer):
    """One encoder block on `[batch, length, d_model]`. Call it with `(src, src_mask, cache)`.

    Args:
        dropout: On each branch before it is added, and the default of the two other dropouts.
        activation: The name of an activation in `nn.functional`.
        attn_dropout, act_dropout: On the attention weights, and after the activation.
        normalize_before: Whether to normalize each branch's input, rather than each sum.
        weight_attr, bias_attr: One for all, or a list: the attention's and the network's.

    >>> nn.TransformerEncoderLayer(8, 2, 16)(dualopt.ones([3, 5, 8])).shape
    [3, 5, 8]
    """

    @checked
    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int,
        dropout: float = 0.1,
        activation: str = "relu",
        attn_dropout: float | None = None,
        act_dropout: float | None = None,
        normalize_before: bool = False,
        weight_attr: AttrLike | Sequence[AttrLike] = None,
        bias_attr: AttrLike | Sequence[AttrLike] = None,
        layer_norm_eps: float = 1e-5,
    ) -> None:
        self._config = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        super().__init__()
        weights, biases = _for_both("weight_attr", weight_attr), _for_both("bias_attr", bias_attr)
        self.normalize_before, self.activation = normalize_before, activation_named(activation)
        on_weights = dropout if attn_dropout is None else attn_dropout
        self.self_attn = MultiHeadAttention(
            d_model, nhead, on_weights, weight_attr=weights[0], bias_attr=biases[0]
        )
        hidden = positive("dim_feedforward", dim_feedforward)
        self.linear1 = Linear(d_model, hidden, weights[1], biases[1])
        self.dropout = Dropout(dropout if act_dropout is None else act_dropout)
        self.linear2 = Linear(hidden, d_model, weights[1], biases[1])
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps) for _ in range(2))
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)

    def gen_cache(self, src: Tensor) -> Any:
        """Return an empty cache for the batch of `src`."""
        return self.self_attn.gen_cache(src)

    def forward(self, src: Tensor, src_mask: Tensor | None = None, cache: Any = None) -> Any:
        first = self.normalize_before
        attended = self.self_attn(self.norm1(src) if first else src, None, None, src_mask, cache)
        if cache is not None:
            attended, cache = attended
        src = src + self.dropout1(attended)
        src = src if first else self.norm1(src)
        hidden = self.activation(self.linear1(self.norm2(src) if first else src))
        src = src + self.dropout2(self.linear2(self.dropout(hidden)))
        src = src if first else self.norm2(src)
        return src if cache is None else (src, cache)


class TransformerEncoder(Layer):
    """`encoder_layer`, then new layers with its arguments up to `num_layers`, then `norm`.

    >>> len(nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 3).layers)
    3
    """

    def __init__(
        self, encoder_layer: TransformerEncoderLayer, num_layers: int, norm: Layer | None = None
    ) -> None:
        super().__init__()
        if not isinstance(encoder_layer, TransformerEncoderLayer):
            raise TypeError(
                f"encoder_layer must be a TransformerEncoderLayer, got {encoder_layer!r}"
            )
        self.num_layers = positive("num_layers", num_layers)
        others = [type(encoder_layer)(**encoder_layer._config) for _ in range(num_layers - 1)]
        self.layers, self.norm = LayerList([encoder_layer, *others]), norm

    def gen_cache(self, src: Tensor) -> list[Any]:
        """Return an empty cache for each layer."""
        return [layer.gen_cache(src) for layer in self.layers]

    def forward(self, src: Tensor, src_mask: Tensor | None = None, cache: Any = None) -> Any:
        caches = []
        for at, layer in enumerate(self.layers):
            if cache is None:
                src = layer(src, src_mask)
            else:
                src, extended = layer(src, src_mask, cache[at])
                caches.append(extended)
        src = src if self.norm is None else self.norm(src)
        return src if cache is None else (src, caches)
