"""The cache of compiled kernels gives whole, right files whatever state its folder is in."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest

from dualopt.kernels.cuda import cache, compiler

DATA = bytes(range(256)) * 4096
SOURCE = 'extern "C" __global__ void fill(float* x) { *x = 1; }'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DUALOPT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_is_built_once(folder):
    build = mock.Mock(return_value=DATA)
    path = cache.cached("a", build)
    assert cache.cached("a", build) == path
    assert path.is_relative_to(folder)
    assert (path.read_bytes(), build.call_count) == (DATA, 1)


@pytest.mark.parametrize("damaged", [b"", DATA[:-1], b"\1" + DATA[1:]], ids=["empty", "cut", "bit"])
def test_a_damaged_file_is_replaced(damaged):
    path = cache.cached("a", lambda: DATA)
    path.write_bytes(damaged)
    assert cache.cached("a", lambda: DATA) == path
    assert path.read_bytes() == DATA


def test_a_folder_that_cannot_be_written_is_left_alone(folder):
    folder.write_text("a file stops even root")
    assert cache.cached("a", lambda: DATA).read_bytes() == DATA
    assert folder.read_text() == "a file stops even root"


def test_a_failed_build_leaves_nothing(folder):
    with pytest.raises(RuntimeError, match="broken"):
        cache.cached("a", mock.Mock(side_effect=RuntimeError("broken")))
    assert not list(folder.rglob("*.cubin"))


def race(barrier):
    def build():
        barrier.wait(60)  # so all have missed, and all write at once
        return DATA

    return all(cache.cached(str(key), build).read_bytes() == DATA for key in range(20))


def test_processes_that_write_at_once_all_read_whole_files(folder):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(3, context) as pool:
        assert list(pool.map(race, [manager.Barrier(3)] * 3)) == [True] * 3
    assert [path.suffix for path in folder.glob("*/*")] == [".cubin"] * 20


def test_the_default_folder_is_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("DUALOPT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.cached("a", lambda: DATA).is_relative_to(tmp_path / "dualopt")


def test_the_key_holds_the_text_the_architecture_and_the_options(monkeypatch):
    spy = mock.Mock(wraps=compiler.compile_source)
    monkeypatch.setattr(compiler, "compile_source", spy)
    assert compiler.cubin_path(SOURCE, "sm_80") == compiler.cubin_path(SOURCE, "sm_80")
    assert spy.call_count == 1
    compiler.cubin_path(SOURCE, "sm_90")
    compiler.cubin_path(SOURCE.replace("1", "2"), "sm_80")
    monkeypatch.setattr(compiler, "EXACT", compiler.EXACT[:-1])
    compiler.cubin_path(SOURCE, "sm_80")
    assert spy.call_count == 4
