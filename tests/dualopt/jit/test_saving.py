"""Saved layers: loaded without their source, they run and train to the bits of the original."""

import copy
import random
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

import dualopt as do
from dualopt import amp, jit, nn, optimizer, regularizer, static
from dualopt.nn import functional as F
from dualopt.static import InputSpec
from dualopt.static.nn import cond, while_loop
from tests.bits import assert_same_bits
from tests.dualopt.control import modes
from tests.dualopt.control.test_modes import MODELS
from tests.dualopt.nn.test_models import Cnn, Transformer
from tests.dualopt.test_inference import mutated, run_saved, save_trained
from tests.eager.cases import CASES

TRAINING = ("batch_norm", "keep_statistic", "when_training")
EVALUATED = {case.op_name: case for case in CASES if case.op_name not in TRAINING}
ROWS = InputSpec([None, 3])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def reloaded(path):
    def save_and_load(layer, *input_spec, **options):
        jit.save(layer, path, list(input_spec) or None, **options)
        return jit.load(path)

    return save_and_load


def rows(count=2, **options):
    return do.to_tensor(np.random.default_rng(count).normal(size=(count, 3)), "float32", **options)


class Two(nn.Layer):
    """Two linear layers, in the forward pass that a test gives."""

    def __init__(self, function=lambda self, x: self.b(self.a(x))):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(3, 3), nn.Linear(3, 3), function

    def forward(self, x):
        return self.function(self, x)


def gradients(layer):
    layer(x := rows(stop_gradient=False)).square().sum().backward()
    return [x.grad, *(p.grad for p in layer.parameters())]


def fine_tuned(model, kind, mode):
    opt = optimizer.AdamW(0.01, parameters=model.parameters())

    def step(x, y):
        opt.minimize(loss := F.cross_entropy(model(x), y))
        opt.clear_grad()
        return loss

    if mode == "program":
        with static.program_guard(main := static.Program()):
            x = static.data("x", kind.spec.shape, kind.spec.dtype)
            loss = step(x, static.data("y", [None], "int64"))
    run = {
        "eager": lambda x, y: step(do.to_tensor(x), do.to_tensor(y)),
        "to_static": jit.to_static(step),
        "program": lambda x, y: static.Executor().run(main, {"x": x, "y": y}, [loss])[0],
    }[mode]
    batches = (kind.batch(np.random.default_rng(seed), 3) for seed in range(2))
    return [run(x, np.arange(3)) for x in batches], model.state_dict()


@pytest.mark.not_emulated
@pytest.mark.parametrize(
    ("kind", "mode"), [(Transformer, "eager"), (Cnn, "to_static"), (Transformer, "program")]
)
def test_a_loaded_layer_trains_to_the_bits_of_the_original_in_evaluation(kind, mode, reloaded):
    loaded = reloaded(model := kind(), kind.spec)
    assert all(layer.training for layer in model.sublayers(include_self=True))
    assert not loaded.training
    assert_same_bits(fine_tuned(loaded, kind, mode), fine_tuned(model.eval(), kind, "eager"))


@pytest.mark.host_only
@pytest.mark.parametrize("case", EVALUATED.values(), ids=str)
def test_each_op_keeps_its_value_and_its_gradient(case, reloaded):
    arrays = case.arrays("float32")
    specs = [InputSpec([None] * a.ndim if case.free else a.shape, a.dtype) for a in arrays]

    def outcome(function):
        do.seed(0)
        inputs = [do.to_tensor(a, stop_gradient=case.writes or a.dtype.kind != "f") for a in arrays]
        if not (result := function(*inputs)).stop_gradient:
            (result * result).sum().backward()
        return result, result.stop_gradient, [x.grad for x in inputs]

    def function(*inputs):
        return case.op(*inputs)

    assert_same_bits(outcome(reloaded(function, *specs)), outcome(function))


