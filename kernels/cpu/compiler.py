"""From LLVM IR to machine code in this process, by way of the cache on disk."""

import ctypes
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from dualopt.kernels import cache
from dualopt.kernels.cpu.target import OPTIONS, Target, in_llvm
from dualopt.kernels.interrupts import uninterrupted

MOST_KEPT = 256
"""How many kernels of one kind stay loaded when no plan or launcher uses them."""

# Kernels come vectorized, and a full pipeline would only double the time to compile them.
_PASSES = ("always_inliner", "sroa", "instruction_combine", "simplify_cfg", "loop_rotate")
_retired: list[Any] = []  # a finalizer may run anywhere, so it leaves LLVM to the next compilation


class Code:
    """A function's machine code. Whoever keeps its `address` must keep this object too."""

    def __init__(self, engine: Any, name: str) -> None:
        self.address = int(engine.get_function_address(name))
        weakref.finalize(self, _retired.append, engine).atexit = False

    def function(self, prototype: Any) -> Callable[..., Any]:
        """Return it as a ctypes function, which keeps the code alive."""
        function = prototype(self.address)
        function.code = self
        return function  # type: ignore[no-any-return]


def address_of(function: Any) -> int:
    """Return the address of a C function, for machine code to call."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def optimized(source: str, machine: Any) -> Any:
    """Parse and optimize LLVM IR. Without fast-math flags no pass changes a rounded result."""
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    for name in _PASSES:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def _object_file(source: str, target: Target) -> bytes:
    with (
        uninterrupted(),
        in_llvm,
        target.machine() as machine,
        optimized(source, machine) as module,
    ):
        return bytes(machine.emit_object(module))


def _cached(identity: str, render: Callable[[], str], name: str, target: Target) -> bytes:
    versions = llvmlite.__version__, llvm.llvm_version_info
    processor = target.triple, target.cpu, sorted(target.features)
    key = repr((versions, processor, OPTIONS, _PASSES, name, identity))
    return cache.cached(key, lambda: _object_file(render(), target))


def _load(object_file: bytes, name: str, target: Target, symbols: Mapping[str, int]) -> Code:
    with uninterrupted(), in_llvm:  # cut short, llvmlite may free an object twice
        while _retired:
            _retired.pop().close()
        for symbol, address in symbols.items():
            llvm.add_symbol(symbol, address)
        # An engine must begin with a module. Compiling even an empty one would cost a megabyte.
        with llvm.parse_assembly("") as empty:
            engine = llvm.create_mcjit_compiler(empty, target.machine())
            engine.remove_module(empty)
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
        engine.finalize_object()
        return Code(engine, name)


def compile_function(
    source: str, name: str, target: Target, symbols: Mapping[str, int] | None = None
) -> Code:
    """Return the function `name` of some LLVM IR, compiling it if no process has yet.

    Args:
        symbols: The addresses of what the source declares. They differ from process to process,
            so they must stay out of its text.
    """
    return _load(_cached(source, lambda: source, name, target), name, target, symbols or {})


def compile_rendered(identity: str, render: Callable[[], str], name: str, target: Target) -> Code:
    """Do the same for a text that `identity` decides, and render it only if it must be compiled."""
    return _load(_cached(identity, render, name, target), name, target, {})
