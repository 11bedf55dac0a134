"""The bridge: engines on the memory of a torch optimizer's parameters and state.

Torch owns all that memory, and the bridge keeps none of it alive. So before each step it reads the
address and the form of every tensor. If one differs, the adapter builds a new bridge.
"""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from itertools import chain, compress, repeat
from operator import attrgetter, call, is_, is_not, itemgetter
from typing import Any, NamedTuple

import torch

from dualopt.eager.tensor import Tensor
from dualopt.optimizer.groups import is_zero
from dualopt.optimizer.state.layout import SHARED_STEP, STEP
from dualopt.optimizer.state.placement import Placement
from dualopt.optimizer.step.engine import Engine
from dualopt.options import Choice, Number
from dualopt.torch.gradients import Reader
from dualopt.torch.link import Key, Link
from dualopt.torch.memory import memory_order
from dualopt.torch.norms import SharedNorms
from dualopt.torch.part import Part, Scaling
from dualopt.torch.shards import locals_of
from dualopt.torch.translation import Dialect
from dualopt.torch.watching import Forms, address_of

TorchState = MutableMapping[torch.Tensor, Any]

_gradient_of = attrgetter("grad")
_parameters_of = itemgetter("params")


def _no_tensors(entry: Any) -> tuple[Any, ...]:
    return ()


def _getter(keys: Sequence[str] | None) -> Callable[[Any], Sequence[Any]]:
    if keys is None:
        return _no_tensors
    return itemgetter(*keys) if len(keys) > 1 else lambda entry: (entry[keys[0]],)


class Setup(NamedTuple):
    """What a bridge is built from, beside the groups."""

    new_engine: Callable[[Placement], Engine]
    clips: bool
    sharded_over: bool | str
    scaled: bool
    may_wait: bool
    """Whether a step that would make state may first read the overflow flag, and do nothing."""


class Group(NamedTuple):
    """One of torch's groups, in our terms."""

    parameters: list[torch.Tensor]
    names: Sequence[str]
    options: dict[str, Any]
    rule: Mapping[str, Any]
    """If it has its own, "rule" and that rule's defaults."""
    dialect: Dialect
    transposed: bool
    """Whether its weights are `[in, out]`, unlike a `Linear`'s."""


class _Selection(NamedTuple):
    """The parameters that have gradients, each device's together."""

    present: list[bool]
    links: list[Link]
    theirs: list[torch.Tensor]
    order: list[int] | None
    """Where each one's gradient is among those present, unless they come in this order."""
    steps: list[tuple[Part, list[Tensor], slice]]
    reader: Reader