@pytest.mark.host_only
def test_it_loads_in_a_new_process_and_as_an_inference_model(path):
    jit.save(model := Two(), path, [InputSpec([None, 3], name="features")])
    script = (
        "import sys, dualopt;"
        f"print(dualopt.jit.load(sys.argv[1])(dualopt.to_tensor({rows().tolist()})).tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert printed.strip() == str(model(rows()).tolist())
    assert static.load_inference_model(path, static.Executor())[1] == ["features"]
    assert_same_bits(run_saved(path, rows().numpy()), [model(rows())])


@pytest.mark.not_emulated
@pytest.mark.parametrize("forward", MODELS)
def test_branches_and_loops_are_saved_and_trained(forward, reloaded):
    def trained(change, wrap=lambda layer: layer):
        model = modes.begin()[0].eval()
        model.forward = partial(forward, model)
        layer = wrap(change(model))
        opt, losses = optimizer.SGD(0.1, layer.parameters()), []
        for x, n in modes.batches((2, 0, 3)):
            opt.minimize(loss := layer(do.to_tensor(x), do.to_tensor(n)).square().mean())
            opt.clear_grad()
            losses.append(loss)
        return losses, layer.state_dict()

    def load(model):
        return reloaded(model, InputSpec([None, 4]), InputSpec([], "int64"))

    expected = trained(lambda model: model)
    assert_same_bits(trained(load), expected)
    if forward.__name__ in ("nested", "written_in_place", "several_results"):
        assert_same_bits(trained(load, jit.to_static), expected)


def twice(body, x):
    return while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, body(h)), [0, x])[1]


def marked(x):
    x.stop_gradient = True
    return x


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: self.b(self.a(x).detach()),
        lambda self, x: self.b(marked(self.a(x))),
        lambda self, x: self.b(do.no_grad(self.a)(x)) + x,
        lambda self, x: self.b(x @ self.a.weight.detach()) + self.a(x),
        lambda self, x: (h := self.a(x)) + (self.b(h).round() - h).detach(),
        lambda self, x: self.b(x.detach()) * self.a(x),
        lambda self, x: self.b(cond(x.sum() < 99, lambda: self.a(x).detach(), lambda: x)),
        lambda self, x: self.b(cond(x.sum() < 99, lambda: self.a(x), lambda: x.detach())),
        lambda self, x: self.b(twice(self.a, x)),
        lambda self, x: self.b(twice(lambda h: h.detach(), self.a(x))),
        lambda self, x: self.b(do.no_grad(twice)(lambda h: h, self.a(x))),
        lambda self, x: self.b(do.autograd.recompute(lambda: self.a(x).detach() * self.a(x))),
        lambda self, x: self.b(self.a(x) * do.rand([3])),
    ],
)
def test_gradients_stop_where_they_did_even_if_it_was_saved_frozen(function, frozen, reloaded):
    model = Two(function)
    for parameter in model.parameters():
        parameter.trainable = not frozen
    loaded = reloaded(model, ROWS)
    for parameter in (*model.parameters(), *loaded.parameters()):
        assert parameter.trainable != frozen
        parameter.trainable = True
    found = []
    for layer in (loaded, jit.to_static(copy.deepcopy(loaded)), model):
        do.seed(0)
        found.append(gradients(layer))
    assert_same_bits(found[:2], found[2:] * 2)


def test_a_detached_result_stays_detached(reloaded):
    loaded = reloaded(Two(lambda self, x: (h := self.a(x), h.detach(), self.b.bias)), ROWS)
    kept, detached, bias = loaded(rows())
    assert (kept.stop_gradient, detached.stop_gradient) == (False, True) and bias is loaded.b.bias


