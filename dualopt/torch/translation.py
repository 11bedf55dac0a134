"""A parameter's entry in torch's `state`: fitting it to an engine's layout, in torch's names."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from dualopt.kernels.codecs.codec import ArraySpec
from dualopt.kernels.codecs.four_bit import RANGE4, SCALE
from dualopt.kernels.codecs.low_bit import RANGE
from dualopt.kernels.codecs.plain import Plain
from dualopt.kernels.dtypes import INT16
from dualopt.kernels.ir.nodes import BLOCK
from dualopt.optimizer.state.layout import (
    ACCUMULATED,
    AVERAGE,
    MASTERS,
    NOISE,
    RESERVED,
    SEEN,
    SHARED_STEP,
    STEP,
    Layout,
    Quantity,
)
from dualopt.optimizer.state.loading import check_saved, loaded
from dualopt.optimizer.state.store import State
from dualopt.torch import low_bit
from dualopt.torch.link import Link, permuted, unpermuted
from dualopt.torch.low_bit import BITS, CODES, ORDER, SUFFIXES, Blocks
from dualopt.torch.memory import StateMemory, from_torch, has_memory, torch_dtype
from dualopt.torch.options import is_blank
from dualopt.torch.shards import Box, is_distributed, local_of, summed

Tensors = dict[str, torch.Tensor]
"""Local tensors in the order of the parameter's memory, by torch's names."""

_RESERVED = [name for name in RESERVED if name not in (ACCUMULATED, SEEN)]  # torch accumulates
_RESERVED += [AVERAGE, SHARED_STEP, *MASTERS]

_ROUNDING = {RANGE: (0.2, 2.0**-20), RANGE4: (0.6, 2.0**-6), SCALE: (0.0, 2.0**-3)}
"""How far the nearest code may be from a value: a share of that, plus one of the largest."""


def _is_others_noise(key: Any, value: Any) -> bool:
    """Our "noise" is one seed. Wrappers that perturb the weights keep theirs under that key."""
    return key == NOISE and isinstance(value, torch.Tensor) and value.dim() > 0


class Dialect(NamedTuple):
    """How one of torch's classes keeps its state."""

    names: Mapping[str, str]
    """Torch's name for each accumulator of the rule."""
    counts: bool
    """Whether it has a step count. SGD has none, and starts anew whenever it has no buffer."""

    def renamed(self, layout: Layout) -> Layout:
        """Return a layout under torch's names."""
        return Layout(
            {
                self.names.get(name, name): (
                    replace(q, relative_to=self.names[q.relative_to]) if q.relative_to else q
                )
                for name, q in layout.quantities.items()
            }
        )

    def owns(self, key: Any, value: Any = None) -> bool:
        """Return whether a key of an entry is ours. All others are left alone."""
        stems = () if _is_others_noise(key, value) else (*_RESERVED, *self.names.values())
        return isinstance(key, str) and any(key == stem + end for stem in stems for end in SUFFIXES)


def given_in(entry: Any, dialect: Dialect) -> dict[str, Any]:
    """Return our keys of an entry. A flattened state dict comes back with dotted keys nested."""
    if not isinstance(entry, Mapping):
        raise ValueError(f"a parameter's state must be a dict, got {type(entry).__name__}")
    given: dict[str, Any] = {}
    for key, value in entry.items():
        if dialect.owns(key) and isinstance(value, Mapping):
            given |= {f"{key}.{end}": item for end, item in value.items()}
        elif dialect.owns(key, value):
            is_sparse = getattr(value, "is_sparse", False)  # as torch's SGD may leave its momentum
            given[key] = value.to_dense() if is_sparse else value
    return {key: value for key, value in given.items() if value is not None and not is_blank(value)}


def as_held(layout: Layout, given: Mapping[str, Any]) -> Layout:
    """Return a layout with the master in the form that it was given in.

    Only a step converts it, since that needs the weights, which may be loaded later.
    """
    if len(forms := [name for name in MASTERS if name in given]) > 1:
        raise ValueError(f"the state has both {forms[0]!r} and {forms[1]!r}. {low_bit.MIXED}")
    if not forms or forms[0] in layout.quantities or layout.quantities.keys().isdisjoint(MASTERS):
        return layout
    others = {name: q for name, q in layout.quantities.items() if name not in MASTERS}
    offload = any(quantity.offload for quantity in layout.quantities.values())
    held = Quantity(Plain("", MASTERS[forms[0]]), optional=True, offload=offload)
    return Layout(others | {forms[0]: held})