class Bridge:
    """Steps torch's parameters, with an engine for each device."""

    def __init__(self, setup: Setup, groups: Sequence[Group]) -> None:
        self.scaled, self._may_wait = setup.scaled, setup.may_wait
        self._listed = [p for group in groups for p in group.parameters]
        self._sizes = [len(group.parameters) for group in groups]
        self._options = [group.options for group in groups]
        self._parameters = list({id(p): p for p in self._listed}.values())
        named = (own for own in groups if len(own.names) == len(own.parameters))
        names = {id(p): n for own in named for p, n in zip(own.parameters, own.names, strict=True)}
        self._names = {
            id(p): Key.of(p, at, names.get(id(p))) for at, p in enumerate(self._parameters)
        }
        self._links = {id(link.theirs): link for link in self._linked()}
        self._linked_parameters = [link.theirs for link in self._links.values()]
        self._distributed = any(link.box is not None for link in self._links.values())
        places = list(dict.fromkeys(link.place for link in self._links.values()))
        self._is_spread = bool(setup.sharded_over) or len(places) > 1
        shared = setup.clips and self._is_spread
        links = self._links.values()
        self._norms = SharedNorms(len(groups), setup.sharded_over, links) if shared else None
        self.parts = {place: self._new_part(setup, place, groups) for place in places}
        if reordered := self._reordered():
            self._links |= reordered
            self.parts = {place: self._new_part(setup, place, groups) for place in places}
        self._keys: dict[int, list[str]] = {}
        self._selection: _Selection | None = None
        self._scaling: Scaling | None = None
        self._watch({})

    def _linked(self) -> Iterator[Link]:
        """Link each parameter. One that no kernel can update is an error once it has a gradient."""
        for parameter in self._parameters:
            try:
                yield Link(parameter, self._names[id(parameter)])
            except RuntimeError:
                if parameter.grad is not None:
                    raise

    def _reordered(self) -> dict[int, Link]:
        """Return links in the order of memory, where that differs and the rule cannot tell."""
        return {
            at: Link(link.theirs, link.key, reordered=True)
            for at, link in self._links.items()
            if link.box is None
            and memory_order(link.theirs) is not None
            and not link.has_sparse_gradient
            and not self.parts[link.place].sees_shape(link)
        }

    def _new_part(self, setup: Setup, place: torch.device, groups: Sequence[Group]) -> Part:
        links = {at: link for at, link in self._links.items() if link.place == place}
        described: dict[Tensor, Any] = {link.ours: link.shard for link in links.values()}
        turned = (id(p) for group in groups if group.transposed for p in group.parameters)
        placement = Placement(
            described=described,
            norms=self._norms,
            scaled_outside=setup.scaled,
            output_axis=-2,
            output_axes={links[at].ours: -1 for at in turned if at in links},
        )
        engine = setup.new_engine(placement)
        for group in groups:
            own = (links[id(p)] for p in group.parameters if id(p) in links)
            named = [(link.key, link.ours) for link in own]
            engine.groups.add({"params": named, **group.rule, **group.options})
        return Part(place, engine, [group.dialect for group in groups])

    def part_for(self, parameter: torch.Tensor) -> tuple[Part, Link]:
        """Return a parameter's link and its device's part, or raise with the reason for none."""
        link = self._links.get(id(parameter)) or Link(parameter, self._names[id(parameter)])
        return self.parts[link.place], link

    def parameters_of(self, ours: Sequence[Tensor]) -> list[torch.Tensor]:
        """Return torch's parameters for some of the engines'."""
        theirs: dict[Tensor, torch.Tensor] = {k.ours: k.theirs for k in self._links.values()}
        return [theirs[parameter] for parameter in ours]

    def _watched(self, state: TorchState) -> list[Any]:
        found = chain.from_iterable(map(call, self._getters, state.values()))
        tensors = [*self._linked_parameters, *found]
        return locals_of(tensors) if self._distributed else tensors

    def _watch(self, state: TorchState) -> None:
        self._state_keys, self._is_watched = list(state), True
        self._getters = [_getter(self._keys.get(id(key))) for key in state]
        tensors = self._watched(state)
        self._addresses, self._forms = list(map(address_of, tensors)), Forms(tensors)

    def fits(self, groups: Sequence[Mapping[str, Any]], state: TorchState) -> bool:
        """Return whether every parameter and tensor of state is still where and what it was."""
        lists = list(map(_parameters_of, groups))
        if (
            not self._is_watched
            or list(map(len, lists)) != self._sizes
            or not all(map(is_, chain.from_iterable(lists), self._listed))
            or len(state) < len(self._state_keys)  # others may add entries, which come last
            or not all(map(is_, state, self._state_keys))
        ):
            return False
        try:
            tensors = self._watched(state)
            return list(map(address_of, tensors)) == self._addresses and (
                self._forms.surely(*tensors) or self._forms.fit(tensors)
            )
        except (KeyError, TypeError, RuntimeError):  # a key is gone, or holds something else
            return False

    def set_options(self, number: int, options: dict[str, Any]) -> bool:
        """Give a group these options. Return False if that needs a new bridge."""
        old = self._options[number]
        if options.keys() != old.keys():
            return False
        changed = {
            k: v
            for k, v in options.items()
            if isinstance(v, Tensor) or isinstance(old[k], Tensor) or v != old[k]
        }
        return self.change_options(number, changed)

    def change_options(self, number: int, changed: dict[str, Any]) -> bool:
        """Change some of a group's options. Return False if that needs a new bridge."""
        old = self._options[number]
        for part in self.parts.values():
            groups = part.engine.groups
            for name, value in changed.items():
                kind = groups.groups[number].declared.get(name)
                optional = isinstance(kind, Number) and kind.optional
                if isinstance(kind, Choice) or (optional and is_zero(value) != is_zero(old[name])):
                    return False
            before = groups.signature_changes
            groups.groups[number].update(changed)
            if groups.signature_changes != before:
                return False
        old.update(changed)
        return True

    def _select(self, present: list[bool], state: TorchState) -> _Selection | None:
        chosen = list(compress(self._parameters, present))
        if not all(id(parameter) in self._links for parameter in chosen):
            return None
        given = [self._links[id(parameter)] for parameter in chosen]
        self._admit(given, state)
        order, steps = list[int](), []
        for place, part in self.parts.items():
            if own := [at for at, link in enumerate(given) if link.place == place]:
                ours: list[Tensor] = [given[at].ours for at in own]
                part.plan(ours)
                steps.append((part, ours, slice(len(order), len(order) + len(own))))
                order += own
        links = [given[at] for at in order]
        theirs = [link.theirs for link in links]
        self._selection = _Selection(
            present, links, theirs, order if len(steps) > 1 else None, steps, Reader(links)
        )
        return self._selection

    def _admit(self, given: Sequence[Link], state: TorchState) -> None:
        """Take in these parameters' state.

        Among ranks, the first call takes in all other state too. So a rank that has built a new
        bridge exchanges the same sums as one that has not. State that a rule's parameters share is
        always taken in, since the newest copy may be that of a parameter without a gradient.
        """
        wanted = {id(link.theirs) for link in given}
        if not self._keys:
            mark = STEP if self._distributed or self._norms is not None else SHARED_STEP
            wanted |= _having(mark, state)
        if new := [k for at, k in self._links.items() if at in wanted and at not in self._keys]:
            for link in new:
                if self.parts[link.place].has_overall_sums(link) and self._is_spread:
                    raise ValueError(
                        f"the rule of parameter {link.key!r} sums over all its parameters, so they "
                        "must be on one device, and sharded_over must be off"
                    )
            for link in new:
                entry = state.setdefault(link.theirs, {})
                self._keys[id(link.theirs)] = self.parts[link.place].admit(link, entry)
            self._watch(state)
            self._check_apart()

    def _check_apart(self) -> None:
        """Raise if a tensor of state lies on another, or on a parameter, as their updates race."""
        count = len(self._linked_parameters)
        own = list(filter(None, self._addresses[count:]))
        if len(set(own).difference(self._addresses[:count])) < len(own):
            raise ValueError(
                "a tensor in the optimizer's state shares its memory with another, or with a "
                "parameter. Give each a clone."
            )

    def admitted(
        self, parameters: Sequence[torch.Tensor], state: TorchState
    ) -> dict[Part, list[Link]] | None:
        """Take in some parameters' state, and return their links, or None for a new bridge."""
        links = [self._links[id(p)] for p in parameters if id(p) in self._links]
        if len(links) < len(parameters) or any(map(Link.is_outdated, links)):
            return None
        if any(id(p) not in self._keys and state.get(p) for p in parameters):
            try:
                self._admit([k for k in self._links.values() if state.get(k.theirs)], state)
            except BaseException:
                self._is_watched = False
                raise
        for link in links:
            if id(link.theirs) not in self._keys:
                self._is_watched = False  # watching takes time for every parameter, so it waits
                entry = state.setdefault(link.theirs, {})
                self._keys[id(link.theirs)] = self.parts[link.place].admit(link, entry)
        self._selection = None  # whose plans the engines are about to drop
        found: dict[Part, list[Link]] = {}
        for link in links:
            found.setdefault(self.parts[link.place], []).append(link)
        return found

    def watch_admitted(self, state: TorchState) -> None:
        """Watch the state that `admitted` has made. Until then, the bridge does not fit."""
        if not self._is_watched:
            addresses = list(map(address_of, self._linked_parameters))
            if addresses == self._addresses[: len(addresses)]:
                self._watch(state)

    def make_state(self, state: TorchState, only: Sequence[torch.Tensor] | None = None) -> None:
        """Give every parameter its state, or only some, without waiting for a gradient.

        The first state comes with that of all that train. Once there is any, torch's distributed
        checkpoints make no more, and load only what there is.
        """
        chosen = self._linked_parameters if only is None else only
        if chosen and not any(state.values()):
            chosen = [*chosen, *(p for p in self._linked_parameters if p.requires_grad)]
        self._admit([self._links[id(parameter)] for parameter in chosen], state)

    def take_state(self, state: TorchState) -> None:
        """Take in all the state that there is, and make none for the other parameters."""
        having = _having(STEP, state)
        self._admit([link for at, link in self._links.items() if at in having], state)

    def reported(self) -> dict[str, dict[str | int, torch.Tensor]]:
        """Return the rules' reports, by their names and the parameters' names or positions."""
        found: dict[str, dict[str, torch.Tensor]] = {}
        for part in self.parts.values():
            for name, own in part.reported().items():
                found.setdefault(name, {}).update(own)
        keys = self._names.values()
        return {
            name: {key.name or int(key): own[key] for key in keys if key in own}
            for name, own in found.items()
        }

    def grad_norm(self) -> torch.Tensor:
        """Return the last step's norm under the optimizer's clip."""
        steps = self._selection.steps if self._selection else []
        clipping = (part for part, ours, _ in steps if part.shares_clip(ours))
        if (part := next(clipping, None)) is not None:
            norm = part.grad_norm()
        elif self._scaling is not None and self._scaling[1]:  # a first step, which was left out
            norm = torch.zeros((), dtype=torch.float64, device=self._scaling[1].device)
        else:
            raise RuntimeError(
                "there is no norm: no parameter under the optimizer's max_grad_norm had a "
                "gradient in the last step"
            )
        if self._scaling is None:
            return norm
        return norm.masked_fill(self._scaling[1].to(norm.device).reshape(()) != 0, torch.inf)

    def is_ready(self) -> bool:
        """Return whether a step on the present gradients would neither plan nor make state."""
        present = [parameter.grad is not None for parameter in self._parameters]
        return self._selection is not None and present == self._selection.present

    def plans(self) -> list[object]:
        """Return what the last step's launches work in."""
        assert self._selection is not None
        return [part.plan(ours) for part, ours, _ in self._selection.steps]

    def _is_overflowed_first(
        self, present: list[bool], state: TorchState, scaling: Scaling | None
    ) -> bool:
        """Return whether a skipped step would make state, whose first values may hold its rate."""
        if scaling is None or not self._may_wait:
            return False
        is_first = any(STEP not in state.get(p, ()) for p in compress(self._parameters, present))
        return is_first and bool(scaling[1])

    def step(self, state: TorchState, scaling: Scaling | None) -> bool:
        """Update each parameter that has a gradient. Return False if that needs a new bridge."""
        self._scaling = scaling
        found = list(map(_gradient_of, self._parameters))
        present, selection = list(map(is_not, found, repeat(None))), self._selection
        if selection is None or present != selection.present:
            if self._is_overflowed_first(present, state, scaling):
                return True
            if (selection := self._select(present, state)) is None:
                return False
        if len(selection.links) < len(found):
            found = list(compress(found, present))
        if selection.order is not None:
            found = [found[at] for at in selection.order]
        if (gradients := selection.reader.read(found)) is None:
            return False
        torch._C._increment_version(selection.theirs)  # so autograd sees a change in place
        (addresses, sparse, _), steps = gradients, selection.steps
        if self._norms is None:
            for part, ours, own in steps:
                part.step(ours, addresses[own], sparse, scaling)
        else:
            self._norms.run(
                [partial(p.step, ours, addresses[at], sparse, scaling) for p, ours, at in steps]
            )
        return True


def _having(key: str, state: TorchState) -> set[int]:
    return {id(p) for p, entry in state.items() if isinstance(entry, dict) and key in entry}
