"""Programs written against the release keep working."""

import json

import numpy as np
import pytest

from tests.release import SAMPLES, calls, surface
from tests.release.values import expected, joined

# A string in the place of `decimals` is still the name: `calls.names_given_by_position` shows it.
# So it is in the place of `inplace`, as the tests of activations show.
TOLD_BY_TYPE = (".round: name has left its position", ".silu: name has left its position")


def recorded(name):
    return json.loads((SAMPLES / "surface" / f"{name}.json").read_text())


@pytest.mark.parametrize("name", calls.CALLS)
def test_a_program_computes_what_it_did(name):
    np.testing.assert_allclose(joined(calls.CALLS[name]()), expected("calls", name), 1e-4, 1e-5)


def test_every_public_name_takes_the_arguments_that_it_took():
    assert [f for f in surface.faults(recorded("dualopt")) if not f.endswith(TOLD_BY_TYPE)] == []


def test_the_commands_take_what_they_took():
    today = surface.commands()
    for command, words in recorded("commands").items():
        assert set(words) <= set(today[command])


@pytest.mark.parametrize(
    ("today", "found"),
    [
        ("x axis=0 new=1 * keep=False more=2 **options", []),
        ("x=1 axis=0 keep=False **options", []),
        ("x new=1 axis=0 * keep=False **options", ["axis has left its position"]),
        ("x * axis=0 keep=False **options", ["axis has left its position"]),
        ("x axis=1 * keep=False **options", ["axis no longer defaults to 0"]),
        ("x axis=0 **options", ["keep is gone"]),
        ("x axis=0 * keep=False", ["** is gone"]),
        ("x axis=0 * new keep=False **options", ["new is new and required"]),
    ],
)
def test_a_changed_signature_is_judged_by_the_calls_that_it_breaks(today, found):
    released = ["x", "axis=0", "*", "keep=False", "**options"]
    assert list(surface.breaks(released, today.split())) == found


def test_a_lost_name_member_or_base_is_found():
    record = {"dualopt.lost": None, "dualopt.nn.Layer.lost": ["self"]}
    record["dualopt.nn.Linear bases"] = ["dualopt.nn.Layer", "dualopt.Tensor"]
    assert list(surface.faults(record)) == [
        "dualopt.lost is gone",
        "dualopt.nn.Layer.lost is gone",
        "dualopt.nn.Linear.lost is gone",
        "dualopt.nn.Linear is no longer a dualopt.Tensor",
    ]
