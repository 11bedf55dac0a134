"""The bridge: one of our optimizers on the memory of a torch optimizer's parameters.

It is built from torch's `param_groups` and `state`, and publishes its own state back into them as
views. Whenever either is changed from outside, the adapter builds a new bridge from what is there.
"""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from itertools import chain
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch

from dualopt.eager.parameter import Parameter
from dualopt.eager.tensor import Tensor
from dualopt.kernels.eight_bit import RANGE
from dualopt.optimizer.declarations import Choice
from dualopt.optimizer.optimizer import Optimizer
from dualopt.optimizer.plan import UpdatePlan
from dualopt.optimizer.state import Layout, State, check_saved, loaded
from dualopt.torch.memory import check_supported, from_torch, memory_order, to_torch

TorchState = MutableMapping[torch.Tensor, Any]

_address = torch.Tensor.data_ptr
_form = attrgetter("dtype", "shape", "device")


class Link(NamedTuple):
    """A torch parameter, and ours on its memory, with the axes in the order of that memory."""

    theirs: torch.Tensor
    ours: Parameter
    order: tuple[int, ...] | None

    def inward(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a tensor of the parameter's shape, after any leading axes, in memory order."""
        return self._permuted(tensor, self.order)

    def outward(self, tensor: torch.Tensor) -> torch.Tensor:
        """Undo `inward`."""
        return self._permuted(tensor, self.order and sorted(self.order, key=self.order.__getitem__))

    @staticmethod
    def _permuted(tensor: torch.Tensor, order: Sequence[int] | None) -> torch.Tensor:
        if order is None or (leading := tensor.dim() - len(order)) < 0:
            return tensor
        return tensor.permute(*range(leading), *(leading + axis for axis in order))


def _link(parameter: torch.Tensor) -> Link:
    check_supported(parameter, "a parameter")
    order = memory_order(parameter)
    if (
        any(
            stride == 0 and size > 1
            for size, stride in zip(parameter.shape, parameter.stride(), strict=True)
        )
        and parameter.numel()
    ):
        raise RuntimeError("a parameter is an expanded tensor, whose elements share memory")
    return Link(
        parameter,
        Parameter(from_torch(parameter if order is None else parameter.permute(order))),
        order,
    )


def _entries(state: TorchState) -> Iterator[Any]:
    return chain(state, state.values(), chain.from_iterable(map(dict.values, state.values())))


class Bridge:
    """Steps torch's parameters with `inner`, an optimizer that has no parameters yet."""

    def __init__(
        self,
        inner: Optimizer,
        groups: Sequence[tuple[list[torch.Tensor], dict[str, Any]]],
        names: Mapping[str, str],
    ) -> None:
        self._inner, self._engine, self._names = inner, inner._engine, names
        self.parameters = [p for parameters, _ in groups for p in parameters]
        links = {p: _link(p) for p in self.parameters}
        for parameters, options in groups:
            inner.add_param_group({"params": [links[p].ours for p in parameters], **options})
        self._options = [options for _, options in groups]
        self._sizes = [len(parameters) for parameters, _ in groups]
        self._links, self.distinct = list(links.values()), list(links)
        self._addresses = list(map(_address, self.distinct))
        self._forms = list(map(_form, self.distinct))
        self._permuted = any(link.order for link in self._links)
        self._published: list[Any] = []
        self._published_from: UpdatePlan | None = None
        self._views: dict[torch.Tensor, Tensor] = {}

    def _fields(self, link: Link) -> Layout:
        member = self._engine.groups.members[link.ours]
        return self._engine.traced(self._engine.row(member).signature).fields

    def _their_name(self, name: str) -> str:
        stem = name.removesuffix(RANGE)
        return self._names.get(stem, stem) + name[len(stem) :]

    def _taken(self, link: Link, saved: Mapping[str, Any], views: Mapping[Any, Tensor]) -> State:
        """Return our state for what torch holds, copying only what is not a view of ours."""
        fields = self._fields(link)
        ours = {self._their_name(name): name for name in fields}
        ours |= {theirs + RANGE: name + RANGE for theirs, name in ours.items()}
        given = {ours.get(name, name): value for name, value in saved.items() if value is not None}
        if not given:
            return {}
        state: dict[str, Any] = {}
        for name, value in {"step": 1, **given}.items():  # torch's SGD does not count
            tensor = torch.as_tensor(value)
            per_element = name in fields and fields[name].per == "element"
            if name == "step" and tensor.dtype != torch.int64:
                tensor = tensor.to(torch.int64)
            state[name] = from_torch(link.inward(tensor) if per_element else tensor)
        check_saved(self._engine.groups.members[link.ours].key, state, link.ours, fields)
        is_ours = all(
            isinstance(value, torch.Tensor) and value in views for value in given.values()
        )
        if is_ours and set(given) == set(fields):
            kept = {name: views[value] for name, value in given.items()}
            if all(_lies_as(kept[name], state[name], fields[name].dtype) for name in kept):
                return kept
        return loaded(state, link.ours, fields)

    def take_state(self, state: Mapping[torch.Tensor, Any], earlier: "Bridge | None") -> None:
        """Take torch's state as ours. It raises, and changes nothing of torch's, if that is unfit."""
        views = {} if earlier is None else earlier._views
        self._engine.replace_state(
            {
                link.ours: self._taken(link, state.get(link.theirs, {}), views)
                for link in self._links
            }
        )

    def publish(self, state: TorchState) -> None:
        """Put views of our state into torch's."""
        known, self._views = {id(ours): view for view, ours in self._views.items()}, {}
        for link in self._links:
            if own := self._engine.store.of(link.ours):
                fields, entry = self._fields(link), state[link.theirs]
                entry.clear()
                for name, tensor in own.items():
                    view = known.get(id(tensor))
                    if view is None:
                        view = to_torch(tensor)
                        view = link.outward(view) if fields[name].per == "element" else view
                    entry[self._their_name(name)] = view
                    self._views[view] = tensor
        self._published = list(_entries(state))

    def fits(self, groups: Sequence[Mapping[str, Any]], state: TorchState) -> bool:
        """Return whether torch's parameters and state are still those that this was built on."""
        lists = [group["params"] for group in groups]
        entries = list(_entries(state))
        return (
            list(map(len, lists)) == self._sizes
            and all(map(is_, chain.from_iterable(lists), self.parameters))
            and list(map(_address, self.distinct)) == self._addresses
            and len(entries) == len(self._published)
            and all(map(is_, entries, self._published))
        )

    def set_options(self, number: int, options: dict[str, Any]) -> bool:
        """Change a group's numbers. Return False if the change needs a new bridge."""
        old, group = self._options[number], self._inner.param_groups[number]
        if options.keys() != old.keys():
            return False
        changed = {
            k: v
            for k, v in options.items()
            if isinstance(v, Tensor) or isinstance(old[k], Tensor) or v != old[k]
        }
        if any(isinstance(self._engine.groups.declared.get(name), Choice) for name in changed):
            return False
        group.update(changed)
        self._options[number] = options
        return True

    def _walkable(self, link: Link, gradient: torch.Tensor) -> torch.Tensor:
        """Return a gradient laid out as its parameter is, copying it only if it is not."""
        check_supported(gradient, "a gradient")
        if _form(gradient) != _form(link.theirs):
            raise RuntimeError(
                f"a gradient has the dtype, shape and device {_form(gradient)}, but its parameter "
                f"has {_form(link.theirs)}"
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
            links, forms = [links[at] for at in kept], [forms[at] for at in kept]
            ours, theirs = [link.ours for link in links], [link.theirs for link in links]
        if not gradients:
            return True
        if self._permuted or list(map(_form, gradients)) != forms or not _are_plain(gradients):
            if list(map(_form, theirs)) != forms:
                return False
            gradients = list(map(self._walkable, links, gradients))
        addresses = list(map(_address, gradients))
        if 0 in addresses:
            if any(g.numel() and not at for g, at in zip(gradients, addresses, strict=True)):
                raise RuntimeError("a gradient has no memory: it was freed, or is a wrapper")
            addresses = [address or 1 for address in addresses]  # empty, but not missing
        with self._engine.stepping:
            plan, positions = self._engine.prepare(ours)
            if plan is not self._published_from:
                self.publish(state)
                self._published_from = plan
            torch.autograd.graph.increment_version(theirs)
            plan.run(plan.spread(positions, addresses))
        return True


def _lies_as(own: Tensor, seen: Tensor, dtype: Any) -> bool:
    """Return whether torch's view, in a parameter's present order, is still our whole array."""
    address = (
        own._device.addresses([own._data, seen._data]) if own._device is seen._device else [0, 1]
    )
    return own.dtype == dtype and own._shape == seen._shape and address[0] == address[1]


def _are_plain(gradients: list[torch.Tensor]) -> bool:
    dense = set(map(attrgetter("layout"), gradients)) == {torch.strided}
    return dense and all(map(torch.Tensor.is_contiguous, gradients))
