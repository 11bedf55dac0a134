"""What `recompute` saves in memory and costs in time, in a step of a stack of encoder layers."""

import time
from collections.abc import Iterator
from statistics import median

import dualopt
from benchmarks.memory import in_new_process, reset_peak, resident
from benchmarks.tables import Row, Table
from dualopt import nn
from dualopt.autograd import recompute

LAYERS, BATCH, TOKENS, WIDTH = 12, 8, 256, 128


def _measure(captured: bool, recomputes: bool, rounds: int) -> tuple[int, float]:
    layers = nn.LayerList([nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH) for _ in range(LAYERS)])
    optimizer = dualopt.optimizer.AdamW(parameters=layers.parameters())

    def step(x: dualopt.Tensor) -> None:
        for layer in layers:
            x = recompute(layer, x) if recomputes else layer(x)
        x.square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    run = dualopt.jit.to_static(step) if captured else step
    run(dualopt.randn([2, 8, WIDTH]))  # loads the compiler, and makes the optimizer's state
    x, seconds = dualopt.randn([BATCH, TOKENS, WIDTH]), []
    reset_peak()
    before = resident("VmRSS")
    for _ in range(1 + rounds):
        began = time.perf_counter()
        run(x)
        seconds.append(time.perf_counter() - began)
    return resident("VmHWM") - before, median(seconds[1:])


def _rows(rounds: int) -> Iterator[Row]:
    for name, captured in (("eager", False), ("to_static", True)):
        found = [in_new_process(_measure, captured, on, rounds) for on in (False, True)]
        memory, times = zip(*found, strict=True)
        yield [name, *(f"{n / 1e6:.0f}" for n in memory), *(f"{t * 1e3:.0f}" for t in times)]


def table(rounds: int) -> Table:
    """Measure the peak growth of the process, and the median step, each in a process of its own."""
    title = f"A step of {LAYERS} encoder layers of width {WIDTH}, on {BATCH} x {TOKENS} tokens"
    header = "mode | MB, plain | MB, recomputed | ms, plain | ms, recomputed"
    return Table(title, header, _rows(rounds))
