"""The variable: a tensor of a program, which has a shape and a dtype but no values yet."""

from __future__ import annotations

from typing import Any, NoReturn

from dualopt.eager.capturing import watcher
from dualopt.eager.shapes import FreeDim, Shape
from dualopt.eager.tensor import Memory, Tensor
from dualopt.kernels.dtypes import DType


class NoValuesError(RuntimeError):
    """Code has asked for a variable's values."""


class Variable(Tensor):
    """What an op gives while a program is recorded. Fetch it from a run to see its values."""

    __slots__ = ("_source", "name")

    def __init__(self, name: str, shape: Shape, dtype: DType, memory: Memory | None = None) -> None:
        self.name = name
        self._source = self  # the variable that holds the values; another one only if detached
        self._shape = tuple(
            FreeDim("axis", self, axis) if dim is None else dim for axis, dim in enumerate(shape)
        )
        self._dtype = dtype
        self._device = None  # type: ignore[assignment]
        self._memory = memory or Memory()
        self._origin = self._grad = None
        self._cleared = False
        self.stop_gradient = True

    @property
    def _data(self) -> NoReturn:
        raise NoValuesError(
            f"{self!r} belongs to a program, and has values only while that runs. So `if`, "
            "numpy(), item(), float(), a mask index and ops outside its program_guard cannot use "
            "it. Branch with static.nn.cond, loop with static.nn.while_loop, or choose between "
            "values with where(). To read them, return them from the to_static function, or put "
            "them in Executor.run's fetch_list."
        )

    @property
    def place(self) -> NoReturn:
        """A variable lies wherever the executor that runs it does."""
        raise RuntimeError(
            f"{self!r} belongs to a program, so it has no device yet: the Executor's place decides"
        )

    def detach(self) -> Variable:
        """Return the same values, with no gradient flowing through."""
        twin = Variable(self.name, self._shape, self._dtype, self._memory)
        twin._source = self._source
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self if watcher.get() is None else super().__deepcopy__(memo)

    def __repr__(self) -> str:
        return f"Variable({self.name!r}, shape={self.shape}, dtype={self._dtype.name})"


class Tape(Variable):
    """What a branch or a loop keeps for its gradient: which blocks ran, and their values."""

    __slots__ = ()


def foreign(variable: Variable) -> str:
    """Return what an error says of a variable that cannot be read where it is used."""
    if isinstance(variable, Tape):
        return "its branch or loop is in another program, or in one that was cloned for_test"
    return (
        f"{variable!r} belongs to another program, or to a branch or a loop's body that does not "
        "return it"
    )


def source_of(tensor: Tensor) -> Tensor:
    """Return the tensor that stands for this one's values in a program."""
    return tensor._source if isinstance(tensor, Variable) else tensor
