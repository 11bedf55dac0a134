"""Casts, residuals and bias sums join line kernels, and eager mode's bits stay."""

import numpy as np
import pytest

import dualopt
from dualopt import amp, nn, static
from dualopt.nn import functional as F
from tests.bits import assert_same_bits


class Block(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.before, self.after = nn.LayerNorm(width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 24), nn.Linear(24, width)
        self.offset = dualopt.Parameter(dualopt.randn([width]))

    def forward(self, x, label):
        with amp.auto_cast(dtype="bfloat16"):
            x = x + self.down(F.gelu(self.up(self.before(x)), approximate=True))
            return F.cross_entropy(self.up(self.after(x))[..., : x.shape[-1]] + self.offset, label)


@pytest.mark.parametrize("shape", [(2, 5, 16), (3, 350, 9)], ids=str)
def test_a_residual_block_is_fused_and_keeps_eager_bits(shape):
    rng, block = np.random.default_rng(0), Block(shape[-1])
    feed = {"x": rng.normal(size=shape).astype("float32"), "y": rng.integers(9, size=shape[:2])}
    with static.program_guard(main := static.Program()):
        loss = block(static.data("x", shape), static.data("y", shape[:2], "int64"))
        fetches = [loss, *map(dict(static.append_backward(loss)).get, block.parameters())]
    got = static.Executor().run(main, feed, fetches)
    loss = block(*map(dualopt.to_tensor, feed.values()))
    loss.backward()
    assert_same_bits(got, [loss.numpy(), *(p.grad.numpy() for p in block.parameters())])

    steps = static.Executor().optimized(main, feed, fetches)._instructions
    kernels = [
        {link.op.name for link in s.attrs["chain"].links} for s in steps if "chain" in s.attrs
    ]
    for together in (
        {"cast", "add", "layer_normalization"},
        {"cast", "layer_norm_grad", "sum_to"},
        {"gelu_tanh_grad", "sum_to"},
        {"add", "cross_entropy"},
        {"cross_entropy_grad", "sum_to"},
    ):
        assert any(together <= names for names in kernels), (together, kernels)
