"""Layers as trees: finding, saving, loading, converting and copying what they hold."""

import copy

import numpy as np
import pytest

import dualopt
from dualopt import nn
from tests.bits import assert_same_bits
from tests.dualopt.nn.checks import assert_modes_agree

KEYS = ["count", "first.weight", "first.bias", "rest.1.weight"]


class Tied(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(2, 2)
        self.rest = nn.Sequential(nn.Tanh(), nn.Linear(2, 2, bias_attr=False))
        self.rest[1].weight = self.first.weight
        self.register_buffer("count", dualopt.to_tensor([1]))
        self.register_buffer("scale", dualopt.ones([2]), persistable=False)

    def forward(self, x):
        self.last = self.first(x)
        return self.rest(self.last) * self.scale


def test_tied_weights_are_one_parameter_under_two_keys():
    model = Tied()
    model(dualopt.ones([1, 2]))
    assert [name for name, _ in model.named_parameters("m")] == ["m.first.weight", "m.first.bias"]
    assert list(model.state_dict()) == KEYS
    assert model.state_dict()["rest.1.weight"] is model.first.weight
    assert [name for name, _ in model.named_buffers()] == ["count", "scale"]
    assert model.parameters(include_sublayers=False) == []


def test_the_tree_is_walked_once_even_with_a_cycle():
    model, visited = Tied(), []
    model.first.owner = model
    assert [name for name, _ in model.named_sublayers()] == ["first", "rest", "rest.0", "rest.1"]
    assert list(model.children()) == [model.first, model.rest]
    model.apply(visited.append)
    assert visited == [model.first, *model.rest, model.rest, model]
    assert "(owner): Tied(...)" in repr(model)


def test_eval_and_train_reach_every_layer():
    model = Tied()
    assert [layer.training for layer in model.eval().sublayers(True)] == [False] * 5
    assert [layer.training for layer in model.train().sublayers(True)] == [True] * 5


def test_a_state_dict_loads_from_tensors_and_from_arrays():
    source = Tied()
    for state in source.state_dict(), {k: v.numpy() for k, v in source.state_dict().items()}:
        model = Tied()
        assert model.set_state_dict(state) == ([], [])
        assert_same_bits(model.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"rest.1.weight": np.ones(2)}, ValueError, "cannot load 'rest.1.weight'.*shape"),
        ({"count": np.ones(1)}, TypeError, "cannot load 'count'.*dtype"),
        ({"extra": np.ones(1)}, ValueError, r"unexpected keys \['extra'\]"),
    ],
)
def test_a_failed_load_changes_nothing(change, error, message):
    model = Tied()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        model.set_state_dict(Tied().state_dict() | change)
    assert_same_bits(model.state_dict(), before)


def test_a_lenient_load_reports_what_did_not_match():
    layer, state = nn.Linear(1, 1), {"bias": [3.0], "extra": [1.0]}
    with pytest.raises(ValueError, match=r"missing keys \['weight'\]"):
        layer.set_state_dict(state)
    assert layer.set_state_dict(state, strict=False) == (["weight"], ["extra"])
    assert layer.bias.tolist() == [3]
    layer.set_state_dict({layer.weight.name: [[1.0]], layer.bias.name: [2.0]}, False)
    assert layer.bias.tolist() == [2]


