"""Mistakes that are easy to make, and where their errors and warnings point."""

import pytest

import dualopt
from dualopt import optimizer, static


@pytest.mark.host_only
def test_a_tensor_rate_that_turns_negative_is_refused():
    w, rate = dualopt.Parameter([1.0]), dualopt.to_tensor(1.0)
    opt = optimizer.SGD(rate, [w])
    rate.set_value(-1.0)
    with pytest.raises(ValueError, match="learning_rate must be in"):
        opt.minimize(w * w)
    assert w.item() == 1


def test_a_variable_as_the_rate_is_refused():
    with static.program_guard(static.Program()), pytest.raises(ValueError, match="to_tensor"):
        optimizer.SGD(dualopt.full([1], 0.1))


def test_the_warning_about_masters_names_the_users_file():
    w = dualopt.Parameter(dualopt.ones([1], "float16"))
    with pytest.warns(UserWarning, match="without masters") as warned:
        optimizer.SGD(0.1, [w]).minimize(w * w)
    assert warned[0].filename == __file__
