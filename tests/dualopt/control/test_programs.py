"""Programs with branches and loops: their values, text, pictures, files and plans."""

import copy

import numpy as np
import pytest

import dualopt as do
from dualopt import optimizer, static
from dualopt.graph.plan import Plan
from dualopt.graph.stored import from_data
from dualopt.jit import to_static
from dualopt.static.forms import FORMS
from dualopt.static.nn import case, cond, switch_case, while_loop
from tests.bits import assert_same_bits
from tests.dualopt.control import test_modes as models
from tests.dualopt.control.modes import batches, begin


def collatz(n):
    def body(steps, n):
        return steps + 1, cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1)

    return while_loop(lambda steps, n: n != 1, body, [0, n])[0]


@pytest.fixture(params=["eager", "to_static"])
def wrap(request):
    return to_static if request.param == "to_static" else lambda function: function


def test_a_loop_with_a_branch_counts_the_steps_to_one(wrap):
    function = wrap(collatz)
    assert [function(do.to_tensor(n)).item() for n in (1, 6, 27)] == [0, 8, 111]


def test_the_gradient_of_a_power_by_repeated_products(wrap):
    power = wrap(
        lambda x, n: while_loop(lambda i, p: i < n, lambda i, p: (i + 1, p * x), [1, x])[1]
    )
    for n in (1, 4):
        x = do.to_tensor(3.0, stop_gradient=False)
        power(x, do.to_tensor(n)).backward()
        assert x.grad.item() == n * 3.0 ** (n - 1)


def test_defaults_are_the_last_pair_and_the_largest_number(wrap):
    first = wrap(lambda n: case([(n > 2, lambda: 10), (n > 1, lambda: 20), (n > 9, lambda: 30)]))
    numbered = wrap(lambda n: switch_case(n, [(7, lambda: 70), (1, lambda: 10), (2, lambda: 20)]))
    assert [first(do.to_tensor(n)).item() for n in (3, 2, 0)] == [10, 20, 30]
    assert [numbered(do.to_tensor(n, "int32")).item() for n in (1, 2, 3, -1)] == [10, 20, 70, 70]


def test_results_are_copies(wrap):
    def function(x):
        cond(x.sum() > 0, lambda: x, lambda: -x).add_(1)
        while_loop(lambda x: x.sum() < 0, lambda x: x + 1, [x])[0].add_(1)

    wrap(function)(x := do.ones([2]))
    assert x.tolist() == [1.0, 1.0]


def test_a_loop_grows_a_tensor_up_to_a_size(wrap):
    def doubled(x):
        return while_loop(lambda x: x.shape[0] < 5, lambda x: do.concat([x, x + 1]), [x])[0]

    assert wrap(doubled)(do.zeros([2])).tolist() == [0, 0, 1, 1, 1, 1, 2, 2]


@pytest.mark.parametrize(
    "is_done",
    [
        lambda x: x.shape[0] == 4,
        lambda x: ~(x.shape[0] != do.to_tensor(4)),
        lambda x: (x.sum() > 0) & (x.shape[0] == 4),
        lambda x: (x.sum() > 0) & (x.shape[0] / 2 <= 2),
        lambda x: switch_case(x.shape[0], {4: lambda: True}, lambda: False),
    ],
)
def test_a_size_that_grows_is_compared_in_each_turn(is_done, wrap):
    def body(x, found):
        return do.concat([x, x[:1]]), cond(is_done(x), lambda: x.sum(), lambda: found)

    function = wrap(lambda x: while_loop(lambda x, _: x.shape[0] != 7, body, [x, 0.0])[1])
    assert function(do.ones([1])).item() == 4


def test_a_branch_that_does_not_run_checks_no_index(wrap):
    safe = wrap(lambda x, at: cond(at < 2, lambda: x[at], lambda: -1.0))
    assert [safe(do.ones([2]), do.to_tensor(at)).item() for at in (5, 1)] == [-1.0, 1.0]


def test_two_calls_keep_their_own_turns_until_one_backward():
    def gradients(wrap):
        model, _ = begin()
        forward = wrap(lambda x, n: models.nested(model, x, n))
        sum(forward(*map(do.to_tensor, batch)).sum() for batch in batches((2, 3))).backward()
        return [p.grad for p in model.parameters()]

    assert_same_bits(gradients(to_static), gradients(lambda function: function))


def test_steps_in_backward_wait_for_all_turns():
    def weights(wrap, early):
        model, opt = begin()

        def step(x, n):
            (models.recurrent(model, x, n) * models.either_layer(model, x, n)).sum().backward()
            opt.step()
            opt.clear_grad()

        function, _ = wrap(step), early and opt.step_in_backward()
        for batch in batches():
            function(*map(do.to_tensor, batch))
        return model.parameters()

    expected = weights(lambda function: function, False)
    assert_same_bits(weights(lambda function: function, True), expected)
    assert_same_bits(weights(to_static, True), expected)


def test_a_gradient_that_a_run_lacks_is_fetched_as_zeros_and_updates_nothing():
    a, b = do.Parameter([1.0]), do.Parameter([1.0])
    with static.program_guard(main := static.Program()):
        loss = cond(static.data("first", [], "bool"), lambda: 2 * a, lambda: 3 * b).sum()
        _, pairs = optimizer.SGD(0.25, [a, b], weight_decay=1.0).minimize(loss)
    found = static.Executor().run(main, {"first": True}, [gradient for _, gradient in pairs])
    assert (np.concatenate(found).tolist(), a.item(), b.item()) == ([2.0, 0.0], 0.25, 1.0)


