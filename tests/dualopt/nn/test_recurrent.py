"""The recurrent stacks, against their cells, finite differences and the other mode."""

import copy

import numpy as np
import pytest

import dualopt
from dualopt import amp, jit, nn, optimizer, static
from tests.bits import assert_same_bits
from tests.dualopt.nn.checks import assert_gradient_matches_differences, recorded

pytestmark = pytest.mark.not_emulated

RNG = np.random.default_rng(0)
X, LENGTHS = RNG.normal(size=(3, 4, 2)), np.array([2, 4, 0])
STATES = RNG.normal(size=(2, 2, 3, 3))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.SimpleRNN])
def test_a_stack_computes_what_its_cells_do_on_each_sequence_alone(kind):
    layer, found = kind(2, 3, direction="bidirect").to(dtype="float64"), []

    def states(both):
        return (both[0], both[1]) if kind is nn.LSTM else both[0]

    def whole(x, first):
        outputs, last = layer(x, states(first), LENGTHS)
        assert not outputs.numpy()[np.arange(4) >= LENGTHS[:, None]].any()
        return outputs.sin().sum() + (last[1] if kind is nn.LSTM else last).cos().sum()

    def by_cells(x, first):
        total = 0
        for row, length in enumerate(LENGTHS):
            for way, cell in enumerate(layer[0].children()):
                state = states(first[:, way, row : row + 1])
                for time in range(length)[:: -1 if way else 1]:
                    output, state = cell(x[row : row + 1, time], state)
                    total += output.sin().sum()
                total += (state[1] if kind is nn.LSTM else state).cos().sum()
        return total

    for function in (whole, by_cells):
        inputs = [dualopt.to_tensor(a, stop_gradient=False) for a in (X, STATES)]
        (loss := function(*inputs)).backward()
        found.append([loss.numpy(), *(t.grad.numpy() for t in (*inputs, *layer.parameters()))])
        layer.clear_gradients()
    for ours, expected in zip(*found, strict=True):
        np.testing.assert_allclose(ours, expected, 1e-11, 1e-13)


def test_the_last_states_alone_have_the_gradient_of_finite_differences():
    layer, first = nn.GRU(2, 3, 1, "bidirect").to(dtype="float64"), dualopt.to_tensor(STATES[0])
    assert_gradient_matches_differences(lambda x: layer(x, first, LENGTHS)[1], X)


def test_training_under_to_static_takes_any_length_with_one_program():
    model, recordings = nn.LSTM(2, 3, 2, "bidirect", dropout=0.25), []

    def trained(model, wrap):
        opt = optimizer.SGD(0.1, model.parameters())

        def step(x):
            recordings.append(x.shape)
            model(x)[0].square().mean().backward()
            opt.step()
            opt.clear_grad()

        dualopt.seed(1)
        step = wrap(step)
        for batch in (X, X[:2, :1], X):
            step(dualopt.to_tensor(batch, "float32"))
        return model.state_dict()

    eager = trained(copy.deepcopy(model), lambda step: step)
    spec = [static.InputSpec([None, None, 2])]
    assert_same_bits(trained(model, lambda step: jit.to_static(step, spec)), eager)
    assert len(recordings) == 3 + 1


def test_half_precision_is_computed_in_float32():
    half, x = amp.decorate(nn.GRU(2, 3), level="O2"), dualopt.to_tensor(X, "float16")
    wide = copy.deepcopy(half).to(dtype="float32")
    assert_same_bits(half(x), [t.astype("float16") for t in wide(x.astype("float32"))])


def test_padding_never_reaches_the_outputs():
    layer, x = nn.GRU(2, 3, 1, "bidirect"), X.astype("float32")
    spoiled = np.where((np.arange(4) < LENGTHS[:, None])[..., None], x, np.nan)
    assert_same_bits(*(layer(dualopt.to_tensor(a), None, LENGTHS) for a in (spoiled, x)))


@pytest.mark.parametrize("shape", [(3, 0, 2), (0, 4, 2)])
def test_an_empty_input_passes_the_states_through(shape):
    layer, first = nn.GRU(2, 3), dualopt.ones([1, shape[0], 3])
    first.stop_gradient = False
    outputs, last = layer(dualopt.zeros(shape), first)
    (outputs.sum() + last.sum()).backward()
    assert outputs.shape == [*shape[:2], 3] and not layer.weight_hh_l0.grad.numpy().any()
    assert_same_bits([last, first.grad], [first, first])


