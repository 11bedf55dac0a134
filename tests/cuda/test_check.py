"""`python -m dualopt check` runs each path of a GPU, says which ran, and sees a wrong one."""

import pytest

from dualopt import check
from dualopt.__main__ import main
from tests.cuda.emulator import cublas


@pytest.fixture(autouse=True)
def _only_the_paths_of_one_gpu(emulated_cupy, monkeypatch):
    monkeypatch.setattr(check, "count_gpus", lambda: 1)
    monkeypatch.setattr(check, "_modes_agree", lambda: True)


def test_check_says_which_paths_ran(capsys):
    assert main(["check"]) == 0
    default, plain = capsys.readouterr().out.split("the plain path")
    assert "ran by cuBLASLt" in default and "ran by cuBLASLt" in plain
    assert "conv2d ran by cuDNN" in default and "attention ran by cuDNN" in default
    assert "CUDA graph" in default and "CUDA graph" not in plain and "cuDNN" not in plain


def test_check_fails_for_a_library_that_is_wrong_alike_in_both_modes(monkeypatch, capsys):
    stack = cublas._stack
    monkeypatch.setattr(cublas, "_stack", lambda *args: stack(*args)[:, ::-1])
    monkeypatch.setenv("DUALOPT_PLAIN_CUDA", "1")
    assert main(["check"]) == 1
    assert "did not move as on the CPU" in capsys.readouterr().out