def test_members_keep_their_keys_ties_and_attributes(reloaded):
    model = Two(lambda self, x: self.b(self.a(x)) * self.scale + self.shift)
    model.b.weight, model.unused = model.a.weight, nn.Sequential(nn.BatchNorm1D(2))
    model.register_buffer("scale", do.full([3], 2.0))
    model.register_buffer("shift", do.ones([3]), persistable=False)
    model.a.bias.trainable = model.b.bias.need_clip = False
    model.b.bias.regularizer = regularizer.L1Decay(0.5)
    model.b.bias.optimize_attr["learning_rate"] = 0.25
    loaded = reloaded(reloaded(model, ROWS))

    def attributes(layer):
        return [
            (key, p.trainable, p.need_clip, p.regularizer, dict(p.optimize_attr))
            for key, p in layer.named_parameters()
        ]

    assert attributes(loaded) == attributes(model) and loaded.b.weight is loaded.a.weight
    assert_same_bits(loaded.state_dict(), model.state_dict())
    model.scale.set_value(rows(1)[0])
    loaded.set_state_dict(model.state_dict())
    loaded.b.bias = model.b.bias = do.Parameter([1.0, 2.0, 3.0])
    assert_same_bits(loaded(rows()), model(rows()))
    with pytest.raises(TypeError, match=r"has dtype float64, but the layer was saved with float32"):
        loaded.to(dtype="float64")(rows())


def test_a_transposed_parameter_keeps_its_layout(reloaded):
    (model := Two()).a.weight = do.Parameter(rows(3).T)
    loaded = reloaded(model, ROWS)
    assert loaded.a.weight._data.strides == model.a.weight._data.strides == (4, 12)
    assert_same_bits(loaded.a.weight, model.a.weight)


def test_saving_leaves_the_layer_and_the_generator_as_they_were(reloaded):
    def function(self, x):
        self.a.bias.stop_gradient = True
        self.last = self.a(x)
        self.seen.append(x)
        self.calls.add_(1)
        return self.last + do.rand([3])

    model = Two(function)
    model.seen = []
    model.register_buffer("calls", do.zeros([]))
    model.b.eval()
    do.seed(3)
    loaded = reloaded(model, ROWS)
    drawn = do.rand([2])
    do.seed(3)
    assert_same_bits(drawn, do.rand([2]))
    assert (model.training, model.b.training, model.seen) == (True, False, [])
    assert model.a.bias.trainable and not hasattr(model, "last")
    gradients(loaded)
    assert (model.calls.item(), loaded.calls.item(), loaded.a.bias.grad) == (0, 1, None)


class Pair(NamedTuple):
    first: object
    second: object


@dataclass
class Output:
    total: object
    size: object


def nested(x, scale, more, *, shift=None):
    total = x * scale + more["pair"].first - more["rest"][0] + (0 if shift is None else shift)
    return {"out": Output(total, x.shape[0]), 7: [x, (None, "text")], "pair": Pair(total, 1.5)}


