"""Saving beside a thread that trains, and to a path that names a folder."""

import copy
import zlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import dualopt
from dualopt import io, module, nn, optimizer
from dualopt.checkpoint import container
from tests.bits import assert_same_bits


@pytest.fixture
def run():
    """A model's live state, and the function that steps it."""
    model = nn.Linear(32, 16)
    opt = optimizer.AdamW(0.1, parameters=model.parameters(), optim_bits=8, min_8bit_size=100)

    def step():
        opt.minimize(model(dualopt.randn([4, 32])).square().mean())
        opt.clear_grad()

    step()
    return lambda: {"model": model.state_dict(), "opt": opt.state_dict()}, step


def after_each_checksum(monkeypatch, action):
    """Have something happen between the checksum of an array's bytes and their write."""

    def crc32(data, *start):
        checksum = zlib.crc32(data, *start)
        if start:
            action()
        return checksum

    monkeypatch.setattr(container, "zlib", SimpleNamespace(crc32=crc32))


def test_a_step_during_a_save_raises_and_leaves_the_earlier_file(run, tmp_path, monkeypatch):
    (state, step), path = run, tmp_path / "last"
    dualopt.save(state(), path)
    earlier = path.read_bytes()
    with ThreadPoolExecutor(1) as trainer:
        trainer.submit(step).result()
        after_each_checksum(monkeypatch, lambda: trainer.submit(step).result())
        with pytest.raises(RuntimeError, match="another thread changed .*copy.deepcopy"):
            dualopt.save(state(), path)
    assert path.read_bytes() == earlier and list(tmp_path.iterdir()) == [path]


def test_a_snapshot_is_saved_as_it_was_while_steps_go_on(run, tmp_path, monkeypatch):
    state, step = run
    dualopt.save(state(), tmp_path / "expected")
    snapshot = copy.deepcopy(state())
    with ThreadPoolExecutor(1) as trainer:
        trainer.submit(step).result()
        after_each_checksum(monkeypatch, lambda: trainer.submit(step).result())
        dualopt.save(snapshot, tmp_path / "background")
    assert (tmp_path / "background").read_bytes() == (tmp_path / "expected").read_bytes()


def test_bytes_match_their_checksum_even_if_no_python_thread_changed_them(tmp_path, monkeypatch):
    array = np.zeros(4)
    with monkeypatch.context() as patch:
        patch.setattr(container, "threading", SimpleNamespace(active_count=lambda: 1))
        after_each_checksum(patch, lambda: array.fill(1))
        dualopt.save(array, tmp_path / "last")
    assert_same_bits(dualopt.load(tmp_path / "last"), np.zeros(4))


@pytest.mark.parametrize("end", ["/", "/.", "/.."])
def test_a_folder_is_not_taken_for_a_file_or_a_prefix(end, tmp_path):
    path, x = f"{tmp_path}/run{end}", np.ones((2, 1), "float32")
    model = module.Module(nn.Linear(1, 1), nn.MSELoss())
    for write in (
        lambda: dualopt.save(1, path),
        lambda: model.fit(io.NDArrayIter(x, x, 2), num_epoch=1, checkpoint=path),
        lambda: model.save_checkpoint(path, 1),
    ):
        with pytest.raises(ValueError, match="must end in a file's name"):
            write()
    assert not list(tmp_path.iterdir())
