"""Layers, losses and initializers beside Paddle's own, in its eager mode."""

import inspect
import operator
import warnings

import numpy as np
import pytest

import dualopt

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import paddle

pytestmark = pytest.mark.filterwarnings("ignore:::paddle")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(6, 4)) * 4
HARD = np.array([0, 3, 1, 1, 2, 3])
SOFT = RNG.dirichlet(np.ones(4), size=6)
WEIGHT = np.array([0.5, 1.0, 2.0, 3.0])


def assert_agree(compute, rtol=1e-10):
    """`compute(library, x)` and its gradient by `x`."""
    results = []
    for library in (dualopt, paddle):
        x = library.to_tensor(X, stop_gradient=False)
        out = compute(library, x)
        (out * out).sum().backward()
        results.append([out.numpy(), x.grad.numpy()])
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol, rtol * abs(theirs).max(), strict=True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, ()) for name in ["ReLU", "ReLU6", "GELU", "Silu", "Sigmoid", "Tanh", "Softmax"]),
        ("GELU", (True,)),
        ("LeakyReLU", (0.25,)),
        ("ELU", (0.5,)),
        ("Softplus", (2, 4)),
        ("LogSoftmax", (0,)),
        ("Flatten", (0,)),
    ],
)
def test_a_layer_without_parameters_agrees(name, options):
    assert_agree(lambda library, x: getattr(library.nn, name)(*options)(x))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("label", "options"),
    [
        (HARD, {}),
        (HARD[:, None], {"ignore_index": 1}),
        (SOFT, {"soft_label": True}),
        (SOFT, {"soft_label": True, "label_smoothing": 0.25}),
        (HARD, {"label_smoothing": 0.25}),
    ],
)
def test_cross_entropy_agrees(label, options, weighted, reduction):
    def compute(library, x):
        weight = library.to_tensor(WEIGHT) if weighted else None
        loss = library.nn.CrossEntropyLoss(weight, reduction=reduction, **options)
        return loss(x, library.to_tensor(label))

    assert_agree(compute)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_mse_agrees(reduction):
    assert_agree(lambda library, x: library.nn.MSELoss(reduction)(x, library.to_tensor(SOFT)))


@pytest.mark.parametrize("k", [1, 2, 3])
def test_accuracy_agrees(k):
    ours, theirs = (
        library.metric.accuracy(library.to_tensor(X), library.to_tensor(HARD[:, None]), k).item()
        for library in (dualopt, paddle)
    )
    assert ours == theirs


def test_paddles_weights_load_and_give_its_outputs():
    ours, theirs = (
        nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3, bias_attr=False))
        for nn in (dualopt.nn, paddle.nn)
    )
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.set_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    models = {dualopt: ours.to(dtype="float64"), paddle: theirs.to(dtype="float64")}
    assert_agree(lambda library, x: models[library](x))


@pytest.mark.parametrize("shape", [[100, 400], [50, 100, 3, 3]])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("TruncatedNormal", {"mean": 1.0, "std": 2.0}),
        ("XavierNormal", {"gain": 2.0}),
        ("XavierUniform", {}),
        ("KaimingNormal", {}),
        ("KaimingNormal", {"mode": "fan_out"}),
        ("KaimingUniform", {"negative_slope": 0.5, "nonlinearity": "leaky_relu"}),
    ],
)
def test_an_initializer_has_the_same_distribution(name, options, shape):
    def deciles(library):
        library.seed(0)
        initializer = getattr(library.nn.initializer, name)(**options)
        p = library.create_parameter(shape, "float32", default_initializer=initializer)
        return np.quantile(p.numpy(), np.linspace(0.1, 0.9, 9))

    theirs = deciles(paddle)
    np.testing.assert_allclose(deciles(dualopt), theirs, rtol=0, atol=0.02 * np.ptp(theirs))


@pytest.mark.parametrize(
    "path",
    [
        "ParamAttr",
        "create_parameter",
        "static.nn.fc",
        *(f"nn.{name}" for name in ["Linear", "CrossEntropyLoss", "Softplus", "Silu", "Flatten"]),
        *(
            f"nn.Layer.{name}"
            for name in ["create_parameter", "named_parameters", "set_state_dict"]
        ),
        *(f"nn.functional.{name}" for name in ["cross_entropy", "mse_loss", "one_hot", "linear"]),
        *(
            f"nn.initializer.{name}"
            for name in dualopt.nn.initializer.__all__
            if name != "Initializer"
        ),
    ],
)
def test_positional_arguments_have_paddles_names_order_and_defaults(path):
    ours, theirs = (
        [
            (p.name, p.default)
            for p in inspect.signature(operator.attrgetter(path)(library)).parameters.values()
            if p.kind is p.POSITIONAL_OR_KEYWORD
        ]
        for library in (dualopt, paddle)
    )
    assert ours == theirs
