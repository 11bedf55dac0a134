"""Bad files name their fault, nothing is half loaded, and a failed save keeps the earlier file."""

import json
import os
import pickle
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import dualopt
from dualopt import nn, optimizer
from tests.bits import assert_same_bits
from tests.dualopt.optimizer.catalog import both_modes
from tests.dualopt.optimizer.runs import Stepper, everything, parameters, values

ROOT = Path(__file__).parents[3]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits and counters")


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "state.safetensors"
    dualopt.save({"w": np.arange(4.0), "epoch": 3}, path)
    return path


def python(script, path):
    command = [sys.executable, "-B", "-c", script, path]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_a_file_cut_anywhere_says_so(path):
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="state.safetensors.*cut short"):
            dualopt.load(path)


def test_no_flipped_bit_changes_a_value_silently(path):
    whole, expected = path.read_bytes(), dualopt.load(path)
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        try:
            loaded = dualopt.load(path)
        except ValueError as error:
            assert "damaged" in str(error) or "cut short" in str(error)
        else:
            assert_same_bits(loaded, expected)


def version_1(tree):
    return json.dumps({"version": 1, "tree": tree})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 2}', "version 2.*Upgrade"),
        ("{", "not JSON"),
        ("[]", "lacks a known version"),
        (version_1({"set": []}), "unknown node"),
        (version_1({"dict": [[[], 1]]}), "unknown node"),
        (version_1({"tensor": "v"}), "'v' is missing"),
        (version_1([{"tensor": "w"}] * 2), "named twice"),
        (version_1(None), "no place for"),
        (version_1(json.loads("[" * 66 + "]" * 66)), "nested over 64"),
        ("[" * 200_000 + "]" * 200_000, "nested over 64"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_metadata_names_its_fault(text, cause, path):
    safetensors.numpy.save_file({"w": np.ones(1)}, path, {"dualopt": text})
    with pytest.raises(ValueError, match=cause):
        dualopt.load(path)


def test_a_pickle_is_named_and_never_run(path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(path.with_name("ran")),)

    path.write_bytes(pickle.dumps(Marker()))
    with pytest.raises(ValueError, match="Python pickle"):
        dualopt.load(path)
    assert not path.with_name("ran").exists()


def test_a_header_whose_length_looks_like_a_pickle_loads(path):
    path.write_bytes(b"\x80\x02" + bytes(6) + b"{}".ljust(0x280))
    assert dualopt.load(path) == {}


SAVE_PAST_A_LIMIT = """
import resource, sys, numpy, dualopt
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
dualopt.save(numpy.ones(1 << 20), sys.argv[1])
"""
DIE_WHILE_SAVING = """
import os, signal, sys, numpy, dualopt
from dualopt.checkpoint import container
write = container._stream
container._stream = lambda *given: (write(*given), os.kill(os.getpid(), signal.SIGKILL))
dualopt.save([numpy.ones(1 << 20)] * 2, sys.argv[1])
"""
PEAK_GROWTH = """
import re, sys, numpy, dualopt
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
state = [dualopt.from_dlpack(numpy.ones((4096, 4096), "float32")) for _ in range(2)]
state[1] = state[1].t()
before = peak()
dualopt.save(state, sys.argv[1])
saved = peak()
dualopt.load(sys.argv[1])
print(saved - before, peak() - before)
"""


@on_linux
def test_running_out_of_room_leaves_the_earlier_file_and_no_litter(path):
    earlier = path.read_bytes()
    assert "File too large" in python(SAVE_PAST_A_LIMIT, path).stderr
    assert path.read_bytes() == earlier
    assert list(path.parent.iterdir()) == [path]


@on_linux
def test_a_kill_during_a_save_leaves_the_earlier_file(path):
    earlier = path.read_bytes()
    assert python(DIE_WHILE_SAVING, path).returncode == -signal.SIGKILL
    assert path.read_bytes() == earlier


@on_linux
def test_neither_saving_nor_loading_makes_a_second_copy(path):
    done = python(PEAK_GROWTH, path)
    assert done.returncode == 0, done.stderr
    saving, loading = map(float, done.stdout.split())
    assert saving < 16
    assert loading < 128 + 24


@on_linux
def test_the_file_is_flushed_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    path, synced = tmp_path / "file", []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    dualopt.save(1, path)
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


@on_linux
def test_permissions_are_ordinary_and_links_and_folders_stay(path):
    (plain := path.with_name("plain")).touch()
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    dualopt.save(2, link)
    assert (dualopt.load(path), stat.S_IMODE(path.stat().st_mode)) == (2, 0o640)
    with pytest.raises(ValueError, match="not a regular file"):
        dualopt.save(2, path.parent)


def test_a_layer_of_other_shapes_loads_nothing_or_what_matches(path):
    saved, model = (nn.Sequential(nn.Linear(2, 3), nn.Linear(3, n)) for n in (4, 5))
    dualopt.save(saved.state_dict(), path)
    before = {key: t.numpy() for key, t in model.state_dict().items()}
    with pytest.raises(ValueError, match=r"'1.weight'.*\(3, 4\).*\(3, 5\)"):
        model.set_state_dict(dualopt.load(path))
    assert_same_bits(model.state_dict(), before)
    head = ["1.weight", "1.bias"]
    assert model.set_state_dict(dualopt.load(path), strict=False) == (head, head)
    assert_same_bits(model.state_dict(), saved.state_dict() | {key: before[key] for key in head})


def stepped(kind, shapes, mode="eager", seed=0):
    params = parameters(shapes, "float16")
    step = Stepper(kind(0.125, parameters=params, multi_precision=True), params)
    step(mode, values(shapes, "float16", seed))
    return step


@pytest.mark.parametrize(
    ("kind", "last", "cause"), [(optimizer.Adam, 4, "has shape"), (optimizer.Adamax, 3, "'Adamax'")]
)
def test_state_for_other_shapes_or_another_optimizer_changes_nothing(kind, last, cause, path):
    dualopt.save(stepped(kind, [(2,), (last,)], seed=1).opt.state_dict(), path)
    opt = stepped(optimizer.Adam, [(2,), (3,)]).opt
    before = everything(opt)
    with pytest.raises(ValueError, match=cause):
        opt.set_state_dict(dualopt.load(path))
    assert_same_bits(everything(opt), before)


@both_modes
def test_loaded_state_stays_float32_and_counts_past_2_to_the_24(mode, path):
    step = stepped(optimizer.Adam, [(3,)], mode)
    state = step.opt.state_dict()
    (own,) = state["state"].values()
    own["step"] = np.int64(2**24)
    dualopt.save(state, path)
    step.opt.set_state_dict(dualopt.load(path))
    step(mode, values([(3,)], "float16"))
    (own,) = step.opt.state_dict()["state"].values()
    assert own.pop("step").item() == 2**24 + 1
    assert "master" in own
    assert {t.dtype.name for t in own.values()} == {"float32"}


@both_modes
def test_the_step_after_loading_only_weights_starts_from_them(mode, path):
    model = nn.Linear(1, 1)
    model.to(dtype="float16")
    params = model.parameters()
    step = Stepper(optimizer.SGD(0.25, params, multi_precision=True), params)
    ones = [np.ones(p.shape, "float16") for p in params]
    step(mode, ones)
    dualopt.save({"weight": np.array([[8.0]]), "bias": np.array([4.0])}, path)
    model.set_state_dict(dualopt.load(path))
    step(mode, ones)
    assert [p.item() for p in params] == [7.75, 3.75]
