"""Print the API reference, from each module's `__all__` and its docstrings. See `make docs`."""

import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import Any

import dualopt

_INTRODUCTION = "# API reference\n\n`make docs` writes this page from the docstrings."


def _signature(function: Any, skipped: int = 0) -> str:
    """Return the arguments and their defaults, without the first few and the annotations."""
    given = list(inspect.signature(function).parameters.values())[skipped:]
    bare = inspect.Signature([argument.replace(annotation=argument.empty) for argument in given])
    return re.sub(r"<class '[\w.]*?(\w+)'>", r"\1", str(bare))


def _markdown(docstring: str) -> Iterator[str]:
    for paragraph in filter(None, docstring.split("\n\n")):
        if paragraph.startswith(">>>"):
            yield f"```pycon\n{paragraph}\n```"
        elif paragraph.startswith(("Args:", "Attributes:")):
            entries = re.sub(r"\n {8}", " ", paragraph).splitlines()[1:]
            yield "\n".join(re.sub(r" *([^:]+):", r"- `\1`:", entry, count=1) for entry in entries)
        else:
            yield re.sub(r"\n +", " ", paragraph)


def _members(kind: type, listed: set[int]) -> Iterator[str]:
    """Describe a class's methods and properties, but not those that stand elsewhere on the page."""
    described = set()
    for owner in kind.__mro__:
        if not owner.__module__.startswith("dualopt"):
            continue
        for name, member in vars(owner).items():
            function = getattr(member, "fget", getattr(member, "__func__", member))
            if name.startswith("_") or name in described or not inspect.isfunction(function):
                continue
            inherited = owner is not kind and id(owner) in listed
            if function.__doc__ and id(function) not in listed and not inherited:
                described.add(name)
                bound = not isinstance(member, staticmethod)
                arguments = "" if isinstance(member, property) else _signature(function, bound)
                yield f"#### `{kind.__name__}.{name}{arguments}`"
                yield from _markdown(inspect.cleandoc(function.__doc__))


def _modules(module: ModuleType) -> Iterator[ModuleType]:
    yield module
    for name in module.__all__:
        if inspect.ismodule(inner := getattr(module, name)):
            yield from _modules(inner)


def paragraphs() -> Iterator[str]:
    """Yield the page."""
    modules = [*_modules(dualopt), import_module("dualopt.torch")]
    listed = {id(getattr(module, name)) for module in modules for name in module.__all__}
    yield _INTRODUCTION
    yield ", ".join(f"[`{m.__name__}`](#{m.__name__.replace('.', '')})" for m in modules)
    for module in modules:
        yield f"## {module.__name__}"
        yield from _markdown(inspect.getdoc(module) or "")
        named = {name: getattr(module, name) for name in module.__all__}
        ours = {n: x for n, x in named.items() if inspect.isfunction(x) or inspect.isclass(x)}
        if others := [n for n, x in named.items() if n not in ours and not inspect.ismodule(x)]:
            yield f"Constants and types: {', '.join(f'`{name}`' for name in others)}."
        for name, item in ours.items():
            is_error = inspect.isclass(item) and issubclass(item, Exception)
            yield f"### `{name}{'' if is_error else _signature(item)}`"
            yield from _markdown(inspect.getdoc(item) or "")
            if inspect.isclass(item):
                yield from _members(item, listed)


if __name__ == "__main__":
    print("\n\n".join(paragraphs()))
