"""`recompute` changes no bit, and keeps fewer activations."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import dualopt as do
from dualopt import nn, static
from dualopt.autograd import recompute
from dualopt.nn import functional as F
from tests.bits import assert_same_bits
from tests.dualopt.autograd.modes import WAYS, batches, trained


def plainly(function, *args):
    return function(*args)


class Block(nn.Layer):
    """It draws, writes statistics, has ops with several results, and uses its input twice."""

    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(4, 12), nn.BatchNorm1D(12), nn.Linear(4, 4)

    def forward(self, x):
        wide = F.dropout(self.norm(self.up(x)), 0.25).reshape([1, -1, 3, 4])
        attended = F.scaled_dot_product_attention(*wide.split(3, 2), dropout_p=0.25)
        return x + self.down(F.gelu(attended.reshape([-1, 4]))) * do.rand([4])


def twice_through(call):
    def loss_of(block, x):
        return call(block, call(block, x)).square().mean()

    return loss_of


@pytest.mark.parametrize("way", ["eager", *WAYS])
def test_training_has_the_bits_of_plain_calls(way):
    expected = trained("eager", Block, twice_through(plainly))
    assert_same_bits(trained(way, Block, twice_through(recompute)), expected)


@pytest.mark.parametrize("way", ["eager", "whole step"])
@pytest.mark.not_emulated
def test_casts_are_those_of_the_forward_pass(way):
    def under_amp(call):
        def loss_of(model, x):
            with do.amp.auto_cast(dtype="bfloat16"):
                return call(model, x).astype("float32").square().mean()

        return loss_of

    def make():
        return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))

    expected = trained("eager", make, under_amp(plainly))
    assert_same_bits(trained(way, make, under_amp(recompute)), expected)


@pytest.mark.parametrize("way", ["eager", "whole step"])
@pytest.mark.not_emulated
def test_a_step_in_backward_waits_for_a_weight_that_is_read_again(way):
    def loss_of(layer, x):
        hidden = recompute(lambda x: (x.exp() * layer.bias.detach().sin()).tanh(), x @ layer.weight)
        return (hidden + layer.bias).square().mean()

    def make():
        return nn.Linear(4, 4, bias_attr=nn.initializer.Constant(1.0))

    actual = trained(way, make, loss_of, prepare=lambda _, opt: opt.step_in_backward(1))
    assert_same_bits(actual, trained("eager", make, loss_of))


@pytest.mark.parametrize("way", ["eager", "program"])
@pytest.mark.not_emulated
def test_second_derivatives_and_nested_calls_have_the_bits_of_plain_ones(way):
    def penalty(call):
        def loss_of(block, x):
            x = x.detach()
            x.stop_gradient = False
            (slope,) = do.grad(call(lambda x: call(block, x).sin(), x), x, create_graph=True)
            return slope.square().mean()

        return loss_of

    def make():
        return nn.Sequential(nn.Linear(4, 4, bias_attr=False), nn.Softmax(), nn.Dropout(0.25))

    expected = trained("eager", make, penalty(plainly), batches(1))
    assert_same_bits(trained(way, make, penalty(recompute), batches(1)), expected)


@pytest.mark.not_emulated
def test_the_function_runs_once_and_takes_any_arguments_and_results():
    w, calls, inner = do.Parameter([0.5, 2.0]), [], []

    def function(pair, *, scale):
        calls.append(scale)
        inner.append(hidden := (pair[0] * w).exp())
        hidden.retain_grads()
        return {"y": hidden.sin() * scale, "note": "text"}

    result = recompute(function, [do.ones([2]), None], scale=3, use_reentrant=False)
    for _ in range(2):
        (result["y"].sum() + inner[0].sum()).backward(retain_graph=True)
    by_hidden = 3 * np.cos(np.exp([0.5, 2.0])) + 1
    assert (calls, result["note"]) == ([3], "text")
    np.testing.assert_allclose(inner[0].grad.numpy(), by_hidden, rtol=1e-5)
    np.testing.assert_allclose(w.grad.numpy(), 2 * by_hidden * np.exp([0.5, 2.0]), rtol=1e-5)


@pytest.mark.not_emulated
def test_values_that_the_function_writes_or_reads_before_a_write_are_kept():
    def gradient(call):
        w, count = do.Parameter([1.0, 2.0]), do.ones([2, 1])

        def function():
            before = count * 3
            count.add_(1)
            mask = do.zeros([2])
            mask[0] = 5
            return ((w * before).sin() * (mask + count)).exp()

        call(function).sum().backward()
        return w.grad, count

    assert_same_bits(gradient(recompute), gradient(plainly))


@pytest.mark.not_emulated
def test_a_later_training_pass_does_not_disturb_a_pass_on_the_running_statistics():
    def gradient(call):
        norm, x = nn.BatchNorm1D(4), do.to_tensor(batches(1)[0], stop_gradient=False)
        loss = call(lambda x: norm.eval()(x).sin().sum(), x)
        norm.train()(x)
        return do.grad(loss, x)

    assert_same_bits(gradient(recompute), gradient(plainly))


def test_an_input_that_changes_before_the_backward_pass_is_an_error():
    w, x = do.Parameter([1.0]), do.ones([1])
    loss = recompute(lambda: (x.exp() * w).sin())
    x.add_(1)
    with pytest.raises(RuntimeError, match="after a recomputed function used it"):
        loss.backward()


def test_a_dropped_graph_needs_no_collector():
    gc.disable()
    try:
        x = do.ones([2]) * do.Parameter([1.0])
        y, alive = recompute(lambda x: x.exp().sin(), x), weakref.ref(x._data)
        del x, y
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.not_emulated
def test_a_saved_program_has_the_plain_ops(tmp_path):
    block, (x,) = Block(), batches(1)
    with static.program_guard(main := static.Program()):
        y = recompute(block, feed := static.data("x", [None, 4]))
    static.save_inference_model(tmp_path / "model", feed, y, static.Executor(), program=main)
    program, _, fetches = static.load_inference_model(tmp_path / "model", static.Executor())
    assert "_key" in str(main)
    assert "_key" not in str(program)
    assert static.Executor().run(program, {"x": x}, fetches)[0].shape == (6, 4)

    def noisy(x):
        return recompute(lambda: block.down(x) * do.rand([4]))

    do.jit.save(noisy, tmp_path / "layer", [do.to_tensor(x)])
    assert do.jit.load(tmp_path / "layer")(do.to_tensor(x)).shape == [6, 4]


def deep_loss(call):
    """Eight blocks, each of which has activations of eight times its input's size."""
    layers = [nn.Linear(8, 64), nn.Tanh(), nn.Dropout(), nn.Linear(64, 64), nn.GELU()]
    block = nn.Sequential(*layers, nn.Linear(64, 8))

    def loss_of(x):
        for _ in range(8):
            x = call(block, x)
        return x.sum()

    return loss_of


def planned_bytes(call, *, whole):
    loss_of = deep_loss(call)
    function = do.jit.to_static((lambda x: loss_of(x).backward()) if whole else loss_of)
    return function._staged(*function._trace((do.ones([512, 8]),), {})).layout.size


@pytest.mark.parametrize("whole", [True, False])
def test_a_plan_needs_a_fraction_of_the_memory(whole):
    assert planned_bytes(recompute, whole=whole) < planned_bytes(plainly, whole=whole) / 3


@pytest.mark.host_only
def test_eager_mode_needs_a_fraction_of_the_memory():
    def peak(call):
        loss_of, x = deep_loss(call), do.ones([512, 8])
        loss_of(x).backward()  # compiles
        tracemalloc.start()
        try:
            loss_of(x).backward()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(recompute) < peak(plainly) / 3


def test_paddles_names_lead_to_it():
    fleet = do.distributed.fleet
    assert fleet.utils.recompute is fleet.recompute.recompute is recompute
    with pytest.raises(TypeError, match="takes a function or a Layer, got Tensor"):
        recompute(do.ones([1]))
