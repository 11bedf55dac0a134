"""A captured function follows what it reads of layers and tensors, and repeats what it sets."""

import copy
import pickle
import threading
from collections import deque
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from types import SimpleNamespace

import numpy as np
import pytest

import dualopt as do
from dualopt import amp, jit, nn, optimizer, static
from tests.bits import assert_same_bits
from tests.dualopt.jit.test_function import counted


def assert_as_eager(script):
    results = []
    for capture in (lambda function: function, jit.to_static):
        do.seed(0)
        results.append(script(capture))
    assert_same_bits(*results)


READERS = {
    "item": lambda x, t: x * t.item(),
    "bool": lambda x, t: x * 2 if t else x,
    "index": lambda x, t: x[t:],
    "fill value": lambda x, t: do.full([4], t),
    "array": lambda x, t: x * float(np.asarray(t)),
    "tolist of a detached one": lambda x, t: x * t.detach().tolist(),
    "dlpack": lambda x, t: x * np.from_dlpack(t).item(),
    "format": lambda x, t: x * int(f"{t:d}"),
    "repr": lambda x, t: x * repr(t).endswith("1)"),
    "pickle": lambda x, t: x * pickle.loads(pickle.dumps(t)),
}


@pytest.mark.host_only
@pytest.mark.parametrize("reader", READERS)
def test_a_value_that_reaches_the_host_is_followed_with_one_program_for_each(reader):
    t, x = do.to_tensor(1), do.ones([4])
    captured, recordings = counted(lambda x: READERS[reader](x, t))
    for value in (1, 0, 0, 1):
        np.from_dlpack(t)[...] = value  # a write that no op sees
        assert_same_bits(captured(x), READERS[reader](x, t))
    assert len(recordings) == 2


def test_a_deep_copy_is_made_by_each_call():
    def script(capture):
        t = do.to_tensor([1.0])

        @capture
        def bump(x):
            return copy.deepcopy(t).add_(x), copy.deepcopy(x).scale_(3), x + 0

        return [(bump(do.ones([1])), t.scale_(2).clone()) for _ in range(3)]

    assert_as_eager(script)


def test_reading_what_the_call_has_changed_raises_at_the_users_line():
    t = do.to_tensor([1.0])

    def bump():
        t.add_(1)
        assert "known only when the program runs" in repr(t)
        return t.item()

    with pytest.raises(RuntimeError, match="and then reads its values") as caught:
        jit.to_static(bump)()
    assert any("t.item()" in str(entry.statement) for entry in caught.traceback)
    assert t.item() == 1


def test_what_a_step_changes_besides_parameters_is_never_read_stale():
    w, scaler = do.Parameter([1.0]), amp.GradScaler()
    opt = optimizer.Momentum(0.5, parameters=[w])

    def skipped():
        scaler.scale(w.sum()).backward()
        scaler.step(opt)
        return scaler.last_step_skipped()

    with pytest.raises(RuntimeError, match="and then reads its values"):
        jit.to_static(skipped)()
    opt.minimize(w.sum())
    (state,) = opt.state_dict()["state"].values()
    with pytest.raises(RuntimeError, match=r"test_guards.py:\d+, as it was before the step"):
        jit.to_static(lambda: (opt.minimize(w.sum()), state["velocity"].item())[1])()


@pytest.mark.host_only
def test_a_tensor_cannot_be_both_exported_and_changed():
    t = do.to_tensor([1.0])
    for function in lambda: (np.from_dlpack(t), t.add_(1)), lambda: np.from_dlpack(t).fill(5):
        with pytest.raises(RuntimeError, match="through DLPack"):
            jit.to_static(function)()


def test_a_written_argument_may_alias_only_what_was_read_before():
    w = do.Parameter([4.0])
    assert jit.to_static(lambda v: (w.detach() * 1, v.scale_(0.5)))(w.detach())[0].item() == 4
    with pytest.raises(ValueError, match="shares memory"):
        jit.to_static(lambda v: (v.scale_(0.5), w.detach() * 1))(w.detach())
    assert w.item() == 2


@dataclass
class Settings:
    gain: float = 1.0


