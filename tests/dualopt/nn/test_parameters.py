"""New parameters: their initializers, attributes and names, and the startup program."""

import gc
import math
import re
import weakref

import numpy as np
import pytest

import dualopt
from dualopt import ParamAttr, create_parameter, nn, static
from dualopt.nn import initializer as init
from dualopt.regularizer import L2Decay
from tests.bits import assert_same_bits


@pytest.mark.parametrize(
    ("initializer", "mean", "std", "reach"),
    [
        (None, 0, math.sqrt(2 / 500), math.sqrt(6 / 500)),
        (init.Constant(3), 3, 0, 0),
        (init.Normal(1, 2), 1, 2, None),
        (init.TruncatedNormal(0, 2), 0, 2 * 0.53956, 2),
        (init.Uniform(1, 3), 2, 1 / math.sqrt(3), 1),
        (init.XavierNormal(gain=2), 0, 2 * math.sqrt(2 / 500), None),
        (init.XavierUniform(2, 4), 0, math.sqrt(1 / 3), 1),
        (init.KaimingNormal(), 0, math.sqrt(2 / 100), None),
        (init.KaimingNormal(mode="fan_out"), 0, math.sqrt(2 / 400), None),
        (init.KaimingUniform(3, 1.0, "leaky_relu"), 0, math.sqrt(1 / 3), 1),
    ],
    ids=repr,
)
def test_an_initializer_draws_from_its_distribution(initializer, mean, std, reach):
    values = create_parameter([100, 400], "float64", attr=initializer).numpy()
    assert abs(values.mean() - mean) <= 4 * std / 200
    assert values.std() == pytest.approx(std, rel=0.015)
    farthest = abs(values - mean).max()
    assert farthest > 3 * std if reach is None else 0.99 * reach <= farthest <= reach


def test_assign_copies_its_values_and_checks_their_shape():
    source = np.array([0.1, 0.2])
    assign = init.Assign(source)
    source[:] = 0
    assert create_parameter([2], "float64", attr=assign).tolist() == [0.1, 0.2]
    assert create_parameter([1], "float64", attr=init.Assign([0.1])).tolist() == [0.1]
    with pytest.raises(ValueError, match=r"shape \(2,\), but the parameter has \(3,\)"):
        create_parameter([3], "float32", attr=assign)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: init.Normal(std=-1), ValueError, "std must be"),
        (lambda: init.Uniform(1, 0), ValueError, "high must be"),
        (lambda: init.TruncatedNormal(a=1, b=1), ValueError, "a must be below b"),
        (lambda: init.XavierNormal(fan_in=0), ValueError, "fan_in must be above 0"),
        (lambda: init.KaimingNormal(negative_slope=0.1), ValueError, "has no negative slope"),
        (lambda: init.KaimingNormal(nonlinearity="cubic"), ValueError, "must be one of"),
        (lambda: ParamAttr(initializer=init.Normal), TypeError, "an instance of an Initializer"),
        (lambda: ParamAttr(learning_rate=-1), ValueError, "learning_rate must be at least 0"),
        (lambda: ParamAttr(regularizer=0.1), TypeError, "regularizer must be"),
        (lambda: create_parameter([1], "float32", attr=False), TypeError, "Only a bias"),
        (lambda: create_parameter([1], "float32", "a", "b"), ValueError, "give only one"),
        (lambda: create_parameter([1], "int64"), TypeError, "must hold floats"),
        (lambda: nn.Linear(2, 2, weight_attr=False), ValueError, "only the bias"),
    ],
)
def test_a_bad_argument_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_attributes_reach_the_parameter():
    decay = L2Decay(0.1)
    attr = ParamAttr("given", init.Constant(2), 0.5, decay, trainable=False, need_clip=False)
    p = create_parameter([1], "float16", attr=attr, default_initializer=init.Constant(1))
    assert (p.name, p._given_name, p.tolist(), p.dtype) == ("given", "given", [2], "float16")
    assert (p.optimize_attr["learning_rate"], p.trainable, p.need_clip) == (0.5, False, False)
    assert p.regularizer is decay


def test_generated_names_follow_the_layer_and_are_no_keys():
    layer = nn.Linear(1, 1)
    owner = layer.full_name()
    assert re.fullmatch(r"linear_\d+", owner)
    assert [p.name for p in layer.parameters()] == [f"{owner}.w_0", f"{owner}.b_0"]
    assert layer.weight._given_name is None


def recorded_layer():
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup):
        layer = nn.Linear(3, 2, bias_attr=init.Normal())
    return layer, main, startup


def test_a_seed_gives_the_same_values_while_recording():
    layer, main, _ = recorded_layer()
    dualopt.seed(0)
    assert_same_bits(layer.parameters(), nn.Linear(3, 2, bias_attr=init.Normal()).parameters())
    assert len(main) == 0


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_a_startup_program_gives_the_first_values_again(dtype):
    layer, _, startup = recorded_layer()
    first = [p.numpy().astype(dtype) for p in layer.parameters()]
    layer.to(dtype=dtype)(dualopt.ones([1, 3], dtype)).sum().backward()
    for p in layer.parameters():
        init.Constant(9)(p)
    dualopt.seed(5)
    static.Executor().run(startup)
    assert_same_bits(layer.parameters(), first)
    assert dualopt.get_rng_state() == {"seed": 5, "draws": 0}
    assert [(p.grad, p._life) for p in layer.parameters()] == [(None, 1), (None, 1)]


def test_a_startup_program_keeps_no_parameter_alive():
    layer, _, startup = recorded_layer()
    held = [weakref.ref(layer.weight), weakref.ref(layer.weight._data)]
    del layer
    gc.collect()
    assert [ref() for ref in held] == [None, None]
    assert static.Executor().run(startup) == []


def test_fc_sums_its_flattened_inputs():
    a, b = np.arange(12.0).reshape(2, 2, 3), np.array([[-90.0], [1.0]])
    main = static.Program()
    with static.program_guard(main, static.Program()):
        inputs = [static.data("a", [None, 2, 3], "float64"), static.data("b", [-1, 1], "float64")]
        weights = [init.Constant(1), init.Constant(2)]
        out = static.nn.fc(inputs, 2, 1, weights, init.Constant(3), "relu")
    (actual,) = static.Executor().run(main, {"a": a, "b": b}, [out])
    assert actual.tolist() == [[0, 0], [56, 56]]
    assert len(main.all_parameters()) == 3


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ([2, None], {}, "needs fixed sizes"),
        ([2, 3], {"num_flatten_dims": 2}, "num_flatten_dims must be"),
        ([2, 3], {"activation": "linear"}, "activation must be"),
        ([2, 3], {"weight_attr": [None, None]}, "2 entries for 1 inputs"),
    ],
)
def test_fc_refuses_what_it_cannot_build(shape, options, message):
    with static.program_guard(static.Program()), pytest.raises(ValueError, match=message):
        static.nn.fc(static.data("x", shape), 2, **options)


@pytest.mark.parametrize("shape", [(60, 5, 10), (50, 60)])
def test_orthogonal_values_are_orthonormal_with_unbiased_signs(shape):
    p = create_parameter(shape, "float32", default_initializer=init.Orthogonal(2))
    w = p.numpy().reshape(shape[0], -1)
    np.testing.assert_allclose(w.T @ w if len(w) == 60 else w @ w.T, 4 * np.eye(50), atol=1e-5)
    assert abs(np.sign(w.diagonal()).mean()) < 0.4  # QR alone gives mostly negative ones