def recorded(function):
    with static.program_guard(main := static.Program()):
        return main, function(static.data("n", [], "int64"))


def test_blocks_are_printed_under_their_op():
    assert str(recorded(collatz)[0]).splitlines()[4:] == [
        "  %11.0: int64[], %11.1: int64[] = while_loop(%0, %1)",
        "    condition(%2.0: int64[], %2.1: int64[]):",
        "      %3: bool[] = not_equal(%2.1, 1)",
        "      yield %3",
        "    body(%2.0: int64[], %2.1: int64[]):",
        "      %4: int64[] = add(%2.0, 1)",
        "      %5: int64[] = remainder(%2.1, 2)",
        "      %6: bool[] = equal(%5, 0)",
        "      %10.0: int64[] = cond(%6)",
        "        if %6:",
        "          %7: int64[] = floor_divide(%2.1, 2)",
        "          yield %7",
        "        else:",
        "          %8: int64[] = multiply(3, %2.1)",
        "          %9: int64[] = add(%8, 1)",
        "          yield %9",
        "      yield %4, %10.0",
    ]


def test_a_picture_has_a_cluster_for_each_block_and_only_edges_between_its_nodes():
    model, opt = begin()
    main, _ = recorded(lambda n: opt.minimize(models.nested(model, do.ones([2, 4]), n).sum()))
    lines = main.to_dot().splitlines()
    nodes = {line.split()[0] for line in lines if "[shape=" in line}
    edges = [line.rstrip(";").split()[:3:2] for line in lines if " -> " in line]
    assert {node for edge in edges for node in edge} <= nodes
    assert sum("subgraph cluster" in line for line in lines) == lines.count("  }") == 8 + 6


@pytest.mark.not_emulated
@pytest.mark.parametrize("forward", models.MODELS)
def test_a_saved_program_evaluates_as_the_model_does(forward, tmp_path):
    (model, opt), executor = begin(), static.Executor()
    with static.program_guard(main := static.Program()):
        feeds = [static.data("x", [None, 4]), static.data("n", [], "int64")]
        out = forward(model, *feeds)
        cond(feeds[1] > 0, lambda: out.sum().backward())
        opt.step()
    static.save_inference_model(tmp_path / "model", feeds, out, executor, program=main)
    loaded, _, fetches = static.load_inference_model(tmp_path / "model", executor)
    model.eval()
    for x, n in batches((2, 0)):
        do.seed(1)
        expected = forward(model, do.to_tensor(x), do.to_tensor(n))
        do.seed(1)
        assert_same_bits(executor.run(loaded, {"x": x, "n": n}, fetches), [expected])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data, loop: loop["blocks"].pop(), "damaged"),
        (lambda data, loop: loop["arguments"].pop(), "damaged"),
        (lambda data, loop: loop["arguments"].__setitem__(0, ("float32", ())), "one dtype"),
        (lambda data, loop: loop["blocks"][1][0][-1][2]["blocks"].pop(), "one more block"),
        (lambda data, loop: data.__setitem__("fetches", [6]), "inside a branch or a loop"),
        (lambda data, loop: loop["blocks"][0][0].append(("x", (), {}, ())), r"not know, \['x'\]"),
    ],
)
def test_a_file_with_damaged_blocks_is_refused(damage, message, tmp_path):
    main, steps = recorded(collatz)
    feeds = list(main._feeds.values())
    static.save_inference_model(tmp_path / "m", feeds, steps, static.Executor(), program=main)
    data = copy.deepcopy(do.load(tmp_path / "m.program.safetensors"))
    damage(data, data["ops"][-1][2])
    with pytest.raises(ValueError, match=message):
        from_data(data, FORMS)


def test_runs_and_turns_after_the_first_plan_nothing(monkeypatch):
    model, opt = begin()
    main, _ = recorded(lambda n: opt.minimize(models.recurrent(model, do.ones([2, 4]), n).sum()))
    (executor := static.Executor()).run(main, {"n": 3})
    executor.run(main, {"n": 3})
    monkeypatch.setattr(Plan, "__init__", lambda *args: pytest.fail("a stretch was planned again"))
    before = model.a.weight.numpy()
    executor.run(main, {"n": 9})
    assert not np.array_equal(model.a.weight.numpy(), before)


def test_a_profile_counts_each_turn():
    main, steps = recorded(collatz)
    profile = static.Executor().profile(main, {"n": 6}, [steps])
    assert [entry.calls for entry in profile.entries if entry.op == "floor_divide"] == [6]


def test_a_missing_feed_is_found_before_anything_runs():
    count = do.zeros([])

    def function(n):
        count.add_(1)
        return cond(n > 0, lambda: static.data("x", []) + 1, lambda: 0.0)

    main, out = recorded(function)
    with pytest.raises(ValueError, match="feed 'x' is missing"):
        static.Executor().run(main, {"n": 0}, [out])
    assert count.item() == 0
    static.Executor().run(main, {"n": 1})
    assert count.item() == 1


def test_a_program_counts_its_blocks():
    with static.program_guard(main := static.Program()):
        x = static.data("x", [])
        assert main.num_blocks == 1
        static.nn.cond(x > 0, lambda: static.nn.cond(x > 1, lambda: x, lambda: -x), lambda: x * 2)
    assert main.num_blocks == 5
