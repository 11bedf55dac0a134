"""The bridge: an engine on the memory of a torch optimizer's parameters.

It is built from torch's `param_groups` and `state`, and publishes its own state back into them as
views. Whenever either is changed from outside, the adapter builds a new bridge from what is there.
"""

from collections.abc import Mapping, MutableMapping, Sequence
from itertools import chain
from operator import attrgetter, eq, is_
from typing import Any

import torch

from dualopt.eager.tensor import Tensor
from dualopt.optimizer.state.layout import MASTER, Layout
from dualopt.optimizer.step.engine import Engine
from dualopt.optimizer.step.gradients import Located
from dualopt.options import Choice
from dualopt.torch.link import Link, link_to
from dualopt.torch.memory import check_supported, to_torch
from dualopt.torch.translation import Dialect, taken
from dualopt.torch.watching import Edits, WatchedDict, form_guard

TorchState = MutableMapping[torch.Tensor, Any]

_address = torch.Tensor.data_ptr
_is_contiguous = torch.Tensor.is_contiguous
_TRAITS = [attrgetter(name) for name in ("dtype", "shape", "device", "layout")]


def _forms(tensors: Sequence[torch.Tensor]) -> list[list[Any]]:
    """Return the dtypes, shapes, devices and layouts. Columns are cheaper to check than rows."""
    return [list(map(trait, tensors)) for trait in _TRAITS]


def _have_forms(tensors: Sequence[torch.Tensor], forms: list[list[Any]]) -> bool:
    # One at a time: a thousand live shapes would set off Python's collector at every step.
    columns = zip(_TRAITS, forms, strict=True)
    return all(all(map(eq, map(trait, tensors), column)) for trait, column in columns)


def _links(parameters: Sequence[torch.Tensor]) -> dict[torch.Tensor, Link]:
    """Link each parameter. One that no kernel can update is an error only if it has a gradient."""
    links = {}
    for parameter in dict.fromkeys(parameters):
        try:
            links[parameter] = link_to(parameter)
        except RuntimeError:
            if parameter.grad is not None:
                raise
    return links


