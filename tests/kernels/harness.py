"""Runs traced stores through the `Device` interface, on arrays fenced by guard bytes."""

from dataclasses import replace
from functools import partial

import numpy as np

from dualopt.kernels.codecs.plain import Plain
from dualopt.kernels.cpu.device import CpuDevice
from dualopt.kernels.cpu.line_launcher import line_launcher
from dualopt.kernels.cpu.runner import CpuRunner
from dualopt.kernels.cpu.target import host
from dualopt.kernels.ir.access import load, store
from dualopt.kernels.ir.nodes import ROW_SIZE, Level, Slot
from dualopt.kernels.launch import Live
from dualopt.kernels.reference import ReferenceRunner, run_lines
from dualopt.kernels.staging import stage
from tests.bits import assert_same_bits

GUARD = np.full(72, 0xA5, np.uint8)  # wider than a vector, and it leaves the array off its line
EDGE_SIZES = [0, 1, 3, 4, 5, 15, 16, 17, 255, 256, 257, 511, 512, 513]


class ReferenceDevice(CpuDevice):
    """The host's memory, with kernels rendered in NumPy."""

    def runner(self, launches):
        return ReferenceRunner(launches)

    def line_launcher(self, kernel, lines, width):
        return lambda *words: partial(run_lines, kernel, lines, *words)


class TargetDevice(CpuDevice):
    """The host's memory, with kernels compiled for a lesser processor."""

    def __init__(self, target):
        self.target = target

    def runner(self, launches):
        return CpuRunner(launches, self.target)

    def line_launcher(self, kernel, lines, width):
        return line_launcher(kernel, lines, width, self.target)


def host_targets():
    """The host, then the host with more and more of its x86 features taken away."""
    targets = [host()]
    if "+sse2" in host().features:
        sse = {"+64bit", "+sse", "+sse2"}
        for wanted in (sse | {"+avx", "+avx2", "+f16c", "+fma"}, sse | {"+avx"}, sse):
            targets.append(replace(host(), cpu="x86-64", features=host().features & wanted))
    return {f"{t.lanes}-lanes{'' if t.converts_halves else '-no-f16c'}": t for t in targets[::-1]}


REFERENCE = ReferenceDevice()
DEVICES = {name: TargetDevice(target) for name, target in host_targets().items()}


def run(device, stores, sizes, rows, when=None, row_size=None):
    """Run stores once over rows of `{slot name: array or word}`, and return the arrays after."""
    fenced = [
        {
            name: device.upload(np.concatenate([GUARD, item.view(np.uint8), GUARD]))
            for name, item in row.items()
            if isinstance(item, np.ndarray)
        }
        for row in rows
    ]
    live, columns = [], {}
    for name in rows[0]:
        columns[name] = Live(range(len(live), len(live) + len(rows)))
        for row, arrays in zip(rows, fenced, strict=True):
            live.append(device.address(arrays[name]) + GUARD.size if name in arrays else row[name])
    if row_size is not None:
        columns[ROW_SIZE.name] = row_size
    pipeline = stage("test", stores, when, by_rows=row_size is not None)
    launches = pipeline.bind(device, np.array(sizes, np.int64), columns)
    device.runner(launches).run(live)
    return [
        {name: _unfenced(device.download(raw), row[name].dtype) for name, raw in arrays.items()}
        for row, arrays in zip(rows, fenced, strict=True)
    ]


def _unfenced(raw, dtype):
    assert raw[: GUARD.size].tobytes() == raw[-GUARD.size :].tobytes() == GUARD.tobytes()
    return raw[GUARD.size : -GUARD.size].view(dtype)


def run_against_reference(device, stores, sizes, rows, when=None, row_size=None):
    """Like `run`, and require the bits that the NumPy rendering gives."""
    results = run(device, stores, sizes, rows, when, row_size)
    assert_same_bits(results, run(REFERENCE, stores, sizes, rows, when, row_size))
    return results


def evaluate(device, formulas, *inputs):
    """Return the arrays of the values that `formulas(*inputs)` lists, held to the reference."""
    row = {f"in {k}": array for k, array in enumerate(inputs)}
    values = formulas(*(Plain(name, array.dtype).read() for name, array in row.items()))
    outputs = {f"out {k}": value for k, value in enumerate(values)}
    row |= {name: np.zeros(inputs[0].size, value.dtype) for name, value in outputs.items()}
    stores = [store(item(name, v.dtype), v) for name, v in outputs.items()]
    (result,) = run_against_reference(device, stores, [inputs[0].size], [row])
    return [result[name] for name in outputs]


def item(name, dtype, level=Level.ELEMENT, offset=0):
    return load(Slot(name, np.dtype(dtype)), level, offset)


def awkward(dtype):
    """The values of a type at which implementations tend to part ways, and some others."""
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind == "b":
        return np.array([False, True])
    noise = rng.integers(0, 256, 16 * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    if np.dtype(dtype).kind == "f":
        info = np.finfo(dtype)
        edges = [0, 1, 0.1, 2.5, 255.5, 2**31, 2**63, 2**64, np.inf, np.nan]
        edges += [info.max, info.eps, info.smallest_normal, info.smallest_subnormal]
        return np.concatenate([np.array(edges, dtype), -np.array(edges, dtype), noise])
    info = np.iinfo(dtype)
    return np.concatenate([np.array([0, 1, 7, info.max, info.min, info.min + 1], dtype), noise])


def all_pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))
