"""What an optimizer would launch, as a report and as source text. Neither allocates any state."""

import math
from collections.abc import Callable

from dualopt.kernels.cpu import render as llvm
from dualopt.kernels.cpu.target import host
from dualopt.kernels.cuda import render as cuda
from dualopt.kernels.ir.nodes import Kernel
from dualopt.optimizer.engine import Engine
from dualopt.optimizer.gate import GLOBAL_NORM, gate
from dualopt.optimizer.plan import by_signature
from dualopt.optimizer.rows import Row
from dualopt.optimizer.tracing import Signature, Traced

_RENDERERS: dict[str, Callable[[Kernel], str]] = {
    "llvm": lambda kernel: llvm.render(kernel, host()),
    "cuda": cuda.render,
}


def _rows(engine: Engine) -> list[Row]:
    return [engine.row(m) for p, m in engine.groups.members.items() if not p.stop_gradient]


def _kernels(traced: Traced) -> list[Kernel]:
    before = [kernel for pipeline in traced.before_gate for kernel in pipeline.kernels]
    return [*before, *filter(None, [traced.ranking]), *traced.update.kernels]


def label(signature: Signature) -> str:
    flags = {
        "masters": signature.master,
        "8-bit": signature.eight_bit,
        "stochastic rounding": signature.stochastic,
        f"percentile {signature.percentile}": signature.percentile < 100,
        "maximize": signature.maximize,
    }
    parts = [signature.dtype.name, *(flag for flag, is_set in flags.items() if is_set)]
    parts += [kind.__name__ for kind in (signature.clip, signature.decay) if kind is not None]
    parts += [
        name if value is True else f"{name}={value}"
        for name, value in signature.choices
        if value is not False and value is not None
    ]
    return ", ".join(parts)


def kernels(engine: Engine) -> dict[str, Kernel]:
    """Return each distinct kernel of a step, under a name for people."""
    rows = _rows(engine)
    found: dict[Kernel, str] = {}
    for signature in by_signature(rows):
        for kernel in _kernels(engine.traced(signature)):
            found.setdefault(kernel, f"{kernel.name} [{label(signature)}]")
    if any(row.clip_scope is not None for row in rows):
        found[GLOBAL_NORM] = GLOBAL_NORM.name
    if engine.scaled or engine.definition.window > 1:
        found[gate(engine.definition.window, scaled=engine.scaled)] = "gate"
    return {name: kernel for kernel, name in found.items()}


def kernel_sources(engine: Engine, target: str) -> dict[str, str]:
    """Return the text of each kernel of a step."""
    if target not in _RENDERERS:
        raise ValueError(f"target must be one of {list(_RENDERERS)}, got {target!r}")
    return {name: _RENDERERS[target](kernel) for name, kernel in kernels(engine).items()}


def _is_pass(kernel: Kernel) -> bool:
    return kernel.over_blocks and kernel.name not in ("fold", "percentile")


def _bytes(count: float) -> str:
    power = min(int(math.log10(max(count, 1))) // 3, 3)
    return f"{count / 1000**power:.4g} {('B', 'kB', 'MB', 'GB')[power]}"


def _traffic(kernel: Kernel) -> tuple[int, int]:
    """Return the bytes that a pass reads for each element, and those that it writes."""
    return sum(n.dtype.itemsize for n in kernel.reads), sum(n.dtype.itemsize for n in kernel.writes)


def bytes_moved(engine: Engine) -> int:
    """Return how many bytes a step's passes over the elements read and write."""
    return _moved(engine, _rows(engine))


def _moved(engine: Engine, rows: list[Row]) -> int:
    return sum(
        sum(_traffic(kernel)) * row.share.tensor._data.size
        for row in rows
        for kernel in filter(_is_pass, _kernels(engine.traced(row.signature)))
    )


def explain(engine: Engine) -> str:
    """Return a report of a step's launches, the bytes that they move, and the state's size."""
    rows = _rows(engine)
    lines, state = [], 0
    for signature, chosen in by_signature(rows).items():
        traced = engine.traced(signature)
        shapes = [rows[at].share.tensor._shape for at in chosen]
        values = sum(map(math.prod, shapes))
        lines.append(f"  {label(signature)}: {len(chosen):,} tensors, {values:,} values")
        for kernel in filter(_is_pass, _kernels(traced)):
            read, written = _traffic(kernel)
            lines.append(
                f"    launch {kernel.name}: {read + written} bytes per element "
                f"({read} read, {written} written)"
            )
        small = sum(not _is_pass(kernel) for kernel in _kernels(traced))
        lines.append(f"    small launches, on a few numbers for each tensor or block: {small}")
        for name, field in traced.fields.items():
            size = sum(math.prod(field.shape(shape)) for shape in shapes) * field.dtype.itemsize
            state += size
            lines.append(f"    state {name}: {field.dtype.name}, {_bytes(size)}")
    values = sum(row.share.tensor.size for row in rows)
    heading = f"{engine.definition.name}: {len(rows):,} tensors, {values:,} values"
    total = f"  a step moves {_bytes(_moved(engine, rows))}; the state takes {_bytes(state)}"
    return "\n".join([heading, *lines, f"{total} ({state / max(values, 1):.2f} bytes per value)"])
