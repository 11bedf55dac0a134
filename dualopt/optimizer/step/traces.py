"""An engine's traces: one for each signature, and for each shape where the rule asks for that."""

from dataclasses import replace

from dualopt.eager.tensor import Tensor
from dualopt.kernels.ir.nodes import BLOCK
from dualopt.optimizer.definition import Definition
from dualopt.optimizer.groups import Groups
from dualopt.optimizer.language.context import Form, NeedsForm, UnfitShapeError
from dualopt.optimizer.state.placement import SHORTEST_ROW, Placement, Rows
from dualopt.optimizer.state.widths import for_rows_of, without_blocks
from dualopt.optimizer.step.owners import dealt
from dualopt.optimizer.step.signature import Signature, Target
from dualopt.optimizer.step.sparse import trace_rows
from dualopt.optimizer.step.tracing import Traced, trace, trace_elsewhere


class Traces:
    """Traces a rule on first use."""

    def __init__(self, definition: Definition, groups: Groups, placement: Placement) -> None:
        self._definition, self._groups, self._placement = definition, groups, placement
        self._dealt: dict[Tensor, int] = {}
        self._owners: dict[Tensor, int | None] = {}
        self._traced: dict[Signature, Traced | None] = {}

    def _traced_or_shaped(self, signature: Signature) -> Traced | None:
        if signature not in self._traced and signature.elsewhere:
            owners = self.of(replace(signature, elsewhere=False))
            self._traced[signature] = trace_elsewhere(self._definition, signature, owners)
        if signature not in self._traced and signature.sparse:
            self._traced[signature] = trace_rows(self.of(replace(signature, sparse=False)))
        if signature not in self._traced:
            try:
                self._traced[signature] = trace(self._definition, signature)
            except NeedsForm:
                self._traced[signature] = None
        return self._traced[signature]

    def of(self, signature: Signature) -> Traced:
        """Return the kernels of a signature that `fitted` has given."""
        found = self._traced_or_shaped(signature)
        assert found is not None
        return found

    def owner(self, target: Target) -> int | None:
        """Return the rank that has a parameter whole, if its rule needs that. It never changes."""
        ranks, parameter = self._placement.ranks, target.member.parameter
        if ranks is not None and parameter not in self._owners:
            if parameter not in self._dealt:
                self._dealt = dealt(self._groups, ranks.size)
            is_shaped = self._traced_or_shaped(target.signature) is None
            self._owners[parameter] = self._dealt[parameter] if is_shaped else None
        return self._owners.get(parameter)

    def fitted(self, target: Target) -> Target:
        """Return a target with all in its signature that the rule turns out to need."""
        name, key = (target.signature.rule or self._definition).name, target.member.key
        ranks, owner = self._placement.ranks, self.owner(target)
        if owner is not None or self._traced_or_shaped(target.signature) is None:
            if ranks is not None and owner is None:
                raise ValueError(
                    f"{name} now needs whole tensors, but {key!r} was sharded by blocks under its "
                    "earlier options. Load its state_dict() into a new optimizer."
                )
            if owner is not None:  # any other shard keeps the rows that its signature counts on
                target = target._replace(shard=self._placement.shard(target.member, owner))
            target = self._shaped(name, target)
        if ranks is None or owner in (None, ranks.rank):
            return target
        return target._replace(signature=replace(target.signature, elsewhere=True))

    def _shaped(self, name: str, target: Target) -> Target:
        shard, key = target.shard, target.member.key
        if shard.other_layout is not None:
            raise ValueError(
                f"{name} works on rows, columns or matrices, so a parameter may be sharded only "
                f"along axis 0 and over one mesh axis, but {key!r} has {shard.other_layout}. "
                'Give it another rule, in a group such as {"params": [...], "rule": AdamW}.'
            )
        shape = shard.whole_shape or target.member.parameter._shape
        axis = self._placement.output_axis_of(target.member)
        form = Form(shape, axis, not shard.tensor._device.is_host, shard.peers is not None)
        target = target._replace(signature=replace(target.signature, form=form))
        try:
            traced = self.of(target.signature)
        except UnfitShapeError as needs:
            raise ValueError(
                f"{name} needs {needs}, but parameter {key!r} has the shape {list(form.shape)}. "
                'Give it another rule, in a group such as {"params": [...], "rule": AdamW}.'
            ) from None
        may_use_axes = traced.uses_axes or (target.signature.rule or self._definition).evaluates
        return _by_last_axis(target, form) if may_use_axes else target


def _by_last_axis(target: Target, form: Form) -> Target:
    """Cut low-bit blocks as the passes along an axis cut theirs, or else keep the state wide."""
    size, signature = form.shape[-1], target.signature
    is_even = size % BLOCK == 0
    by_rows = not is_even and len(form.shape) == 2 and size >= SHORTEST_ROW
    widths = signature.widths if is_even or by_rows else without_blocks(signature.widths)
    signature = replace(signature, widths=for_rows_of(size, widths), by_rows=by_rows)
    rows = target.shard.rows or Rows(max(size, 1), size, False)
    return target._replace(signature=signature, shard=target.shard._replace(rows=rows))
