"""Einstein summation, as transposes, sums and matrix products.

The order of the products follows from the equation alone, never from sizes. So a program with free
sizes has the bits of eager mode.
"""

import re
from collections import Counter
from typing import NamedTuple

from dualopt.eager.dispatch import apply
from dualopt.eager.ops import reductions
from dualopt.eager.ops.creation import cast, clone
from dualopt.eager.ops.layout import EXPAND, held_to, reshape_to, transpose
from dualopt.eager.ops.matmul import matmul
from dualopt.eager.ops.operands import Operand, promoted
from dualopt.eager.ops.triangles import diagonal
from dualopt.eager.shapes import Dim, count, differ
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import BOOL

_Labels = list[str | int]
"""A letter for each named axis. Those that `...` stands for are numbered from the last, -1."""


class _Term(NamedTuple):
    """A tensor with a label for each axis."""

    tensor: Tensor
    labels: _Labels

    def sizes(self, labels: _Labels) -> list[Dim]:
        return [self.tensor._shape[self.labels.index(label)] for label in labels]

    def ordered(self, labels: _Labels) -> Tensor:
        perm = [self.labels.index(label) for label in labels]
        return self.tensor if perm == sorted(perm) else transpose(self.tensor, perm)

    def grouped(self, *groups: _Labels) -> Tensor:
        """Return the tensor with one axis for each group of labels."""
        moved = self.ordered([label for group in groups for label in group])
        return reshape_to(moved, tuple(count(self.sizes(group)) for group in groups))


def _split(subscripts: str) -> tuple[str, str, str]:
    if not re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", subscripts):
        raise ValueError(f"subscripts are letters and at most one '...', got {subscripts!r}")
    return subscripts.partition("...")


def _labelled(subscripts: str, x: Tensor) -> _Term:
    before, dots, after = _split(subscripts)
    spare = x.ndim - len(before) - len(after)
    if spare < 0 or (spare and not dots):
        raise ValueError(f"subscripts {subscripts!r} do not fit an operand of shape {x.shape}")
    return _Term(x, [*before, *range(-spare, 0), *after])


def _result_labels(subscripts: str | None, terms: list[_Term]) -> _Labels:
    uses = Counter(label for term in terms for label in term.labels)
    unnamed = sorted(label for label in uses if isinstance(label, int))
    if subscripts is None:
        return [*unnamed, *sorted(k for k, n in uses.items() if isinstance(k, str) and n == 1)]
    before, dots, after = _split(subscripts)
    if unnamed and not dots:
        raise ValueError("the operands have axes under '...', so the result needs '...' too")
    for label in before + after:
        if label not in uses:
            raise ValueError(f"the result's subscript {label!r} is in no operand")
        if (before + after).count(label) > 1:
            raise ValueError(f"the result has subscript {label!r} more than once")
    return [*before, *unnamed, *after]


def _letter_sizes(terms: list[_Term]) -> dict[str | int, Dim]:
    sizes: dict[str | int, Dim] = {}
    for x, labels in terms:
        own: dict[str | int, Dim] = {}
        for label, size in zip(labels, x._shape, strict=True):
            if isinstance(label, int):
                continue
            known = sizes[label] = size if sizes.get(label, 1) == 1 else sizes[label]
            for other in (own.setdefault(label, size), size if size == 1 else known):
                if differ(size, other):
                    raise ValueError(f"subscript {label!r} has the sizes {other} and {size}")
    return sizes


def _fitted(term: _Term, sizes: dict[str | int, Dim]) -> _Term:
    """Give each letter its common size and, by taking diagonals, one axis."""
    x, labels = term
    shape = tuple(sizes.get(label, size) for label, size in zip(labels, x._shape, strict=True))
    pairs = zip(x._shape, shape, strict=True)
    stretched = tuple(want if have == 1 else have for have, want in pairs)
    x = held_to(x if stretched == x._shape else apply(EXPAND, x, to=stretched), shape, "einsum")
    while twice := [label for label in labels if labels.count(label) > 1]:
        axes = [at for at, label in enumerate(labels) if label == twice[0]][:2]
        x = diagonal(x, 0, axes[0], axes[1])
        labels = [label for at, label in enumerate(labels) if at not in axes] + twice[:1]
    return _Term(x, labels)


def _summed(term: _Term, needed: _Labels) -> _Term:
    """Sum over the axes that nothing else refers to."""
    x, labels = term
    if not (axes := [at for at, label in enumerate(labels) if label not in needed]):
        return term
    return _Term(cast(reductions.sum(x, axes), x._dtype), [k for k in labels if k in needed])


def _product(a: _Term, b: _Term, needed: _Labels) -> _Term:
    """Multiply two terms, and sum over the axes that they share and nothing else needs."""
    a, b = _summed(a, needed + b.labels), _summed(b, needed + a.labels)
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    apart = [[label] for label in batch]  # so that they can broadcast
    left, right = a.grouped(*apart, rows, inner), b.grouped(*apart, inner, columns)
    product = matmul(left, right) if inner else left * right
    shape = (*product._shape[:-2], *a.sizes(rows), *b.sizes(columns))
    return _Term(reshape_to(product, shape), batch + rows + columns)


def _contracted(terms: list[_Term], result: _Labels) -> Tensor:
    current, *rest = terms
    while rest:
        shared = [not set(term.labels).isdisjoint(current.labels) for term in rest]
        other = rest.pop(shared.index(True) if True in shared else 0)  # outer products come last
        current = _product(current, other, result + [k for term in rest for k in term.labels])
    return _summed(current, result).ordered(result)


def einsum(equation: str, *operands: Operand) -> Tensor:
    """Return the sum of products that an equation in Einstein's notation describes.

    Operands are multiplied in pairs from the left, each time with the first that shares a
    subscript. So their order decides the cost.

    Args:
        equation: A letter for each axis of each operand, and after `->` those of the result. The
            other letters are summed over. Without `->`, the result has the letters that occur
            once, in alphabetical order. A letter that repeats in an operand takes its diagonal.
            `...` stands for any other axes. Those broadcast, and so does a fixed size of 1.

    >>> x = dualopt.to_tensor([[1.0, 2.0], [3.0, 4.0]])
    >>> dualopt.einsum("ij,kj->ik", x, x).tolist(), dualopt.einsum("ii", x).item()
    ([[5.0, 11.0], [11.0, 25.0]], 5.0)
    """
    if not isinstance(equation, str):
        raise TypeError(f"einsum takes its equation first, as a string, got {equation!r}")
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if len(parts := inputs.split(",")) != len(operands):
        raise ValueError(f"einsum({equation!r}) needs {len(parts)} operands, got {len(operands)}")
    tensors = promoted(*operands, precise=False)
    if tensors[0]._dtype == BOOL:
        raise TypeError("einsum takes numbers, got bool. Use astype() first.")
    try:
        terms = list(map(_labelled, parts, tensors))
        result, sizes = _result_labels(output if arrow else None, terms), _letter_sizes(terms)
        found = _contracted([_fitted(term, sizes) for term in terms], result)
    except ValueError as error:
        raise ValueError(f"einsum({equation!r}): {error}") from None
    return clone(found) if found._memory is tensors[0]._memory else found
