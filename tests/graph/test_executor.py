"""Runs: their feeds, their fetches, and the plans that an executor keeps."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dualopt as do
from dualopt import static
from dualopt.eager import dispatch
from dualopt.graph.plan import Plan


@pytest.fixture
def plans(monkeypatch):
    """A weak reference to each plan that gets made."""
    made = []

    def counting(*args):
        plan = Plan(*args)
        made.append(weakref.ref(plan))
        return plan

    monkeypatch.setattr("dualopt.graph.executor.Plan", counting)
    return made


@pytest.mark.parametrize("return_numpy", [True, False])
def test_a_kept_fetch_is_unchanged_by_later_runs(net, return_numpy):
    executor, fetches = static.Executor(), [net.loss, net.x, net.runs]
    kept = executor.run(net.main, net.feed, fetches, return_numpy=return_numpy)
    executor.run(net.main, {**net.feed, "x": np.zeros((2, 2))}, fetches, return_numpy=return_numpy)
    assert [value.tolist() for value in kept] == [22, net.feed["x"], 1]
    assert {type(value) for value in kept} == {np.ndarray if return_numpy else do.Tensor}


def test_lists_tensors_float64_and_int32_are_converted(net):
    x, rows = np.array(net.feed["x"]), np.int32(net.feed["rows"])
    for convert in (np.ndarray.tolist, np.asfortranarray, do.to_tensor):
        feed = {"x": convert(x), "rows": convert(rows)}
        assert static.Executor().run(net.main, feed, [net.loss]) == [22]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"y": [1.0]}, ValueError, r"no feed named 'y'; it has \['x', 'rows'\]"),
        ({"x": [1.0, 2.0]}, ValueError, r"'x' has shape \(2,\), but .* expects \(None, 2\)"),
        ({"x": np.ones((2, 3))}, ValueError, r"'x' has shape \(2, 3\), but .* \(None, 2\)"),
        ({"x": np.ones((2, 2), int)}, TypeError, "'x' has dtype int64, but .* expects float32"),
        ({"rows": [0.5]}, TypeError, "'rows' has dtype float64, but .* expects int64"),
        ({"rows": [2**63]}, ValueError, "'rows' has values that do not fit int64"),
        ({"x": [[1.0], []]}, ValueError, "'x' is not an array"),
        ({"rows": None}, ValueError, r"'rows' is missing.*int64 of shape \(None,\).*\['x'\]"),
    ],
)
def test_a_bad_feed_is_named_and_changes_no_state(net, change, error, message):
    with static.program_guard(net.main):
        do.rand([1])
    feed = {name: value for name, value in {**net.feed, **change}.items() if value is not None}
    with pytest.raises(error, match=message):
        static.Executor().run(net.main, feed, [net.loss])
    assert net.runs.item() == 0 and do.get_rng_state()["draws"] == 0


def test_writes_always_run_and_unneeded_ops_and_feeds_never(net):
    executor = static.Executor()
    assert executor.run(net.main) == []
    assert executor.run(net.main, {**net.feed, "rows": [99]}, [net.runs]) == [2]


def test_a_run_never_writes_into_what_it_was_fed():
    with static.program_guard(main := static.Program()):
        x = static.data("x", [1]).add_(1)
    for fed in (np.float32([1]), do.ones([1])):
        assert static.Executor().run(main, {"x": fed}, [x])[0].tolist() == [2]
        assert fed.tolist() == [1]


def test_fetches_may_be_names(net):
    fetched = static.Executor().run(net.main, net.feed, ["rows", net.w.name, net.loss.name])
    assert [value.tolist() for value in fetched] == [[1, 1], [1, 2], 22]
    with pytest.raises(ValueError, match="no variable or parameter named 'absent'"):
        static.Executor().run(net.main, net.feed, "absent")
    with pytest.raises(TypeError, match="fetch_list takes .*got None"):
        static.Executor().run(net.main, net.feed, [None])


def test_a_replayed_plan_reads_the_parameters_anew(net, plans):
    executor = static.Executor()
    executor.run(net.main, net.feed, [net.loss])
    net.w.set_value([0.0, 1.0])
    assert executor.run(net.main, net.feed, [net.loss]) == [8]
    assert len(plans) == 1


def test_a_run_that_writes_a_parameter_outdates_an_eager_forward_pass(net):
    with static.program_guard(net.main):
        net.w.zero_()
    loss = (net.w * net.w).sum()
    static.Executor().run(net.main)
    with pytest.raises(RuntimeError, match="was changed"):
        loss.backward()


def test_new_shapes_fetches_or_ops_each_make_a_plan(net, plans):
    executor = static.Executor()
    for _ in range(2):
        executor.run(net.main, net.feed, [net.loss])
        executor.run(net.main, {**net.feed, "rows": [0]}, [net.loss])
        executor.run(net.main, net.feed, [net.x])
    assert len(plans) == 3
    with static.program_guard(net.main):
        net.runs.zero_()
    executor.run(net.main, net.feed, [net.loss])
    assert len(plans) == 4 and net.runs.item() == 0


def test_only_the_32_plans_used_last_are_kept_until_close(net, plans):
    executor = static.Executor()
    for count in range(1, 37):
        for rows in ([0], [0] * count):
            assert executor.run(net.main, {**net.feed, "rows": rows}, net.loss) == [3 * len(rows)]
    assert [plan() is not None for plan in plans] == [True] + [False] * 4 + [True] * 31
    executor.close()
    assert not any(plan() for plan in plans)


def test_an_executor_keeps_no_program_or_parameter_alive(plans):
    w, executor = do.Parameter([1.0]), static.Executor()
    with static.program_guard(main := static.Program()):
        static.append_backward((w * w).sum())
        w.zero_()
    executor.run(main)
    watched = [weakref.ref(main), weakref.ref(w), *plans]
    del main, w
    gc.collect()
    assert [reference() for reference in watched] == [None] * 3


def test_a_startup_program_initializes_again_and_keeps_no_parameter_alive():
    w, startup = do.Parameter([5.0], name="restarted"), static.Program()
    with static.program_guard(static.Program(), startup):
        dispatch.mode.get().note_parameter(w, lambda parameter: parameter.fill_(1))
        static.Executor().run(startup)
    assert w.tolist() == [1] and "initialize(restarted)" in str(startup)
    del w
    assert static.Executor().run(startup) == [] and "restarted" not in str(startup)


def test_threads_that_share_a_plan_get_their_own_results():
    with static.program_guard(main := static.Program()):
        total = (static.data("x", [None]) + 1).sum()
    executor = static.Executor()
    with ThreadPoolExecutor(4) as pool:
        runs = pool.map(lambda k: executor.run(main, {"x": np.full(9000, k / 1)}, total), range(99))
        assert list(runs) == [[9000 * (k + 1)] for k in range(99)]
