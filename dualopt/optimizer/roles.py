"""Sorting a model's parameters for a matrix rule: hidden matrices, embeddings, the head, the rest.

It reads only what our layers and torch's modules have in common, so it sorts either.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeAlias

from dualopt.options import count

Named: TypeAlias = Any
"""A layer, a parameter, the path of either with any wildcards, or a list of those."""

_ROLES = ("hidden", "embedding", "head", "other")
_EMBEDDING, _CONVOLUTION, _NORM = r"Embedding", r"^Conv(Transpose)?\d[dD]", r"Norm(\d[dD])?$"


class Part(NamedTuple):
    """The parameters of one role that share their options: `stacked` and `num_heads`, if set."""

    role: str
    named: list[tuple[str, Any]]
    options: dict[str, Any]


def _listed(names: Named) -> list[Any]:
    return list(names) if isinstance(names, list | tuple | set | frozenset) else [names]


def _layer_path(path: str) -> str:
    """Return the path of a parameter's layer. Torch keeps a parametrized weight two levels down."""
    return re.sub(r"(^|\.)parametrizations\.\w+$", "", path.rpartition(".")[0])


class _Model:
    """A model's layers and parameters, under every path. Sets of parameters hold their ids."""

    def __init__(self, model: Any) -> None:
        if hasattr(model, "named_sublayers"):
            self.layers = dict(model.named_sublayers(include_self=True, remove_duplicate=False))
        elif hasattr(model, "named_modules"):
            self.layers = dict(model.named_modules(remove_duplicate=False))
        else:
            raise TypeError(f"model must be a layer, got {type(model).__name__}")
        self.parameters = dict(model.named_parameters(remove_duplicate=False))

    def in_layers_like(self, pattern: str) -> set[int]:
        """Return the parameters of layers with a class, or a base class, whose name matches."""
        return {
            id(parameter)
            for path, parameter in self.parameters.items()
            for kind in type(self.layers[_layer_path(path)]).__mro__
            if re.search(pattern, kind.__name__)
        }

    def named(self, option: str, names: Named) -> set[int]:
        """Return the parameters that a user's option names."""
        return {at for name in _listed(names) for at in self._one(option, name)}

    def _one(self, option: str, name: Any) -> set[int]:
        if found := {id(parameter) for parameter in self._matching(name)}:
            return found
        given = repr(name) if isinstance(name, str) else f"the given {type(name).__name__}"
        raise ValueError(
            f"{option}: {given} names no parameter of the model. Give one of its layers or "
            f"parameters, or a path such as {next(reversed(self.parameters), '')!r}"
        )

    def _matching(self, name: Any) -> Iterator[Any]:
        for path, member in (self.layers | self.parameters).items():
            if fnmatchcase(path, name) if isinstance(name, str) else member is name:
                yield from member.parameters() if path in self.layers else [member]


def _likely_head(weights: list[Any]) -> set[int]:
    """Return the last weight, unless another has its shape, as in a repeated block."""
    shapes = [tuple(weight.shape) for weight in weights]
    return {id(last) for last in weights[-1:] if shapes.count(shapes[-1]) == 1}


def _roles(tree: _Model, head: Named | None, exclude: Named, stacks: set[int]) -> dict[int, str]:
    """Return the role of each parameter that is not one of the others."""
    embeddings, norms = tree.in_layers_like(_EMBEDDING), tree.in_layers_like(_NORM)
    foldable = tree.in_layers_like(_CONVOLUTION) | stacks
    shaped = {id(p): p for p in tree.parameters.values() if p.ndim >= 2 and id(p) not in norms}
    weights = [p for at, p in shaped.items() if p.ndim == 2 or at in foldable]
    weights = [p for p in weights if id(p) not in embeddings]
    is_tied = not embeddings.isdisjoint(shaped.keys() & tree.in_layers_like("^Linear$"))
    guess = set() if is_tied else _likely_head(weights)
    last = guess if head is None else tree.named("head", head)
    roles = {id(p): "hidden" for p in weights if sum(size > 1 for size in p.shape) >= 2}
    roles |= dict.fromkeys(last & shaped.keys(), "head")
    roles |= dict.fromkeys(embeddings & shaped.keys(), "embedding")
    return roles | dict.fromkeys(tree.named("exclude", exclude), "other")


def sort_parameters(
    model: Any,
    head: Named | None = None,
    exclude: Named = (),
    stacked: Named = (),
    num_heads: Mapping[Any, int] | None = None,
) -> list[Part]:
    """Return a model's parameters in parts, each once. The arguments are `Muon.for_model`'s."""
    if not isinstance(num_heads, Mapping | None):
        raise TypeError(f"num_heads must be a dict from names to counts, got {num_heads!r}")
    tree = _Model(model)
    roles = _roles(tree, head, exclude, tree.named("stacked", stacked))
    hidden = {at for at, role in roles.items() if role == "hidden"}
    wishes: list[tuple[str, Named, Any]] = [("stacked", name, True) for name in _listed(stacked)]
    wishes += [("num_heads", name, count("num_heads", n)) for name, n in (num_heads or {}).items()]
    options = defaultdict[int, dict[str, Any]](dict)
    for option, names, value in wishes:
        if not (found := tree.named(option, names) & hidden):
            raise ValueError(
                f"{option} applies only to hidden matrices, but {names!r} selects none"
            )
        for at in found:
            options[at][option] = value
    parts: dict[tuple[Any, ...], Part] = {}
    for name, parameter in model.named_parameters():
        role, own = roles.get(id(parameter), "other"), options[id(parameter)]
        parts.setdefault((role, *own.items()), Part(role, [], own)).named.append((name, parameter))
    return sorted(parts.values(), key=lambda part: _ROLES.index(part.role))
