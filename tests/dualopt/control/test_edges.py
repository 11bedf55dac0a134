"""Where a run knows more than its recording did: what has a gradient, and what was cleared."""

import numpy as np
import pytest

import dualopt as do
from dualopt import nn, optimizer
from dualopt.autograd import PyLayer
from dualopt.jit import to_static
from dualopt.nn.utils import clip_grad_value_
from dualopt.static.nn import cond, while_loop
from tests.bits import assert_same_bits
from tests.dualopt.control.modes import assert_modes_agree, begin, free_batch


def either(m, x, n):
    return cond(n > 1, lambda: m.a(x), lambda: m.b(x)).square().mean()


def repeat(n, function):
    while_loop(lambda i: i < n, lambda i: (function(), i + 1)[1], [0])


def test_one_of_a_loops_results_is_differentiated_with_free_sizes():
    def gradients(wrap):
        m, _ = begin()

        def both(x):
            body = lambda i, p, q: (i + 1, m.a(p), m.b(q))  # noqa: E731
            return while_loop(lambda i, p, q: i < 2, body, [0, x, x])[1:]

        wrap(both)(do.ones([3, 4]))[0].sum().backward()
        return [p.gradient() for p in m.parameters()]

    assert_same_bits(gradients(free_batch), gradients(lambda f: f))


def test_a_body_makes_a_new_leaf_in_each_turn():
    def attack(m, opt, x, n):
        def body(i, shift):
            (start := x.detach()).stop_gradient = False
            m.a(start + shift).square().sum().backward()
            return i + 1, shift + start.grad.sign()

        shift = while_loop(lambda i, shift: i < n, body, [0, do.zeros_like(x)])[1]
        opt.step()
        opt.clear_grad()
        return shift

    assert_modes_agree(attack)


class Noisy(PyLayer):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        noise = do.rand([4])
        return cond(dy.sum() > 0, lambda: dy + noise * do.rand([4]), lambda: dy * do.rand([4]))


def test_a_backward_pass_that_is_skipped_draws_nothing():
    def step(m, opt, x, n):
        early, late = Noisy.apply(m.a(x)), Noisy.apply(m.b(x))
        (loss := cond(n > 1, lambda: early, lambda: late).sum()).backward()
        opt.step()
        opt.clear_grad()
        return loss

    assert_modes_agree(step)


def test_a_hook_on_a_loop_variable_sees_each_turns_gradient():
    def step(m, opt, x, n):
        def body(i, h):
            h.register_hook(lambda gradient: gradient.clip(-0.1, 0.1) * i)
            return i + 1, m.a(h) * h

        (loss := while_loop(lambda i, h: i < n, body, [0, m.b(x)])[1].sum()).backward()
        opt.step()
        opt.clear_grad()
        return loss

    assert_modes_agree(step)


def test_a_missing_gradient_is_returned_as_zeros_of_the_callers_own():
    m, _ = begin()
    slope = to_static(lambda x, n: do.grad(either(m, x, n), m.a.bias)[0])
    for _ in range(2):
        assert slope(do.ones([2, 4]), do.to_tensor(0)).add_(1).tolist() == [1, 1, 1, 1]


def test_a_clip_by_value_passes_over_missing_gradients():
    def step(m, opt, x, n):
        (loss := either(m, x, n)).backward()
        clip_grad_value_(m.parameters(), 0.1)
        opt.step()
        opt.clear_grad()
        return loss

    assert_modes_agree(step)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.a.bias.grad.scale_(0.5),
        lambda m: setattr(m.a.bias, "grad", m.a.bias.grad * 0.5),
        lambda m: setattr(m.a.bias, "grad", m.a.bias.grad.clip(-1, 1)),
        lambda m: setattr(m.c.bias, "grad", m.a.bias.grad),
    ],
)
def test_a_gradient_that_eager_code_reads_as_none_or_as_zeros_cannot_be_changed(change):
    model, _ = begin()
    step = to_static(lambda x, n: (either(model, x, n).backward(), change(model)))
    with pytest.raises(RuntimeError, match="a gradient that the run does not have"):
        step(do.ones([2, 4]), do.to_tensor(0))
    step(do.ones([2, 4]), do.to_tensor(2))


def test_cleared_zeros_become_a_gradient_only_if_the_branch_that_writes_them_runs():
    def step(m, opt, x, n):
        m.a(x).sum().backward()
        opt.clear_grad()
        zeros = m.a.bias.grad
        cond(n > 1, lambda: zeros.add_(1).sum(), lambda: x.sum())
        opt.step()
        return x.sum()

    assert_modes_agree(step, keeps_gradients=True)


@pytest.mark.parametrize(
    "clear",
    [
        lambda opt, n: opt.clear_grad(),
        lambda opt, n: cond(n == 1, opt.clear_grad),
        lambda opt, n: (opt.clear_grad(), cond(n == 1, lambda: opt.clear_grad(False))),
        lambda opt, n: (repeat(n, opt.clear_grad), opt.clear_grad(False)),
    ],
)
def test_a_cleared_gradient_reads_as_none_or_as_zeros_as_in_eager_mode(clear):
    def readings(wrap):
        model, opt = begin()
        step = wrap(lambda x, n: (either(model, x, n).backward(), clear(opt, n)))
        for n in (0, 1, 0, 2, 1, 2):
            step(do.ones([2, 4]), do.to_tensor(n))
            yield [p.gradient() for p in model.parameters()]

    assert_same_bits(list(readings(to_static)), list(readings(lambda f: f)))


def test_gradients_that_a_branch_has_used_and_cleared_are_gone_after_an_error():
    m, opt = begin()

    @to_static
    def step(x, row):
        m.a(x).sum().backward()
        cond(row > 0, lambda: (opt.step(), opt.clear_grad())[0])
        return x[row]

    step(do.ones([2, 4]), do.to_tensor(0))
    with pytest.raises(IndexError):
        step(do.ones([2, 4]), do.to_tensor(7))
    assert m.a.bias.grad.tolist() == [0, 0, 0, 0]


def test_a_sparse_gradient_of_an_earlier_call_is_first_read_in_a_branch():
    def tables(wrap):
        do.seed(0)
        table = nn.Embedding(5, 2, sparse=True)
        opt = optimizer.Adam(0.1, parameters=table.parameters(), lazy_mode=True)

        def step(ids):
            seen = cond(ids[0] > 1, lambda: (opt.step(), 1)[1], lambda: 0)
            if table.weight.grad is not None:
                seen = seen + table.weight.grad.sum()
            table(ids).sum().backward()
            return seen

        step = wrap(step)
        return [step(do.to_tensor([n, 4])) for n in (0, 2, 1, 3)], table.weight

    assert_same_bits(tables(to_static), tables(lambda f: f))


def test_a_branch_cannot_make_a_sparse_gradient_dense_by_a_write():
    table = nn.Embedding(5, 2, sparse=True)

    def step(ids):
        table(ids).sum().backward()
        cond(ids[0] > 1, lambda: table.weight.grad.scale_(0.5).sum(), lambda: 0.0)

    with pytest.raises(ValueError, match="sparse gradient on one path"):
        to_static(step)(np.array([0, 1]))
