"""The plan of a run: for one set of feed shapes and fetches, calls bound to their buffers."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dualopt.eager import generator
from dualopt.eager.dispatch import mark_written
from dualopt.eager.shapes import resolved
from dualopt.eager.tensor import Memory, Scalar, Tensor
from dualopt.graph.passes import prune
from dualopt.graph.program import Instruction, Program
from dualopt.graph.variable import Variable
from dualopt.kernels.device import Device
from dualopt.kernels.launch import Array


def _blame(error: Exception, instruction: Instruction) -> None:
    """Add to an error's message the op that raised it, and the user's line that recorded that."""
    where = f"in {instruction.op.name}, recorded at {instruction.line}"
    if len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} ({where})",)
    else:
        error.add_note(where)


class Plan:
    """A program made ready for a device. Views are taken once, here, and cost a run nothing."""

    def __init__(
        self,
        program: Program,
        device: Device,
        feeds: Mapping[str, Array],
        fetches: Sequence[Tensor],
    ) -> None:
        self._device = device
        self._arrays: dict[Tensor, Array] = {}
        self._calls: list[Callable[[], None]] = []
        self._callers: list[Instruction] = []
        self._written: list[Memory] = []
        self._keys: list[int] = []
        self._running = threading.Lock()
        self._inputs = {name: device.empty(a.shape, a.dtype) for name, a in feeds.items()}
        self._arrays.update({program._feeds[name]: a for name, a in self._inputs.items()})

        # A run takes a draw for each random op recorded, pruned or not, as eager mode would.
        random = [instruction for instruction in program._instructions if instruction.op.random]
        self._draws = {instruction: draw for draw, instruction in enumerate(random)}
        for instruction in prune(program._instructions, fetches):
            try:
                self._bind(instruction)
            except Exception as error:
                _blame(error, instruction)
                raise
        self._fetches = fetches  # plans are found by the fetches' ids, which must stay theirs
        self._outputs = [self._array(fetch) for fetch in fetches]

    def _array(self, tensor: Tensor) -> Array:
        if isinstance(tensor, Variable):
            if tensor not in self._arrays:
                raise ValueError(
                    f"feed {tensor.name!r} is missing: the program expects {tensor.dtype} of shape "
                    f"{tensor._shape}, and got only {list(self._inputs)}"
                )
            return self._arrays[tensor]
        if not isinstance(tensor, Scalar) and tensor._device is not self._device:
            raise ValueError(
                f"the program uses a tensor on {tensor.place.name}, but the executor is on "
                f"{self._device.place.name}. Call set_device first, or move it with to()"
            )
        return tensor._data

    def _bind(self, instruction: Instruction) -> None:
        op, device = instruction.op, self._device
        arrays = [self._array(tensor) for tensor in instruction.inputs]
        attrs = {
            name: resolved(value, lambda variable: self._array(variable).shape)
            for name, value in instruction.attrs.items()
        }
        out = None
        if instruction.result is None:
            assert op.writes is not None
            self._written.extend(t._memory for t in op.writes(*instruction.inputs, **attrs))
        else:
            assert op.infer is not None
            self._check_dtypes(instruction, arrays)
            shape, dtype = op.infer(*arrays, **attrs)
            if (
                op.view is not None
                and (view := op.view(device, shape, *arrays, **attrs)) is not None
            ):
                self._arrays[instruction.result] = view
                return
            out = self._arrays[instruction.result] = device.empty(shape, dtype)
        assert op.forward is not None
        call: Any = partial(op.forward, device, out, *arrays, **attrs)
        if op.random:
            call = partial(_with_key, call, self._keys, self._draws[instruction])
        self._calls.append(call)
        self._callers.append(instruction)

    def _check_dtypes(self, instruction: Instruction, arrays: Sequence[Array]) -> None:
        for recorded, array in zip(instruction.dtypes, arrays, strict=True):
            if array.dtype != recorded:
                raise TypeError(
                    f"an input was {recorded} when the program was recorded, and is {array.dtype} "
                    "now. Record the program again"
                )

    def run(self, feeds: Mapping[str, Array], deliver: Callable[[Array], Any]) -> list[Any]:
        """Run once, and return what `deliver` makes of each fetched buffer."""
        with self._running, np.errstate(all="ignore"):
            for name, array in feeds.items():
                if isinstance(array, np.ndarray):
                    self._device.write(self._inputs[name], array)
                else:  # it is on the device already
                    self._inputs[name][...] = array
            if self._draws:
                self._keys[:] = generator.current().keys(len(self._draws))
            mark_written(self._written)
            try:
                for call in self._calls:
                    call()
            except Exception as error:
                _blame(error, self._callers[self._calls.index(call)])
                raise
            return [deliver(array) for array in self._outputs]


def _with_key(call: Callable[..., None], keys: list[int], draw: int) -> None:
    call(key=keys[draw])