def _tensor(name: str, value: Any) -> Any:
    try:
        tensor = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{name} must be a tensor, got {type(value).__name__}") from None
    if tensor.layout != torch.strided or tensor.is_meta or not has_memory(local_of(tensor)):
        raise ValueError(f"{name} must be a dense tensor with memory of its own")
    return tensor


def _whole(value: Any) -> torch.Tensor:
    found: torch.Tensor = value.full_tensor() if is_distributed(value) else value
    return found


def own_part(link: Link, value: torch.Tensor, pages: int) -> torch.Tensor:
    """Return this rank's shard of a tensor of the parameter's shape, from a shard or the whole."""
    if (box := link.box) is not None and box.holds(value, pages):
        return local_of(value)
    whole = _whole(value)
    return box.cut(whole) if box is not None and whole.shape[pages:] == box.whole else whole


def as_bytes(remainder: torch.Tensor) -> torch.Tensor:
    """Return int16 as it is saved, with a last axis of two bytes: collectives lack that dtype."""
    local = local_of(remainder).unsqueeze(-1).view(torch.uint8)
    if not is_distributed(remainder):
        return local
    return Box.of(remainder).distributed(local, (*remainder.shape, 2))


def master_in(link: Link, name: str, value: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a master, live or saved."""
    if (MASTERS[name], value.dtype, value.shape[-1:]) != (INT16, torch.uint8, (2,)):
        return own_part(link, value, 0)
    is_own = link.box is not None and link.box.holds(value, 0)
    pairs = local_of(value) if is_own else _whole(value)
    remainder = pairs.new_empty(pairs.shape[:-1], dtype=torch.int16)
    as_bytes(remainder).copy_(pairs)
    return remainder if is_own else own_part(link, remainder, 0)


def _own_blocks(
    link: Link, given: Mapping[str, Any], name: str, key: str, pages: int
) -> tuple[Blocks, bool]:
    """Return this rank's blocks and True, or the whole's if they cross its edges.

    Args:
        key: Where the accumulator's codes are.
    """
    codes, end = _tensor(key, given[key]), low_bit.format_in(given, name)
    if codes.dtype != torch.uint8 or end is None:
        raise ValueError(
            f"{name} is {codes.dtype}, but must hold floats alone, or uint8 codes beside "
            f"{name}{end or RANGE}. To set its values, delete that key. If a loader took codes for "
            "moments and cast them, load with load_state_dict."
        )
    ranges, box = _tensor(name + end, given[name + end]), link.box
    left_over = key == name and name + CODES in given  # then the order is the other codes'
    listed = None if left_over else given.get(name + ORDER)
    order = low_bit.order_of(name, codes, end, listed, link.theirs.dim())
    own: Blocks | None
    if box and order is None and box.holds(codes, pages) and box.holds(ranges, pages + 1):
        blocks = own = Blocks(local_of(codes), local_of(ranges), None, end, box.sizes)
    else:
        blocks = Blocks(_whole(codes), _whole(ranges), order, end, tuple(link.theirs.shape))
        blocks = (own := low_bit.of_shard(link, blocks, pages)) or blocks
    here = blocks._replace(codes=blocks.codes.to(link.place), ranges=blocks.ranges.to(link.place))
    return here, own is not None


def _root_of_base(link: Link, given: Mapping[str, Any], name: str, layout: Layout) -> torch.Tensor:
    """Return this rank's part of what an accumulator's relative codes are multiplied by."""
    base = str(layout.quantities[name].relative_to)
    if (key := base + CODES if base + CODES in given else base) not in given:
        raise ValueError(f"{name} is stored relative to {base}, which the state lacks")
    quantity = layout.quantities[base]
    values, is_own = _tensor(key, given[key]), False
    if key != base or low_bit.format_in(given, base):
        blocks, is_own = _own_blocks(link, given, base, key, 0)
        values = blocks.decoded(base, quantity)
    if (values := values if is_own else own_part(link, values, 0)).shape != link.shape:
        raise ValueError(f"{base} has shape {tuple(values.shape)}, but needs {tuple(link.shape)}")
    root = values.to(link.place, torch.float64).sqrt()  # torch's float32 root may be a bit off
    return root.to(low_bit.wide_dtype(quantity))


def _check_agreement(link: Link, given: Mapping[str, Any], name: str, layout: Layout) -> None:
    """Raise unless an accumulator's values are those of the codes beside them.

    Some loaders fill in the keys that they have, and leave the optimizer's old values in the rest.
    """
    quantity, wide = layout.quantities[name], _tensor(name, given[name])
    blocks, is_own = _own_blocks(link, given, name, name + CODES, pages := len(quantity.pages))
    coded, (share, floor) = blocks.decoded(name, quantity), _ROUNDING[blocks.format]
    least = floor * coded.abs().max() + 2.0**-100 if coded.numel() else 0  # what codes drop
    values = own_part(link, wide, pages).to(coded)
    coded = coded if is_own else own_part(link, coded, pages)
    if blocks.format == SCALE and values.shape == coded.shape:
        root = _root_of_base(link, given, name, layout)
        values = torch.where(root == 0, 0, values / root)
    differs = values.shape != coded.shape or bool(
        ((values - coded).abs() > share * values.abs().maximum(coded.abs()) + least).any()
    )
    if link.box is not None and (peers := link.box.peers) is not None and not is_own:
        differs = bool(summed(coded.new_tensor(differs), peers.groups))  # so all ranks raise
    if differs:
        raise ValueError(f"{name} and {name}{CODES} hold different values. {low_bit.MIXED}")


def _accumulator(
    link: Link, given: Mapping[str, Any], name: str, layout: Layout, *, loading: bool
) -> Tensors:
    """Return an accumulator's arrays. Codes stay codes only if their blocks are the engine's."""
    quantity, key = layout.quantities[name], name if name in given else name + CODES
    main, pages = _tensor(key, given[key]), len(quantity.pages)
    if name in MASTERS and key == name:
        return {name: permuted(master_in(link, name, main), link.order)}
    if key == name and main.is_floating_point():
        if name + CODES in given:
            _check_agreement(link, given, name, layout)
        if name + CODES in given or not low_bit.format_in(given, name):
            return {name: permuted(own_part(link, main, pages), link.order)}
    blocks, is_own = _own_blocks(link, given, name, key, pages)
    (codes, shape), ranges, end = blocks.walked(name, quantity.pages), blocks.ranges, blocks.format
    if loading and not pages and end == RANGE:
        low_bit.check_blocks(name, codes, ranges)
    by_rows = ranges.dim() == pages + 3
    if by_rows and shape and math.prod(shape[1:]) % BLOCK == 0:
        ranges, by_rows = ranges.flatten(-2), False  # no block crosses a row anyway
    if end in quantity.arrays and blocks.order == link.order and (is_own or not link.is_sharded):
        wanted = quantity.arrays[end].shape(link.ours._shape)
        if is_own and ranges.numel() == math.prod(wanted):  # a shard of whole columns of blocks
            ranges, by_rows = ranges.reshape(wanted), quantity.codec.by_rows
        if by_rows == quantity.codec.by_rows:
            return {name: codes, name + end: ranges}
    values = blocks.decoded(name, quantity)
    values = values if is_own else own_part(link, values, pages)
    if end == SCALE:
        values = values * _root_of_base(link, given, name, layout)
    return {name: permuted(values, link.order)}


def _read(link: Link, given: Mapping[str, Any], layout: Layout, *, loading: bool) -> Tensors:
    found: Tensors = {}
    for name, quantity in layout.quantities.items():
        if quantity.arrays[""].per == "tensor" and name in given:
            value = _whole(_tensor(name, given[name]))
            found[name] = value.to(torch.int64) if name in (STEP, SHARED_STEP) else value
            if not quantity.arrays[""].leading and value.numel() == 1:
                found[name] = found[name].reshape(()) if value.dim() else found[name]
        elif name in given or name + CODES in given:
            found |= _accumulator(link, given, name, layout, loading=loading)
    return found


def _is_usable(link: Link, tensor: torch.Tensor | None, spec: ArraySpec) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor is not None
        and (tensor.dtype, tensor.device) == (torch_dtype(spec.dtype), link.place)
        and tensor.is_contiguous()
        and not tensor.is_neg()
    )


def fitted(link: Link, given: Mapping[str, Any], layout: Layout, *, copy: bool) -> Tensors:
    """Return a parameter's state as the kernels need it, or raise if it is unfit.

    Without `copy`, each tensor that the kernels can use where it lies is returned itself.
    """
    found = _read(link, given, layout, loading=copy)
    check_saved(link.key, {k: from_torch(t) for k, t in found.items()}, link.ours, layout)
    unfit = {
        name: quantity
        for name, quantity in layout.quantities.items()
        if name in found
        and (
            copy
            or quantity.sum_of is not None  # it follows its history's rounding
            or not all(_is_usable(link, found.get(name + e), s) for e, s in quantity.arrays.items())
        )
    }
    for name, quantity in layout.quantities.items():  # one cannot be converted without the other
        pair = {name, str(quantity.relative_to)}
        if (SCALE in quantity.arrays or name + SCALE in found) and pair & unfit.keys():
            unfit |= {own: layout.quantities[own] for own in pair}
    keys = [name + end for name in unfit for end in ("", *BITS) if name + end in found]
    moved = {key: found.pop(key).detach().to(link.place).resolve_neg() for key in keys}
    memory = StateMemory(link.place)
    with memory.in_use():
        made = loaded({k: from_torch(t) for k, t in moved.items()}, link.ours, Layout(unfit))
    return found | {key: memory.owner(tensor) for key, tensor in made.items()}


def as_state(tensors: Tensors, ours: Layout, theirs: Layout) -> State:
    """Return an engine's state on the memory of fitted tensors."""
    pairs = [*zip(ours.arrays, theirs.arrays, strict=True), *((name, name) for name in MASTERS)]
    return {name: from_torch(tensors[key]) for name, key in pairs if key in tensors}


def _is_same_memory(old: Any, new: torch.Tensor) -> bool:
    if not isinstance(old, torch.Tensor) or is_distributed(old) != is_distributed(new):
        return False
    old, new = local_of(old), local_of(new)
    return all(
        getattr(old, trait) == getattr(new, trait) for trait in ("dtype", "shape", "device")
    ) and (old.data_ptr(), old.stride(), old.is_neg()) == (new.data_ptr(), new.stride(), False)


def publish(link: Link, entry: dict[Any, Any], tensors: Tensors, layout: Layout) -> None:
    """Put fitted tensors into an entry. One that is already there stays the same object."""
    new: dict[str, torch.Tensor] = {}
    for name, quantity in layout.quantities.items():
        for end, spec in quantity.arrays.items() if name in tensors else ():
            tensor = tensors[name + end]
            if end in BITS:
                tensor = low_bit.ranges_for_torch(link, tensor, len(quantity.pages))
            elif spec.per == "pair":
                tensor = low_bit.pairs_for_torch(link, tensor)
            elif spec.per == "element":
                tensor = unpermuted(tensor, link.order)
                tensor = (
                    tensor if link.box is None else link.box.distributed(tensor, link.box.whole)
                )
            old = entry.get(name + end)
            new[name + end] = old if old is not None and _is_same_memory(old, tensor) else tensor
        if low_bit.format_in(new, name) and link.box is None and len(link.shape) > 1:
            new[name + ORDER] = low_bit.order_tensor(link.order, new[name], len(link.shape))
    if NOISE in new and _is_others_noise(NOISE, entry.get(NOISE)):
        raise ValueError(
            f"a parameter's state has a key {NOISE!r}, which rounding needs: rename it"
        )
    for stem in (*_RESERVED, *layout.quantities):
        for key in (stem + end for end in SUFFIXES if stem + end not in new):
            if not _is_others_noise(key, entry.get(key)):
                entry.pop(key, None)
    entry.update(new)
