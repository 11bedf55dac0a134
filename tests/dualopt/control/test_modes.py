"""Branches and loops leave eager mode's bits in programs, gradients and updates included."""

import pytest

import dualopt as do
from dualopt import optimizer
from dualopt.jit import to_static
from dualopt.nn import functional as F
from dualopt.nn.utils import clip_grad_norm_
from dualopt.static.nn import case, cond, switch_case, while_loop
from tests.bits import assert_same_bits
from tests.dualopt.control.modes import assert_modes_agree, called, free_batch


def either_layer(m, x, n):
    return cond(n > 1, lambda: m.a(x).tanh(), lambda: m.b(x) * m.b(x))


def skipped_layer(m, x, n):
    h = m.a(x)
    return m.c(cond(n > 1, lambda: h + m.b(h).sigmoid(), lambda: h)) * h


def unused_in_one_branch(m, x, n):
    h = m.b(m.a(x).exp())
    return cond(n == 0, lambda: m.c(x), lambda: h * h.sum())


def shared_with_the_outside(m, x, n):
    return m.a(cond(n > 0, lambda: m.a(m.a(x)), lambda: m.a.bias + x)) + m.a.weight.sum()


def sizes_that_differ(m, x, n):
    return cond(n > 1, lambda: m.a(x)[:2], lambda: do.concat([m.b(x), x]).T.T)


def several_results(m, x, n):
    first, rest = cond(
        n > 1,
        lambda: (m.a(x), {"p": m.b(x), "q": x, "why": "text"}),
        lambda: [x, {"why": "text", "q": m.c(x), "p": m.c(x).detach()}],
    )
    return first * rest["p"] + rest["q"] + m.a.bias


def three_ways(m, x, n):
    h = switch_case(n, {0: lambda: m.a(x), 2: lambda: m.b(x)}, lambda: m.c(x))
    return case([(n > 2, lambda: h * h), (n > 1, lambda: m.a(h)), (False, lambda: x)], h.sin)


def draws_and_statistics(m, x, n):
    h = cond(n > 1, lambda: F.dropout(m.norm(m.a(x)), 0.5, training=m.training), lambda: m.b(x))
    if m.training:  # an unused draw, which is not saved
        cond(n == 0, lambda: do.rand([2]).sum(), lambda: do.zeros([]))
    return h * do.rand([4])


def recurrent(m, x, n):
    def body(i, h):
        return i + 1, (m.a(h) + m.b(x) * m.a.bias).tanh()

    return m.c(while_loop(lambda i, h: i < n, body, [0, x])[1])


def swapping(m, x, n):
    def body(i, p, q, same):
        return i + 1, q.T.T, m.a(p) * same + q, same

    _, p, q, same = while_loop(lambda i, *rest: i < n, body, [0, m.b(x), x, m.c(x)])
    return p * q + same


def growing(m, x, n):
    def body(rows):
        return do.concat([rows, F.dropout(m.a(rows[-1:]), 0.25, training=m.training).tanh()])

    return m.c(while_loop(lambda rows: rows.shape[0] < n + 4, body, [x])[0])


def nested(m, x, n):
    def inner(j, h):
        return j + 1, cond(j % 2 == 0, lambda: m.a(h).tanh(), lambda: h * m.b(h.T.T).sigmoid())

    def outer(i, h):
        return i + 1, while_loop(lambda j, h: j <= i, inner, [0, h])[1] + m.c.bias

    looped = lambda: while_loop(lambda i, h: i < n, outer, [0, x])[1]  # noqa: E731
    return cond(n != 1, looped, lambda: m.c(x)) + m.c.bias


def only_an_early_variable_counts(m, x, n):
    def body(i, p, q):
        return i + 1, m.a(p).tanh() + q, m.b(q)

    return while_loop(lambda i, p, q: i < n, body, [0, m.c(x), x])[1]


def written_in_place(m, x, n):
    total, twin = do.zeros([4]), do.zeros([4])

    def body(i, table):
        table[i] = x[0] * (i + 1)
        total.add_(table.sum(0))
        m.count.add_(1)
        return i + 1, table

    _, table = while_loop(lambda i, table: i < n, body, [0, do.ones([3, 4])])
    return m.a(table) + total + 2 * twin


