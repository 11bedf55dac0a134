"""The Euclidean norm of several tensors together, added up in the order that a step uses."""

from functools import cache, lru_cache, partial

import numpy as np

from dualopt.eager.dispatch import apply
from dualopt.eager.op import Inferred, Op
from dualopt.eager.shapes import Spec
from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import Call, holding, in_turn
from dualopt.kernels.codecs.plain import PerTensor, Plain
from dualopt.kernels.copies import bind_copy
from dualopt.kernels.device import Device, binder
from dualopt.kernels.dtypes import FLOAT64, FLOATS, DType
from dualopt.kernels.ir.nodes import Kernel, Slot
from dualopt.kernels.ir.reductions import Squares, serial_sum
from dualopt.kernels.launch import Array, Column, Launch, Live, Runner
from dualopt.kernels.pipeline import Pipeline
from dualopt.kernels.staging import stage

_SUMS = Squares._fields


@cache
def _measure(dtype: DType) -> Pipeline:
    sums = zip(_SUMS, Squares.of(Plain("x", dtype).read()), strict=True)
    return stage("squares", [s for name, x in sums for s in PerTensor(name, FLOAT64).write(x)])


@cache
def _root() -> Kernel:
    totals = Squares(*(serial_sum(Slot(name, FLOAT64)) for name in _SUMS))
    return Kernel("norm", tuple(PerTensor("norm", FLOAT64).write(totals.root())))


def _new_runner(device: Device, forms: tuple[tuple[DType, int], ...]) -> Runner:
    """Return the launches, whose live words are the tensors' addresses and then the result's."""
    count, sizes = len(forms), np.array([size for _, size in forms], np.int64)
    sums = device.zeros((len(_SUMS), count), FLOAT64)
    starts = {name: device.address(sums) + 8 * count * row for row, name in enumerate(_SUMS)}
    launches: list[Launch] = []
    for dtype in dict.fromkeys(dtype for dtype, _ in forms):
        chosen = np.flatnonzero([own == dtype for own, _ in forms])
        columns: dict[str, Column] = {name: at + 8 * chosen for name, at in starts.items()}
        steps = _measure(dtype).bind(device, sizes[chosen], {"x": Live(chosen), **columns})
        launches += [step for step in steps if isinstance(step, Launch)]
    last = Launch(_root(), np.array([count]), {**starts, "norm": Live([count])}, [sums])
    return device.runner([*launches, last])


_shared_runner = lru_cache(maxsize=512)(_new_runner)


def _infer(*tensors: Spec) -> Inferred:
    if others := [x.dtype.name for x in tensors if x.dtype not in FLOATS]:
        raise TypeError(f"a norm is taken of floats, got {others[0]}")
    return (), FLOAT64


def _bind(device: Device, out: Array, *given: Array) -> Call:
    arrays, copies = list(given), list[Call]()
    for at, address in enumerate(device.addresses(arrays)):
        if not address and given[at].size:
            arrays[at] = device.scratch(given[at].shape, given[at].dtype)
            copies.append(bind_copy(device, arrays[at], given[at]))
    forms, live = tuple((x.dtype, x.size) for x in arrays), device.starts([*arrays, out])
    if binder.get() is None:
        launch: Call = partial(_shared_runner(device, forms).run, live)
        return in_turn(*copies, holding(launch, [arrays, out]))
    runner = _new_runner(device, forms)
    runner.prepare(live)
    return in_turn(*copies, holding(runner.launch, [runner, arrays, out]))


GLOBAL_NORM = Op("global_norm", _infer, bind=_bind)


def global_norm(*tensors: Tensor) -> Tensor:
    """Return the norm of all the tensors' elements in float64. It has no gradient."""
    return apply(GLOBAL_NORM, *tensors)
