"""The processor that kernels are compiled for, and the compiler that turns LLVM IR into calls."""

import threading
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm

# Kernels come vectorized, and a full pipeline would only double the time to compile them.
_PASSES = ("always_inliner", "sroa", "instruction_combine", "simplify_cfg", "loop_rotate")
_compiling = threading.Lock()
_engines: list[Any] = []  # an engine owns its machine code, which must outlive every table


@dataclass(frozen=True)
class Target:
    """A processor, in LLVM's words."""

    triple: str
    cpu: str
    features: frozenset[str]

    @property
    def lanes(self) -> int:
        """How many float32 values a vector register holds."""
        return 16 if "+avx512f" in self.features else 8 if "+avx" in self.features else 4

    @property
    def converts_halves(self) -> bool:
        """Whether instructions convert float16. Without them LLVM calls helpers that we lack."""
        return "+f16c" in self.features or self.triple.startswith(("aarch64", "arm64"))

    def machine(self) -> Any:
        """Return a new LLVM target machine."""
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        return llvm.Target.from_triple(self.triple).create_target_machine(
            cpu=self.cpu, features=",".join(sorted(self.features)), opt=2, jit=True
        )


@cache
def host() -> Target:
    """Return this machine's processor."""
    try:
        features = llvm.get_host_cpu_features().flatten().split(",")
    except RuntimeError:  # some systems do not tell, and the processor's name then decides
        features = []
    return Target(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), frozenset(filter(None, features))
    )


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


def compile_function(source: str, name: str, target: Target) -> int:
    """Compile LLVM IR, and return the address of its function `name`."""
    with _compiling:
        machine = target.machine()
        engine = llvm.create_mcjit_compiler(optimized(source, machine), machine)
        engine.finalize_object()
        _engines.append(engine)
        return int(engine.get_function_address(name))
