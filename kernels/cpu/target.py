"""The processor that kernels are compiled for."""

import threading
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from dualopt.kernels.interrupts import uninterrupted
from dualopt.kernels.locks import held_over_forks

OPTIONS = {"opt": 2, "jit": True}
in_llvm = held_over_forks(threading.RLock())
"""Held for every call into LLVM, so that no child is forked in the middle of one."""


@dataclass(frozen=True, eq=False)  # caches are asked for it in every eager op, so it hashes by id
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
        """Return a new LLVM target machine. Only the host's architecture is set up here."""
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        return llvm.Target.from_triple(self.triple).create_target_machine(
            cpu=self.cpu, features=",".join(sorted(self.features)), **OPTIONS
        )


@cache
def host() -> Target:
    """Return this machine's processor."""
    with uninterrupted(), in_llvm:
        try:
            features = llvm.get_host_cpu_features().flatten().split(",")
        except RuntimeError:  # some systems do not tell, and the processor's name then decides
            features = []
        return Target(
            llvm.get_process_triple(), llvm.get_host_cpu_name(), frozenset(filter(None, features))
        )
