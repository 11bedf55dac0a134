"""The example of a user's optimizer is short, and runs without torch."""

import inspect
import sys

from examples import own_optimizer


def test_the_optimizer_takes_under_25_lines():
    assert len(inspect.getsourcelines(own_optimizer.AdaBelief)[0]) < 25


def test_without_torch_it_reports_its_own_step_and_says_so(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(sys, "argv", ["own_optimizer.py", "--width", "32"])
    own_optimizer.main()
    printed = capsys.readouterr().out
    for fact in ("identical bits", "AdaBelief", "ms per step", "torch is not installed"):
        assert fact in printed
