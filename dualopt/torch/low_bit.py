"""Low-bit accumulators in torch's `state` and state dicts: their keys, blocks and conversions.

Live, an accumulator's own key holds its codes, and `.range`, `.range4` or `.scale` their blocks'
numbers, which are all called ranges here. Saved, the codes are under `.codes`, so that no loader
takes them for moments. `.order` is the order of the axes in which the blocks were cut.

8-bit codes have the parameter's shape. 4-bit codes lie in pairs, in the order of the blocks.
"""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from dualopt.kernels.codecs.blocks import Blockwise
from dualopt.kernels.codecs.four_bit import RANGE4, SCALE
from dualopt.kernels.codecs.low_bit import RANGE
from dualopt.kernels.ir.nodes import BLOCK
from dualopt.kernels.launch import count_blocks
from dualopt.optimizer.state.layout import Quantity
from dualopt.optimizer.state.loading import recoded
from dualopt.torch.link import Link, Order, permuted, row_size, unpermuted
from dualopt.torch.memory import StateMemory, from_torch, memory_order, torch_dtype
from dualopt.torch.shards import Box, is_distributed

CODES, ORDER = ".codes", ".order"
BITS = {RANGE: 8, RANGE4: 4, SCALE: 4}
"""The formats, each known by the suffix of its ranges, and the size of their codes."""
SUFFIXES = ("", CODES, *BITS, ORDER)

MIXED = (
    "With full_state_dict=True or allow_partial_load=True, torch mixes state of another storage "
    "format with the optimizer's own. Leave the option out, and give each rank the whole state "
    "dict, or load the folder with planner=dualopt.torch.LoadPlanner()."
)

_MANY = 16


def format_in(entry: Container[str], name: str) -> str | None:
    """Return the suffix of an accumulator's ranges, if an entry has any."""
    found = [end for end in BITS if name + end in entry]
    if len(found) > 1:
        raise ValueError(f"the state has both {name}{found[0]} and {name}{found[1]}. {MIXED}")
    return found[0] if found else None


def _coded(quantity: Quantity, *, by_rows: bool) -> dict[str, Quantity]:
    """Return a quantity in each low-bit format that it has."""
    return {
        max(codec.arrays): replace(quantity, codec=replace(codec, by_rows=by_rows))
        for codec in (quantity.codec, *quantity.others)
        if isinstance(codec, Blockwise)
    }


