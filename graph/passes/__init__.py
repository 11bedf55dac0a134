"""Passes: small functions from one routine to the next. None changes a bit of any result."""

from collections.abc import Mapping, Sequence

from dualopt.eager.shapes import Shape
from dualopt.eager.tensor import Tensor
from dualopt.graph.passes.fold import fold_constants
from dualopt.graph.passes.fuse import fuse_chains
from dualopt.graph.passes.merge import merge_repeats
from dualopt.graph.passes.prune import prune
from dualopt.graph.passes.rejoin import rejoin_sections
from dualopt.graph.passes.routine import Routine
from dualopt.graph.passes.specialize import specialize
from dualopt.graph.program import Program
from dualopt.kernels.device import Device

# Pruning comes again, for what was kept for its sizes alone, and before fusion counts readers.
PASSES = (rejoin_sections, prune, merge_repeats, fold_constants, fuse_chains)


def optimize(
    program: Program,
    device: Device,
    shapes: Mapping[str, Shape],
    fetches: Sequence[Tensor],
    known: Mapping[Tensor, Tensor],
) -> Routine:
    """Return what a run of `program` comes to, for feeds of these shapes.

    Args:
        known: The tensors that stand for variables which are neither fed nor computed.
    """
    whole = Routine(device, program._feeds, program._instructions, fetches)
    routine = specialize(prune(whole), shapes, known, program._backward.written.keys())
    for transform in PASSES:
        routine = transform(routine)
    return routine