def test_arguments_and_results_keep_their_nests(reloaded):
    loaded = reloaded(nested, ROWS, 2.0, {"pair": Pair(ROWS, None), "rest": [rows(1)]})
    x, y, z = rows(4), rows(4) + 1, rows(1)
    more = {"rest": (z,), "pair": Pair(y, None)}
    for found in (loaded(x, 2.0, more), loaded(more=more, x=x), loaded(x, y, z.numpy())):
        assert list(found) == ["out", 7, "pair"] and found[7] == [x, (None, "text")]
        assert_same_bits(found["out"].total, nested(x, 2.0, more)["out"].total)
        assert (found["out"].size.item(), found["pair"].second) == (4, 1.5)
    for args, kwargs, message in [
        ((x, 3.0, more), {}, "saved with 2.0 as scale, got 3.0"),
        ((x, 2.0), {}, "lacks the argument 'more'"),
        ((x, 2.0, more), {"shift": x}, r"arguments \['x', 'scale', 'more'\]"),
        ((x, 2.0, {"pair": more["pair"]}), {}, r"dict of the keys \['pair', 'rest'\] as more"),
        ((x, 2.0, more | {"rest": [1.0]}), {}, "must be a tensor, got float"),
        ((x, y, y), {}, r"shape \[4, 3\], but the layer was saved with \[1, 3\]"),
        ((x.astype("float64"), y, z), {}, "'x' has dtype float64"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            loaded(*args, **kwargs)


def test_the_call_comes_from_to_static_if_none_is_given(reloaded):
    model = jit.to_static(Two(), [ROWS])
    assert_same_bits(reloaded(model)(rows(5)), model(rows(5)))
    function = jit.to_static(nested)
    with pytest.raises(ValueError, match="Give it an input_spec"):
        reloaded(function)
    more = {"pair": Pair(rows(1), None), "rest": [rows(1)]}
    function(rows(), 1.0, more)
    function(rows(), 3.0, more, shift=rows())
    x = rows(5)
    expected = nested(x, 3.0, more, shift=x)["out"].total
    assert_same_bits(reloaded(function)(x, 3.0, more, shift=x)["out"].total, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: do.stack(list(x)[::-1]),
        lambda x: -x if x.shape[0] == 2 else x,
        lambda x: x if x.shape[0] != 2 else -x,
        lambda x: -x if x.shape == [2, 3] else x,
        lambda x: -x if x.shape[0] < 3 else x,
        lambda x: -x if x.shape[0] in {2, 4} else x,
    ],
)
def test_the_last_calls_batch_size_is_fixed_if_python_looks_at_it(function, reloaded):
    expected = (function := jit.to_static(function))(rows())
    assert_same_bits((loaded := reloaded(function))(rows()), expected)
    with pytest.raises(ValueError, match=r"saved with \[2, 3\]"):
        loaded(rows(3))


def test_a_batch_of_one_is_fixed_if_it_is_squeezed(reloaded):
    function = jit.to_static(lambda x: x[:, :1].squeeze())
    assert function(rows(1)).shape == reloaded(function)(rows(1)).shape == []
    assert function(rows(2)).shape == [2] and reloaded(function)(rows(5)).shape == [5]


def test_keywords_of_the_last_call_keep_the_positions_of_the_signature(reloaded):
    function, x, y = jit.to_static(lambda a, b=0, c=0: a - b - 2 * c), rows(), rows() + 1
    function(b=y, a=x)
    assert_same_bits(reloaded(function)(x, y), x - y)
    function(x, c=y)
    assert_same_bits((loaded := reloaded(function))(x, c=y), x - 2 * y)
    with pytest.raises(TypeError, match="of which 1 may come by position"):
        loaded(x, y)


def test_a_layers_own_eval_is_not_repeated_in_each_call(reloaded):
    class Merging(Two):
        def eval(self):
            self.a.weight.set_value(self.a.weight + self.b.weight)
            return super().eval()

    with pytest.raises(ValueError, match=r"Merging.eval\(\) writes .* Call eval\(\) before"):
        reloaded(Merging(), ROWS)
    for model in (Merging().eval(), nn.Sequential(Merging())):
        assert_same_bits(reloaded(model, ROWS)(rows()), model(rows()))


def test_a_function_brings_its_layers_parameters_and_a_method_its_owners(reloaded):
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
    loaded = reloaded(lambda x: model(x) + 1, ROWS)
    assert model.training and len(loaded.parameters()) == 2
    assert_same_bits(loaded(rows()), model.eval()(rows()) + 1)
    assert list(reloaded(model.forward, ROWS).state_dict()) == list(model.state_dict())


def test_output_spec_prunes_ops_and_inputs(reloaded):
    def function(x, label):
        return {"loss": F.cross_entropy(x, label), "outputs": (x + 1, x * 2)}

    specs = ROWS, InputSpec([None], "int64")
    loaded = reloaded(function, *specs, output_spec=[2, 1], input_names_after_prune=["x"])
    assert_same_bits(loaded(rows()), [rows() * 2, rows() + 1])
    assert len(loaded.program()) == 2
    with pytest.raises(ValueError, match=r"the outputs need \['label'\]"):
        reloaded(function, *specs, input_names_after_prune=["x"])


def test_forward_hooks_are_recorded(reloaded):
    (model := Two()).register_forward_post_hook(lambda layer, inputs, output: -output)
    model.a.register_forward_pre_hook(lambda layer, inputs: inputs[0] + 1)
    assert_same_bits(reloaded(model, ROWS)(rows()), model(rows()))
    assert_same_bits(reloaded(model, ROWS, with_hook=False)(rows()), -model(rows()))


def test_a_mask_that_was_saved_as_a_constant_cannot_lose_its_gradient_unnoticed(reloaded):
    x, mask = do.rand([1, 3, 1, 2]), do.zeros([3, 3])
    loaded = reloaded(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask), x, mask)
    mask.stop_gradient = False
    with pytest.raises(RuntimeError, match="a mask that needed no gradient"):
        loaded(x, mask).sum().backward()