def test_a_projection_keeps_the_lengths():
    layer, x = nn.LSTM(2, 3, proj_size=2), dualopt.to_tensor(X, "float32")
    outputs, (h, c) = layer(x, None, LENGTHS)
    assert not outputs[0, 2:].numpy().any() and not c[0, 2].numpy().any()
    assert_same_bits(h[0, 0], outputs[0, 1])


def test_a_flat_name_is_its_cells_parameter():
    layer = copy.deepcopy(nn.GRU(2, 3, 2, "bidirect"))
    assert layer.bias_hh_l1_reverse is layer[1].cell_bw.bias_hh and len(layer.parameters()) == 16
    layer.weight_ih_l0 = weight = dualopt.Parameter(dualopt.zeros([9, 2]))
    assert layer[0].cell_fw.weight_ih is weight and len(layer.parameters()) == 16


def test_one_cell_may_serve_both_directions():
    layer, x = nn.GRU(2, 3, 1, "bidirect"), dualopt.to_tensor(X, "float32")
    layer[0].cell_bw = layer[0].cell_fw
    np.testing.assert_allclose(layer(x)[0].numpy(), layer[0](x)[0].numpy(), atol=1e-6)


def test_rnn_runs_a_users_cell_on_nests():
    class Sums(nn.RNNCellBase):
        state_shape = (2,)

        def forward(self, inputs, states, scale):
            total = states + (inputs[0] - inputs[1]) * scale
            return [total, -total], total

    x = dualopt.arange(12.0).reshape(2, 3, 2)
    (up, down), last = nn.RNN(Sums())((x * 2, x), scale=3)
    expected = x.numpy().cumsum(1) * 3
    assert_same_bits([up, down, last], [expected, -expected, expected[:, -1]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.GRU(3, 3)(x), r"must be \[batch, steps, input_size\] = \[None, None, 3\]"),
        (lambda x: nn.GRU(2, 3)(x, dualopt.zeros([3, 3])), r"= \[1, 3, 3\], got shape \[3, 3\]"),
        (lambda x: nn.LSTM(2, 3)(x, dualopt.zeros([2, 3, 3])), r"must be a pair \(h, c\)"),
        (lambda x: nn.GRU(2, 3)(x, None, [1, 5, 2])[0].numpy(), r"must be in \[0, 4\], got 5"),
        (lambda x: nn.GRU(2, 3)(x, None, [1.0, 2.0, 2.0]), "must hold integers"),
        (lambda x: nn.GRU(2, 3)(x, None, [2]), r"sequence_length must be \[batch\] = \[3\]"),
        (lambda x: nn.GRU(2, 3, direction="backward"), "direction must be one of"),
        (lambda x: nn.LSTM(2, 3, proj_size=3), "must be below hidden_size"),
        (lambda x: nn.RNN(nn.GRUCell(2, 3))(x, None, [1, -1, 2])[0].numpy(), "4], got -1"),
        (lambda x: nn.RNN(nn.GRUCell(2, 3))(x[0, 0]), r"the batch and the steps, got \[\[2\]\]"),
        (lambda x: nn.RNN(nn.GRUCell), "a cell must be a layer"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(dualopt.to_tensor(X, "float32"))


def test_rnn_refuses_a_free_number_of_steps():
    with static.program_guard(static.Program()), pytest.raises(ValueError, match="fixed number"):
        nn.RNN(nn.GRUCell(2, 3))(static.data("x", [None, None, 2]))


def test_a_saved_stack_takes_any_length_and_trains_on(tmp_path):
    layer, x = nn.GRU(2, 3), dualopt.to_tensor(X, "float32")
    jit.save(layer, tmp_path / "gru", [static.InputSpec([None, None, 2])])
    found = []
    for model in (jit.load(tmp_path / "gru").train(), layer):
        (outputs := model(x)[0]).sum().backward()
        found.append([outputs, {key: p.grad for key, p in model.state_dict().items()}])
    assert_same_bits(*found)


def penalty(layer, x):
    outputs, (_, c) = layer(x, None, LENGTHS[:2])
    (slope,) = dualopt.grad(outputs.sum() + c.sum(), x, create_graph=True)
    return slope.square().sum()


def test_a_gradient_penalty_has_its_gradient_with_a_fixed_number_of_steps():
    layer, x = nn.LSTM(2, 3, direction="bidirect").to(dtype="float64"), X[:2]

    def of_array(x):
        x.stop_gradient = False
        return penalty(layer, x)

    assert_gradient_matches_differences(of_array, x)
    with pytest.raises(ValueError, match="needs a fixed number of time steps"):
        recorded(of_array, x)
