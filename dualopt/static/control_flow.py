"""Branches and loops on tensors' values, which mean the same eagerly and in a program."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dualopt.eager.arguments import checked
from dualopt.eager.ops.operands import as_tensor
from dualopt.eager.shapes import FreeDim, Guess
from dualopt.eager.tensor import Tensor
from dualopt.graph.control.branches import branch
from dualopt.graph.control.loops import loop
from dualopt.graph.nests import flatten, leaves_like, mapped, rebuild
from dualopt.kernels.dtypes import INTEGERS

Function = Callable[[], Any]

_VALUES = (Tensor, numbers.Real, np.bool_, np.ndarray, FreeDim)


class _Structure:
    """The nest that all branches, or all iterations of a loop, must give. Only its tensors vary."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._first: Any = None
        self._leaves: list[Any] | None = None

    def tensors(self, nest: Any) -> list[Tensor]:
        """Return a nest's tensors, with its numbers and arrays as tensors too."""
        if self._leaves is None:
            self._first, self._leaves = nest, []
            self._outline = flatten(nest, self._leaves)
        leaves = leaves_like(self._outline, nest)
        if leaves is None or not all(map(_agree, leaves, self._leaves)):
            raise TypeError(
                f"{self._what} must have one structure, in which only tensors and numbers differ, "
                f"got {_sketch(self._first)} and {_sketch(nest)}"
            )
        beside = next((leaf for leaf in leaves if isinstance(leaf, Tensor)), None)
        return [as_tensor(leaf, beside) for leaf in leaves if isinstance(leaf, _VALUES)]

    def holding(self, tensors: Sequence[Tensor]) -> Any:
        """Return the nest with these tensors."""
        given, leaves = iter(tensors), self._leaves or ()
        return rebuild(
            self._outline, (next(given) if isinstance(x, _VALUES) else x for x in leaves)
        )


def _agree(a: Any, b: Any) -> bool:
    if isinstance(a, _VALUES) or isinstance(b, _VALUES):
        return isinstance(a, _VALUES) and isinstance(b, _VALUES)
    return a is b or bool(a == b)


class _Word(str):
    __slots__ = ()
    __repr__ = str.__str__


def _sketch(nest: Any) -> str:
    return repr(mapped(lambda x: _Word("tensor") if isinstance(x, Tensor) else x, nest))


def _check_callable(name: str, function: Any) -> None:
    if not callable(function):
        raise TypeError(
            f"{name} must be a function, got {type(function).__name__}. "
            "Pass `lambda: ...`, so that it runs only when it is chosen."
        )


def _predicate(name: str, given: Any) -> Tensor | bool:
    if isinstance(given, FreeDim | Guess):
        return as_tensor(given)
    if not isinstance(given, Tensor | bool | np.bool_):
        raise TypeError(f"{name} must be a tensor of one element or a bool, got {given!r}")
    return given if isinstance(given, Tensor) else bool(given)


def _first_true(predicates: Sequence[Tensor | bool], functions: Sequence[Function]) -> Any:
    structure = _Structure("the branches' results")

    def results(function: Function) -> list[Tensor]:
        return structure.tensors(function())

    return structure.holding(branch(predicates, [partial(results, f) for f in functions]))


@checked
def cond(
    pred: Any,
    true_fn: Any = None,
    false_fn: Any = None,
    name: str | None = None,
    return_names: Sequence[str] | None = None,
) -> Any:
    """Return `true_fn()` if `pred` is true, and else `false_fn()`. Only that one runs.

    A program records both functions, and chooses in each run. So both must return the same nest,
    of tensors with the same dtypes and numbers of axes. The results are copies, and numbers among
    them become tensors.

    Args:
        pred: A tensor of one element, or a bool.
        true_fn: A function of no arguments. None stands for one that returns None.
        false_fn: Likewise.
        return_names: Labels for the results, which like `name` change nothing.

    >>> @dualopt.jit.to_static
    ... def shrunk(x):
    ...     return static.nn.cond(x.sum() > 2, lambda: x / 2, lambda: x)
    >>> shrunk(dualopt.ones([2])).tolist(), shrunk(2 * dualopt.ones([2])).tolist()
    ([1.0, 1.0], [1.0, 1.0])
    """
    functions = [(lambda: None) if given is None else given for given in (true_fn, false_fn)]
    _check_callable("true_fn", functions[0])
    _check_callable("false_fn", functions[1])
    return _first_true([_predicate("pred", pred)], functions)


def _pairs(name: str, given: Any, first: str) -> list[tuple[Any, Function]]:
    if not isinstance(given, list | tuple) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in given
    ):
        raise TypeError(f"{name} must be a list of ({first}, function) pairs, got {given!r}")
    if not given:
        raise ValueError(f"{name} is empty, so there is no branch to choose")
    for _, function in given:
        _check_callable(f"each branch in {name}", function)
    return [(key, function) for key, function in given]