def test_it_keeps_the_precision_in_which_it_was_recorded(reloaded):
    with amp.auto_cast(dtype="bfloat16"):
        loaded = reloaded(model := Two(), ROWS)
        expected = gradients(model)
    assert loaded(rows()).dtype == "bfloat16"
    assert_same_bits(gradients(loaded), expected)


def test_what_only_no_grad_allows_is_saved_for_inference(reloaded):
    def function(self, x):
        (out := do.zeros([2, 3]))[:] = self.a(x)
        return out

    with do.no_grad():
        assert not (plain := reloaded(Two(), ROWS)).training
        loaded = reloaded(model := Two(function), rows())
        assert_same_bits(loaded(rows()), model(rows()))
    assert all(gradient is not None for gradient in gradients(plain))
    with pytest.raises(RuntimeError, match="saved for inference"):
        loaded(rows())


@pytest.mark.not_emulated
def test_an_inference_model_loads_as_a_layer_that_passes_no_gradient(path):
    model, x = save_trained(Cnn, path), Cnn.batch(np.random.default_rng(0), 2)
    assert_same_bits((loaded := jit.load(path))(x), model(do.to_tensor(x)))
    assert not loaded.parameters()
    with pytest.raises(RuntimeError, match="saved for inference"):
        loaded(do.to_tensor(x, stop_gradient=False))


@pytest.mark.parametrize(
    ("function", "trains"),
    [
        (lambda self, x: self.b(F.relu(self.a(x))).split(3, 1)[1], True),
        (lambda self, x: self.b(do.where((h := self.a(x.detach())) > 0, h, 0)), True),
        (lambda self, x: self.b(self.a(x).detach()), False),
        (lambda self, x: self.b(self.a(x)).detach(), False),
        (lambda self, x: self.b(do.no_grad(self.a)(x)), False),
        (lambda self, x: self.a(x @ self.a.weight.detach()), False),
        (lambda self, x: self.b(F.dropout(self.a(x))), False),
        (lambda self, x: nn.BatchNorm1D(3)(x), False),
        (lambda self, x: twice(self.a, x), False),
    ],
)
def test_an_inference_model_has_parameters_only_if_its_gradients_are_right(function, trains, path):
    model = Two(function)
    with static.program_guard(static.Program()):
        x = static.data("x", [None, 3])
        static.save_inference_model(path, x, model(x), static.Executor())
    loaded = jit.load(path)
    assert len(loaded.parameters()) == 4 * trains
    for layer in (loaded, model) if trains else ():
        layer(rows()).square().sum().backward()
    for ours, theirs in zip(loaded.parameters(), model.parameters(), strict=False):
        assert_same_bits(ours.grad, theirs.grad)


def test_a_value_that_python_read_draws_a_warning(reloaded):
    with pytest.warns(UserWarning, match=r"the value of linear.*is fixed in the saved program"):
        reloaded(Two(lambda self, x: x * self.a.bias.tolist()[0]), ROWS)


