"""Placement: which memory an optimizer updates for each parameter, and which blocks of it."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import Call
from dualopt.kernels.codecs.codec import ArraySpec
from dualopt.kernels.device import HostArray
from dualopt.kernels.dtypes import DType
from dualopt.kernels.ir.nodes import BLOCK
from dualopt.kernels.launch import Array, count_blocks
from dualopt.optimizer.groups import Member


class Ranks(Protocol):
    """The processes among which the state is sharded."""

    rank: int
    size: int

    def merge(self, own: HostArray, doing: str) -> HostArray:
        """Return an array with all ranks' items. Each rank gives an item's value, or zero."""

    def poll(self, doing: str, item: Any) -> list[Any]:
        """Return a small Python value from each rank."""


def span_of(key: str, size: int, owner: int | None, rank: int, ranks: int) -> slice:
    """Return the elements of a tensor that a rank updates: all or none, if it has one owner.

    Otherwise they are a run of whole blocks. The key decides which rank's run comes first, so that
    small tensors spread over all ranks.
    """
    if owner is not None:
        return slice(0, size if rank == owner else 0)
    turn, blocks = (rank + zlib.crc32(key.encode())) % ranks, count_blocks(size)
    first, end = (min(blocks * k // ranks * BLOCK, size) for k in (turn, turn + 1))
    return slice(first, end)


Exchange: TypeAlias = Callable[[Array, Array], Call]
"""Given the float64 arrays `own` and `whole`, it returns the call that fills `whole` with the sum
of the `own` of all that take part."""


class Peers(Protocol):
    """The processes that hold a tensor's shards, where another library has laid those out."""

    @property
    def rank(self) -> int:
        """This process's number among them."""

    @property
    def size(self) -> int:
        """How many they are."""

    def __call__(self, own: Array, whole: Array) -> Call:
        """Be their `Exchange`."""

    def trade(
        self, sent: Array, sent_counts: Sequence[int], got: Array, got_counts: Sequence[int]
    ) -> Call:
        """Return an all-to-all. Each array has a run of so many items for each rank, in order."""


SHORTEST_ROW = 64
"""With shorter rows, low-bit blocks that are cut by rows would be mostly ranges and padding."""


class Rows(NamedTuple):
    """A shard as a box of rows and columns, within which low-bit blocks are cut."""

    size: int
    """How many elements each of its rows has, but at least 1."""
    whole_size: int
    """How many a row of the whole tensor has."""
    split: bool
    """Whether rows are split among processes."""


class Shard(NamedTuple):
    """What one process updates of a parameter, which is all of it unless it is sharded.

    Attributes:
        tensor: A tensor of its own, which keeps its array if another thread converts the parameter.
        first, whole_size: Where in the whole parameter it starts, and that parameter's size.
        sources: The tensors that it was taken from, each with the array that it had then.
        exact: Whether its state must stay wide, since blocks would cross the shards' edges.
        gradient_dtype: Its gradients' dtype, if that is not its own.
        peers: Adds up sums with the other shards, where these are no runs of whole blocks.
        whole_shape: With peers, the whole parameter's shape.
        other_layout: With peers, what the layout is called, unless they have the first axis in
            equal runs, as far as it reaches, and in their order.
    """

    tensor: Tensor
    first: int
    whole_size: int
    sources: tuple[tuple[Tensor, Array], ...] = ()
    rows: Rows | None = None
    exact: bool = False
    gradient_dtype: DType | None = None
    peers: Peers | None = None
    whole_shape: tuple[int, ...] | None = None
    other_layout: str | None = None


