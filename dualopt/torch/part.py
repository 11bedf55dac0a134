"""The part of a torch optimizer that lies on one device: an engine on torch's memory."""

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from dualopt.eager.tensor import Tensor
from dualopt.kernels.codecs.low_bit import RANGE
from dualopt.optimizer.groups import Member
from dualopt.optimizer.state.layout import MASTERS, NOISE, STEP, Layout
from dualopt.optimizer.state.widths import asked_for, for_rows_of
from dualopt.optimizer.step.engine import Engine
from dualopt.optimizer.step.gate import UNSCALED
from dualopt.optimizer.step.gradients import Located, SparseRows
from dualopt.options import Number
from dualopt.torch import low_bit
from dualopt.torch.gradients import Found, Sparse, rows_of
from dualopt.torch.link import Link, row_size
from dualopt.torch.memory import Place, StateMemory, to_torch
from dualopt.torch.shards import is_distributed, local_of
from dualopt.torch.translation import Dialect, Tensors, as_held, as_state, fitted, given_in, publish

Entry = MutableMapping[Any, Any]
Scaling = tuple[Any, Any]
"""What `GradScaler` hands over: its scale, or None once that is undone, and its overflow flag."""


class Part:
    """An engine whose parameters and state are views of torch's, on one device."""

    def __init__(self, place: torch.device, engine: Engine, dialects: Sequence[Dialect]) -> None:
        self.place, self.engine, self._dialects = Place(place), engine, dialects

    def _member(self, link: Link) -> Member:
        return self.engine.groups.members[link.ours]

    def _dialect(self, link: Link) -> Dialect:
        return self._dialects[self._member(link).group]

    def sees_shape(self, link: Link) -> bool:
        """Return whether a parameter's rule asks for its shape."""
        try:
            return self.engine.target(self._member(link)).signature.form is not None
        except ValueError:  # it refuses the shape, which is an error only once there is a gradient
            return True

    def has_overall_sums(self, link: Link) -> bool:
        """Return whether a parameter's rule adds up over all parameters. Raise if it is unfit."""
        return bool(self.engine.traced(self.engine.target(self._member(link)).signature).terms)

    def has_master(self, link: Link) -> bool:
        """Return whether a parameter's options give it a master."""
        return self.engine.target(self._member(link)).signature.master is not None

    def _layout(self, link: Link, **changes: Any) -> Layout:
        """Return a parameter's layout, or what it would be under another signature."""
        signature = self.engine.target(self._member(link)).signature
        return self.engine.traced(replace(signature, **changes) if changes else signature).layout

    def _without_late(self, link: Link, layout: Layout, given: Mapping[str, Any]) -> Layout:
        """Leave out what is missing only since an optional number, such as a momentum, was 0."""
        declared = self.engine.rule_of(self._member(link)).hyperparameters
        optional = [n for n, kind in declared.items() if isinstance(kind, Number) and kind.optional]
        present = {key.removesuffix(low_bit.CODES) for key in given}
        if not optional or present >= set(layout.quantities):
            return layout
        choices = self.engine.target(self._member(link)).signature.choices
        unused = tuple((dict(choices) | dict.fromkeys(optional)).items())
        always = self._dialect(link).renamed(self._layout(link, choices=unused)).quantities
        return Layout({k: q for k, q in layout.quantities.items() if k in present or k in always})

    def _fitted(self, link: Link, entry: Any, layout: Layout, *, copy: bool) -> Tensors:
        if not (given := given_in(entry, self._dialect(link))):
            return {}
        needed = self._without_late(link, layout, given)
        if not self._dialect(link).counts:
            if len(needed.quantities) < len(layout.quantities):
                # As in torch, the first step with a momentum is not dampened. A master stays.
                if not (given := {name: given[name] for name in MASTERS if name in given}):
                    return {}
                given[STEP], kept = 0, {STEP, *MASTERS}
                needed = Layout({k: q for k, q in layout.quantities.items() if k in kept})
            given.setdefault(STEP, 1)
        return fitted(link, given, as_held(needed, given), copy=copy)

    def admit(self, link: Link, entry: Entry) -> list[str]:
        """Give the engine a parameter's state, fitted or made in `entry`, and return its keys."""
        ours = self._layout(link)
        theirs = self._dialect(link).renamed(ours)
        memory = StateMemory(link.place)
        with self.place.on_stream(), self.place.allocating():
            tensors = self._fitted(link, entry, theirs, copy=False)
            self.engine.store.put(link.ours, as_state(tensors, ours, theirs))
            with memory.in_use():
                state = self.engine.first_state(self._member(link))
        for name, key in zip(ours.arrays, theirs.arrays, strict=True):
            if key not in tensors or memory.has_made(state[name]):  # as when `offload` moves it
                tensors[key] = memory.owner(state[name])
        publish(link, entry, tensors, theirs)  # type: ignore[arg-type]
        return list(theirs.arrays)

    def loaded(self, link: Link, saved: Any) -> dict[str, Any]:
        """Return a copy of our keys of a saved entry, in this optimizer's formats."""
        given = given_in(saved, self._dialect(link))
        ranges = [v for k, v in given.items() if k.endswith(RANGE) and isinstance(v, torch.Tensor)]
        layout = self._dialect(link).renamed(self._layout(link))
        pages = max(len(quantity.pages) for quantity in layout.quantities.values())
        if not link.is_sharded and any(own.dim() <= pages + 2 for own in ranges):
            # Flat blocks load to the bit. The next step cuts them anew, as it rounds them anyway.
            layout = self._dialect(link).renamed(self._layout(link, by_rows=False))
        idle = {
            key: value.clone() if isinstance(value, torch.Tensor) else value
            for key, value in given.items()
            if any(
                key.removesuffix(end) in self._dialect(link).names.values()
                and key.removesuffix(end) not in layout.quantities
                for end in low_bit.SUFFIXES
            )
        }
        with self.place.on_stream(), self.place.allocating():
            publish(
                link, idle, self._fitted(link, saved, layout, copy=True), as_held(layout, given)
            )
        for name, quantity in layout.quantities.items():
            if quantity.others and torch.is_tensor(values := given.get(name)):
                low_bit.check_not_codes(name, local_of(values))
        return idle

    def codes_beside(self, link: Link, entry: Entry) -> dict[str, Any]:
        """Return what a whole tensor's optimizer needs, to load state that a shard keeps wide."""
        assert link.box is not None
        member, dialect = self._member(link), self._dialect(link)
        widths = asked_for(self.engine.rule_of(member), self.engine.groups.groups[member.group])
        quantities = dialect.renamed(self._layout(link)).quantities
        bits = {
            name: width
            for ours, width in for_rows_of(row_size(link.box.whole) or 0, widths)
            if width < 16 and (name := dialect.names[ours]) in quantities
            if is_distributed(entry.get(name)) and not low_bit.format_in(entry, name)
        }
        with self.place.on_stream(), self.place.allocating():
            codes = low_bit.saved_beside(link.box, entry, quantities, bits)
        if codes and NOISE not in entry:
            codes[NOISE] = torch.tensor(self.engine.first_noise(self._member(link)))
        return codes

    def reported(self) -> dict[str, dict[str, torch.Tensor]]:
        """Return the rules' reports, by their names and the parameters' keys."""
        with self.place.on_stream(), self.place.allocating():
            found = self.engine.reported().items()
            return {name: {k: to_torch(x._data) for k, x in own.items()} for name, own in found}

    def shares_clip(self, parameters: Sequence[Tensor]) -> bool:
        """Return whether one of these parameters is under the optimizer's clip, not a group's."""
        groups = self.engine.groups
        return any(not groups.groups[groups.members[p].group].has_own_clip for p in parameters)

    def grad_norm(self) -> torch.Tensor:
        """Return a copy of the last step's global norm."""
        with self.place.on_stream(), self.place.allocating():
            return to_torch(self.engine.grad_norm()._data)

    def plan(self, parameters: Sequence[Tensor]) -> object:
        """Return the plan of a step on these parameters, with its scratch from torch."""
        with self.place.on_stream(), self.place.allocating(), self.engine.lock:
            return self.engine.plan_for(parameters)

    def step(
        self,
        parameters: Sequence[Tensor],
        addresses: list[int],
        sparse: Sparse,
        scaling: Scaling | None,
    ) -> None:
        """Update parameters by the gradients at these addresses, on torch's current stream."""
        given = () if scaling is None else self._on_this_device(*scaling)
        located = Located(addresses, tuple(map(torch.Tensor.data_ptr, given)))
        if sparse:
            with self.place.on_stream(), self.place.allocating():
                rows = self._rows(sparse)
                return self.engine.step(self.place.ours, parameters, located, UNSCALED, rows)
        if not self.place.is_cuda:
            return self.engine.step(self.place.ours, parameters, located)
        with self.place.on_stream():
            return self.engine.step(self.place.ours, parameters, located)

    def step_bucket(self, links: Sequence[Link], gradients: Found) -> None:
        """Do as `step`, for a part of a step."""
        ours: list[Tensor] = [link.ours for link in links]
        addresses, sparse, _ = gradients
        with self.place.on_stream(), self.place.allocating():
            self.engine.step_bucket(self.place.ours, ours, Located(addresses), self._rows(sparse))

    def _rows(self, sparse: Sparse) -> SparseRows:
        """Return the rows of those sparse gradients that lie on this device."""
        if sparse and self.place.is_capturing():
            raise RuntimeError(
                "a step on a sparse gradient cannot be captured in a CUDA graph. Use sparse=False "
                "in the embedding."
            )
        own = (link for link in sparse if link.place == self.place.theirs)
        return {link.ours: rows_of(link, sparse[link]) for link in own}

    def _on_this_device(self, scale: Any, overflowed: Any) -> tuple[torch.Tensor, ...]:
        place = self.place.theirs
        scale = torch.ones((), device=place) if scale is None else scale
        waits = place.type == "cpu"
        return tuple(
            torch.as_tensor(x).to(place, torch.float32, non_blocking=not waits)
            for x in (scale, overflowed)
        )
