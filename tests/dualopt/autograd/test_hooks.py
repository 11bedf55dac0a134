"""`register_hook` and `retain_grads`, eagerly and in programs."""

import copy
import pickle

import numpy as np
import pytest

import dualopt as do
from dualopt import nn, static
from tests.bits import assert_same_bits
from tests.dualopt.autograd.modes import WAYS, batches, leaf, trained, two_layers


def test_hooks_get_the_whole_gradient_of_one_pass_in_order_until_removed():
    x, seen = leaf(2.0), []
    handle = x.register_hook(lambda g: g + 1)
    x.register_hook(lambda g: seen.append(g.item()))
    h = x * x
    h.register_hook(lambda g: g * 10)
    (h + h + x).backward()
    assert (handle.remove(), handle.remove()) == (True, False)
    (x * 3).backward()
    assert (seen, x.grad.item()) == ([82, 3], 85)


def test_a_hook_on_any_of_several_results_is_called():
    x = leaf([1.0, 2.0])
    a, b = x.split(2)
    a.register_hook(lambda g: -g)
    (a * b).backward()
    assert x.grad.tolist() == [-2, 1]


def test_a_hook_that_writes_to_its_gradient_changes_no_other():
    x, y = leaf([1.0]), leaf([1.0])
    x.register_hook(lambda g: g.zero_())
    (x + y).sum().backward()
    assert (x.grad.item(), y.grad.item()) == (0, 1)


def test_a_hook_may_remove_itself():
    x = leaf(1.0)
    handle = x.register_hook(lambda g: handle.remove() and g * 5)
    for _ in range(2):
        x.backward()
    assert x.grad.item() == 6


def test_retain_grads_keeps_the_latest_gradient_after_the_earlier_hooks():
    h = (x := leaf(2.0)) * 3
    h.register_hook(lambda g: g * 2)
    h.retain_grads()
    h.register_hook(lambda g: g * 10)
    for factor in (1, 5):
        (h * factor).backward(retain_graph=True)
        assert h.gradient() == 2 * factor
    assert x.grad.item() == 360


def test_a_gradient_retained_under_create_graph_can_be_differentiated():
    (h := (x := leaf(2.0)) * 3).retain_grads()
    do.grad(h * h, x, create_graph=True)
    assert do.grad(h.grad + x, x)[0].item() == 7


@pytest.mark.parametrize(
    ("hook", "error", "message"),
    [
        (lambda g: g.sum(), ValueError, "a hook returned a gradient that does not fit.*shape"),
        (lambda g: g.astype("float64"), TypeError, "does not fit.*dtype"),
        (lambda g: 1.0, TypeError, "a tensor or None, got float"),
    ],
)
def test_a_bad_result_is_an_error_that_leaves_no_gradient(hook, error, message):
    x, y = leaf([1.0]), leaf([1.0])
    y.register_hook(hook)
    with pytest.raises(error, match=message):
        (x + y).backward()
    assert x.grad is y.grad is None


def test_what_cannot_have_a_hook_is_named():
    with pytest.raises(RuntimeError, match="stop_gradient=True"):
        do.ones([1]).register_hook(print)
    with pytest.raises(TypeError, match="a hook is a function"):
        leaf(1.0).register_hook(3)
    table = nn.Embedding(3, 2, sparse=True)
    table.weight.register_hook(print)
    with pytest.raises(RuntimeError, match="sparse gradient dense"):
        table(do.to_tensor([1])).sum().backward()


def test_copies_have_no_hooks():
    w = do.Parameter([1.0])
    w.register_hook(lambda g: g * 0)
    for twin in (copy.deepcopy(w), pickle.loads(pickle.dumps(w))):
        twin.backward()
        assert twin.grad.item() == 1


def test_a_hook_is_differentiated_unless_it_takes_values_out():
    def second(hook):
        x = leaf(2.0)
        h = x * 1
        handle = h.register_hook(hook)
        (slope,) = do.grad(h * h, x, create_graph=True)
        handle.remove()
        return do.grad(slope, x)[0].item()

    assert second(lambda g: g * g) == 16
    with pytest.raises(NotImplementedError, match="a hook took values out"):
        second(lambda g: g * g.item())