def _part(whole: HostArray, kept: ArraySpec, span: slice) -> HostArray:
    """Return a view of the items of a whole array of state that belong to some elements."""
    if kept.per == "block":
        return whole[..., count_blocks(span.start) : count_blocks(span.stop)]
    if kept.per == "pair":
        return whole[..., -(-span.start // 2) : -(-span.stop // 2)]
    per_page = whole.size // int(np.prod(kept.leading))
    return whole.reshape(*kept.leading, per_page)[..., span]


@dataclass(frozen=True)
class Placement:
    """By default, each parameter is updated whole, where it lies.

    Attributes:
        stand_ins: The tensors that are updated in the places of parameters.
        ranks: If given, this process updates only its shard of each tensor.
        keys: What the ranks call parameters, where that is not their key in the state.
        described: The shards of parameters that another library has laid out.
        norms: Adds up the global clips' sums of squares, where others have parameters under them.
        scaled_outside: Whether each step comes with another library's loss scale and overflow flag.
        output_axis: The axis of a `Linear` weight along which its outputs lie.
        output_axes: That axis of the weights which lie the other way.
    """

    stand_ins: Mapping[Tensor, Tensor] = field(default_factory=dict)
    ranks: Ranks | None = None
    keys: Mapping[Tensor, str] = field(default_factory=dict)
    described: Mapping[Tensor, Shard] = field(default_factory=dict)
    norms: Exchange | None = None
    scaled_outside: bool = False
    output_axis: int = -1
    output_axes: Mapping[Tensor, int] = field(default_factory=dict)

    @property
    def is_in_place(self) -> bool:
        """Whether each parameter is updated whole, where it lies."""
        return not self.stand_ins and self.ranks is None

    def whole(self, parameter: Tensor) -> Tensor:
        """Return the tensor that holds a parameter's values."""
        return self.stand_ins.get(parameter, parameter)

    def output_axis_of(self, member: Member) -> int:
        """Return the axis of a parameter along which its outputs lie."""
        return self.output_axes.get(member.parameter, self.output_axis)

    def _span(self, member: Member, ranks: Ranks, owner: int | None = None) -> slice:
        key = self.keys.get(member.parameter, member.key)
        return span_of(key, member.parameter._data.size, owner, ranks.rank, ranks.size)

    def shard(self, member: Member, owner: int | None = None) -> Shard:
        """Return what this process updates of a parameter, which one rank may have whole."""
        if (described := self.described.get(member.parameter)) is not None:
            return described
        parameter, holder = member.parameter, self.whole(member.parameter)
        whole = holder.detach()
        sources: tuple[tuple[Tensor, Array], ...] = ((holder, whole._data),)
        if holder is not parameter:
            sources += ((parameter, parameter._data),)
            if whole._dtype != parameter._dtype:
                raise ValueError(
                    f"parameter {member.key!r} is now {parameter.dtype}, but its replicas are "
                    f"{whole.dtype}. Convert a model before it is replicated."
                )
        if self.ranks is None or self.ranks.rank == owner:
            return Shard(whole, 0, whole._data.size, sources)
        if not whole._data.flags.c_contiguous:
            raise ValueError(f"parameter {member.key!r} must be C-contiguous to be sharded")
        span = self._span(member, self.ranks, owner)
        own = Tensor(whole._data.reshape(-1)[span], whole._device)
        return Shard(own, span.start, whole._data.size, sources)

    def cut(
        self,
        member: Member,
        owner: int | None,
        saved: Mapping[str, Any],
        specs: Mapping[str, ArraySpec],
    ) -> Mapping[str, Any]:
        """Return this process's shard of a parameter's whole state."""
        if self.ranks is None or self.ranks.rank == owner:
            return saved
        span = self._span(member, self.ranks, owner)
        return {
            name: saved[name]
            if kept.per == "tensor"
            else _part(np.asarray(saved[name]), kept, span)
            for name, kept in specs.items()
            if name in saved
        }

    def joined(self, member: Member, own: Tensor, kept: ArraySpec) -> HostArray:
        """Return a whole array of state from each rank's shard of it. All ranks must call this."""
        assert self.ranks is not None
        if kept.per == "tensor":
            return own.numpy()
        whole = np.zeros(kept.shape(member.parameter._shape), own.dtype)
        _part(whole, kept, self._span(member, self.ranks))[...] = own.numpy()
        return self.ranks.merge(whole, "state_dict()")

    def from_owner(self, owner: int, own: Mapping[str, Tensor]) -> dict[str, HostArray]:
        """Return the state that one rank has of a parameter. All ranks must call this."""
        assert self.ranks is not None
        forms = {name: (tensor._shape, tensor._dtype) for name, tensor in own.items()}
        return {
            name: self.ranks.merge(
                own[name].numpy() if self.ranks.rank == owner else np.zeros(*form), "state_dict()"
            )
            for name, form in self.ranks.poll("state_dict()", forms)[owner].items()
        }


IN_PLACE = Placement()
