"""One attention's arrays and options, and how it is cut into independent blocks."""

from collections.abc import Iterator
from typing import NamedTuple

from dualopt.kernels.launch import Array


class Block(NamedTuple):
    """Some examples, and some heads of keys with the heads of queries that share them."""

    examples: slice
    heads: slice

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of examples and of heads of keys."""
        return self.examples.stop - self.examples.start, self.heads.stop - self.heads.start


class Attention(NamedTuple):
    """`out = dropout(softmax(scale * q @ kᵀ + mask)) @ v`, on `[batch, length, heads, size]`.

    Attributes:
        q, k, v: Of any strides. A batch of 1 is broadcast.
        statistics: `[batch, heads, queries, 1]`, for the path's own use in the backward pass.
        mask: Broadcasts to `[batch, heads, queries, keys]`. It is bool, or of the others' dtype.
        seed: A 0-d int64 array, if there is dropout.
    """

    q: Array
    k: Array
    v: Array
    out: Array
    statistics: Array
    mask: Array | None
    seed: Array | None
    causal: bool
    scale: float
    dropout: float

    @property
    def queries(self) -> int:
        """The number of queries in each head."""
        return int(self.q.shape[1])

    @property
    def keys(self) -> int:
        """The number of keys in each head."""
        return int(self.k.shape[1])

    @property
    def group(self) -> int:
        """How many heads of queries share a head of keys."""
        return int(self.q.shape[2] // self.k.shape[2])

    def blocks(self, most: int) -> Iterator[Block]:
        """Yield blocks of one to `most` heads of keys in all, the largest first."""
        batch, heads = len(self.out), self.k.shape[2]
        for examples in runs(batch, most // heads):
            for some in runs(heads, most):
                yield Block(examples, some)


def runs(total: int, most: int) -> list[slice]:
    """Cut a range into as few runs of about one length as `most` allows."""
    length = -(-total // -(-total // max(most, 1)))
    return [slice(first, min(first + length, total)) for first in range(0, total, length)]


def part(x: Array, *cuts: slice) -> Array:
    """Return `x[cuts]`, but with the axes of size 1 left to be broadcast."""
    sized = zip(x.shape, cuts, strict=False)
    return x[tuple([slice(None) if size == 1 else cut for size, cut in sized])]
