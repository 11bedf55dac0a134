"""The example of a user's optimizer agrees with the same rule in torch ops."""

import sys

from examples import own_optimizer


def test_it_times_torch_and_ends_on_the_same_parameters(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["own_optimizer.py", "--width", "32"])
    own_optimizer.main()
    printed = capsys.readouterr().out
    assert "torch ops:" in printed
    assert "the two agree" in printed
