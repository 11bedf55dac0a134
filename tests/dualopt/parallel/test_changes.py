"""A change to the network or the loss after `bind` reaches every replica, or is refused."""

from collections import deque
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import dualopt
from dualopt import nn
from dualopt.io import DataBatch
from dualopt.module import BucketingModule, Module
from tests.bits import assert_same_bits

pytestmark = pytest.mark.host_only

ONE, TWO = ["cpu:0"], ["cpu:0", "cpu:1"]
_RNG = np.random.default_rng(0)
X, Y = _RNG.standard_normal((16, 4)).astype("float32"), _RNG.integers(0, 3, 16)
SHAPES = [("data", X.shape)], [("label", Y.shape)]


class Gain(nn.Layer):
    def __init__(self):
        super().__init__()
        self.factors, self.settings = [1.0], SimpleNamespace(shift=0.0)
        self.mask = dualopt.ones([8])

    def forward(self, x):
        self.last = x * self.mask * self.factors[0] + self.settings.shift
        return self.last if self.training else self.last * 3


class Loss(nn.Layer):
    def __init__(self):
        super().__init__()
        self.factor, self.offset = 1.0, dualopt.zeros([3])

    def forward(self, scores, label):
        return nn.functional.cross_entropy(scores + self.offset, label) * self.factor


class PlainLoss:
    factor = 1.0

    def __call__(self, scores, label):
        return nn.functional.cross_entropy(scores, label) * self.factor


def scaled_loss(settings, scores, label):
    return nn.functional.cross_entropy(scores, label) * settings["factor"]


def network():
    dualopt.seed(0)
    made = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), Gain(), nn.Linear(8, 8), nn.Linear(8, 3))
    made[0].weight.stop_gradient = True
    return made


def prepared(module):
    module.bind(*SHAPES)
    module.init_params()
    module.init_optimizer(optimizer_params={"learning_rate": 0.5})
    return module


def step(module, key=None):
    module.forward_backward(DataBatch([X], [Y], bucket_key=key))
    module.update()


def eager_step(net, loss):
    loss(net(dualopt.to_tensor(X)), dualopt.to_tensor(Y)).backward()
    for p in net.parameters():
        if p.grad is not None and not p.stop_gradient:
            p.set_value(p.numpy() - 0.5 * p.grad.numpy())
    net.clear_gradients(False)


def assert_same_weights(actual, expected):
    for a, b in zip(actual.parameters(), expected.parameters(), strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=1e-5, atol=1e-6)


# name: the loss, and the change
CHANGES = {
    "thawed": (Loss, lambda net, loss: setattr(net[0].weight, "stop_gradient", False)),
    "frozen": (Loss, lambda net, loss: setattr(net[4].weight, "stop_gradient", True)),
    "activation": (Loss, lambda net, loss: net.__setitem__(1, nn.Tanh())),
    "layer taken out": (Loss, lambda net, loss: net.pop(3)),
    "one layer's mode": (Loss, lambda net, loss: net[2].eval()),
    "list item": (Loss, lambda net, loss: net[2].factors.__setitem__(0, 2.0)),
    "namespace": (Loss, lambda net, loss: setattr(net[2].settings, "shift", 1.0)),
    "new constant": (Loss, lambda net, loss: setattr(net[2], "mask", dualopt.arange(8.0) / 4)),
    "loss attribute": (Loss, lambda net, loss: setattr(loss, "factor", 0.25)),
    "loss tensor": (Loss, lambda net, loss: loss.offset.set_value([2.0, 0.0, -1.0])),
    "loss object": (PlainLoss, lambda net, loss: setattr(loss, "factor", 0.25)),
    "loss partial": (
        lambda: partial(scaled_loss, {"factor": 1.0}),
        lambda net, loss: loss.args[0].update(factor=0.25),
    ),
}


