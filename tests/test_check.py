"""`python -m dualopt check` passes on a sound installation, and only there."""

import sys

import numpy as np
import pytest

import dualopt
from dualopt import check, nn
from dualopt.__main__ import main
from dualopt.kernels.cpu.device import CPU


def test_check_reports_the_installation_and_passes(capsys):
    assert main(["check"]) == 0
    printed = capsys.readouterr().out
    for fact in (dualopt.__version__, f"numpy {np.__version__}", "devices: cpu", "lanes", "OK"):
        assert fact in printed


@pytest.mark.parametrize("owner", ["model", "optimizer"])
def test_check_fails_and_names_the_array_when_one_bit_differs(owner, monkeypatch, capsys):
    outcome = check.train_statically()
    name = next(name for name in outcome.arrays if name.startswith(owner))
    outcome.arrays[name].reshape(-1).view("u1")[0] ^= 1
    monkeypatch.setattr(check, "train_statically", lambda: outcome)
    assert main(["check"]) == 1
    assert f"FAILED: the modes differ in {name}\n" in capsys.readouterr().out


def test_check_fails_when_the_modes_agree_but_learn_nothing(monkeypatch, capsys):
    loss = nn.functional.cross_entropy
    monkeypatch.setattr(nn.functional, "cross_entropy", lambda x, y: loss(x * 0, y))
    assert main(["check"]) == 1
    assert "did not learn" in capsys.readouterr().out


def test_check_says_why_there_is_no_gpu_and_passes(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert main(["check"]) == 0
    assert "no GPU: a GPU needs CuPy, which is not installed" in capsys.readouterr().out


def test_check_lists_each_gpu_and_fails_if_one_does(monkeypatch, capsys):
    sound = check.train_statically()
    outcomes = iter([sound, sound._replace(losses=[1.0]), sound])
    monkeypatch.setattr(check, "count_gpus", lambda: 2)
    monkeypatch.setattr(check, "gpu", lambda index: CPU)
    monkeypatch.setattr(check, "train_statically", lambda: next(outcomes))
    assert main(["check"]) == 1
    printed = capsys.readouterr().out
    assert f"cpu: {CPU.describe()}" in printed
    assert (printed.count("OK"), printed.count("FAILED")) == (2, 1)


@pytest.mark.parametrize("argv", [[], ["chekc"]])
def test_a_missing_or_unknown_command_prints_the_usage(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "{check" in capsys.readouterr().err
