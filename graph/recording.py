"""Recording: the mode that appends ops to a program, and the calls that turn it on and off."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dualopt.eager import dispatch
from dualopt.eager.dispatch import EAGER, in_mode
from dualopt.eager.op import Op
from dualopt.eager.ops.creation import float_dtype
from dualopt.eager.origins import Origin
from dualopt.eager.shapes import Spec, as_shape
from dualopt.eager.tensor import Memory, Tensor, tick
from dualopt.eager.tracking import is_grad_enabled
from dualopt.graph.hooks import record_hook
from dualopt.graph.instruction import Instruction, Line
from dualopt.graph.program import Initialization, Program
from dualopt.graph.variable import Variable, source_of
from dualopt.kernels.caller import users_frame
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import DTypeLike, as_dtype
from dualopt.kernels.settings import Change, Scope


def _users_line() -> Line:
    frame, _ = users_frame()
    return Line(frame.f_code.co_filename, frame.f_lineno)


class Recorder:
    """The mode that appends each op to `main`, and each new parameter to `startup`."""

    def __init__(self, main: Program, startup: Program) -> None:
        self.main, self.startup = main, startup

    def _append(
        self, op: Op, inputs: Sequence[Tensor], attrs: dict[str, Any], results: tuple[Variable, ...]
    ) -> None:
        for tensor in inputs:
            if isinstance(tensor, Variable):
                if tensor._source not in self.main._variables:
                    raise ValueError(f"{op.name}: {tensor!r} belongs to another program")
            elif not (tensor.is_leaf or tensor.stop_gradient) and is_grad_enabled():
                raise ValueError(
                    f"{op.name}: an input was computed from parameters before recording began, so "
                    "the program would keep its old values. Compute it in the recorded code, "
                    "or detach() it to use it as a constant."
                )
        sources, dtypes = tuple(map(source_of, inputs)), tuple(t._dtype for t in inputs)
        self.main._append(Instruction(op, sources, attrs, results, _users_line(), tick(), dtypes))

    def run(
        self, op: Op, inputs: Sequence[Tensor], attrs: dict[str, Any], on: Device | None
    ) -> Tensor:
        return self.run_all(op, inputs, attrs, on)[0]

    def run_all(
        self, op: Op, inputs: Sequence[Tensor], attrs: dict[str, Any], on: Device | None
    ) -> tuple[Tensor, ...]:
        specs = op.specs((Spec(t._shape, t._dtype) for t in inputs), attrs)
        memory = inputs[0]._memory if op.view else None
        stem = f"%{len(self.main) + self.main._left_out}"
        results = tuple(
            Variable(f"{stem}.{at}" if op.several else stem, shape, dtype, memory)
            for at, (shape, dtype) in enumerate(specs)
        )
        self._append(op, inputs, attrs, results)
        return results

    def write(self, op: Op, inputs: Sequence[Tensor], attrs: dict[str, Any]) -> None:
        assert op.writes is not None
        self._append(op, inputs, attrs, ())
        now = tick()
        self.main._backward.written.update({t._memory: now for t in op.writes(*inputs, **attrs)})

    def last_write(self, memory: Memory) -> int:
        return self.main._backward.written.get(memory, 0)

    def gradients(self, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        return [self.main._backward.gradients.get(tensor) for tensor in tensors]

    def set_gradient(self, tensor: Tensor, gradient: Tensor) -> None:
        self.main._backward.gradients[tensor] = gradient

    def clear_gradients(self, tensors: Sequence[Tensor], *, set_to_zero: bool) -> None:
        for tensor in tensors:
            self.main._backward.gradients.pop(tensor, None)

    def cleared_gradient(self, tensor: Tensor) -> Tensor | None:
        return None

    def check_loss(self, loss: Tensor) -> None:
        if source_of(loss) not in self.main._variables and not loss.is_leaf:
            raise ValueError(
                "the loss was not recorded into this program, so its gradient cannot be. "
                "Compute it under the same program_guard as its backward pass."
            )

    def shares(
        self, origin: Origin, pending: dict[Origin, Tensor]
    ) -> Iterable[tuple[Tensor, Tensor]]:
        return origin.contributions(pending, self)

    def end_walk(
        self, loss: Tensor, reached: list[Tensor], began: int, used_up: Sequence[Origin]
    ) -> None:
        self.main._backward.reached[loss] = reached
        self.main._backward.spans.append(range(began, tick()))

    def end_grad(
        self, inputs: Sequence[Tensor], leaves: list[Tensor], began: int, used_up: Sequence[Origin]
    ) -> None:
        self.main._backward.spans.append(range(began, tick()))

    def call_hook(self, hook: Callable[[Tensor], Tensor], gradient: Tensor) -> Tensor:
        return record_hook(hook, gradient, self.main)

    def reached_from(self, loss: Tensor) -> list[Tensor] | None:
        return self.main._backward.reached.get(loss)

    def note_parameter(self, parameter: Tensor, initialize: Callable[[Tensor], None]) -> None:
        entries = self.startup._initializations
        if len(entries) % 1024 == 0:
            entries[:] = [entry for entry in entries if entry.parameter() is not None]
        entries.append(Initialization(weakref.ref(parameter), initialize))


_default = Recorder(Program(), Program())


def _recorder() -> Recorder:
    current = dispatch.mode.get()
    return current if isinstance(current, Recorder) else _default


def default_main_program() -> Program:
    """Return the program that ops are recorded into: the guard's, or else the process's own."""
    return _recorder().main


def default_startup_program() -> Program:
    """Return the program that initializes the parameters made while recording."""
    return _recorder().startup


def enable_static() -> None:
    """From now on, record this thread's ops into the default program instead of running them."""
    dispatch.mode.set(_recorder())


