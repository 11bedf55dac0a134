"""What branches and loops refuse."""

import pytest

import dualopt as do
from dualopt import static
from dualopt.jit import to_static
from dualopt.static.nn import case, cond, switch_case, while_loop
from tests.dualopt.control.modes import begin


def once(body, *values):
    return while_loop(lambda i, *rest: i < 1, lambda i, *rest: (i + 1, body(*rest)), [0, *values])


@pytest.mark.parametrize("wrap", [lambda function: function, to_static])
@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: cond(x > 0, x.exp, x.sin), ValueError, r"one element, got shape \[2\]"),
        (lambda x: cond(1, x.exp, x.sin), TypeError, "pred must be a tensor .* or a bool, got 1"),
        (lambda x: cond(True, x, x.sin), TypeError, "true_fn must be a function.*lambda"),
        (lambda x: case([]), ValueError, "pred_fn_pairs is empty"),
        (lambda x: case([x.exp]), TypeError, r"\(predicate, function\) pairs"),
        (lambda x: switch_case(x[0], [x.exp]), TypeError, "integer tensor .* a float32 tensor"),
        (lambda x: switch_case(0, [(1, x.exp), (1, x.sin)]), ValueError, "must be distinct"),
        (lambda x: switch_case(0, {"a": x.exp}), TypeError, "must be ints"),
        (lambda x: while_loop(bool, bool, x), TypeError, "loop_vars must be a list"),
        (lambda x: while_loop(bool, bool, []), ValueError, "must hold a tensor"),
        (lambda x: once(lambda x: x > 0, x), TypeError, "variable 1 .* float32 and bool"),
        (lambda x: once(lambda x: x.sum(), x), ValueError, r"axes, got shapes \[2\] and \[\]"),
        (lambda x: once(lambda x: [x, x], x), TypeError, r"got \[0, tensor\] and \(tensor, \["),
    ],
)
def test_both_modes_refuse(function, error, message, wrap):
    with pytest.raises(error, match=message):
        wrap(function)(do.ones([2]))


def leaking(m, opt, x):
    found = []
    cond(x.sum() > 0, lambda: found.append(x + 1))
    return found[0]


def through_earlier_turns(m, opt, x):
    once(lambda h: (h.sum().backward(), h)[1], m.a(x))


def stale_graph_in_a_loop(m, opt, x):
    loss = m.a(m.b(x)).sum()
    once(lambda x: (loss.backward(retain_graph=True), opt.step(), x)[2], x)


def changed_by_a_later_turn(m, opt, x):
    once(lambda h: m.a(h) * m.count.add_(1), x)[1].sum().backward()


def read_before_a_later_turn_writes(m, opt, x):
    once(lambda x: x * m.count.item() + m.count.add_(1), x)


def with_an_outside_tensor(change):
    def function(m, opt, x):
        h = m.a(x)
        cond(x.sum() > 0, lambda: (change(h), None)[1])

    return function


def retaining(choose):
    def body(h):
        choose(h, doubled := 2 * h).retain_grads()
        return doubled

    return lambda m, opt, x: once(body, m.a(x))[1].sum().backward()


def writing_an_earlier_gradient(m, opt, x):
    m.a(x).sum().backward()
    earlier = m.a.bias.grad
    once(lambda x: (m.a(x).sum().backward(), x)[1], x)
    earlier.scale_(2)
    opt.step()


def writing_a_shared_gradient(m, opt, x):
    def share():
        m.a.bias.grad = m.b.bias.grad = x.sum(0)

    cond(x.sum() > 0, share)
    m.a.bias.grad.scale_(2)
    opt.step()


def writing_what_is_absent(m, opt, x):
    cond(x.sum() < 0, lambda: m.a(x), lambda: m.b(x)).sum().backward()
    m.a.bias.grad.add_(1)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda m, o, x: x if x.sum() > 0 else -x, RuntimeError, "static.nn.cond.*while_loop"),
        (lambda m, o, x: cond(x.sum() > 0, x.exp), TypeError, "structure.*got tensor and None"),
        (lambda m, o, x: cond(x.sum() > 0, lambda: 1, lambda: 1.0), TypeError, "int64 and float32"),
        (lambda m, o, x: cond(x.sum() > 0, lambda: "a", lambda: "b"), TypeError, "'a' and 'b'"),
        (lambda m, o, x: while_loop(lambda x: True, do.exp, [x]), RuntimeError, "never end"),
        (leaking, ValueError, "branch or a loop's body that does not return it"),
        (lambda *args: leaking(*args) + 1, ValueError, "add: .* does not return it"),
        (lambda m, o, x: cond(x.sum() > 0, m.eval), RuntimeError, "changes Model.training"),
        (
            lambda m, o, x: cond(x.sum() > 0, lambda: setattr(m.a.bias, "stop_gradient", True)),
            RuntimeError,
            "changes stop_gradient of linear",
        ),
        (
            with_an_outside_tensor(lambda h: setattr(h, "stop_gradient", True)),
            RuntimeError,
            "changes stop_gradient of %",
        ),
        (with_an_outside_tensor(lambda h: h.register_hook(abs)), RuntimeError, "hook on a tensor"),
        (retaining(lambda h, doubled: h), RuntimeError, "retain_grads.* inside a recorded"),
        (retaining(lambda h, doubled: doubled), RuntimeError, "retain_grads.* inside a recorded"),
        (through_earlier_turns, RuntimeError, "cannot go on to earlier iterations"),
        (stale_graph_in_a_loop, RuntimeError, "was changed.*an op before the loop"),
        (changed_by_a_later_turn, RuntimeError, "was changed.*multiply"),
        (read_before_a_later_turn_writes, RuntimeError, "and then reads its values"),
        (writing_an_earlier_gradient, RuntimeError, "is a copy after it"),
        (writing_a_shared_gradient, RuntimeError, "is a copy after it"),
        (writing_what_is_absent, RuntimeError, "a gradient that the run does not have"),
    ],
)
def test_a_recording_refuses(function, error, message):
    model, opt = begin()
    with pytest.raises(error, match=message):
        to_static(lambda x: function(model, opt, x))(do.ones([2, 4]))
    assert model.training and model.count.item() == 0


def test_a_condition_of_free_size_is_checked_in_each_run():
    with static.program_guard(main := static.Program()):
        out = cond(static.data("p", [None], "bool"), lambda: 1, lambda: 2)
    assert static.Executor().run(main, {"p": [False]}, [out]) == [2]
    with pytest.raises(ValueError, match=r"one element.*in cond, recorded at .*test_mistakes"):
        static.Executor().run(main, {"p": [True, True]}, [out])


def test_a_branch_that_fails_leaves_the_program_as_it_was():
    w = do.Parameter([1.0])
    with static.program_guard(main := static.Program()):
        chosen = static.data("p", [], "bool")
        with pytest.raises(ZeroDivisionError):
            cond(chosen, lambda: (w * 2).sum().backward(), lambda: 1 / 0)
        assert len(main) == 0 and w.grad is None
