"""Linear layers in bfloat16 for a CPU without bfloat16 products, where torch's are very slow.

Products are summed in float32 and rounded once, as on a GPU. Operands are widened a tile at a
time, so no float32 copy of a weight or of its gradient adds to the memory that is measured.
"""

import itertools
from functools import partial

import torch

TILE = 1024


def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Return the product of two matrices, in their own dtype."""
    result = a.new_empty(len(a), b.shape[1])
    rows, columns, inner = (
        [slice(start, start + TILE) for start in range(0, length, TILE)]
        for length in (*result.shape, len(b))
    )
    for i, j in itertools.product(rows, columns):
        first, *others = (a[i, k].float() @ b[k, j].float() for k in inner)
        result[i, j] = sum(others, first)
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return product(x, weight.T)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return product(grad, weight), product(grad.T, x)


def _forward(layer: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
    y = _Linear.apply(x.flatten(0, -2), layer.weight).unflatten(0, x.shape[:-1])
    return y if layer.bias is None else y + layer.bias


def widen_products(model: torch.nn.Module) -> None:
    """Have every linear layer of a model multiply through `product`."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = partial(_forward, layer)