def _paired(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the shape of a tensor's 4-bit codes. They keep rows that could be resharded."""
    size = row_size(shape)
    return (shape[0], size // 2) if size and size % 2 == 0 else (-(-math.prod(shape) // 2),)


def _in_order(shape: Sequence[int], order: Order) -> tuple[int, ...]:
    return tuple(shape[axis] for axis in order or range(len(shape)))


def _converted(
    arrays: Mapping[str, torch.Tensor],
    old: Quantity,
    new: Quantity,
    shape: Sequence[int],
    base: torch.Tensor | None,
) -> dict[str, torch.Tensor]:
    """Return contiguous arrays, by suffix, in another codec, which may be relative to `base`."""
    arrays = {suffix: array.contiguous() for suffix, array in arrays.items()}
    memory, like = StateMemory(arrays[""].device), arrays[""].new_empty(shape, dtype=torch.uint8)
    with memory.in_use():
        ours = {suffix: from_torch(array) for suffix, array in arrays.items()}
        other = None if base is None else from_torch(base := base.contiguous())
        made = recoded(ours, old, new, from_torch(like), (other, other))
    return {suffix: memory.owner(tensor) for suffix, tensor in made.items()}


class Blocks(NamedTuple):
    """An accumulator's codes as torch holds them, with their ranges and the blocks' order."""

    codes: torch.Tensor
    ranges: torch.Tensor
    order: Order
    format: str
    shape: tuple[int, ...]
    """That of the tensor, or of the shard, that they should be for."""

    def walked(self, name: str, pages: tuple[int, ...]) -> tuple[torch.Tensor, tuple[int, ...]]:
        """Return the codes as a kernel has them, and the values' shape in the blocks' order."""
        if BITS[self.format] == 8:
            codes = permuted(self.codes, self.order)
            return codes, tuple(codes.shape[len(pages) :])
        shape = _in_order(self.shape, self.order)
        if (found := tuple(self.codes.shape)) != (wanted := (*pages, *_paired(shape))):
            raise ValueError(f"the 4-bit codes of {name} have shape {found}, but need {wanted}")
        return self.codes.flatten(len(pages)), shape

    def decoded(self, name: str, quantity: Quantity) -> torch.Tensor:
        """Return the values that the codes stand for. Relative ones lack their base's root."""
        by_rows, end = self.ranges.dim() == len(quantity.pages) + 3, self.format
        if (old := _coded(quantity, by_rows=by_rows).get(end)) is None:
            kept = "does not support that format" if quantity.others else "never quantizes it"
            raise ValueError(
                f"{name} holds {BITS[end]}-bit codes beside {name}{end}, but this optimizer {kept}"
            )
        codes, shape = self.walked(name, quantity.pages)
        wanted = old.arrays[end].shape(shape) if shape or not by_rows else ()
        dtype, wide = torch_dtype(old.arrays[end].dtype), quantity.wide
        if tuple(self.ranges.shape) != wanted or self.ranges.dtype != dtype:
            raise ValueError(
                f"{name}{end} is {self.ranges.dtype} of shape {tuple(self.ranges.shape)}, but "
                f"codes of shape {shape} need {dtype} of shape {wanted}"
            )
        ones = codes.new_ones(shape, dtype=wide_dtype(quantity)) if end == SCALE else None
        values = _converted({"": codes, end: self.ranges}, old, wide, shape, ones)
        return unpermuted(values[""], self.order)


def wide_dtype(quantity: Quantity) -> torch.dtype:
    """Return the dtype in which a rule gets a quantity."""
    return torch_dtype(quantity.wide.arrays[""].dtype)


def order_of(name: str, codes: torch.Tensor, end: str, given: Any, axes: int) -> Order:
    """Return the order of the axes in some codes' blocks. Without `given`, strides tell."""
    if given is None or not torch.as_tensor(given).any():  # a reset zeroes all of an entry
        is_whole = codes.numel() and not is_distributed(codes) and codes.dim() >= axes
        tells = is_whole and BITS[end] == 8
        return memory_order(codes[(0,) * (codes.dim() - axes)]) if tells else None
    order = tuple(torch.as_tensor(given).long().reshape(-1).tolist())
    if sorted(order) != list(range(axes)):
        raise ValueError(f"{name}{ORDER} must list the parameter's {axes} axes, got {order}")
    return None if order == tuple(range(axes)) else order


def order_tensor(order: Order, like: torch.Tensor, axes: int) -> torch.Tensor:
    """Return an order as the tensor that state holds."""
    return torch.tensor(order or range(axes), dtype=torch.int64, device=like.device)


def saved(entry: Mapping[str, Any], name: str, end: str, whole: Sequence[int]) -> dict[str, Any]:
    """Return the keys under which a live low-bit accumulator is saved."""
    codes, ranges, axes = entry[name], entry[name + end], len(whole)
    order = order_of(name, codes, end, entry.get(name + ORDER), axes)
    shape = _in_order(whole, order)
    pages, size = codes.dim() - len(shape if BITS[end] == 8 else _paired(shape)), row_size(shape)
    if size and size % BLOCK == 0 and ranges.shape[pages + 1 :] == (math.prod(shape) // BLOCK,):
        ranges = ranges.unflatten(-1, (shape[0], size // BLOCK))  # as shards save it
    return {name + CODES: codes, name + end: ranges, name + ORDER: order_tensor(order, codes, axes)}


def saved_beside(
    box: Box, entry: Mapping[str, Any], quantities: Mapping[str, Quantity], bits: Mapping[str, int]
) -> dict[str, Any]:
    """Return codes for a shard's wide accumulators, as a whole tensor's optimizer would save them.

    Their blocks cross the shards' edges, so this gathers the accumulators: all ranks must call it.
    """
    found: dict[str, Any] = {}
    blocks: dict[str, Blocks] = {}

    def as_stored(name: str) -> torch.Tensor:
        if name in blocks:
            return blocks[name].decoded(name, quantities[name])
        whole: torch.Tensor = entry[name].full_tensor().to(wide_dtype(quantities[name]))
        return whole

    for name in sorted(bits, key=lambda name: quantities[name].relative_to is not None):
        quantity = quantities[name]
        coded = _coded(quantity, by_rows=row_size(box.whole) is not None)
        end = next(end for end in coded if BITS[end] == bits[name])
        base = as_stored(str(quantity.relative_to)) if end == SCALE else None
        made = _converted({"": as_stored(name)}, quantity.wide, coded[end], box.whole, base)
        codes = made[""].view(
            *quantity.pages, *(_paired(box.whole) if bits[name] == 4 else box.whole)
        )
        blocks[name] = Blocks(codes, made[end], None, end, box.whole)
        if bits[name] == 8:  # pairs may cross the edges too, and so stay whole
            codes = box.distributed(box.cut(codes).clone(), box.whole)
        order = order_tensor(None, made[end], len(box.whole))
        found |= {name + CODES: codes, name + end: made[end], name + ORDER: order}
    return found


def _by_rows(shape: Sequence[int], unit: int) -> tuple[int, int]:
    return shape[0], -(-math.prod(shape[1:]) // unit)


def ranges_for_torch(link: Link, ranges: torch.Tensor, pages: int) -> torch.Tensor:
    """Return an engine's ranges as torch's state holds them. A shard's are sharded as it is."""
    if (box := link.box) is None or not link.is_sharded:
        return ranges
    local = ranges.view(*ranges.shape[: pages + 1], *_by_rows(box.sizes, BLOCK))
    return box.distributed(local, _by_rows(box.whole, BLOCK))


def pairs_for_torch(link: Link, codes: torch.Tensor) -> torch.Tensor:
    """Return an engine's 4-bit codes as torch's state holds them."""
    local = codes.view(*codes.shape[:-1], *_paired(link.ours._shape))
    return local if link.box is None else link.box.distributed(local, _paired(link.box.whole))


def _cut(box: Box, whole: torch.Tensor, unit: int) -> torch.Tensor:
    """Return a shard's part of a matrix that has an item for each `unit` values of a row."""
    rows, columns = _by_rows(box.sizes, unit)
    first = box.offsets[1] * math.prod(box.whole[2:]) // unit
    return whole.narrow(-2, box.offsets[0], rows).narrow(-1, first, columns)


def of_shard(link: Link, whole: Blocks, pages: int) -> Blocks | None:
    """Return a shard's part of a whole tensor's blocks, unless they cross its edges."""
    if (box := link.box) is None or not link.is_sharded or link.shard.exact or whole.order:
        return None
    codes, ranges, is_paired = whole.codes, whole.ranges, BITS[whole.format] == 4
    rows, size = box.whole[0], math.prod(box.whole[1:])
    if size % BLOCK == 0 and ranges.shape[pages + 1 :] == (rows * size // BLOCK,):
        ranges = torch.unflatten(ranges, -1, (rows, size // BLOCK))
    wanted = _by_rows(box.whole, 2) if is_paired else box.whole, _by_rows(box.whole, BLOCK)
    if (codes.shape[pages:], ranges.shape[pages + 1 :]) != wanted:
        return None
    codes = _cut(box, codes, 2) if is_paired else box.cut(codes)
    return whole._replace(codes=codes, ranges=_cut(box, ranges, BLOCK), shape=box.sizes)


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
    top, gap = ranges
    # Below a top that was rounded up to a whole gap, or to three, the largest may have gone down.
    slack = torch.where(top % gap.clamp(min=1) == 0, 1, 3 * (top % 2**17 == 0))
    ranks = torch.nn.functional.pad(codes.flatten() & 127, (0, -codes.numel() % BLOCK))
    if (top.bool() & (ranks.view(-1, BLOCK).amax(1) < 127 - slack)).any():
        raise ValueError(
            f"the blocks of {name} do not match {name}{RANGE}. Codes that were saved without "
            f"{name}{ORDER} need the memory format that they had, such as channels_last. {MIXED}"
        )