@pytest.mark.parametrize("kind", ["one context", "two contexts", "buckets"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_bind_trains_as_eager_code_does(name, kind):
    make_loss, change = CHANGES[name]
    (net, loss), (expected, eager_loss) = [(network(), make_loss()) for _ in range(2)]
    if kind == "buckets":
        module = BucketingModule(lambda key: (net, ["data"], ["label"]), 0, TWO, loss=loss)
    else:
        module = Module(net, loss, context=ONE if kind == "one context" else TWO)
    prepared(module)
    for number in range(4):
        if number == 2:
            change(net, loss)
            change(expected, eager_loss)
        step(module, number % 2)
        eager_step(expected, eager_loss)
    assert_same_weights(net, expected)


@pytest.mark.parametrize("context", [ONE, TWO])
def test_a_new_head_is_refused_by_name_and_trains_after_another_bind(context):
    net, expected = network(), network()
    step(module := prepared(Module(net, Loss(), context=context)))
    net[4] = nn.Linear(8, 3)
    expected.set_state_dict(net.state_dict())
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"\['4.weight', '4.bias'\] after bind"):
            step(module)
    assert_same_bits(net.state_dict(), expected.state_dict())
    module.bind(*SHAPES, force_rebind=True)
    module.init_optimizer(optimizer_params={"learning_rate": 0.5})
    step(module)
    eager_step(expected, Loss())
    assert_same_weights(net, expected)


def test_a_module_without_an_optimizer_takes_on_a_new_head():
    module = Module(net := network(), Loss(), context=TWO)
    module.bind(*SHAPES)
    module.init_params()
    module.predict(X)
    net[4] = nn.Linear(8, 5)
    predicted = module.predict(X).numpy()
    np.testing.assert_allclose(predicted, net(dualopt.to_tensor(X)).numpy(), rtol=1e-5, atol=1e-6)


def test_every_bucket_refuses_a_new_head_in_the_default_network():
    module = BucketingModule(lambda key: (network(), ["data"], ["label"]), 0, TWO, loss=Loss())
    step(prepared(module), 1)
    module.network[4] = nn.Linear(8, 3)
    for key in (0, 1, 2):
        with pytest.raises(RuntimeError, match="'4.weight'"):
            step(module, key)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda net: net.to(dtype="float64"), "'0.weight' became float64"),
        (lambda net: net[2].register_buffer("seen", dualopt.zeros([1])), r"\['2.seen'\]"),
    ],
)
def test_several_replicas_refuse_another_dtype_or_a_new_buffer(change, message):
    step(module := prepared(Module(net := network(), Loss(), context=TWO)))
    change(net)
    with pytest.raises(RuntimeError, match=message):
        step(module)


def test_a_buffer_that_forward_replaces_works_on_one_context_and_is_refused_on_two():
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(4, 3)
            self.register_buffer("total", dualopt.zeros([]))

        def forward(self, x):
            self.total = self.total + x.mean()
            return super().forward(x)

    alone = prepared(Module(net := Counting(), Loss()))
    for _ in range(3):
        step(alone)
    assert net.total.item() == pytest.approx(3 * X.mean())
    with pytest.raises(RuntimeError, match=r"\['total'\]"):
        step(prepared(Module(Counting(), Loss(), context=TWO)))


def test_without_a_change_each_replica_records_each_mode_once():
    calls = []

    class Counted(nn.Linear):
        def forward(self, x):
            calls.append(self.training)
            return super().forward(x)

    module = prepared(Module(net := Counted(4, 3), loss := Loss(), context=TWO))
    for number in range(3):
        step(module)
        module.predict(X)
        net.train()
        loss.offset.set_value([float(number)] * 3)
    assert calls == [True, True, False, False]


def test_a_change_before_each_batch_draws_a_warning():
    module = prepared(Module(nn.Linear(4, 3), loss := Loss()))
    with pytest.warns(UserWarning, match="a Loss .* changes before each batch"):
        for number in range(16):
            loss.factor = number / 16
            step(module)


class Chain:
    def __init__(self, *layers):
        self.layers = layers

    def run(self, x):
        return self.layers[0](x)


@dataclass(slots=True)
class Slotted:
    layer: nn.Layer


# name: how to hold a layer, and to call it
HOLDERS = {
    "deque": (lambda layer: deque([layer]), lambda held, x: held[0](x)),
    "slots": (Slotted, lambda held, x: held.layer(x)),
    "tuple in an object": (Chain, Chain.run),
    "method": (lambda layer: Chain(layer).run, lambda held, x: held(x)),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_each_replica_calls_its_own_layer_through_whatever_holds_it(holder):
    hold, call = HOLDERS[holder]

    class Indirect(nn.Layer):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1D(4, momentum=0.5)
            self.held = hold(self.norm)

        def forward(self, x):
            return call(self.held, x)

    net = Indirect()
    step(prepared(Module(net, loss=PlainLoss(), label_names=["label"], context=TWO)))
    np.testing.assert_allclose(net.norm._mean.numpy(), X.mean(0) / 2, rtol=1e-5, atol=1e-6)


class Tally:
    def __init__(self):
        self.count = 0

    def __iadd__(self, more):
        self.count += more
        return self

    def __float__(self):
        return float(self.count)


@pytest.mark.parametrize("counter", [Tally, lambda: np.zeros(())])
def test_a_counter_that_forward_moves_counts_as_on_one_device(counter):
    class Counting(nn.Layer):
        def __init__(self):
            super().__init__()
            self.linear, self.calls = nn.Linear(4, 4), counter()

        def forward(self, x):
            self.calls += 1
            return self.linear(x) * float(self.calls)

    weights = []
    for context in (TWO[:1], TWO):
        dualopt.seed(0)
        net = Counting()
        step(prepared(Module(net, loss=PlainLoss(), label_names=["label"], context=context)))
        weights.append(net.linear.weight.numpy())
    np.testing.assert_allclose(*weights, rtol=1e-5, atol=1e-6)
