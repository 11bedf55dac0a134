"""What an optimizer would launch, as a report and as source text. Neither allocates any state."""

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import compress

from dualopt.kernels.cpu import render as llvm
from dualopt.kernels.cpu.target import host
from dualopt.kernels.cuda import render as cuda
from dualopt.kernels.ir.nodes import Kernel, Level, Nibbles, Node
from dualopt.kernels.listed_rows import IDS
from dualopt.kernels.pipeline import Pass
from dualopt.optimizer.step import percentile
from dualopt.optimizer.step.engine import Engine
from dualopt.optimizer.step.gate import GLOBAL_NORM, gate
from dualopt.optimizer.step.signature import NO_CLIP, Signature, Target
from dualopt.optimizer.step.tracing import START, Traced

_RENDERERS: dict[str, Callable[[Kernel], str]] = {
    "llvm": lambda kernel: llvm.render(kernel, host()),
    "cuda": cuda.render,
}


def _targets(engine: Engine) -> list[Target]:
    return [
        engine.as_last_stepped(m) for p, m in engine.groups.members.items() if not p.stop_gradient
    ]


def _passes(traced: Traced) -> list[Pass]:
    before = [step for pipeline in traced.before_gate for step in pipeline.passes]
    ranking = [] if traced.ranking is None else [Pass(traced.ranking, percentile.KEPT)]
    after = [step for pipeline in (*traced.terms, traced.update) for step in pipeline.passes]
    return [*before, *ranking, *after]


def _kernels(traced: Traced) -> list[Kernel]:
    return [step.kernel for step in _passes(traced)]


def _over_elements(traced: Traced) -> list[Kernel]:
    whole = (own.kernel for own in _passes(traced) if own.size is None)
    return [kernel for kernel in whole if kernel.over_blocks and kernel.name != START]


def _by_signature(targets: list[Target]) -> dict[Signature, list[Target]]:
    alike = defaultdict(list)
    for target in targets:
        alike[target.signature].append(target)
    return alike


def kernels(engine: Engine) -> dict[str, Kernel]:
    """Return each distinct kernel of a step, under a name for people."""
    targets = _targets(engine)
    found: dict[Kernel, str] = {}
    for signature in _by_signature(targets):
        for kernel in _kernels(engine.traced(signature)):
            name = f"{kernel.name} [{signature}]"
            taken = sum(other.startswith(name) for other in found.values())
            found.setdefault(kernel, f"{name} {taken + 1}" if taken else name)
    if any(target.global_clip != NO_CLIP for target in targets):
        found[GLOBAL_NORM] = GLOBAL_NORM.name
    if engine.scaled or engine.definition.accumulate_steps > 1:
        found[gate(engine.definition.accumulate_steps, scaled=engine.scaled)] = "gate"
    return {name: kernel for kernel, name in found.items()}


def kernel_sources(engine: Engine, target: str) -> dict[str, str]:
    """Return the text of each kernel of a step."""
    if target not in _RENDERERS:
        raise ValueError(f"target must be one of {list(_RENDERERS)}, got {target!r}")
    return {name: _RENDERERS[target](kernel) for name, kernel in kernels(engine).items()}


def _bytes(count: float) -> str:
    power = min(int(math.log10(max(count, 1))) // 3, 3)
    return f"{count / 1000**power:.4g} {('B', 'kB', 'MB', 'GB')[power]}"


def _traffic(kernel: Kernel) -> tuple[float, float]:
    """Return the bytes that a pass reads for each element, and those that it writes."""

    def streamed(loads: tuple[Node, ...]) -> float:  # a column's item stays in the cache
        own = (n for n in loads if n.args[0].level is Level.TENSOR or IDS in kernel.slots)
        return sum(0.5 if isinstance(n.attr, Nibbles) else n.dtype.itemsize for n in own)

    return streamed(kernel.reads), streamed(kernel.writes)


def bytes_moved(engine: Engine) -> int:
    """Return how many bytes a step's passes over the elements read and write."""
    return _moved(engine, _targets(engine))


def _walked(target: Target) -> int:
    """Return how many elements a pass visits, at most."""
    size: int = target.shard.tensor._data.size
    if target.sparsity is None or not target.signature.sparse:
        return size
    return min(target.sparsity.capacity * target.sparsity.width, size)


def _moved(engine: Engine, targets: list[Target]) -> int:
    moved = sum(
        sum(_traffic(kernel)) * _walked(target)
        for target in targets
        for kernel in _over_elements(engine.traced(target.signature))
    )
    return round(moved)


def explain(engine: Engine) -> str:
    """Return a report of a step's launches, the bytes that they move, and the state's size."""
    targets = _targets(engine)
    lines, state, offloaded = [], 0, 0
    for signature, chosen in _by_signature(targets).items():
        traced = engine.traced(signature)
        shapes = [target.shard.tensor._shape for target in chosen]
        values = sum(map(math.prod, shapes))
        lines.append(f"  {signature}: {len(chosen):,} tensors, {values:,} values")
        for kernel in _over_elements(traced):
            read, written = _traffic(kernel)
            lines.append(
                f"    launch {kernel.name}: {read + written:g} bytes per element "
                f"({read:g} read, {written:g} written)"
            )
        for pipeline in (*traced.terms, traced.update):
            lines += [f"    matrix function {step.function.name}" for step in pipeline.applies]
        small = len(_passes(traced)) - len(_over_elements(traced))
        lines.append(f"    small launches, on a few numbers for each tensor or block: {small}")
        for name, quantity in traced.layout.quantities.items():
            for end, spec in quantity.arrays.items():
                sizes = [math.prod(spec.shape(shape)) * spec.dtype.itemsize for shape in shapes]
                away = sum(compress(sizes, (quantity.is_offloaded(end, s) for s in shapes)))
                state, offloaded = state + sum(sizes), offloaded + away
                where = f", of which {_bytes(away)} in host memory" if away else ""
                size = _bytes(sum(sizes))
                lines.append(f"    state {name}{end}: {spec.dtype.name}, {size}{where}")
    if offloaded:
        lines.append(
            f"  offload: {_bytes(offloaded)} of state in pinned host memory, "
            f"{_bytes(state - offloaded)} on the device"
        )
    values = sum(target.shard.tensor.size for target in targets)
    heading = f"{engine.definition.name}: {len(targets):,} tensors, {values:,} values"
    total = f"  a step moves {_bytes(_moved(engine, targets))}; the state takes {_bytes(state)}"
    return "\n".join([heading, *lines, f"{total} ({state / max(values, 1):.2f} bytes per value)"])
