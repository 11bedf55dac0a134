"""How many bytes the kernels of GPT-2's training step move, counted from its plan."""

import sys
from pathlib import Path
from unittest import mock

import pytest

from dualopt import amp, nn, optimizer, static
from dualopt.graph.passes import optimize
from dualopt.kernels.dtypes import BFLOAT16
from dualopt.kernels.places import device_at

BATCH, LENGTH, VOCABULARY, WIDTH, HEADS, LAYERS = 8, 1024, 50304, 768, 12, 12
PRODUCTS = ("matmul", "affine")
UPDATE_BYTES = 28  # AdamW reads a gradient, and reads and writes a weight and two moments


@pytest.fixture
def gpt2(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.setitem(sys.modules, "huggingface_hub", mock.Mock())
    yield __import__("gpt2")
    del sys.modules["gpt2"]


def traffic(gpt2, layers):
    """Return the bytes that all but products and attention read and write. Nothing is run."""
    net = gpt2.GPT2(gpt2.Config(VOCABULARY, LENGTH, WIDTH, HEADS, layers, 0.0, 0.0, 0.0, 1e-5))
    shapes = dict.fromkeys("xy", (BATCH, LENGTH))
    with static.program_guard(main := static.Program()):
        x, y = (static.data(name, shape, "int64") for name, shape in shapes.items())
        with amp.auto_cast(dtype="bfloat16"):
            loss = nn.functional.cross_entropy(net(x), y)
        optimizer.AdamW(1e-4, parameters=net.parameters()).minimize(loss)
    routine = optimize(main, device_at("cpu"), shapes, [loss], {})
    moved = UPDATE_BYTES * sum(p.size for p in net.parameters())
    for step in routine.steps:
        if step.op.name in PRODUCTS or step.op.name.startswith("attention"):
            assert step.inputs[0]._dtype == step.inputs[1]._dtype == BFLOAT16, step.op.name
        elif step.results and not routine.is_view(step):
            moved += sum(t.size * t._dtype.itemsize for t in {*step.inputs, *step.results})
    return moved


@pytest.mark.host_only
def test_gpt2_has_no_widened_product_and_its_other_kernels_move_at_most_25_gb(gpt2):
    one, two = traffic(gpt2, 1), traffic(gpt2, 2)  # the layers are alike, and 12 need much memory
    gigabytes = (one + (LAYERS - 1) * (two - one)) / 1e9
    assert gigabytes <= 25
