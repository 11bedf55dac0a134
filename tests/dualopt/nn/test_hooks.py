"""Forward hooks, in eager mode and in programs."""

import copy

import pytest

import dualopt
from dualopt import jit, nn, static


def appending(letter):
    return lambda layer, inputs, *output: (output or inputs)[0] + letter


def test_hooks_run_in_order_until_they_are_removed():
    layer = nn.Identity()
    layer.register_forward_post_hook(appending("d"))
    layer.register_forward_pre_hook(appending("b"))
    layer.register_forward_pre_hook(appending("a"), prepend=True)
    layer.register_forward_post_hook(lambda layer, inputs, output: None)
    with layer.register_forward_post_hook(appending("c"), prepend=True) as handle:
        assert layer("") == "abcd"
    handle.remove()
    assert layer("") == "abd" and layer.forward("") == "" and nn.Identity()("") == ""


def test_a_handle_removes_only_its_own_registration():
    layer, hook = nn.Identity(), appending("a")
    first, _ = (layer.register_forward_post_hook(hook) for _ in range(2))
    twin, twins_handle = copy.deepcopy((layer, first))
    twins_handle.remove()
    assert (layer(""), twin("")) == ("aa", "a")


def test_a_hook_may_remove_itself():
    layer = nn.Identity()
    handle = layer.register_forward_pre_hook(lambda layer, inputs: handle.remove() or "once")
    assert [layer(""), layer("")] == ["once", ""]


def test_hooks_with_kwargs_see_and_replace_them():
    layer = nn.Identity()
    layer.register_forward_pre_hook(lambda _, x, kw: ((), {"input": x[0] + 1}), with_kwargs=True)
    layer.register_forward_post_hook(lambda *given: given[1:], with_kwargs=True)
    assert layer(1) == ((), {"input": 2}, 2)
    layer.register_forward_pre_hook(lambda _, x, kw: x, with_kwargs=True)
    with pytest.raises(TypeError, match=r"must return None or \(inputs, kwargs\)"):
        layer(1)
    with pytest.raises(TypeError, match="hook must be a function"):
        layer.register_forward_pre_hook(None)


def test_only_an_always_called_hook_runs_after_an_error():
    layer, seen = nn.Layer(), []
    layer.register_forward_post_hook(lambda *given: seen.append("plain"))
    layer.register_forward_post_hook(lambda *given: 1 / 0, always_call=True)
    layer.register_forward_post_hook(lambda *given: seen.append(given[2]), always_call=True)
    with pytest.raises(NotImplementedError), pytest.warns(UserWarning, match="ZeroDivisionError"):
        layer()
    assert seen == [None]


@pytest.mark.parametrize("whole_layer", [False, True])
def test_to_static_follows_hooks_as_they_come_and_go(whole_layer):
    model, x = nn.Sequential(nn.Identity()), dualopt.ones([1])
    run = jit.to_static(model if whole_layer else lambda x: model(x))
    assert run(x).item() == 1
    inner = model[0].register_forward_pre_hook(lambda layer, inputs: inputs[0] + 2)
    assert run(x).item() == 3
    outer = model.register_forward_post_hook(lambda layer, inputs, output: output * 2)
    assert run(x).item() == 6
    inner.remove()
    with model[0].register_forward_pre_hook(lambda layer, inputs: inputs[0] + 4):
        assert run(x).item() == 10
    assert run(x).item() == 2
    outer.remove()
    assert run(x).item() == 1


def test_under_to_static_a_hook_leaves_each_calls_output_in_an_attribute():
    layer = nn.ReLU()
    layer.register_forward_post_hook(lambda layer, inputs, output: setattr(layer, "seen", output))
    run = jit.to_static(lambda x: layer(x) + 1)
    for value in (1.0, 2.0, 3.0):
        run(dualopt.full([1], value))
        assert layer.seen.item() == value


def test_a_hook_that_a_to_static_function_adds_and_removes_is_recorded_once():
    layer, recordings = nn.Identity(), []

    @jit.to_static
    def run(x):
        recordings.append(x)
        with layer.register_forward_post_hook(lambda layer, inputs, output: output * 2):
            return layer(x)

    assert [run(dualopt.ones([1])).item() for _ in range(3)] == [2] * 3
    assert len(recordings) == layer(1) == 1


def test_a_saved_program_holds_the_ops_of_its_hooks(tmp_path):
    layer, executor = nn.ReLU(), static.Executor()
    layer.register_forward_pre_hook(lambda layer, inputs: -inputs[0])
    with static.program_guard(static.Program()):
        x = static.data("x", [None])
        static.save_inference_model(tmp_path / "model", x, layer(x), executor)
    program, _, fetches = static.load_inference_model(tmp_path / "model", executor)
    assert executor.run(program, {"x": [1.0, -2.0]}, fetches)[0].tolist() == [0, 2]


def test_a_saved_layer_holds_the_ops_of_its_own_hooks_and_its_sublayers(tmp_path):
    model = nn.Sequential(nn.ReLU())
    model[0].register_forward_pre_hook(lambda layer, inputs: -inputs[0])
    model.register_forward_post_hook(lambda layer, inputs, output: output + 1)
    jit.save(model, tmp_path / "model", [static.InputSpec([None])])
    assert jit.load(tmp_path / "model")(dualopt.to_tensor([1.0, -2.0])).tolist() == [1, 3]


def test_a_layer_may_keep_its_handles_in_an_attribute_named_hooks():
    model = nn.Sequential(nn.Identity())
    model._hooks = [model[0].register_forward_post_hook(appending("b"))]
    assert model("a") == "ab"
