"""Weighted sums of arrays, in a fixed order and in one launch for each dtype."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

from dualopt.kernels.codecs.plain import Plain
from dualopt.kernels.device import Device, HostArray
from dualopt.kernels.dtypes import FLOAT64, FLOATS, INT64, DType, compute_dtype
from dualopt.kernels.ir.access import word
from dualopt.kernels.ir.nodes import Kernel, Slot
from dualopt.kernels.ir.trace import typed, where
from dualopt.kernels.launch import Array, Launch, Live, Runner


def _slot_names(count: int) -> list[str]:
    return ["out", *(f"{kind} {k}" for kind in ("term", "weight") for k in range(count))]


@cache
def _kernel(dtype: DType, count: int) -> Kernel:
    total = typed(-0.0, compute_dtype(dtype))  # adding to it changes no number, not even -0.0
    for k in range(count):
        weight, term = word(Slot(f"weight {k}", INT64)), Plain(f"term {k}", dtype).read()
        if dtype in FLOATS:
            term = weight.view(FLOAT64) * term
        total = where(weight != 0, total + term, total)
    return Kernel("sum", tuple(Plain("out", dtype).write(total)))


@lru_cache(maxsize=256)
def _runner(device: Device, forms: tuple[tuple[int, DType], ...], count: int) -> Runner:
    """Return the runner whose live words are a column for each slot, one after another."""
    entries: dict[DType, list[int]] = defaultdict(list)
    for at, (_, dtype) in enumerate(forms):
        entries[dtype].append(at)
    starts = {name: len(forms) * k for k, name in enumerate(_slot_names(count))}
    return device.runner(
        [
            Launch(
                _kernel(dtype, count),
                np.array([forms[at][0] for at in chosen], np.int64),
                {name: Live([start + at for at in chosen]) for name, start in starts.items()},
            )
            for dtype, chosen in entries.items()
        ]
    )


def _forms(arrays: list[Array]) -> tuple[tuple[int, DType], ...]:
    return tuple([(array.size, array.dtype) for array in arrays])


def add_up(
    device: Device, outs: list[Array], terms: Sequence[list[Array | None]], weights: HostArray
) -> None:
    """Fill `outs[i]` with the sum of `weights[k, i] * terms[k][i]`, first to last, rounded once.

    All arrays are C-contiguous. A term of weight 0 is left out, and may be None.
    """
    if not outs:
        return
    live, forms = device.starts(outs), _forms(outs)
    for given in terms:  # the kernel loads even what it leaves out, so that must exist
        arrays = [o if a is None else a for a, o in zip(given, outs, strict=True)]
        if _forms(arrays) != forms:
            raise RuntimeError(
                "the copies of a tensor differ in dtype or size, so they cannot be added or "
                "copied. Convert a model before it is replicated, and not during a step."
            )
        live += device.starts(arrays)
    live += np.ascontiguousarray(weights, FLOAT64).view(INT64).reshape(-1).tolist()
    _runner(device, forms, len(terms)).run(live)


def copy_all(device: Device, outs: list[Array], sources: list[Array]) -> None:
    """Fill C-contiguous arrays from others."""
    add_up(device, outs, [sources], np.ones((1, len(outs))))
