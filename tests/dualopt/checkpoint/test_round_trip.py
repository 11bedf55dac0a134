"""What is saved comes back as it was, and what cannot be saved is refused by its path."""

import math
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import dualopt
from dualopt import nn, static
from dualopt.__main__ import main
from dualopt.checkpoint import container
from tests.bits import assert_same_bits

DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64"]
DTYPES += ["float16", "bfloat16", "float32", "float64"]
VERSION_1 = Path(__file__).parents[2] / "release/version1/values.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def version_1_contents():
    return {
        "model": {"0.weight": dualopt.to_tensor([[1.5, -2.0]], "bfloat16")},
        3: (None, True, 2**64, -math.inf, "é", [0.1]),
        "array": np.arange(3, dtype="uint16"),
        "scalar": np.float32(0.25),
    }


def test_a_version_1_file_keeps_loading():
    assert repr(dualopt.load(VERSION_1)) == repr(version_1_contents())


def test_plain_values_keep_their_types_and_order(path):
    state = {
        "z": [None, True, 1, 1.0, -0.0, 5e-324, math.inf, -math.inf, math.nan, 2**64, -(2**64)],
        1: ((), [], {}, ("a", ["\0\n\udc80😀"])),
        "1": {"tensor": "x", "dict": [], "": {"float": "inf"}},
        "numpy": [np.float64(0.1), np.bool_(True), np.uint64(2**64 - 1), np.array(3, "int8")],
    }
    dualopt.save(state, path)
    assert repr(dualopt.load(path)) == repr(state)


@pytest.mark.parametrize("dtype", DTYPES)
def test_tensors_of_any_layout_come_back_and_the_library_reads_them(dtype, path, monkeypatch):
    monkeypatch.setattr(container, "_PIECE", 16)
    x = dualopt.arange(60).reshape([3, 4, 5]).astype(dtype)
    state = {"odd": dualopt.ones([3], "int8"), "x": x, "0-d": x[1, 2, 3], "empty": x[:0]}
    state |= {"turned": x.transpose([2, 0, 1]), "sliced": x[::-1, 1, ::2]}
    dualopt.save(state, path)
    loaded, arrays = dualopt.load(path), dualopt.load(path, return_numpy=True)
    assert {type(t) for t in loaded.values()} == {dualopt.Tensor}
    assert {type(a) for a in arrays.values()} == {np.ndarray}
    theirs = safetensors.numpy.load_file(path)
    for result in (loaded, arrays, {key: theirs[key] for key in state}):
        assert_same_bits(result, state)


def test_a_big_endian_array_keeps_its_values(path):
    dualopt.save(np.array([1, 2], ">i4"), path)
    assert dualopt.load(path).tolist() == [1, 2]


def test_names_are_readable_and_never_collide(path):
    a = [np.array(n) for n in range(7)]
    state = {"a/b": a[0], "a": {"b": a[1]}, "a/b~2": a[2], 1: a[3], "1": a[4]}
    state |= {"__metadata__": a[5], "\udc80": a[6]}
    dualopt.save(state, path)
    assert_same_bits(dualopt.load(path), state)
    names = {"a/b", "a/b~2", "a/b~2~2", "1", "1~2", "__metadata__~2", "\\udc80"}
    assert set(safetensors.numpy.load_file(path)) == names


def test_saving_and_loading_happen_at_once_while_recording(path):
    weight = dualopt.Parameter([1.0, 2.0])
    with static.program_guard(static.Program()):
        dualopt.save(weight, path)
        assert dualopt.load(path).tolist() == [1, 2]
        with pytest.raises(TypeError, match=r"obj\['x'\].*Fetch it"):
            dualopt.save({"x": static.data("x", [1], "float32")}, path)


@pytest.mark.parametrize(
    ("value", "why"),
    [
        ({1}, "cannot hold a set"),
        (nn.ReLU(), "state_dict"),
        ({(1, 2): 0}, "keys must be str or int"),
        ({True: 0}, "keys must be str or int"),
        (2**64 + 1, "an int must be in"),
        (np.array([None]), "dtype is object"),
        (np.ma.array([1]), "MaskedArray"),
    ],
)
def test_anything_else_is_refused_by_its_path_before_the_disk_is_touched(value, why, tmp_path):
    with pytest.raises((TypeError, ValueError), match=rf"obj\['a'\]\[1\]: .*{why}"):
        dualopt.save({"a": [0, value]}, tmp_path / "new" / "file")
    assert not list(tmp_path.iterdir())


def test_what_is_too_deep_or_too_long_to_load_is_not_saved(path, monkeypatch):
    state = 0
    for _ in range(64):
        state = {"k": state}
    dualopt.save(state, path)
    with pytest.raises(ValueError, match="nested over 64"):
        dualopt.save([state], path)
    assert dualopt.load(path) == state
    monkeypatch.setattr(container, "MAX_HEADER", 1000)
    with pytest.raises(ValueError, match="limit is 1,000"):
        dualopt.save("x" * 1000, path)


def test_a_plain_file_loads_as_a_flat_dict(path):
    arrays = {"a/b": np.ones((2, 3), dualopt.bfloat16), "wide": np.arange(2, dtype="uint32")}
    safetensors.numpy.save_file(arrays, path, {"format": "pt"})
    loaded = dualopt.load(path)
    assert_same_bits(dict(sorted(loaded.items())), arrays)
    assert (type(loaded["a/b"]), type(loaded["wide"])) == (dualopt.Tensor, np.ndarray)


def test_inspect_lists_a_file_without_reading_its_tensors(capsys, monkeypatch, path):
    monkeypatch.delattr(container.Reader, "read")
    assert main(["inspect", str(VERSION_1)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == "dualopt checkpoint, version 1: 3 tensors, 14 bytes"
    assert {"model/0.weight bfloat16 [1, 2]", "3/3 = -inf", "3/5 = [0.1]"} < set(lines)
    path.touch()
    assert main(["inspect", str(path)]) == 1
    assert "cut short" in capsys.readouterr().err
