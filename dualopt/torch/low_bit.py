"""Low-bit accumulators in torch's `state` and state dicts: their keys, blocks and conversions.

Live, an accumulator's own key holds its codes, and `.range` their blocks' ranges. Saved, the codes
are under `.codes`, so that no loader takes them for moments. `.order` is the order of the axes in
which the blocks were cut.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from dualopt.kernels.codecs.codec import StateCodec
from dualopt.kernels.codecs.low_bit import RANGE, EightBit
from dualopt.kernels.ir.nodes import BLOCK
from dualopt.kernels.launch import count_blocks
from dualopt.optimizer.state.layout import Quantity
from dualopt.optimizer.state.loading import recoded
from dualopt.torch.link import Link, Order, permuted, row_size, unpermuted
from dualopt.torch.memory import StateMemory, from_torch, memory_order, torch_dtype
from dualopt.torch.shards import is_distributed

CODES, ORDER = ".codes", ".order"
SUFFIXES = ("", CODES, RANGE, ORDER)

MIXED = (
    "With full_state_dict=True or allow_partial_load=True, torch mixes state of another storage "
    "format with the optimizer's own. Leave the option out, and give each rank the whole state "
    "dict, or load the folder with planner=dualopt.torch.LoadPlanner()."
)

_MANY = 16


def _codec(quantity: Quantity, *, exact: bool) -> StateCodec | None:
    return next((c for c in (quantity.codec, *quantity.others) if c.is_exact == exact), None)


def _low_bit(quantity: Quantity, *, by_rows: bool) -> Quantity | None:
    codec = next((c for c in (quantity.codec, *quantity.others) if isinstance(c, EightBit)), None)
    return None if codec is None else replace(quantity, codec=replace(codec, by_rows=by_rows))


def _converted(
    arrays: Mapping[str, torch.Tensor], old: Quantity, new: Quantity
) -> dict[str, torch.Tensor]:
    """Return contiguous arrays, by suffix, in another codec."""
    arrays = {suffix: array.contiguous() for suffix, array in arrays.items()}
    memory, like = StateMemory(arrays[""].device), arrays[""][(0,) * len(old.pages)]
    with memory.in_use():
        ours = {suffix: from_torch(array) for suffix, array in arrays.items()}
        made = recoded(ours, old, new, from_torch(like))
    return {suffix: memory.owner(tensor) for suffix, tensor in made.items()}


class Blocks(NamedTuple):
    """An accumulator's codes, in the parameter's axes, with their ranges and the blocks' order."""

    codes: torch.Tensor
    ranges: torch.Tensor
    order: Order

    def decoded(self, name: str, quantity: Quantity) -> torch.Tensor:
        """Return the values that the codes stand for."""
        by_rows = self.ranges.dim() == len(quantity.pages) + 3
        old, exact = _low_bit(quantity, by_rows=by_rows), _codec(quantity, exact=True)
        if old is None or exact is None:
            raise ValueError(f"{name} holds 8-bit codes, but this optimizer keeps it only wide")
        codes = permuted(self.codes, self.order)
        shape = tuple(codes.shape[len(quantity.pages) :])
        wanted = old.arrays[RANGE].shape(shape) if shape or not by_rows else ()
        if tuple(self.ranges.shape) != wanted or self.ranges.dtype != torch.int32:
            raise ValueError(
                f"{name}{RANGE} is {self.ranges.dtype} of shape {tuple(self.ranges.shape)}, but "
                f"codes of shape {shape} need torch.int32 of shape {wanted}"
            )
        wide = _converted({"": codes, RANGE: self.ranges}, old, replace(quantity, codec=exact))
        return unpermuted(wide[""], self.order)


def order_of(name: str, codes: torch.Tensor, given: Any, axes: int) -> Order:
    """Return the order of the axes in some codes' blocks. Without `given`, strides tell."""
    if given is None or not torch.as_tensor(given).any():  # a reset zeroes all of an entry
        is_whole = codes.numel() and not is_distributed(codes) and codes.dim() >= axes
        return memory_order(codes[(0,) * (codes.dim() - axes)]) if is_whole else None
    order = tuple(torch.as_tensor(given).long().reshape(-1).tolist())
    if sorted(order) != list(range(axes)):
        raise ValueError(f"{name}{ORDER} must list the parameter's {axes} axes, got {order}")
    return None if order == tuple(range(axes)) else order


def order_tensor(order: Order, like: torch.Tensor, axes: int) -> torch.Tensor:
    """Return an order as the tensor that state holds."""
    return torch.tensor(order or range(axes), dtype=torch.int64, device=like.device)


