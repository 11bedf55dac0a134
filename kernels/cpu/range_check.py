"""Checking indices within a native call, which a bad one stops."""

from collections.abc import Callable
from functools import cache

import numpy as np

from dualopt.kernels.calls import NOTHING, Call, in_turn
from dualopt.kernels.copies import dense
from dualopt.kernels.cpu.compiler import Code, compile_function
from dualopt.kernels.cpu.native import CHECK, Check, Stage, staged
from dualopt.kernels.cpu.target import host
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import INT64
from dualopt.kernels.launch import Array

_SOURCE = """
; the bad index, the indices, low, high, the ignored index, whether there is one
%Entry = type { i64, ptr, i64, i64, i64, i64 }

define i1 @check(ptr %words, i64 %first, i64 %end) nounwind {
start:
  %entry = load %Entry, ptr %words
  %indices = extractvalue %Entry %entry, 1
  %low = extractvalue %Entry %entry, 2
  %high = extractvalue %Entry %entry, 3
  %ignored = extractvalue %Entry %entry, 4
  %skips.word = extractvalue %Entry %entry, 5
  %skips = icmp ne i64 %skips.word, 0
  br label %look
look:
  %position = phi i64 [ %first, %start ], [ %next, %fine ]
  %at = getelementptr i64, ptr %indices, i64 %position
  %index = load i64, ptr %at, align 1
  %above = icmp sge i64 %index, %low
  %below = icmp slt i64 %index, %high
  %inside = and i1 %above, %below
  %matches = icmp eq i64 %index, %ignored
  %skipped = and i1 %skips, %matches
  %good = or i1 %inside, %skipped
  br i1 %good, label %fine, label %bad
fine:
  %next = add i64 %position, 1
  %more = icmp slt i64 %next, %end
  br i1 %more, label %look, label %passed
passed:
  ret i1 false
bad:
  store i64 %index, ptr %words
  ret i1 true
}
"""
_WORDS = range(-(2**63), 2**63)


@cache
def _code() -> Code:
    return compile_function(_SOURCE, "check", host())


def bind_range_check(
    device: Device,
    indices: Array,
    allowed: range,
    ignored: int | None,
    error: Callable[[int], Exception],
    blame: Callable[[Exception], None],
) -> Call:
    """Return the call that `Device.range_check` describes, for a plan."""
    if not indices.size:
        return NOTHING
    indices, gather = dense(device, indices, INT64)
    skips = ignored is not None and int(ignored) in _WORDS
    bounds = allowed.start, min(allowed.stop, _WORDS[-1])
    entry = np.array([0, device.address(indices), *bounds, ignored if skips else 0, skips], INT64)
    check = Check(lambda: error(int(entry[0])), blame)
    stage = Stage(_code(), entry.ctypes.data, indices.size, CHECK, check=check)
    return in_turn(gather, staged([stage], (entry, indices)))
