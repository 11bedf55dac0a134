"""The public names with their signatures, and what a program that uses them would miss today."""

import inspect
import json
import re
from contextlib import redirect_stdout, suppress
from importlib import import_module
from inspect import Parameter
from io import StringIO
from pkgutil import resolve_name

from dualopt.__main__ import main

# A class may do without these. The arguments of `__init__` stand under the class's own name.
_HOOKS = {"__deepcopy__", "__getattr__", "__getnewargs__", "__init__", "__post_init__"}
_STARS = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}


def arguments(function):
    """Return a signature as its source lists it, without annotations, or None if it has none."""
    if not (inspect.isroutine(function) or inspect.isclass(function)):
        return None
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in type, or an exception
        return None
    listed = []
    for parameter in parameters:
        if parameter.kind is Parameter.KEYWORD_ONLY and not any(a[0] == "*" for a in listed):
            listed.append("*")
        default = "" if parameter.default is Parameter.empty else f"={_shown(parameter.default)}"
        listed.append(_STARS.get(parameter.kind, "") + parameter.name + default)
    return listed


def _shown(default):
    """Where a function or a class lives is not public."""
    return default.__name__ if callable(default) else re.sub(r" at 0x\w+", "", repr(default))


def _listed(module):
    for name in module.__all__:
        yield f"{module.__name__}.{name}", (item := getattr(module, name))
        if inspect.ismodule(item):
            yield from _listed(item)


def _members(kind, public):
    """Yield a class's members and their arguments, but for those that a public base has already."""
    bases = [base for base in kind.__mro__[1:] if base in public]
    for name in dir(kind):
        owner = next(base for base in kind.__mro__ if name in vars(base))
        if not owner.__module__.startswith("dualopt") or any(issubclass(b, owner) for b in bases):
            continue
        if not name.startswith("_"):
            yield name, arguments(getattr(kind, name))
        elif name.endswith("__") and name not in _HOOKS and inspect.isfunction(vars(owner)[name]):
            yield name, None  # an operator, whose arguments no caller names


def describe(root):
    """Return each public name's arguments, and the public bases of each class."""
    items = dict(_listed(import_module(root)))
    public = {item: name for name, item in items.items() if inspect.isclass(item)}
    record = {name: arguments(item) for name, item in items.items()}
    for kind, name in public.items():
        record |= {f"{name}.{own}": listed for own, listed in _members(kind, public)}
        if bases := [public[base] for base in kind.__mro__[1:] if base in public]:
            record[f"{name} bases"] = bases
    return record


def commands():
    """Return the words of each command's usage line."""
    usages = {}
    for command in ("check", "inspect"):
        with redirect_stdout(printed := StringIO()), suppress(SystemExit):
            main([command, "--help"])
        usages[command] = printed.getvalue().partition("\n\n")[0].partition(command)[2].split()
    return usages


def _split(listed):
    """Return the positional arguments' names, each argument's default, and the stars."""
    named = [argument.partition("=") for argument in listed]
    end = next((at for at, argument in enumerate(listed) if argument[0] == "*"), len(listed))
    defaults = {name: default for name, _, default in named if name[0] != "*"}
    stars = {re.match(r"\*+", a)[0] for a in listed if a[0] == "*" and a != "*"}
    return [name for name, _, _ in named[:end]], defaults, stars


def breaks(released, today):
    """Yield each way in which a call that fits the released signature would not mean the same."""
    old_order, old_defaults, old_stars = _split(released)
    order, defaults, stars = _split(today)
    for at, name in enumerate(old_order):
        if order[at : at + 1] != [name]:
            yield f"{name} has left its position"
    for name, default in old_defaults.items():
        if name not in defaults:
            yield f"{name} is gone"
        elif default and defaults[name] != default:
            yield f"{name} no longer defaults to {default}"
    for name, default in defaults.items():
        if name not in old_defaults and not default:
            yield f"{name} is new and required"
    yield from (f"{star} is gone" for star in old_stars - stars)
    if "*" in old_stars and len(order) > len(old_order):
        yield "a new argument takes the first of *"


def faults(record):
    """Yield what today's code lacks of a record. A class answers for inherited members too."""
    for key, released in record.items():
        name, _, has_bases = key.partition(" ")
        if not has_bases:
            yield from _faults_of(name, released)
            continue
        for base in released:
            if not issubclass(resolve_name(name), resolve_name(base)):
                yield f"{name} is no longer a {base}"
            inherited = {k[len(base) :]: v for k, v in record.items() if k.startswith(f"{base}.")}
            for member, listed in inherited.items():
                nearer = [name, *released[: released.index(base)]]
                if not any(kind + member in record for kind in nearer):
                    yield from _faults_of(name + member, listed)


def _faults_of(name, released):
    path, _, last = name.rpartition(".")
    owner = resolve_name(path)
    if not hasattr(owner, last) or (inspect.ismodule(owner) and last not in owner.__all__):
        yield f"{name} is gone"
    elif released is not None:
        today = arguments(getattr(owner, last))
        found = ["it is no function"] if today is None else breaks(released, today)
        yield from (f"{name}: {fault}" for fault in found)


def write(folder):
    records = {root: describe(root) for root in ("dualopt", "dualopt.torch")}
    for name, record in (records | {"commands": commands()}).items():
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(v)}" for key, v in record.items())
        (folder / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")