def run_with_hooks(way, *, in_backward=False):
    """One hook reads values, one uses a tensor of the forward pass, and one draws."""
    seen = []

    def loss_of(layers, x):
        h = layers[0](x)
        gate = h.detach().sigmoid()
        h.register_hook(lambda g: g * gate)
        h.register_hook(lambda g: g / (1 + len(seen)))
        h.register_hook(lambda g: seen.append(g.numpy()))
        return layers[1](h.T.T).square().mean()

    def prepare(layers, opt):
        layers[1].weight.register_hook(lambda g: g + do.randn(g.shape))
        return in_backward and opt.step_in_backward(1)

    return [trained(way, two_layers, loss_of, prepare=prepare), seen]


@pytest.mark.parametrize("way", WAYS)
def test_each_run_of_a_program_calls_the_hooks_as_eager_mode_does(way):
    assert_same_bits(run_with_hooks(way), run_with_hooks("eager"))


@pytest.mark.not_emulated
def test_a_step_in_backward_takes_what_a_parameters_hook_returns():
    def prepare(layers, opt, *, early):
        layers[1].weight.register_hook(lambda g: g.flatten().sort().reshape(g.shape))
        return early and opt.step_in_backward(1)

    def run(way, *, early):
        loss_of = lambda layers, x: layers(x).square().mean()  # noqa: E731
        return trained(way, two_layers, loss_of, prepare=lambda *x: prepare(*x, early=early))

    for way in ("eager", "whole step"):
        assert_same_bits(run(way, early=True), run("eager", early=False))


@pytest.mark.parametrize("make", [do.Parameter, leaf])
def test_a_captured_step_follows_hooks_that_come_and_go(make):
    w = make([1.0])

    @do.jit.to_static
    def step():
        w.clear_grad(False)
        (w * 2).backward()

    def gradient():
        step()
        return w.grad.item()

    assert gradient() == 2
    handle = w.register_hook(lambda g: g * 10)
    assert gradient() == 20
    handle.remove()
    assert gradient() == 2


def test_a_captured_forward_pass_can_hook_its_argument():
    @do.jit.to_static
    def reversing(x):
        x.register_hook(lambda g: -g)
        return x * 3

    for _ in range(2):
        w = leaf(1.0)
        reversing(w * 2).backward()
        assert w.grad.item() == -6


def test_a_captured_step_can_return_a_retained_gradient():
    w = do.Parameter([2.0])

    @do.jit.to_static
    def step():
        (h := w * 3).retain_grads()
        (h * h).backward()
        return h.grad

    assert step().item() == 12


class Reversing(nn.Layer):
    strength = 1.0

    def forward(self, x):
        h = x * 1
        h.register_hook(lambda g: g * h * -self.strength)
        return h


def test_a_recorded_hook_follows_the_layers_attribute():
    layer, x = do.jit.to_static(Reversing()), leaf(3.0)
    for layer.strength in (1.0, 2.0):
        assert do.grad(layer(x), x)[0].item() == -3 * layer.strength
    y, layer.strength = layer(x), 5.0
    with pytest.raises(RuntimeError, match=r"Reversing\.strength has changed"):
        y.backward()


class Gating(nn.Layer):
    """Its hook comes to a tensor of the forward pass through a property and a slot."""

    class Box:
        __slots__ = ("gate",)

    @property
    def gate(self):
        return self.box.gate

    def forward(self, x, strength):
        self.box, self.strength = self.Box(), strength
        self.box.gate = h = x * 1
        h.register_hook(lambda g: g * self.gate)
        h.register_hook(lambda g: g * self.strength)
        return do.grad(h, x)[0]


def test_a_hook_sees_what_this_call_has_put_in_attributes():
    layer = do.jit.to_static(Gating())
    found = [layer(leaf(x), strength).item() for x, strength in [(2.0, 1), (3.0, 10), (5.0, 1)]]
    assert found == [2, 30, 5]


