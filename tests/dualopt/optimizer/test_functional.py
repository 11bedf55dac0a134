"""Every optimizer as a pure function."""

import numpy as np
import pytest

import dualopt
from dualopt import optimizer, static
from tests.bits import assert_same_bits
from tests.dualopt.optimizer.catalog import every_optimizer
from tests.dualopt.optimizer.runs import SETUPS, Stepper, build, parameters, values


@pytest.mark.parametrize(
    "setup",
    [
        "float64-global-l2",
        "float16-masters-accumulated-scaled",
        "bfloat16-stochastic-8bit-percentile",
    ],
)
@every_optimizer
def test_the_function_leaves_the_bits_of_step_and_changes_no_input(case, setup):
    dtype = SETUPS[setup][0]
    own = parameters(dtype=dtype)
    opt, schedule = build(case, setup, own)
    function, params, state = opt.init(own).get_function(), [p.numpy() for p in own], opt.state
    for at in range(4):
        inputs = (params, [dualopt.to_tensor(g) for g in values(dtype=dtype, seed=at)], state)
        before = [[np.array(x) for x in part] for part in inputs]
        params, state = function(*inputs)
        assert_same_bits(inputs, before)
        Stepper(opt, own)("eager", before[1])
        assert_same_bits(params, own)
        schedule.step()
    assert_same_bits(state[0], np.int64(4))


@every_optimizer
def test_the_function_can_be_called_while_a_program_is_recorded(case):
    opt = case.make(None).init([static.InputSpec([5]), static.InputSpec([2, 2])])
    function, start = opt.get_function(), values([(5,), (2, 2)])

    def twice(params):
        state = opt.state
        for _ in range(2):
            params, state = function(params, [p * 2 for p in params], state)
        return [*params, *state]

    main = static.Program()
    with static.program_guard(main):
        results = twice([static.data("a", [5]), static.data("b", [2, 2])])
    fetched = static.Executor().run(main, dict(zip("ab", start, strict=True)), results)
    assert_same_bits(fetched, twice([dualopt.to_tensor(x) for x in start]))
    assert "fused_update" in str(function.program)


def test_the_state_is_the_count_then_each_accumulator_then_the_masters():
    params = [dualopt.ones([2], "float16"), dualopt.ones([3])]
    state = optimizer.Adam(multi_precision=True).init(params).state
    assert [t.tolist() for t in state] == [0, [0] * 2, [0] * 3, [0] * 2, [0] * 3, [1] * 2]


def test_a_call_that_does_not_fit_init_is_refused():
    opt = optimizer.SGD()
    with pytest.raises(RuntimeError, match="init"):
        opt.get_function()
    with pytest.raises(ValueError, match="whole shape"):
        opt.init([static.InputSpec([None])])
    function = opt.init(static.InputSpec([2])).get_function()
    with pytest.raises(ValueError, match=r"grad0 must be float32\[2\]"):
        function([[1, 2]], [[1]], opt.state)
    with pytest.raises(ValueError, match="1 state tensors, got 0"):
        function([[1, 2]], [[1, 2]], ())
