"""Layers leave eager mode's bits in programs with free sizes, under `auto_cast`, and once saved."""

import numpy as np
import pytest

import dualopt
from dualopt import amp, nn, static
from dualopt.nn import functional as F
from tests.bits import assert_same_bits

RNG = np.random.default_rng(0)
INPUTS = [RNG.normal(size=shape).astype("float32") for shape in [(3, 5, 4), (2, 7, 4)]]


def lengths(x):
    return (x[:, :, 0] > 0).astype("int32").sum(1)


def with_lengths(layer, x):
    outputs, states = layer(x, sequence_length=lengths(x))
    return outputs + states[-1].sum()


def with_states(layer, x):
    return layer(x, x[:1, :, :3])[0]


def alone(function):
    return nn.Identity, lambda layer, x: function(x)


def loss(layer):
    return layer, lambda layer, x: layer(F.sigmoid(x), x.abs() / 4)


def plain(make):
    return make, lambda layer, x: layer(x)


CASES = {
    "lstm": (lambda: nn.LSTM(4, 3, 2, "bidirect", dropout=0.5), with_lengths),
    "gru": (lambda: nn.GRU(4, 3, time_major=True), with_states),
    "rnn": (lambda: nn.SimpleRNN(4, 3, activation="relu"), with_lengths),
    "cell": (lambda: nn.LSTMCell(4, 3, proj_size=2), lambda cell, x: cell(x[:, 0])[0]),
    "conv1d": plain(lambda: nn.Conv1D(4, 2, 3, 2, 1, padding_mode="reflect", data_format="NLC")),
    "group_norm": plain(lambda: nn.GroupNorm(2, 4, data_format="NLC")),
    "rms_norm": plain(lambda: nn.RMSNorm(4)),
    "normalize": alone(F.normalize),
    "pad": alone(lambda x: F.pad(F.pad(x, [1, 0, -1, 2], value=2), [2, 1], "circular", 0, "NLC")),
    "replicate": plain(lambda: nn.Pad1D(2, "replicate", data_format="NLC")),
    "bce": loss(lambda: nn.BCELoss([1.0, 2.0, 3.0, 4.0])),
    "logits": loss(lambda: nn.BCEWithLogitsLoss(pos_weight=[2.0])),
    "l1": loss(nn.L1Loss),
    "huber": loss(lambda: nn.SmoothL1Loss(delta=0.25)),
    "kl": loss(lambda: nn.KLDivLoss("batchmean")),
    "nll": alone(lambda x: F.nll_loss(x, x.argmin(1), ignore_index=1)),
}


def assert_program_is_eager(name, prefix, *, casting):
    make, call = CASES[name]
    layer, executor = make(), static.Executor()

    def forward(x):
        with amp.auto_cast(casting, dtype="bfloat16"):
            return call(layer, x)

    def with_gradients(x):
        x.stop_gradient = False
        (out := forward(x)).astype("float32").square().sum().backward()
        found = [out, x.grad, *(p.grad for p in layer.parameters())]
        layer.clear_gradients(set_to_zero=False)
        return found

    with static.program_guard(main := static.Program()):
        fetches = with_gradients(x := static.data("x", [None, None, 4]))
    static.save_inference_model(prefix, x, fetches[0], executor, program=main)
    saved, _, results = static.load_inference_model(prefix, executor)
    for array in INPUTS:
        dualopt.seed(1)
        eager = with_gradients(dualopt.to_tensor(array))
        dualopt.seed(1)
        assert_same_bits(executor.run(main, {"x": array}, fetches), eager)
    layer.eval()
    assert_same_bits(
        executor.run(saved, {"x": array}, results), [forward(dualopt.to_tensor(array))]
    )
    return eager[0].dtype


# The emulator takes seconds for each case, so it gets two with kernels of their own.
EMULATED, large = ("gru", "bce"), pytest.mark.not_emulated


@pytest.mark.parametrize(
    "name", [name if name in EMULATED else pytest.param(name, marks=large) for name in CASES]
)
def test_a_program_leaves_eagers_bits(name, tmp_path):
    assert assert_program_is_eager(name, tmp_path / "model", casting=False) == "float32"


@large
@pytest.mark.parametrize("name", ["lstm", "cell", "conv1d", "group_norm", "bce", "kl", "nll"])
def test_under_auto_cast_too_and_only_products_are_half(name, tmp_path):
    dtype = assert_program_is_eager(name, tmp_path / "model", casting=True)
    assert dtype == ("bfloat16" if name in ("conv1d", "cell") else "float32")
