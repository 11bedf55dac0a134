"""Asking for a part of Paddle that is left out says so, and names something that exists."""

import pydoc
import re

import pytest

import dualopt
from dualopt import scope

pytestmark = pytest.mark.host_only


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        ("dualopt.vision.models", AttributeError),
        ("dualopt.Model", AttributeError),
        ("import dualopt.text", ImportError),
        ("import dualopt.vision.transforms as T", ImportError),
        ("from dualopt import Model", ImportError),
        ("from dualopt import audio", ImportError),
        ("from dualopt.vision.datasets import MNIST", ImportError),
    ],
)
def test_each_way_of_asking_gets_the_explanation(statement, error):
    with pytest.raises(error, match=r"is outside dualopt's scope\. .*dualopt\.\w+"):
        exec(statement, {"dualopt": dualopt})


def test_other_missing_names_fail_as_usual():
    assert not hasattr(dualopt, "vision") and "vision" not in dir(dualopt)
    with pytest.raises(AttributeError, match="module 'dualopt' has no attribute 'visoin'"):
        _ = dualopt.visoin
    for name in ("dualopt.visoin", "dualopt.nn.vision", "json.vision"):
        with pytest.raises(ModuleNotFoundError, match=f"No module named '{name}'"):
            __import__(name)


@pytest.mark.parametrize(("theirs", "ours"), scope._CALLED.items())
def test_a_name_from_elsewhere_points_to_one_that_exists(theirs, ours):
    with pytest.raises(AttributeError, match=f"Use {ours}"):
        eval(theirs)
    assert eval(ours)


def test_what_is_left_out_is_absent_and_what_is_advised_exists():
    assert not set(scope._INSTEAD) & set(dir(dualopt))
    advised = re.findall(r"dualopt(?:\.\w+)+", " ".join(scope._INSTEAD.values()))
    assert {name for name in set(advised) - {"dualopt.torch"} if not pydoc.locate(name)} == set()