def stepping(self, x):
    self.a(x).sum().backward()
    return x


class Through(do.autograd.PyLayer):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


def hooking(self, x):
    (h := self.a(x)).register_hook(lambda gradient: -gradient)
    return h


def carrying(self, x):
    self.state = self.state + x
    return self.state


def carrying_pair(self, x):
    self.state["pair"] = (self.state["pair"][1], self.state["pair"][0] + x)
    return self.state["pair"][1]


def with_members(function, **members):
    model = Two(function)
    for name, make in members.items():
        setattr(model, name, make(model))
    return model


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: Two(lambda self, x: (self.b(h := self.a(x)), marked(h))), {}, "after it has used"),
        (lambda: Two(lambda self, x: F.dropout(x)), {}, "has dropout .* even after eval"),
        (lambda: Two(lambda self, x: Through.apply(x)), {}, "the PyLayer Through"),
        (lambda: Two(hooking), {}, "holds a gradient hook"),
        (
            lambda: with_members(Two().function, handle=lambda m: m.a.bias.register_hook(abs)),
            {},
            "'a.bias' has a gradient hook",
        ),
        (lambda: Two(stepping), {}, "this one trains"),
        (lambda: with_members(carrying, state=lambda m: do.ones([3])), {}, "replaces .* Two.state"),
        (
            lambda: with_members(carrying_pair, state=lambda m: {"pair": (rows(1), rows(1))}),
            {},
            "replaces .* Two.state",
        ),
        (
            lambda: with_members(lambda m, x: x @ m.view, view=lambda m: m.a.weight.detach().T),
            {},
            "keeps a view of 'a.weight'",
        ),
        (lambda: with_members(Two().function, program=lambda m: m.a), {}, "attribute 'program'"),
        (lambda: Two(lambda self, x: [x, self]), {}, r"the result\[1\] is a Two"),
        (Two, {"output_spec": [1]}, "the result has 1 tensors"),
        (Two, {"input_names_after_prune": ["y"]}, r"must list some of \['x'\]"),
        (Two, {"input_spec": [ROWS, ROWS]}, r"does not fit the parameters \(x\)"),
        (Two, {"skip_forward": True}, r"no options \['skip_forward'\]"),
        (lambda: Two, {}, "takes a Layer or a function"),
    ],
)
def test_what_cannot_be_saved_is_refused_and_the_old_file_stays(make, options, message, path):
    jit.save(model := Two(), path, [ROWS])
    with pytest.raises((TypeError, ValueError), match=message):
        jit.save(make(), path, **{"input_spec": [ROWS]} | options)
    assert_same_bits(jit.load(path)(rows()), model(rows()))


@pytest.mark.host_only
def test_a_damaged_description_loads_or_raises_a_value_error(path):
    jit.save(Two(lambda self, x: {"y": Pair(self.a(x), None)}), path, [ROWS])
    data, rng, loads = do.load(f"{path}.program.safetensors"), random.Random(0), 0
    for _ in range(300):
        with suppress(ValueError):
            jit.TranslatedLayer(data | {"layer": mutated(data["layer"], rng)})
            loads += 1
    assert 0 < loads < 300
    data["layer"]["members"][0]["key"] = "__class__.forward"
    do.save(data, f"{path}.program.safetensors")
    with pytest.raises(ValueError, match=r"cannot load .*model.program.*attribute '__class__'"):
        jit.load(path)


def test_an_input_spec_gains_and_loses_a_batch_axis():
    spec = InputSpec.from_numpy(np.ones(3, "float32"), "x")
    assert repr(spec.batch(None)) == "InputSpec(shape=(-1, 3), dtype=float32, name='x')"
    function = jit.to_static(lambda x: x + 1, [spec])
    assert spec.unbatch().unbatch().shape == () and function(rows()).shape == [2, 3]
    with pytest.raises(ValueError, match="no axis"):
        spec.unbatch()