def disable_static() -> None:
    """From now on, run this thread's ops at once."""
    dispatch.mode.set(EAGER)


def in_dynamic_mode() -> bool:
    """Return whether ops run at once."""
    return dispatch.mode.get() is EAGER


class _Guard(Scope):
    """A scope that records. Without a startup program, it keeps the one it is entered under."""

    def __init__(self, main: Program, startup: Program | None) -> None:
        super().__init__()
        self._main, self._startup = main, startup

    def changes(self) -> tuple[Change, ...]:
        startup = default_startup_program() if self._startup is None else self._startup
        return in_mode(Recorder(self._main, startup)).changes()


def program_guard(main_program: Program, startup_program: Program | None = None) -> Scope:
    """Record the body's ops into `main_program`, with or without `enable_static()`.

    Parameters made in the body have their values at once. Running `startup_program` gives them
    those values again, and resets their optimizer state.
    """
    startup = default_startup_program() if startup_program is None else startup_program
    for program in (main_program, startup):
        if not isinstance(program, Program):
            raise TypeError(f"program_guard takes Programs, got {type(program).__name__}")
    return _Guard(main_program, startup_program)


def data(
    name: str, shape: Sequence[Any], dtype: DTypeLike | None = None, lod_level: int = 0
) -> Variable:
    """Declare an input of the program. A size of None or -1 may differ from run to run."""
    if in_dynamic_mode():
        raise RuntimeError(
            "static.data declares an input of a program, but none is being recorded. "
            "Call it under static.program_guard(...), or after dualopt.enable_static()."
        )
    program = default_main_program()
    if not isinstance(name, str) or not name:
        raise TypeError(f"a feed's name must be a non-empty string, got {name!r}")
    if name in program._feeds:
        raise ValueError(f"the program already has a feed named {name!r}")
    if lod_level != 0:
        raise ValueError(f"lod_level must be 0, got {lod_level}: pad sequences to one length")
    sizes = as_shape([-1 if size == None else size for size in shape], lowest=-1)  # noqa: E711
    chosen = float_dtype(None) if dtype is None else as_dtype(dtype)
    feed = Variable(name, tuple(None if size == -1 else size for size in sizes), chosen)
    program._feeds[name] = feed
    program._variables.add(feed)
    return feed
