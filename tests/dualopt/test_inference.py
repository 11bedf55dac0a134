"""Saved programs: they run without their source, keep opening, and refuse damage."""

import copy
import random
import subprocess
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import dualopt as do
from dualopt import nn, optimizer, static
from dualopt.eager.op import OPS
from dualopt.graph.stored import from_data
from dualopt.nn import functional as F
from dualopt.static.forms import FORMS
from tests.bits import assert_same_bits
from tests.dualopt.nn.test_models import Cnn, Transformer
from tests.eager.cases import CASES

SAMPLE = Path(__file__).parents[1] / "release/version1/models"


def save_trained(kind, prefix):
    model, executor = kind(), static.Executor()
    with static.program_guard(main := static.Program()):
        x = static.data("x", kind.spec.shape, kind.spec.dtype)
        loss = F.cross_entropy(logits := model(x), static.data("y", [None], "int64"))
        do.zeros([]).add_(loss.detach())  # a write that the logits never see
        optimizer.SGD(0.1).minimize(loss)
    executor.run(main, {"x": kind.batch(np.random.default_rng(0), 3), "y": [0, 1, 2]})
    static.save_inference_model(prefix, [x], [logits], executor, program=main)
    return model.eval()


def run_saved(prefix, *arrays):
    program, names, fetches = static.load_inference_model(prefix, static.Executor())
    return static.Executor().run(program, dict(zip(names, arrays, strict=True)), fetches)


@pytest.mark.parametrize("kind", [Transformer, Cnn])
def test_a_training_program_is_saved_as_its_evaluation(kind, tmp_path):
    model = save_trained(kind, tmp_path / "model")
    for rows in (1, 4):
        x = kind.batch(np.random.default_rng(rows), rows)
        assert_same_bits(run_saved(tmp_path / "model", x), [model(do.to_tensor(x))])


@pytest.mark.host_only
def test_it_runs_in_a_new_process_without_the_models_source(tmp_path):
    model, x = save_trained(Transformer, tmp_path / "model"), [[1, 2, 0]]
    script = (
        "import sys; from dualopt import static; exe = static.Executor();"
        "program, names, fetches = static.load_inference_model(sys.argv[1], exe);"
        f"print(exe.run(program, {{names[0]: {x}}}, fetches)[0].tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model"], text=True)
    assert printed.strip() == str(model(do.to_tensor(x)).tolist())


@pytest.mark.host_only
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_op_survives_the_round_trip(case, tmp_path):
    arrays = case.arrays("float32")
    with static.program_guard(main := static.Program()):
        shapes = ([None] * a.ndim if case.free else a.shape for a in arrays)
        feeds = [static.data(f"x{k}", s, arrays[k].dtype) for k, s in enumerate(shapes)]
        out = do.assign(case.op(*feeds))
        static.save_inference_model(tmp_path / "op", feeds, out, static.Executor())
    feed = dict(zip(main._feeds, arrays, strict=True))
    expected = static.Executor().run(main.clone(for_test=True), feed, out)
    assert_same_bits(run_saved(tmp_path / "op", *arrays), expected)


def test_each_op_can_be_saved_unless_only_training_or_a_pass_makes_it():
    import_module("dualopt.nn.utils")  # which makes an op of its own
    derived = ("_grad", "_key")  # `recompute` makes the latter as it meets random ops
    unsaved = {name for name, op in OPS.items() if not op.trains and not name.endswith(derived)}
    assert unsaved - set(FORMS) == {
        "attention_with_dropout",
        "fused_sums",
        "written_later",
        "recurrence",
        *("hook", "py_layer", "undifferentiable", "recompute"),
        *("attention_dropout_mask", "sparse_sums"),
        *("global_norm", "finite_norm", "clip_by_value", "clip_by_norm"),
        *("sum_to", "unslice", "when_training", "fused", "transfer"),
    }
    assert set(FORMS) <= set(OPS)


