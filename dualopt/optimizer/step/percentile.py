"""Percentile clipping: the kernel that keeps a parameter's last gradient norms, with their ranks.

The last 100 norms are the kernel's elements. Keeping each one's rank up to date takes one sweep,
where sorting would take many.
"""

import math

from dualopt.kernels.dtypes import FLOAT64, INT64
from dualopt.kernels.ir.access import index, load, store
from dualopt.kernels.ir.nodes import Kernel, Level, Slot
from dualopt.kernels.ir.reductions import fold
from dualopt.kernels.ir.trace import Value, isfinite, minimum, where
from dualopt.optimizer.step.slots import PERCENTILE_LIMIT

KEPT = 100


def ranking(norm: Value, percent: int, count: Value, slots: tuple[str, str], when: Value) -> Kernel:
    """Return the kernel that keeps `norm` as number `count`, and stores the percentile."""
    kept, ranks = (load(Slot(name, FLOAT64), Level.ELEMENT) for name in slots)
    norm = where(isfinite(norm), norm, math.inf)
    newest = index() == count % KEPT
    stays = (index() < count) & ~newest
    leaving = where(count < KEPT, math.inf, fold("sum", where(newest, ranks, 0)))
    own_rank = fold("sum", where(stays & (kept <= norm), 1.0, 0.0))
    new_ranks = where(newest, own_rank, where(stays, ranks - (ranks > leaving) + (kept > norm), -1))
    new_kept = where(newest, norm, kept)
    wanted = (percent * minimum(count + 1, KEPT).astype(INT64)) // 100
    limit = fold("sum", where(new_ranks == wanted, new_kept, 0))
    stores = (
        store(kept, new_kept),
        store(ranks, new_ranks),
        store(load(PERCENTILE_LIMIT, Level.BLOCK), limit),
    )
    return Kernel("percentile", stores, when.node)


def factor(norm: Value) -> Value:
    """Return what scales a gradient of this norm down to the percentile."""
    limit = load(PERCENTILE_LIMIT, Level.TENSOR)
    return where(isfinite(norm), where(norm > limit, limit / norm, 1.0), math.nan)