MODELS = [
    either_layer,
    skipped_layer,
    unused_in_one_branch,
    shared_with_the_outside,
    sizes_that_differ,
    several_results,
    three_ways,
    draws_and_statistics,
    recurrent,
    swapping,
    growing,
    nested,
    only_an_early_variable_counts,
    written_in_place,
]


def update(opt, loss):
    loss.backward()
    opt.step()
    opt.clear_grad()


@pytest.mark.parametrize("forward", MODELS)
def test_a_training_step_has_the_same_bits_in_every_mode(forward):
    def step(model, opt, x, n):
        update(opt, loss := forward(model, x, n).square().mean())
        return loss

    assert_modes_agree(step)


@pytest.mark.not_emulated
@pytest.mark.parametrize("forward", MODELS)
def test_eager_code_gets_the_same_gradients_through_a_captured_forward_pass(forward):
    def loss(model, opt, x, n):
        return forward(model, x, n).square().mean()

    assert_same_bits(called(loss, free_batch, outside=True), called(loss, outside=True))


def update_in_a_branch(m, opt, x, n):
    loss = m.b(m.a(x)).square().mean()
    cond(n > 1, lambda: update(opt, loss))
    return loss


def an_update_in_each_branch(m, opt, x, n):
    loss = m.b(m.a(x)).square().mean()
    cond(n > 1, lambda: update(opt, loss), lambda: update(opt, loss * m.c.bias.exp().sum()))
    return loss


def backward_in_a_branch(m, opt, x, n):
    h = m.a(x)
    cond(n > 1, lambda: m.b(h).sum().backward(), lambda: (m.a.bias + m.c.bias).sum().backward())
    clip_grad_norm_(m.parameters(), 0.5)
    opt.step()
    opt.clear_grad()
    return h.sum()


def training_in_a_loop(m, opt, x, n):
    def body(i, total):
        update(opt, loss := F.dropout(m.a(x), 0.25).square().mean())
        return i + 1, total + loss.detach()

    return while_loop(lambda i, total: i < n, body, [0, 0.0])[1]


def accumulating_in_a_loop(m, opt, x, n):
    def body(i):
        cond(i == 1, lambda: m.b(x[i]), lambda: m.a(x[i])).square().sum().backward()
        return i + 1

    (turns,) = while_loop(lambda i: i < n, body, [0])
    opt.step()
    opt.clear_grad()
    return turns


@pytest.mark.parametrize(
    "step",
    [
        update_in_a_branch,
        an_update_in_each_branch,
        backward_in_a_branch,
        training_in_a_loop,
        accumulating_in_a_loop,
    ],
)
def test_an_update_happens_when_its_block_runs(step):
    assert_modes_agree(step)


def test_gradients_last_from_call_to_call_until_a_branch_clears_them():
    def step(m, opt, x, n):
        (loss := either_layer(m, x, n).square().mean()).backward()
        cond(n % 2 == 1, lambda: (opt.step(), opt.clear_grad()), lambda: (None, None))
        return loss

    assert_modes_agree(step, keeps_gradients=True)


def test_a_schedule_steps_when_its_branch_runs():
    schedule = optimizer.lr.ExponentialDecay(1.0, 0.5)
    function = to_static(lambda n: cond(n > 0, schedule.step))
    for n in (1, 0, 0, 1):
        function(do.to_tensor(n))
    assert schedule() == 0.25


def test_a_loss_scaler_and_half_precision_reach_into_blocks():
    def run(wrap):
        scaler = do.amp.GradScaler(init_loss_scaling=2.0**17, decr_every_n_nan_or_inf=1)

        def step(m, opt, x, n):
            with do.amp.auto_cast():
                loss = either_layer(m, x, n).astype("float32").square().mean()
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
            opt.clear_grad()
            return loss

        return called(step, wrap)

    assert_same_bits(run(to_static), run(lambda f: f))