def test_state_that_a_program_keeps_between_runs_is_saved_with_it(tmp_path):
    total = do.ones([])
    with static.program_guard(static.Program()):
        before = total + (x := static.data("x", []))
        total.add_(x)
        static.save_inference_model(tmp_path / "sum", x, before, static.Executor())
    program, _, fetches = static.load_inference_model(tmp_path / "sum", static.Executor())
    assert [static.Executor().run(program, {"x": 2.0}, fetches)[0] for _ in range(2)] == [3, 5]


def test_a_file_of_version_1_keeps_opening():
    """It holds `Transformer` and `Cnn`, and the checkpoint beside it their inputs and outputs."""
    kept = do.load(SAMPLE.with_suffix(".safetensors"), return_numpy=True)
    for found, expected in zip(run_saved(SAMPLE, *kept["inputs"]), kept["outputs"], strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d.update(version=2), "version 2.*Upgrade"),
        (lambda d: d.pop("format"), "a checkpoint, not a saved program"),
        (lambda d: d["ops"].append(("exec", (), {}, ("", 0))), r"does not know, \['exec'\]"),
        (lambda d: d["ops"].append(("fused_update", (), {}, ("", 0))), "does not know"),
        (lambda d: d["ops"].reverse(), r"damaged, in ops\[0\]: .* not the number of an earlier"),
        (lambda d: d["ops"][0][2].update(extra=1), r"damaged, in ops\[0\]: .* attributes"),
        (lambda d: d["fetches"].append(-1), "damaged, in its fetches"),
    ],
)
def test_a_file_that_is_wrong_is_named_with_the_cause(damage, message, tmp_path):
    damage(data := do.load(f"{SAMPLE}.program.safetensors"))
    do.save(data, tmp_path / "bad.program.safetensors")
    with pytest.raises(ValueError, match=f"cannot load .*bad.program.*{message}"):
        static.load_inference_model(tmp_path / "bad", static.Executor())


def mutated(node, rng):
    """Return a tree with one node replaced."""
    if isinstance(node, dict | list | tuple) and node and rng.random() < 0.93:
        changed = dict(node) if isinstance(node, dict) else list(node)
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        changed[key] = mutated(node[key], rng)
        return type(node)(changed)
    near = node + rng.choice([-2, -1, 1, 2]) if type(node) is int else rng.choice(list(FORMS))
    others = [None, -1, 0, 2**63, 0.5, "", (), [0], {"call": (1, 2)}, {"dtype": "int8"}, True]
    return near if rng.random() < 0.6 else copy.deepcopy(rng.choice(others))


@pytest.mark.host_only
def test_fuzzed_programs_are_refused_or_run_without_a_crash():
    data, rng = do.load(f"{SAMPLE}.program.safetensors"), random.Random(0)
    inputs = do.load(SAMPLE.with_suffix(".safetensors"))["inputs"]
    outcomes = []
    for _ in range(400):
        try:
            part = "ops" if rng.random() < 0.8 else rng.choice(list(data))
            program, fetches = from_data({**data, part: mutated(data[part], rng)}, FORMS)
        except ValueError:
            outcomes.append("refused")
            continue
        with suppress(Exception):
            static.Executor().run(program, dict(zip(program._feeds, inputs, strict=True)), fetches)
            outcomes.append("ran")
    assert outcomes.count("refused") > 100 and outcomes.count("ran") > 20


def test_what_cannot_be_saved_is_refused_before_a_file_is_made(tmp_path):
    with static.program_guard(main := static.Program()):
        x, y = static.data("x", [2]), static.data("y", [2])
        ((_, gradient),) = static.append_backward(
            loss := (nn.Linear(2, 1, None, False)(x * y)).sum()
        )
    for feeds, fetch, program, message in [
        ([x], loss, main, r"need the feeds \['y'\]"),
        ([x, y, loss], loss, main, "static.data declared"),
        ([x, y], gradient, main, "part of training"),
        ([x, y], loss, None, "program= must name"),
    ]:
        with pytest.raises(ValueError, match=message):
            static.save_inference_model(
                tmp_path / "m", feeds, fetch, static.Executor(), program=program
            )
    assert not list(tmp_path.iterdir())