def test_a_hook_may_use_a_free_size_and_a_gradient_of_the_program():
    w = do.Parameter(1.0)
    with static.program_guard(main := static.Program()):
        count = (x := static.data("x", [None])).shape[0]
        (w * 3).backward()
        w.register_hook(lambda g: g / count)
        w.register_hook(lambda g: g * w.grad)
        (w * x).sum().backward()
        total = w.grad
    assert static.Executor().run(main, {"x": np.float32([1, 3])}, [total])[0] == 3 + 2 * 3


def test_a_method_is_not_taken_for_a_global_variable_of_its_name(monkeypatch):
    w, seen = do.Parameter(1.0), []
    w.register_hook(lambda g: seen.append(g.mean().item()))
    with static.program_guard(main := static.Program()):
        monkeypatch.setitem(globals(), "mean", loss := w * static.data("x", []))
        loss.backward()
    static.Executor().run(main, {"x": 4.0})
    assert seen == [4]


@pytest.mark.parametrize(
    ("note", "message"), [(len, "cannot count calls"), (float, "cannot read a tensor's values")]
)
def test_a_recorded_hook_is_refused_what_only_a_call_in_each_run_could_do(note, message):
    def step(x):
        (h := x * 1).register_hook(lambda g: seen.append(note(g * h)))
        h.backward()

    seen = []
    with pytest.raises(RuntimeError, match=message):
        do.jit.to_static(step)(leaf([1.0]))


class Looking(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = do.Parameter([1.0]), do.zeros([1])

    def keep(self, gradient):
        self.seen = gradient

    def forward(self, x):
        (h := self.weight * x).register_hook(self.keep)
        (h * h).backward()
        return self.seen * 1


def _retained_inside():
    w = do.Parameter([1.0])
    do.jit.to_static(lambda: (h := w * 2).retain_grads() or h)().backward()


def _hooked_argument():
    (x := leaf([1.0])).register_hook(print)
    do.jit.to_static(lambda x: (x * 2).backward())(x)


def _drawing_before_a_draw():
    (w := do.Parameter([1.0])).register_hook(lambda g: g * do.rand([1]))
    do.jit.to_static(lambda: ((w * 2).backward(), do.rand([1])))()


def _older_tensor():
    w = do.Parameter([1.0])
    do.jit.to_static(lambda: w.register_hook(print))()


def _removed_outside():
    w = do.Parameter([1.0])
    do.jit.to_static(lambda: (w * 2).register_hook(print))().remove()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (_retained_inside, "Call both inside"),
        (_hooked_argument, "an argument has a hook"),
        (_drawing_before_a_draw, "a hook drew random numbers"),
        (_older_tensor, "on an older tensor inside a to_static"),
        (_removed_outside, "part of that function's program"),
        (lambda: do.jit.to_static(Looking())(do.ones([1])), r"a hook changed Looking\.seen"),
    ],
)
def test_what_a_captured_function_could_not_repeat_is_an_error(attempt, message):
    with pytest.raises(RuntimeError, match=message):
        attempt()


def test_a_program_with_a_hook_is_not_saved(tmp_path):
    with static.program_guard(main := static.Program()):
        h = nn.Linear(4, 4)(x := static.data("x", [None, 4]))
        handle, y = h.register_hook(print), h * 2
    with pytest.raises(ValueError, match=r"a gradient hook .* files run no code"):
        static.save_inference_model(tmp_path / "m", x, y, static.Executor(), program=main)
    with pytest.raises(ValueError, match=r"a gradient hook .* files run no code"):
        do.jit.save(nn.Sequential(nn.Linear(4, 4), Reversing()), tmp_path / "m", [do.ones([1, 4])])
    assert not list(tmp_path.iterdir())
    handle.remove()
    static.save_inference_model(tmp_path / "m", x, y, static.Executor(), program=main)


def test_a_module_refuses_a_parameters_hook():
    network, (x,) = nn.Linear(4, 4), batches(1)
    network.weight.register_hook(print)
    module = do.module.Module(network, nn.MSELoss())
    with pytest.raises(RuntimeError, match="callable grad_clip"):
        module.fit(do.io.NDArrayIter(x, np.zeros_like(x), 6), num_epoch=1)
