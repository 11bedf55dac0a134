"""The example that compares Muon with AdamW learns, reports and plots."""

import math
import re
import sys

import pytest

from examples import muon_or_adamw


@pytest.mark.not_emulated
def test_each_optimizer_learns_and_is_plotted(monkeypatch, capsys, tmp_path):
    arguments = ["--steps", "8", "--rates", "0.01", "--plot", str(tmp_path / "loss.png")]
    monkeypatch.setattr(sys, "argv", ["muon_or_adamw.py", *arguments])
    monkeypatch.setattr(muon_or_adamw, "LAYERS", 1)
    monkeypatch.setattr(muon_or_adamw, "HELD_OUT_BLOCKS", 4)
    muon_or_adamw.main()
    losses = dict(re.findall(r"(.+): held-out loss ([\d.]+)", capsys.readouterr().out))
    assert list(losses) == ["AdamW", "Muon", "8-bit Muon"]
    assert max(map(float, losses.values())) < 0.8 * math.log(muon_or_adamw.LETTERS)
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
