"""The gradients that leaves keep: how they are added up, read, replaced and cleared."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dualopt.eager import sparse
from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import EAGER, Mode, mode
from dualopt.eager.ops.creation import clone, place_of, to_tensor
from dualopt.eager.ops.layout import contiguous
from dualopt.eager.ops.writes import assign
from dualopt.eager.origins import changed_error
from dualopt.eager.shapes import shapes_differ
from dualopt.eager.tensor import Tensor
from dualopt.kernels.device import HostArray
from dualopt.kernels.interrupts import to_the_end
from dualopt.kernels.settings import Scope, Setting

changing = Setting("changing", False)
"""Whether writes are those of `changing_gradients`, which a run without the gradient skips."""


def add_share(leaves: dict[Tensor, Tensor], leaf: Tensor, share: Tensor) -> None:
    """Add one op's share of a leaf's gradient to those that this walk has found so far."""
    leaves[leaf] = sparse.added(leaves[leaf], share) if leaf in leaves else share


def add_earlier(leaves: dict[Tensor, Tensor], current: Mode) -> None:
    """Turn each leaf's share into its whole gradient: C-contiguous, on memory of its own."""
    taken = set()
    earlier = current.gradients(list(leaves))
    for (leaf, new), old in zip(leaves.items(), earlier, strict=True):
        if new._dtype != leaf._dtype or (current is EAGER and new._device is not leaf._device):
            raise changed_error(leaf, "the forward pass")
        if old is not None:
            leaves[leaf] = sparse.added(old, new)
        elif (rows := sparse.rows_of(new)) is not None:
            leaves[leaf] = sparse.from_rows(rows, new._shape) if new._memory in taken else new
            taken.add(new._memory)
        else:  # not added to zeros, since 0 + -0 is 0
            leaves[leaf] = clone(new) if new._memory in taken else contiguous(new)
            taken.add(new._memory)


def fitting(tensor: Tensor, gradient: Any) -> Tensor:
    """Return a gradient that the user gave for `tensor`, if it fits."""
    if not isinstance(gradient, Tensor):
        dtype = None if hasattr(gradient, "dtype") else tensor._dtype
        gradient = to_tensor(gradient, dtype, place_of(tensor))
    given, wanted = gradient._shape, tensor._shape
    if given != wanted and shapes_differ(given, wanted):
        raise ValueError(f"the gradient has shape {given}, but its tensor has {wanted}")
    if gradient._dtype != tensor._dtype:
        raise TypeError(
            f"the gradient has dtype {gradient.dtype}, but its tensor has {tensor.dtype}"
        )
    if gradient._device is not tensor._device and gradient._device and tensor._device:
        raise ValueError(
            f"the gradient is on {gradient.place.name}, but its tensor is on {tensor.place.name}"
        )
    return gradient  # type: ignore[no-any-return]


def gradients(tensors: Sequence[Tensor]) -> list[Tensor | None]:
    """Return the gradient that each tensor has got since it was last cleared, or None."""
    return mode.get().gradients(tensors)


def _is_read_only(tensor: Tensor) -> bool:
    return tensor._device is not None and not tensor._device.is_writable(tensor._data)


@contextmanager
def changing_gradients(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Yield the values of the gradients that these tensors have, to measure and change in place.

    A sparse gradient gives only its rows, and stays sparse. So a change must keep zeros zero.
    Gradients that were set by hand may overlap, or be read-only. Each element still changes once.
    """
    current, taken = mode.get(), set()
    pairs = zip(tensors, current.gradients(tensors), strict=True)
    found = {tensor: gradient for tensor, gradient in pairs if gradient is not None}
    rows = {t: own for t, g in found.items() if (own := sparse.rows_of(g)) is not None}
    copies = {}
    for tensor, gradient in found.items():
        if tensor in rows:  # whoever holds the old gradient may or may not have its dense form yet
            copies[tensor] = clone(rows[tensor].values)
        elif gradient._memory in taken or _is_read_only(gradient):
            copies[tensor] = clone(gradient)
        else:
            taken.add(gradient._memory)
    with Scope((changing, True)):
        yield list((found | copies).values())
        for tensor, copy in copies.items():
            if tensor in rows:
                changed = rows[tensor]._replace(values=copy)
                current.set_gradient(tensor, sparse.replaced(found[tensor], changed))
            elif _is_read_only(found[tensor]):
                current.set_gradient(tensor, copy)
            else:
                assign(copy, found[tensor])


def clear_gradients(tensors: Sequence[Tensor], set_to_zero: bool = True) -> None:
    """Take gradients away. `set_to_zero` only decides whether `.grad` reads as zeros or None."""
    to_the_end(lambda: mode.get().clear_gradients(tensors, set_to_zero=set_to_zero))


@checked
def clear_gradient(tensor: Tensor, set_to_zero: bool = True) -> None:
    """Take the gradient away. `set_to_zero` decides whether `.grad` reads as zeros or None."""
    clear_gradients([tensor], set_to_zero)


def get_grad(tensor: Tensor) -> Tensor | None:
    """The gradient that `backward()` left here. It can be set, to a tensor or to None."""
    (gradient,) = gradients([tensor])
    if gradient is None:
        return mode.get().cleared_gradient(tensor)
    mode.get().note_read(gradient)
    return gradient


def gradient(tensor: Tensor) -> HostArray | None:
    """Return `.grad` as a NumPy array, or None."""
    found = get_grad(tensor)
    return None if found is None else found.numpy()


def set_grad(tensor: Tensor, value: Any) -> None:
    """Replace the gradient. A tensor is shared, not copied."""
    if value is None:
        clear_gradient(tensor, set_to_zero=False)
        return
    gradient = fitting(tensor, value)
    if not gradient.stop_gradient:
        gradient = gradient.detach()
    if gradient._memory.holds_parameter:  # a step would read it while writing it
        gradient = clone(gradient)
    mode.get().replace_gradient(tensor, gradient)
