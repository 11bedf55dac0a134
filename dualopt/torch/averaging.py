"""Swapping the weights to evaluate with into torch's parameters, and back."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dualopt.kernels.interrupts import uninterrupted
from dualopt.optimizer.averaging import Swap, check_averages
from dualopt.torch.bridge import Bridge
from dualopt.torch.shards import local_of


@contextmanager
def swapped(bridge: Bridge) -> Iterator[None]:
    """Swap the weights in for a body, and then restore every bit."""
    swaps, parameters = [], []
    for part in bridge.parts.values():
        check_averages(part.engine)
        with part.place.on_stream(), part.place.allocating():
            swaps.append((part.place, swap := Swap(part.engine)))
        parameters += bridge.parameters_of(swap.parameters)
    kept = [local_of(parameter).detach().clone() for parameter in parameters]
    try:
        torch._C._increment_version(parameters)  # so autograd sees a change in place
        for place, swap in swaps:
            with place.on_stream():
                swap()
        yield
    finally:
        with uninterrupted():
            torch._C._increment_version(parameters)
            for parameter, values in zip(parameters, kept, strict=True):
                local_of(parameter).detach().copy_(values)