def saved(entry: Mapping[str, Any], name: str, axes: int) -> dict[str, Any]:
    """Return the keys under which a live low-bit accumulator is saved."""
    codes, ranges = entry[name], entry[name + RANGE]
    order, pages = order_of(name, codes, entry.get(name + ORDER), axes), codes.dim() - axes
    shape = [codes.shape[pages + axis] for axis in order or range(axes)]
    size = row_size(shape)
    if size is not None and size % BLOCK == 0 and ranges.dim() == pages + 2:
        ranges = ranges.unflatten(-1, (shape[0], size // BLOCK))  # as shards save it
    return {
        name + CODES: codes,
        name + RANGE: ranges,
        name + ORDER: order_tensor(order, codes, axes),
    }


def saved_beside(link: Link, values: Any, name: str, quantity: Quantity) -> dict[str, Any]:
    """Return codes for a shard's wide accumulator, as a whole tensor's optimizer would save them.

    Their blocks cross the shards' edges, so this gathers the accumulator: all ranks must call it.
    """
    box, exact = link.box, _codec(quantity, exact=True)
    new = box and _low_bit(quantity, by_rows=row_size(box.whole) is not None)
    if box is None or not new or exact is None:
        return {}
    whole = values.full_tensor().to(torch_dtype(exact.arrays[""].dtype))
    made = _converted({"": whole}, replace(quantity, codec=exact), new)
    return {
        name + CODES: box.distributed(box.cut(made[""]).clone(), box.whole),
        name + RANGE: made[RANGE],
        name + ORDER: order_tensor(None, whole, len(box.whole)),
    }


def ranges_for_torch(link: Link, ranges: torch.Tensor, pages: int) -> torch.Tensor:
    """Return an engine's ranges as torch's state holds them. A shard's are sharded as it is."""
    if (box := link.box) is None or not link.is_sharded:
        return ranges
    per_row = [count_blocks(math.prod(shape[1:])) for shape in (box.sizes, box.whole)]
    local = ranges.view(*ranges.shape[: pages + 1], box.sizes[0], per_row[0])
    return box.distributed(local, (box.whole[0], per_row[1]))


def ranges_of_shard(link: Link, ranges: torch.Tensor, pages: int) -> torch.Tensor | None:
    """Return a shard's part of a whole tensor's ranges, unless their blocks cross its edges."""
    if (box := link.box) is None or not link.is_sharded or link.shard.exact:
        return None
    rows, size = box.whole[0], math.prod(box.whole[1:])
    if size % BLOCK == 0 and ranges.shape[pages + 1 :] == (rows * size // BLOCK,):
        ranges = torch.unflatten(ranges, -1, (rows, size // BLOCK))
    if ranges.shape[pages + 1 :] != (rows, count_blocks(size)):
        return None
    first = box.offsets[1] * math.prod(box.whole[2:]) // BLOCK
    own_rows = ranges.narrow(-2, box.offsets[0], box.sizes[0])
    return own_rows.narrow(-1, first, count_blocks(math.prod(box.sizes[1:])))


def check_not_codes(name: str, values: torch.Tensor) -> None:
    """Raise if a loader has cast codes that were saved under their accumulator's key to floats.

    They are then many different bytes, one of which is the code of a block's largest magnitude.
    """
    if not values.is_floating_point() or values.numel() < _MANY or not 127 <= values.max() <= 255:
        return
    found = torch.unique(values)
    are_bytes = bool((found == found.round().clamp(min=0)).all())
    if are_bytes and len(found) >= _MANY and not {127, 255}.isdisjoint(found.tolist()):
        raise ValueError(
            f"{name} holds 8-bit codes that were cast to {values.dtype}. To load a folder of 8-bit "
            "state, pass planner=dualopt.torch.LoadPlanner() to torch.distributed.checkpoint.load."
        )


def check_blocks(name: str, codes: torch.Tensor, ranges: torch.Tensor) -> None:
    """Raise unless each flat block that is not all zeros has the code of its largest magnitude."""
    if ranges.shape != (2, count_blocks(codes.numel())):
        return
    is_top = torch.nn.functional.pad(codes.flatten() & 127 == 127, (0, -codes.numel() % BLOCK))
    if (ranges[0].bool() & ~is_top.view(-1, BLOCK).any(1)).any():
        raise ValueError(
            f"the blocks of {name} do not match {name}{RANGE}. Codes that were saved without "
            f"{name}{ORDER} need the memory format that they had, such as channels_last. {MIXED}"
        )
