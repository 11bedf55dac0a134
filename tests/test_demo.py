"""The demo does what the README says of it."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_both_modes_learn_the_digits_and_end_on_the_same_parameters(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, ROOT / "examples" / "digits.py"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    scores = dict(re.findall(r"(\w+): ([\d.]+)% held-out accuracy, [\d.]+ ms per step", printed))
    assert list(scores) == ["eager", "static"]
    assert min(map(float, scores.values())) >= 95
    assert "identical, bit for bit" in printed
    assert (tmp_path / "out" / "digits.png").read_bytes().startswith(b"\x89PNG")


def test_the_cnn_learns_the_digits_and_runs_as_a_saved_program(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, ROOT / "examples" / "digits_cnn.py"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert float(printed.partition("%")[0]) >= 97
    assert (tmp_path / "out" / "digits_cnn.program.safetensors").exists()