def test_a_load_may_swap_the_layers_own_tensors():
    model = nn.Sequential(nn.Linear(2, 2, bias_attr=False), nn.Linear(2, 2, bias_attr=False))
    a, b = model.parameters()
    expected = [b.numpy(), a.numpy()]
    model.set_state_dict({"0.weight": b, "1.weight": a})
    assert_same_bits([a, b], expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_to_converts_floats_and_their_gradients_in_place(dtype):
    model = Tied()
    model(dualopt.ones([3, 2])).sum().backward()
    weight = model.first.weight
    expected = [weight.numpy().astype(dtype), weight.grad.numpy().astype(dtype)]
    assert model.to("cpu", dtype).first.weight is weight
    assert_same_bits([weight, weight.grad], expected)
    assert (model.count.dtype, model.scale.dtype) == ("int64", dtype)
    assert model.create_parameter([1]).dtype == dtype


def test_a_cleared_gradient_stays_cleared_through_to():
    layer = nn.Linear(1, 1)
    layer(dualopt.ones([1, 1])).backward()
    layer.clear_gradients()
    assert layer.bias.grad.tolist() == [0]
    assert_same_bits(layer.to(dtype="float64").bias.grad, np.zeros(1))
    layer.clear_gradients(set_to_zero=False)
    assert layer.bias.grad is None


def test_a_deep_copy_keeps_ties_and_shares_no_memory():
    model = Tied()
    twin = copy.deepcopy(model)
    assert_same_bits(twin.state_dict(), model.state_dict())
    assert twin.rest[1].weight is twin.first.weight
    twin.first.bias.set_value([1.0, 1.0])
    assert model.first.bias.tolist() == [0, 0]


def test_a_forgotten_super_init_is_named():
    class Forgetful(nn.Layer):
        def __init__(self):
            self.inner = nn.ReLU()

    with pytest.raises(RuntimeError, match=r"Forgetful.__init__ must call super\(\).__init__"):
        Forgetful()


def test_a_member_is_not_replaced_by_another_kind():
    layer = nn.Linear(1, 1)
    with pytest.raises(TypeError, match="set_value"):
        layer.weight = layer.weight * 2
    with pytest.raises(ValueError, match="already has an attribute 'train'"):
        layer.add_sublayer("train", nn.ReLU())
    with pytest.raises(TypeError, match="must be a Parameter"):
        layer.add_parameter("extra", dualopt.ones([1]))
    layer.bias = None
    assert list(layer.state_dict()) == ["weight"]


def test_sequential_is_indexed_by_position_name_and_slice():
    a, b, c = nn.ReLU(), nn.Tanh(), nn.Identity()
    model = nn.Sequential(("a", a), ("b", b)).append(a)
    assert (len(model), model[-1], model["b"], list(model[1:])) == (3, a, b, [b, a])
    model[0] = c
    assert list(model) == [c, b, a]
    with pytest.raises(IndexError, match="out of range for 3 layers"):
        model[3]
    with pytest.raises(ValueError, match="two layers are named 'a'"):
        nn.Sequential(("a", a), ("a", b))
    with pytest.raises(TypeError, match="holds instances of Layer"):
        nn.Sequential(nn.ReLU)


def test_a_network_follows_its_formula_in_both_modes():
    layer = nn.Linear(6, 2, bias_attr=nn.initializer.Normal())
    model = nn.Sequential(nn.Flatten(), layer, nn.Identity()).to(dtype="float64")
    x = np.random.default_rng(0).normal(size=(4, 2, 3))
    expected = x.reshape(4, 6) @ layer.weight.numpy() + layer.bias.numpy()
    np.testing.assert_allclose(model(dualopt.to_tensor(x)).numpy(), expected, rtol=1e-13)
    assert_modes_agree(model, x)


@pytest.mark.parametrize("dtype", ["uint16", "int16", "uint8", "int8"])
def test_raw_bits_and_quantized_codes_are_not_taken_for_weights(dtype):
    layer = nn.Linear(1, 1, bias_attr=False)
    with pytest.raises(TypeError, match=f"cannot load 'weight'.*{dtype}.*(raw bits|quantized)"):
        layer.set_state_dict({"weight": np.array([[63]], dtype)})
    layer.set_state_dict({"weight": np.array([[63]])})
    assert layer.weight.item() == 63


@pytest.mark.host_only
def test_a_load_that_runs_out_of_memory_changes_nothing():
    layer = nn.Linear(2, 2)
    before = copy.deepcopy(layer.state_dict())

    class Huge:
        """Converts to an array for the checks, and not when the copy is due."""

        def __init__(self, fits):
            self.fits = fits

        def __array__(self, dtype=None, copy=None):
            self.fits -= 1
            if self.fits < 0:
                raise MemoryError
            return np.ones(2)

    for fits in range(10):
        try:
            layer.set_state_dict({"weight": np.ones((2, 2)), "bias": Huge(fits)})
        except MemoryError:
            assert_same_bits(layer.state_dict(), before)
    assert layer.bias.tolist() == [1, 1]


def test_appending_to_a_list_and_indexing_it_never_scan_it(monkeypatch):
    layers, given = nn.LayerList(), [nn.ReLU() for _ in range(50)]
    monkeypatch.setattr(nn.Layer, "_members", None)
    layers.extend(given)
    layers[7] = given[7] = nn.Tanh()
    assert [layers[at] for at in range(len(layers))] == given and layers["7"] is given[7]


def test_a_lists_positions_follow_its_attributes_and_not_those_of_its_copies():
    a, b, c = nn.ReLU(), nn.Tanh(), nn.Sigmoid()
    layers = nn.Sequential(("a", a), ("b", b))
    layers.a, layers.c = None, c
    assert list(layers) == [b, c]
    layers.a = a
    del layers.b
    copy.copy(layers).append(b)
    assert list(layers) == list(layers.children()) == [a, c]


def test_a_parameter_list_is_a_list_that_to_static_watches():
    a, b, c = (dualopt.Parameter([value]) for value in (1.0, 2.0, 4.0))
    held = nn.ParameterList([a]).append(b)
    total = dualopt.jit.to_static(lambda: sum(held) + held[-1] * 10)
    assert total().item() == 23
    held[-1] = c
    assert total().item() == 45
    held.append(b)
    assert total().item() == 27
    assert list(held.state_dict()) == ["0", "1", "2"] and held[1:][0] is c
    with pytest.raises(TypeError, match="holds instances of Parameter, got Tensor"):
        held.extend([a, dualopt.ones([1])])
    with pytest.raises(IndexError, match="position 3 is out of range for 3 parameters"):
        held[3]


def test_train_takes_the_mode():
    model = nn.Sequential(nn.Dropout())
    assert [model.train(mode)[0].training for mode in (False, True)] == [False, True]