class Net(nn.Layer):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), nn.Linear(2, 2)
        self.factors, self.table, self.plain = [1.0, {"k": 2.0}], np.ones(2, "f"), [nn.ReLU()]
        self.settings, self.options = Settings(), SimpleNamespace(sign=0.0)

    def loss(self, x):
        y = self.plain[0](self.body(x)) @ self.head.weight * self.factors[1]["k"]
        y = (
            y * do.to_tensor(self.table) * self.settings.gain
            + self.shift
            + getattr(self, "more", 0)
        )
        penalty = sum(p.abs().sum() for p in self.parameters() if not p.stop_gradient)
        return y.sum() + penalty, x * self.options.sign, self.head.bias.detach() * 1


CHANGES = {
    "a sublayer": lambda m: setattr(m, "body", nn.Linear(2, 2)),
    "a weight of a layer not called": lambda m: setattr(m.head, "weight", do.Parameter(do.eye(2))),
    "delattr": lambda m: delattr(m.body, "1"),
    "append": lambda m: m.body.append(nn.Sigmoid()),
    "insert": lambda m: m.body.insert(0, nn.Sigmoid()),
    "a new parameter": lambda m: m.head.add_parameter("extra", do.Parameter([3.0])),
    "a new attribute": lambda m: setattr(m, "more", 2),
    "vars": lambda m: vars(m).update(more=3),
    "a class attribute": lambda m: setattr(type(m), "shift", 1.0),
    "a method": lambda m: setattr(m.body[1], "forward", do.exp),
    "a nested dict": lambda m: m.factors[1].update(k=3.0),
    "a plain list of layers": lambda m: m.plain.insert(0, nn.Sigmoid()),
    "an array": lambda m: m.table.fill(2),
    "a dataclass": lambda m: setattr(m.settings, "gain", 2.0),
    "the sign of a zero": lambda m: setattr(m.options, "sign", -0.0),
    "freezing": lambda m: setattr(m.head.bias, "stop_gradient", True),
    "a dtype": lambda m: m.head.to(dtype="float64"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_layer_is_followed(change):
    model, x = type("Own", (Net,), {})(), do.to_tensor([[1.0, -2.0], [-1.0, 2.0]])
    loss, recordings = counted(lambda x: model.loss(x))
    before = loss(x)
    model.unread, model.settings.gain = 1, float("1")
    assert_same_bits(loss(x), before)
    assert len(recordings) == 1
    CHANGES[change](model)
    assert_same_bits(loss(x), model.loss(x))
    assert len(recordings) == 2


class Recurrent(nn.Layer):
    def __init__(self):
        super().__init__()
        self.cell, self.recordings = nn.Linear(2, 2), threading.local()
        self.register_buffer("state", do.zeros([2]))
        self.recordings.count = 0

    def forward(self, x):
        self.recordings.count += 1
        self.state = self.cell(self.state + x).tanh()
        self.extras = {"penalty": self.state.square().sum()}
        return nn.Sigmoid()(self.state).sum()


def test_a_tensor_that_forward_replaces_is_fed_and_keeps_its_gradient():
    def script(capture):
        model = capture(Recurrent())
        losses = [model(do.randn([2])) + model.extras["penalty"] for _ in range(6)]
        sum(losses).backward()
        assert capture is not jit.to_static or model.recordings.count == 2
        return losses, model.state_dict(), model.cell.weight.grad

    assert_as_eager(script)


def test_a_tensor_that_is_only_put_back_stays_readable():
    layer = nn.Layer()
    layer.count = do.to_tensor(2)

    @jit.to_static
    def repeat(x):
        layer.count = layer.count.astype("int64")
        return x if layer.training else x * layer.count.item()

    assert repeat(do.ones([])).item() == 1
    layer.eval()
    assert repeat(do.ones([])).item() == 2


def test_counters_lists_and_lazy_members_end_as_in_eager_code():
    def script(capture):
        model = nn.Layer()
        model.calls, model.cache, model.doomed = 0, [], 1

        @capture
        def call(x):
            if not hasattr(model, "lazy"):
                model.lazy = nn.Linear(2, 2)
                model.lazy.register_buffer("offset", do.ones([2]))
                del model.doomed
            model.calls += 1
            model.cache.append(model.lazy(x).detach() + model.lazy.offset)
            return do.concat(model.cache).sum() * model.calls

        results = [call(do.randn([2])) for _ in range(4)]
        return results, model.calls, model.cache, hasattr(model, "doomed"), model.state_dict()

    assert_as_eager(script)


def test_converting_a_parameter_of_which_only_the_gradient_is_read_is_followed():
    def script(capture):
        layer = nn.Linear(2, 2)
        step = capture(optimizer.SGD(0.5, layer.parameters()).step)
        for dtype in ("float32", "float64", "float32"):
            layer.to(dtype=dtype)(do.randn([1, 2], dtype)).sum().backward()
            step()
        return layer.state_dict()

    assert_as_eager(script)


def test_a_free_size_is_left_as_a_number():
    layer = nn.Layer()
    note = jit.to_static(lambda x: setattr(layer, "rows", x.shape[0]), [static.InputSpec([None])])
    assert [note(do.ones([n])) or repr(layer.rows) for n in (2, 5)] == ["2", "5"]


def test_a_recording_that_fails_or_does_not_run_leaves_layers_as_they_were():
    model = Recurrent()
    model.log = [1]
    before = dict(vars(model))

    def scramble(x, fails):
        del model.cell.bias
        model.log.append(model.state + x)
        model.state, model.new = x * 2, 1
        del model.cell
        if fails:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jit.to_static(scramble)(do.ones([2]), True)
    jit.to_static(scramble).program(do.ones([2]), False)
    assert list(vars(model)) == list(before) and model.log == [1]
    assert all(vars(model)[name] is value for name, value in before.items())
    assert list(model.cell.state_dict()) == ["weight", "bias"]
    assert "__getattribute__" not in vars(nn.Layer)  # eager code pays for no hook


def test_a_flag_that_is_read_and_then_set_is_followed():
    def script(capture):
        w, results = do.Parameter([2.0]), []

        @capture
        def once():
            y = w * w
            w.stop_gradient = True
            return y

        for unfreeze in (False, True, False, False):
            results += [once().stop_gradient, w.stop_gradient]
            w.stop_gradient = not unfreeze
        return results

    assert_as_eager(script)


def test_recording_again_and_again_warns_once_and_names_the_cause():
    layer = nn.Layer()
    layer.step = 0
    count = jit.to_static(lambda: setattr(layer, "step", layer.step + 1))
    with pytest.warns(UserWarning, match="for a change in Layer.step") as caught:
        for _ in range(50):
            count()
    assert layer.step == 50 and len(caught) == 1


@pytest.mark.parametrize(
    ("spec", "given"),
    [({"typo": static.InputSpec([9])}, {"a": 1}), ([None, static.InputSpec([9])], [1])],
)
def test_an_input_spec_for_an_item_that_the_call_lacks_is_refused(spec, given):
    with pytest.raises(ValueError, match="input_spec describes .* but the argument has"):
        jit.to_static(lambda q: q, [spec])(given)


@dataclass(slots=True)
class Slotted:
    factor: object = 1.0


# name: how to make it, to read its number, and to write one
HOLDERS = {
    "deque": (lambda: deque([1.0], maxlen=2), itemgetter(-1), deque.append),
    "slots": (Slotted, attrgetter("factor"), lambda held, x: setattr(held, "factor", x)),
    "array of objects": (
        lambda: np.array([1.0, None]),
        itemgetter(0),
        lambda held, x: held.__setitem__(0, x),
    ),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_rarer_container_is_followed_and_written_by_each_call(holder):
    make, read, write = HOLDERS[holder]

    class Doubling(nn.Layer):
        def forward(self, x):
            write(self.held, read(self.held) * 2)
            return x * read(self.held)

    def script(capture):
        layer, results = capture(Doubling()), []
        layer.held = make()
        for start in (1.0, 3.0, 1.0, 1.0):
            write(layer.held, start)
            results += [layer(do.ones([1])), do.to_tensor(read(layer.held))]
        return results

    assert_as_eager(script)