class Bridge:
    """Steps torch's parameters with an engine that has no parameters yet."""

    def __init__(
        self,
        engine: Engine,
        groups: Sequence[tuple[list[torch.Tensor], dict[str, Any]]],
        dialect: Dialect,
    ) -> None:
        self._engine, self._dialect = engine, dialect
        self.parameters = [p for parameters, _ in groups for p in parameters]
        links = _links(self.parameters)
        self._unlinked = [p for p in self.parameters if p not in links]
        for parameters, options in groups:
            ours = [links[p].ours for p in parameters if p in links]
            engine.groups.add({"params": ours, **options})
        self._options = [options for _, options in groups]
        self._sizes = [len(parameters) for parameters, _ in groups]
        self._links, self.distinct = list(links.values()), list(links)
        self._addresses = list(map(_address, self.distinct))
        self._forms = _forms(self.distinct)
        self._contiguous = list(map(_is_contiguous, self.distinct))
        self._strided = [p for p in self.distinct if not p.is_contiguous()]
        self._strides = [p.stride() for p in self._strided]
        self._dense = all(link.order or link.theirs.is_contiguous() for link in self._links)
        self._edits = Edits()
        self._fit_the_kernels = form_guard([p.detach() for p in self.distinct])
        self._published: list[Any] = []
        self._published_at: int | None = None
        self._views: dict[torch.Tensor, Tensor] = {}

    def _layout(self, link: Link) -> Layout:
        return self._engine.layout(self._engine.groups.members[link.ours])

    def take_state(self, state: Mapping[torch.Tensor, Any], earlier: "Bridge | None") -> None:
        """Take torch's state as ours, or raise if it is unfit. Nothing of torch's changes."""
        for parameter in self._unlinked:
            if state.get(parameter):
                link_to(parameter)  # raises, with the reason
        views = {} if earlier is None else earlier._views
        optional, states = [*self._engine.definition.accumulators, MASTER], {}
        for link in self._links:
            if (entry := state.get(link.theirs, {})) != {}:
                layout, member = self._layout(link), self._engine.groups.members[link.ours]
                given = self._dialect.read(entry, layout, optional)
                states[member.parameter] = taken(member.key, link, given, layout, views)
        self._engine.replace_state(states)

    def publish(self, state: TorchState) -> None:
        """Put views of our state into torch's."""
        known, self._views = {id(ours): view for view, ours in self._views.items()}, {}
        for link in self._links:
            if own := self._engine.store.of(link.ours):
                layout, entry = self._layout(link), state[link.theirs]
                entry.clear()
                for name, tensor in own.items():
                    view = known.get(id(tensor))
                    if view is None:
                        view = to_torch(tensor)
                        view = link.outward(view) if layout.arrays[name].per == "element" else view
                    entry[self._dialect.theirs(name)] = view
                    self._views[view] = tensor
        for parameter, given in state.items():
            state[parameter] = given if isinstance(given, WatchedDict) else WatchedDict(given)
            state[parameter].edits = self._edits
        self._edits.seen, self._published_at = False, self._engine.store.changes
        self._published = [*state, *state.values()]

    def fits(self, groups: Sequence[Mapping[str, Any]], state: TorchState) -> bool:
        """Return whether torch's parameters and state are still those that this was built on."""
        lists = [group["params"] for group in groups]
        return (
            list(map(len, lists)) == self._sizes
            and all(map(is_, chain.from_iterable(lists), self.parameters))
            and list(map(_address, self.distinct)) == self._addresses
            and list(map(_is_contiguous, self.distinct)) == self._contiguous
            and [p.stride() for p in self._strided] == self._strides
            and all(p.grad is None for p in self._unlinked)
            and not self._edits.seen
            and 2 * len(state) == len(self._published)
            and all(map(is_, chain(state, state.values()), self._published))
        )

    def set_options(self, number: int, options: dict[str, Any]) -> bool:
        """Change a group's numbers. Return False if the change needs a new bridge."""
        old, group = self._options[number], self._engine.groups.groups[number]
        if options.keys() != old.keys():
            return False
        changed = {
            k: v
            for k, v in options.items()
            if isinstance(v, Tensor) or isinstance(old[k], Tensor) or v != old[k]
        }
        if any(isinstance(self._engine.groups.declared.get(name), Choice) for name in changed):
            return False
        if not self._dialect.counts and bool(old["momentum"]) != bool(options["momentum"]):
            return False  # SGD dampens neither without a momentum nor on its first step with one
        group.update(changed)
        self._options[number] = options
        return True

    def _walkable(self, link: Link, gradient: torch.Tensor) -> torch.Tensor:
        """Return a gradient laid out as its parameter is, copying it only if it is not."""
        check_supported(gradient, "a gradient")
        found, wanted = ((t.dtype, t.shape, t.device) for t in (gradient, link.theirs))
        if found != wanted:
            raise RuntimeError(
                f"a gradient has the dtype, shape and device {found}, but its "
                f"parameter has {wanted}"
            )
        return link.inward(gradient.detach().resolve_neg()).contiguous()

    def step(self, state: TorchState) -> bool:
        """Update each parameter that has a gradient. Return False if that needs a new bridge."""
        found = [p.grad for p in self.distinct]
        gradients = [gradient for gradient in found if gradient is not None]
        links, forms, theirs = self._links, self._forms, self.distinct
        ours: list[Tensor] = self._engine.groups.parameters
        if len(gradients) < len(found):
            kept = [at for at, gradient in enumerate(found) if gradient is not None]
            links, forms = [links[at] for at in kept], [[of[at] for at in kept] for of in forms]
            ours, theirs = [link.ours for link in links], [link.theirs for link in links]
        if not gradients:
            return True
        if not (self._dense and theirs is self.distinct and self._fit_the_kernels(*gradients)):
            if _have_forms(gradients, forms):
                pairs = zip(links, gradients, strict=True)
                gradients = [g if _lies_like(g, k) else self._walkable(k, g) for k, g in pairs]
            elif _have_forms(theirs, forms):
                gradients = list(map(self._walkable, links, gradients))
            else:
                return False
        addresses = list(map(_address, gradients))
        if 0 in addresses:
            if any(g.numel() and not at for g, at in zip(gradients, addresses, strict=True)):
                raise RuntimeError("a gradient has no memory: it was freed, or is a wrapper")
            addresses = [address or 1 for address in addresses]  # empty, but not missing
        engine = self._engine
        with engine.lock:
            engine.plan_for(ours)  # makes the state, which torch must have before it changes
            if engine.store.changes != self._published_at:
                self.publish(state)
            torch.autograd.graph.increment_version(theirs)
            engine.step(ours[0]._device, ours, Located(addresses))
        return True


def _lies_like(gradient: torch.Tensor, link: Link) -> bool:
    if link.order is None:
        return gradient.is_contiguous()
    return gradient.stride() == link.theirs.stride()
