"""Muon on GPT-2's hidden matrices: beside its products alone on the CPU, and torch's on a GPU."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module

import numpy as np
from numpy.typing import NDArray

import dualopt
from benchmarks import on_gpu
from benchmarks.tables import Row, Table
from benchmarks.timing import Action, medians, once
from benchmarks.workloads import LEARNING_RATE, SIZES, Shape

FORMS = {"plain": {}, "Gram": {"gram": True}}
GPU_FORMS = FORMS | {"plain, 8-bit state": {"optim_bits": 8}, "NorMuon": {"normuon": True}}
STEPS = 5

Arrays = Sequence[NDArray[np.float32]]


def hidden(sizes: Sequence[str]) -> list[Shape]:
    """Return GPT-2's matrices but for its embeddings, or the tiny ones if it is not asked for."""
    shapes = SIZES["gpt2"][2:] if "gpt2" in sizes else SIZES["tiny"]
    return [shape for shape in shapes if len(shape) == 2]


def draw(shapes: Sequence[Shape], seed: int) -> Arrays:
    """Return weights or gradients."""
    rng = np.random.default_rng(seed)
    return [0.1 * (rng.random(shape, np.float32) - 0.5) for shape in shapes]


def ours(start: Arrays, gradients: Arrays, forms: Mapping[str, dict]) -> dict[str, Action]:
    """Return a step of each form, on the current device. They share the weights."""
    weights = [dualopt.Parameter(dualopt.to_tensor(array)) for array in start]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = dualopt.to_tensor(gradient)
    return {
        form: dualopt.optimizer.Muon(LEARNING_RATE, parameters=weights, **options).step
        for form, options in forms.items()
    }


def torchs(start: Arrays, gradients: Arrays, device: str) -> Action:
    """Return a step of `torch.optim.Muon`, whose weights are the transposes of ours."""
    torch = import_module("torch")
    weights = [torch.nn.Parameter(torch.tensor(a.T.copy(), device=device)) for a in start]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = torch.tensor(gradient.T.copy(), device=device)
    return torch.optim.Muon(weights, LEARNING_RATE).step


def products(matrices: Arrays) -> Action:
    """Return the plain iteration's three products for each matrix and step, into kept buffers."""
    wide = [np.ascontiguousarray(x.T if len(x) > len(x.T) else x) for x in matrices]
    # A second operand of its own keeps NumPy from calling syrk.
    buffers = {x.shape: (x.copy(), np.empty_like(x), x @ x.T, x @ x.T, x @ x.T) for x in wide}

    def multiply() -> None:
        for x in wide:
            twin, result, gram, other, square = buffers[x.shape]
            for _ in range(STEPS):
                np.matmul(x, twin.T, out=gram)
                np.matmul(gram, other, out=square)
                np.matmul(square, x, out=result)

    return multiply


def rows(times: Mapping[str, float], peer: str) -> Iterator[Row]:
    """Yield each of our forms' milliseconds, the peer's, and their ratio."""
    for form, ms in times.items():
        if form != peer:
            theirs = (f"{times[peer]:.4g}", f"{times[peer] / ms:.2f}×") if peer in times else ()
            yield [form, f"{ms:.4g}", *(theirs or ("absent", ""))]


def cpu_table(rounds: int, shapes: Sequence[Shape]) -> Table:
    """A step takes seconds, so a turn is one step."""
    start, gradients = draw(shapes, 0), draw(shapes, 1)
    steps = ours(start, gradients, FORMS)
    for step in steps.values():
        step()  # untimed: it compiles
    steps["NumPy"] = products(gradients)
    turns = [{name: once(step) for name, step in steps.items()} for _ in range(rounds)]
    times = {name: statistics.median(turn[name] for turn in turns) for name in steps}
    header = "form | dualopt's step | NumPy's products | ratio"
    return Table(f"Muon on {len(shapes)} matrices", header, rows(times, "NumPy"))


def gpu_table(rounds: int, shapes: Sequence[Shape]) -> Table:
    """Time steps in a row by CUDA events."""
    dualopt.set_device("gpu")
    start, gradients = draw(shapes, 0), draw(shapes, 1)
    steps = ours(start, gradients, GPU_FORMS)
    if on_gpu.has_torch() and hasattr(import_module("torch").optim, "Muon"):
        steps["torch"] = torchs(start, gradients, "cuda")
    entries = {name: (lambda: None, step) for name, step in steps.items()}
    times = medians(entries, rounds, on_gpu.event_seconds)
    header = "form | dualopt ms | torch.optim.Muon ms | vs torch"
    return Table(f"Muon on {len(shapes)} matrices", header, rows(times, "torch"))
