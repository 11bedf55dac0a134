"""The readers answer a made-up file with a ValueError, and allocate only for what is in it."""

import json
import random
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest

import dualopt
from dualopt import nn, optimizer, static
from dualopt.__main__ import main

# A changed dtype reads as one that a later release may have. Using that tensor must still fail.
pytestmark = pytest.mark.filterwarnings("ignore:the tensor .* has an unknown dtype")

PROGRAM = Path(__file__).parents[1] / "release/version1/models.program.safetensors"
ODD = [
    None,
    True,
    -1,
    0,
    1,
    2**31,
    2**40,
    2**63,
    2**64,
    10**400,
    0.5,
    float("nan"),
    "",
    "F64",
    "\ud800",
]
ODD += [[], {}, [2**40, 2**20], [0, 2**62, 2**62], [1] * 70, {"tensor": "x"}, {"dict": [[[], 1]]}]
ODD += [{"tuple": [2**40] * 3}, {"dict": [["pow", {"tuple": [2**62, 8]}]]}]


def places(node):
    """Yield each container with each of its keys."""
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def mutants(path, count):
    """Yield after each rewriting of a file. It has no checksums, which would hide the rest."""
    raw, rng = path.read_bytes(), random.Random(0)
    end = 8 + int.from_bytes(raw[:8], "little")
    for _ in range(count):
        header = json.loads(raw[8:end])
        tree = json.loads(header.pop("__metadata__")["dualopt"])
        found = list(places(tree if rng.random() < 0.75 else header))
        (node, key), (other, at) = rng.choice(found), rng.choice(found)
        if (kind := rng.random()) < 0.1:
            del node[key]
        else:
            node[key] = json.loads(json.dumps(other[at] if kind < 0.4 else rng.choice(ODD)))
        text = json.dumps({"__metadata__": {"dualopt": json.dumps(tree)}, **header}).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + raw[end:])
        yield


def outcomes(path, count, read):
    """NumPy reports its arrays to tracemalloc, even those whose pages are never touched."""
    seen, limit = Counter(), 2**21 + 40 * path.stat().st_size
    for _ in mutants(path, count):
        tracemalloc.start()
        try:
            read()
            seen["read"] += 1
        except ValueError as error:
            assert 20 < len(str(error)) < 2000
            seen["refused"] += 1
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak < limit
    return seen


def test_a_checkpoint_and_the_state_in_it(tmp_path):
    model, scaler = nn.Linear(3, 100), dualopt.amp.GradScaler()
    schedule = optimizer.lr.LinearWarmup(optimizer.lr.StepDecay(0.1, 2), 2, 0.0, 0.1)
    options = {"optim_bits": 8, "min_8bit_size": 200, "accumulate_steps": 2}
    opt = optimizer.ASGD(schedule, 2, model.parameters(), **options)
    scaler.minimize(opt, scaler.scale(model(dualopt.ones([1, 3])).mean()))
    owners = {"opt": opt, "scaler": scaler}
    dualopt.save(
        {name: owner.state_dict() for name, owner in owners.items()}, path := tmp_path / "f"
    )

    def read():
        assert main(["inspect", str(path)]) in (0, 1)
        if isinstance(saved := dualopt.load(path), dict):
            for name in owners.keys() & saved.keys():
                owners[name].set_state_dict(saved[name])
        opt.step()

    seen = outcomes(path, 1500, read)
    assert seen["read"] > 20 and seen["refused"] > 1000


def test_a_saved_program(tmp_path):
    (path := tmp_path / PROGRAM.name).write_bytes(PROGRAM.read_bytes())
    seen = outcomes(path, 300, lambda: static.load_inference_model(path, static.Executor()))
    assert seen["read"] > 5 and seen["refused"] > 150


def test_powers_of_powers_of_a_size_are_refused_when_they_run(tmp_path):
    with static.program_guard(main := static.Program()):
        x = static.data("x", [None])
        size = x.shape[0]
        for _ in range(12):
            size = size**8
        static.save_inference_model(
            tmp_path / "p", x, x.reshape([size]), static.Executor(), program=main
        )
    program, _, fetches = static.load_inference_model(tmp_path / "p", static.Executor())
    with pytest.raises(ValueError, match="more than 64 bits"):
        static.Executor().run(program, {"x": [1.0, 2.0]}, fetches)
