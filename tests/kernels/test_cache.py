"""The cache of compiled kernels gives whole, right code whatever state its folder is in."""

import ctypes
import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

import dualopt
from dualopt.kernels import cache
from dualopt.kernels.codecs.plain import Plain
from dualopt.kernels.cpu import compiler
from dualopt.kernels.cpu.fingerprints import fingerprint
from dualopt.kernels.cpu.target import host
from dualopt.kernels.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32
from dualopt.kernels.ir.nodes import Kernel, constant

DATA = bytes(range(256)) * 1024
SEVEN = "define i64 @number() { ret i64 7 }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DUALOPT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def is_kept(identity):
    build = mock.Mock(return_value=DATA)
    assert cache.cached(identity, build) == DATA
    return not build.called


def test_an_entry_is_built_once(folder):
    assert [is_kept("a"), is_kept("a"), is_kept("b")] == [False, True, False]
    assert len(list(folder.glob("*/*.kernel"))) == 2


@pytest.mark.parametrize(
    "damage",
    [lambda old: b"", lambda old: old[:-1], lambda old: old[:99] + b"\1" + old[100:]],
    ids=["empty", "cut", "bit"],
)
def test_a_damaged_file_is_replaced(damage):
    is_kept("a")
    cache._path("a").write_bytes(damage(cache._path("a").read_bytes()))
    assert [is_kept("a"), is_kept("a")] == [False, True]


def test_another_entrys_file_is_not_taken_for_this_one():
    is_kept("a"), cache.cached("b", lambda: b"other")
    cache._path("b").replace(cache._path("a"))
    assert not is_kept("a")


def test_another_users_file_is_not_loaded(monkeypatch):
    is_kept("a")
    monkeypatch.setattr(os, "fstat", lambda _: mock.Mock(st_uid=os.geteuid() + 1))
    assert not is_kept("a")


def test_a_folder_that_cannot_be_made_is_left_alone(folder):
    folder.write_text("a file stops even root")
    assert [is_kept("a"), is_kept("a")] == [False, False]
    assert folder.read_text() == "a file stops even root"


def test_a_read_only_folder_is_still_read(monkeypatch, folder):
    is_kept("a")
    for name in ("utime", "replace"):
        monkeypatch.setattr(os, name, mock.Mock(side_effect=PermissionError))
    assert [is_kept("a"), is_kept("b")] == [True, False]
    assert list(folder.glob("*/*")) == [cache._path("a")]


def test_a_failed_build_leaves_nothing(folder):
    with pytest.raises(RuntimeError, match="broken"):
        cache.cached("a", mock.Mock(side_effect=RuntimeError("broken")))
    assert not folder.exists()


def test_a_full_subfolder_drops_its_least_recently_used_files_and_nobody_elses(monkeypatch):
    monkeypatch.setattr(cache, "_SUBFOLDER_BYTES", 2.5 * len(DATA))
    subfolder = cache._path("0").parent
    a, b, c = [key for key in map(str, range(2000)) if cache._path(key).parent == subfolder][:3]
    for age, key in enumerate((a, b)):
        is_kept(key)
        os.utime(cache._path(key), (age, age))
    (subfolder / "notes").write_bytes(3 * DATA)
    assert [is_kept(a), is_kept(c)] == [True, False]
    assert set(subfolder.iterdir()) == {cache._path(a), cache._path(c), subfolder / "notes"}


def race(barrier):
    def build():
        barrier.wait(60)  # so all have missed, and all write at once
        return DATA

    return all(cache.cached(key, build) == DATA and is_kept(key) for key in map(str, range(20)))


def test_processes_that_write_at_once_all_read_whole_files(folder):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(3, context) as pool:
        assert list(pool.map(race, [manager.Barrier(3)] * 3)) == [True] * 3
    assert [path.suffix for path in folder.glob("*/*")] == [".kernel"] * 20


def test_the_default_folder_is_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("DUALOPT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    is_kept("a")
    assert len(list(tmp_path.glob("dualopt/*/*.kernel"))) == 1


def test_a_cpu_kernels_key_holds_the_text_the_processor_and_llvms_version(monkeypatch):
    spy = mock.Mock(wraps=compiler._object_file)
    monkeypatch.setattr(compiler, "_object_file", spy)

    def run(source, target):
        code = compiler.compile_function(source, "number", target)
        return code.function(ctypes.CFUNCTYPE(ctypes.c_int64))(), spy.call_count

    assert [run(SEVEN, host()), run(SEVEN, host())] == [(7, 1), (7, 1)]
    assert run(SEVEN.replace("7", "8"), host()) == (8, 2)
    assert run(SEVEN, replace(host(), cpu="")) == (7, 3)
    assert run(SEVEN, replace(host(), features=frozenset(sorted(host().features)[1:]))) == (7, 4)
    monkeypatch.setattr(compiler.llvm, "llvm_version_info", (0, 0, 0))
    assert run(SEVEN, host()) == (7, 5)


TRAINING = """
import dualopt
from dualopt import nn
dualopt.seed(0)
model = nn.Linear(64, 64)
opt = dualopt.optimizer.AdamW(parameters=model.parameters())
opt.minimize(nn.functional.cross_entropy(model(dualopt.randn([64, 64])), dualopt.arange(64)))
print(model.weight.numpy().tobytes().hex())
"""


def test_a_second_process_compiles_nothing_and_gets_the_same_bits():
    no_compiler = "from dualopt.kernels.cpu import compiler; del compiler._object_file"
    first, second = (
        subprocess.check_output([sys.executable, "-c", start + TRAINING])
        for start in ("", no_compiler)
    )
    assert first == second


def test_kernels_have_one_fingerprint_only_if_they_are_equal():
    def kernel(formula=lambda x, y: x - y * 0.0, dtype=FLOAT32, names="xy", when=None):
        x, y = (Plain(name, dtype) for name in names)
        return Kernel("k", tuple(x.write(formula(x.read(), y.read()))), when)

    kernels = [
        kernel(),
        kernel(lambda x, y: x - y * -0.0),
        kernel(lambda x, y: y * 0.0 - x),
        kernel(lambda x, y: x + y * 0.0),
        kernel(dtype=FLOAT16),
        kernel(dtype=BFLOAT16),
        kernel(names="xx"),
        kernel(when=constant(True, BOOL)),
    ]
    assert len(set(map(fingerprint, kernels))) == len(kernels)
    assert fingerprint(kernel()) == fingerprint(kernels[0])


def test_a_changed_code_generator_compiles_anew(tmp_path, folder):
    package = shutil.copytree(Path(dualopt.__file__).parent, tmp_path / "dualopt")
    counts = []
    for addition in ("", "# changed\n"):
        with (package / "kernels/cpu/instructions.py").open("a") as file:
            file.write(addition)
        script = "import dualopt; dualopt.rand([1])"
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
        counts.append(len(list(folder.glob("*/*"))))
    assert counts[1] == counts[0] + 1


def test_a_first_step_on_the_cpu_imports_neither_the_gpu_nor_checkpoints():
    listing = "import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", TRAINING + listing], text=True).split()
    assert "dualopt.kernels.cpu.device" in loaded
    assert not {"dualopt.kernels.cuda.device", "dualopt.checkpoint", "dualopt.jit"} & set(loaded)
