"""A parameter's entry in torch's `state`: fitting it to an engine's layout, in torch's names."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from dualopt.kernels.codecs.codec import ArraySpec
from dualopt.kernels.codecs.low_bit import RANGE
from dualopt.kernels.ir.nodes import BLOCK
from dualopt.optimizer.state.layout import (
    ACCUMULATED,
    AVERAGE,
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
from dualopt.torch.low_bit import CODES, ORDER, SUFFIXES, Blocks
from dualopt.torch.memory import StateMemory, from_torch, has_memory, torch_dtype
from dualopt.torch.options import is_blank
from dualopt.torch.shards import is_distributed, local_of

Tensors = dict[str, torch.Tensor]
"""Local tensors in the order of the parameter's memory, by torch's names."""

_RESERVED = [name for name in RESERVED if name not in (ACCUMULATED, SEEN)]  # torch accumulates
_RESERVED += [AVERAGE, SHARED_STEP]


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
        return Layout({self.names.get(name, name): q for name, q in layout.quantities.items()})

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
            given[key] = value
    return {key: value for key, value in given.items() if value is not None and not is_blank(value)}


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


def _own_part(link: Link, value: torch.Tensor, pages: int) -> torch.Tensor:
    """Return this rank's shard of a tensor of the parameter's shape, from a shard or the whole."""
    if (box := link.box) is not None and box.holds(value, pages):
        return local_of(value)
    whole = _whole(value)
    return box.cut(whole) if box is not None and whole.shape[pages:] == box.whole else whole


def _own_blocks(link: Link, blocks: Blocks, pages: int) -> tuple[torch.Tensor, torch.Tensor, bool]:
    """Return this rank's codes and ranges and True, or the whole's if blocks cross its edges."""
    codes, ranges, order = blocks
    if (box := link.box) is None or order is not None:
        return _whole(codes), _whole(ranges), False
    if box.holds(codes, pages) and box.holds(ranges, pages + 1):
        return local_of(codes), local_of(ranges), True
    codes, ranges = _whole(codes), _whole(ranges)
    own = low_bit.ranges_of_shard(link, ranges, pages) if codes.shape[pages:] == box.whole else None
    return (codes, ranges, False) if own is None else (box.cut(codes), own, True)


def _check_agreement(link: Link, given: Mapping[str, Any], name: str, quantity: Quantity) -> None:
    """Raise unless an accumulator's values are those of the codes beside them.

    Some loaders fill in the keys that they have, and leave the optimizer's old values in the rest.
    """
    pages = len(quantity.pages)
    wide, codes, ranges = (_tensor(name + e, given.get(name + e)) for e in ("", CODES, RANGE))
    order = low_bit.order_of(name, codes, given.get(name + ORDER), link.theirs.dim())
    on_all_ranks = is_distributed(wide) and is_distributed(codes)
    codes, ranges, is_own = _own_blocks(link, Blocks(codes, ranges, order), pages)
    coded = Blocks(codes.to(link.place), ranges.to(link.place), order).decoded(name, quantity)
    if on_all_ranks and not is_own:
        values, compared = _whole(wide), coded
    else:
        values = _own_part(link, wide, pages)
        compared = coded if is_own else _own_part(link, coded, pages)
    least = 2.0**-20 * coded.abs().max() + 2.0**-126 if coded.numel() else 0  # what codes drop
    if values.shape != compared.shape or (
        ((values.to(compared) - compared).abs() > compared.abs() / 4 + least).any()
    ):
        raise ValueError(f"{name} and {name}{CODES} hold different values. {low_bit.MIXED}")


def _accumulator(
    link: Link, given: Mapping[str, Any], name: str, quantity: Quantity, *, loading: bool
) -> Tensors:
    """Return an accumulator's arrays. Codes stay codes only if their blocks are the engine's."""
    pages, axes = len(quantity.pages), link.theirs.dim()
    main = _tensor(name, given[name] if name in given else given[name + CODES])
    if main.is_floating_point() and (name + RANGE not in given or name + CODES in given):
        if name in given and name + CODES in given:
            _check_agreement(link, given, name, quantity)
        return {name: permuted(_own_part(link, main, pages), link.order)}
    if main.dtype != torch.uint8 or name + RANGE not in given:
        raise ValueError(
            f"{name} is {main.dtype}, but must hold floats alone, or uint8 codes beside "
            f"{name}{RANGE}. To set its values, delete that key. If a loader took codes for "
            "moments and cast them, load with load_state_dict."
        )
    ranges = _tensor(name + RANGE, given[name + RANGE])
    left_over = name in given and name + CODES in given  # then the order is the other codes'
    order = low_bit.order_of(name, main, None if left_over else given.get(name + ORDER), axes)
    codes, ranges, is_own = _own_blocks(link, Blocks(main, ranges, order), pages)
    codes, ranges = codes.to(link.place), ranges.to(link.place)
    if loading and not pages:
        low_bit.check_blocks(name, permuted(codes, order), ranges)
    by_rows = ranges.dim() == pages + 3
    if (
        by_rows
        and codes.dim() > pages
        and permuted(codes, order).shape[pages + 1 :].numel() % BLOCK == 0
    ):
        ranges, by_rows = ranges.flatten(-2), False  # no block crosses a row anyway
    if quantity.codec.by_rows and not by_rows and is_own and ranges.numel() % 2 == 0:
        shape = quantity.arrays[RANGE].shape(link.ours._shape)  # a shard of whole columns of blocks
        ranges, by_rows = ranges.reshape(shape), True
    same_blocks = order == link.order and (is_own or not link.is_sharded)
    if same_blocks and not quantity.codec.is_exact and by_rows == quantity.codec.by_rows:
        return {name: permuted(codes, order), name + RANGE: ranges}
    values = Blocks(codes, ranges, order).decoded(name, quantity)
    return {name: permuted(values if is_own else _own_part(link, values, pages), link.order)}


def _read(link: Link, given: Mapping[str, Any], layout: Layout, *, loading: bool) -> Tensors:
    found: Tensors = {}
    for name, quantity in layout.quantities.items():
        if quantity.arrays[""].per == "tensor" and name in given:
            value = _whole(_tensor(name, given[name]))
            found[name] = value.to(torch.int64) if name in (STEP, SHARED_STEP) else value
            if not quantity.arrays[""].leading and value.numel() == 1:
                found[name] = found[name].reshape(()) if value.dim() else found[name]
        elif name in given or name + CODES in given:
            found |= _accumulator(link, given, name, quantity, loading=loading)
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
    keys = [name + end for name in unfit for end in ("", RANGE) if name + end in found]
    moved = {key: found.pop(key).detach().to(link.place).resolve_neg() for key in keys}
    memory = StateMemory(link.place)
    with memory.in_use():
        made = loaded({k: from_torch(t) for k, t in moved.items()}, link.ours, Layout(unfit))
    return found | {key: memory.owner(tensor) for key, tensor in made.items()}


def as_state(tensors: Tensors, ours: Layout, theirs: Layout) -> State:
    """Return an engine's state on the memory of fitted tensors."""
    pairs = zip(ours.arrays, theirs.arrays, strict=True)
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
            if end == RANGE:
                tensor = low_bit.ranges_for_torch(link, tensor, len(quantity.pages))
            elif spec.per == "element":
                tensor = unpermuted(tensor, link.order)
                tensor = (
                    tensor if link.box is None else link.box.distributed(tensor, link.box.whole)
                )
            old = entry.get(name + end)
            new[name + end] = old if old is not None and _is_same_memory(old, tensor) else tensor
        if name + RANGE in new and link.box is None and len(link.shape) > 1:  # strides may change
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
