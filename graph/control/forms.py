"""The shapes and dtypes that predicates, and the values that leave blocks, must have."""

from collections.abc import Sequence

from dualopt.eager.shapes import Spec, differ, is_known
from dualopt.eager.tensor import Tensor


def check_predicate(predicate: Tensor | bool) -> None:
    """Raise if a tensor is known not to have exactly one element."""
    if isinstance(predicate, Tensor) and any(differ(size, 1) for size in predicate._shape):
        raise ValueError(
            f"a condition must have one element, got shape {predicate.shape}. "
            "Reduce it with any() or all(), or choose between elements with where()."
        )


def is_true(predicate: Tensor | bool) -> bool:
    """Return the value of a predicate that has one."""
    check_predicate(predicate)
    return bool(predicate)


def spec_of(tensor: Tensor) -> Spec:
    """Return a tensor's form, with None for each free size."""
    return Spec(tuple(size if is_known(size) else None for size in tensor._shape), tensor._dtype)


def joined(tensors: Sequence[Tensor], what: str) -> Spec:
    """Return the form that all of these have. A size on which they differ is free."""
    first = tensors[0]
    for other in tensors:
        if other._dtype != first._dtype:
            raise TypeError(
                f"{what} must have one dtype, got {first.dtype.name} and {other.dtype.name}. "
                "Convert one with astype()."
            )
        if other.ndim != first.ndim:
            raise ValueError(
                f"{what} must have one number of axes, got shapes {first.shape} and {other.shape}"
            )
    axes = zip(*(spec_of(tensor).shape for tensor in tensors), strict=True)
    return Spec(tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes), first._dtype)