def _choose(pairs: list[tuple[Tensor | bool, Function]], default: Any) -> Any:
    """Run the function of the first true predicate, or else `default`, or else the last."""
    predicates, functions = [p for p, _ in pairs], [function for _, function in pairs]
    if default is None:
        return _first_true(predicates[:-1], functions)
    _check_callable("default", default)
    return _first_true(predicates, [*functions, default])


@checked
def case(pred_fn_pairs: Any, default: Any = None, name: str | None = None) -> Any:
    """Return the result of the first function whose predicate is true, as `cond` does for two.

    Args:
        pred_fn_pairs: A list of `(predicate, function)`.
        default: The function for when none is true. By default, the last pair's.

    >>> x = dualopt.to_tensor(0.5)
    >>> static.nn.case([(x < 0, lambda: -x), (x < 1, lambda: x * x)], lambda: x).item()
    0.25
    """
    pairs = _pairs("pred_fn_pairs", pred_fn_pairs, "predicate")
    return _choose([(_predicate("each predicate", p), function) for p, function in pairs], default)


@checked
def switch_case(
    branch_index: Any, branch_fns: Any, default: Any = None, name: str | None = None
) -> Any:
    """Return the result of the function with a given number, as `cond` does for two.

    Args:
        branch_index: An integer tensor of one element, or an int.
        branch_fns: A dict from numbers to functions, a list of such pairs, or a list of functions,
            which are numbered from 0.
        default: The function for any other number. By default, the one with the largest.

    >>> x = dualopt.to_tensor(3.0)
    >>> static.nn.switch_case(dualopt.to_tensor(1), [lambda: x + 1, lambda: x * 2]).item()
    6.0
    """
    if isinstance(branch_index, FreeDim):
        branch_index = as_tensor(branch_index)
    is_tensor = isinstance(branch_index, Tensor)
    if not (branch_index.dtype in INTEGERS if is_tensor else _is_int(branch_index)):
        got = f"a {branch_index.dtype.name} tensor" if is_tensor else repr(branch_index)
        raise TypeError(f"branch_index must be an integer tensor or an int, got {got}")
    if isinstance(branch_fns, Mapping):
        branch_fns = list(branch_fns.items())
    elif isinstance(branch_fns, list | tuple) and all(map(callable, branch_fns)):
        branch_fns = list(enumerate(branch_fns))
    pairs = _pairs("branch_fns", branch_fns, "number")
    keys = [key for key, _ in pairs]
    if not all(map(_is_int, keys)):
        raise TypeError(f"the numbers in branch_fns must be ints, got {keys}")
    if len(set(keys)) < len(keys):
        raise ValueError(f"the numbers in branch_fns must be distinct, got {keys}")
    index = branch_index.astype("int64") if is_tensor else branch_index
    ordered = sorted(pairs, key=lambda pair: pair[0])
    return _choose([(_predicate("", index == key), f) for key, f in ordered], default)


def _is_int(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


@checked
def while_loop(
    cond: Any, body: Any, loop_vars: Any, is_test: bool = False, name: str | None = None
) -> list[Any]:
    """While `cond(*loop_vars)` is true, replace the variables by `body(*loop_vars)`. Return them.

    The loop works on copies. A variable keeps its dtype and its number of axes, but its sizes may
    change. A program records the body, more than once if the first iteration is unlike the others,
    and runs it as often as each run needs.

    Args:
        cond: Gives a tensor of one element.
        body: Gives a list or a tuple of the next values, or the value if there is only one.
        loop_vars: A list or a tuple of tensors, numbers, or nests of them.
        is_test: Paddle's hint. With either value, an iteration keeps only what a gradient needs.

    >>> @dualopt.jit.to_static
    ... def halvings(x):
    ...     return static.nn.while_loop(lambda n, x: x > 1, lambda n, x: (n + 1, x / 2), [0, x])[0]
    >>> halvings(dualopt.to_tensor(5.0)).item(), halvings(dualopt.to_tensor(100.0)).item()
    (3, 7)
    """
    _check_callable("cond", cond)
    _check_callable("body", body)
    if not isinstance(loop_vars, list | tuple):
        raise TypeError(f"loop_vars must be a list or a tuple, got {type(loop_vars).__name__}")
    structure = _Structure("loop_vars and the body's results")
    if not (initial := structure.tensors(list(loop_vars))):
        raise ValueError(f"loop_vars must hold a tensor or a number, got {loop_vars!r}")

    def condition(values: Sequence[Tensor]) -> Tensor | bool:
        return _predicate("cond's result", cond(*structure.holding(values)))

    def iteration(values: Sequence[Tensor]) -> list[Tensor]:
        results = body(*structure.holding(values))
        return structure.tensors(results if isinstance(results, list | tuple) else [results])

    return list(structure.holding(loop(condition, iteration, initial)))
