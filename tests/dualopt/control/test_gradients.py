"""Sparse gradients, `grad` and hooks meet branches and loops."""

import pytest

import dualopt as do
from dualopt import nn, optimizer
from dualopt.jit import to_static
from dualopt.static.nn import cond, while_loop
from tests.bits import assert_same_bits
from tests.dualopt.control.modes import assert_modes_agree
from tests.dualopt.control.test_modes import update


def in_a_branch(table, opt, n):
    update(opt, cond(n > 1, lambda: table(n + do.arange(3)), lambda: table(n)[None]).sin().sum())


def in_one_branch(table, opt, n):
    rows = cond(n > 1, lambda: table(n + 1), lambda: do.ones([2]))
    update(opt, (rows * table(n + 4)).sum())


def before_a_branch(table, opt, n):
    first, second = table(n + 1), table(n + 3)
    update(opt, cond(n > 1, lambda: first * second, lambda: second.exp()).sum())


def in_a_loop(table, opt, n):
    def body(i, h):
        return i + 1, (h * table(do.stack([i // 2, 6 - i])).sum(0)).tanh()

    update(opt, while_loop(lambda i, h: i < n, body, [0, table(n + 4)])[1].sum())


def added_up_by_a_loop(table, opt, n):
    while_loop(lambda i: i < n, lambda i: (table(i // 2).exp().sum().backward(), i + 1)[1], [0])
    opt.step()
    opt.clear_grad()


def kept_until_a_branch_steps(table, opt, n):
    table(n + 2).exp().sum().backward()
    cond(n % 2 == 1, lambda: (opt.step(), opt.clear_grad())[0])


@pytest.mark.parametrize(
    "step",
    [
        in_a_branch,
        in_one_branch,
        before_a_branch,
        in_a_loop,
        added_up_by_a_loop,
        kept_until_a_branch_steps,
    ],
)
def test_a_lazy_update_touches_the_rows_that_eager_mode_does(step):
    def weights(wrap):
        do.seed(0)
        table = nn.Embedding(9, 2, sparse=True)
        clip, first = nn.ClipGradByGlobalNorm(0.5), table.weight.numpy()
        opt = optimizer.AdamW(0.1, parameters=[table.weight], lazy_mode=True, grad_clip=clip)
        function = wrap(lambda n: step(table, opt, n))
        seen = [(function(do.to_tensor(n)), table.weight.numpy())[1] for n in (2, 0, 3, 1, 0)]
        assert_same_bits(seen[-1][8], first[8])
        return seen

    assert_same_bits(weights(to_static), weights(lambda function: function))


def test_a_gradient_cannot_be_sparse_in_one_branch_and_dense_in_another():
    table = nn.Embedding(3, 2, sparse=True)

    def step(n):
        cond(n > 0, lambda: table(n), lambda: table.weight[0]).sum().backward()

    with pytest.raises(ValueError, match="sparse gradient on one path"):
        to_static(step)(do.to_tensor(1))


def descent_in_a_loop(m, opt, x, n):
    def body(i, h, scale):
        (slope,) = do.grad((m.b(h) * scale).square().sum(), h, create_graph=True)
        return i + 1, h - 0.1 * slope, scale * 0.5

    _, h, _ = while_loop(lambda i, *rest: i < n, body, [0, m.a(x), m.c.bias + 1])
    update(opt, loss := h.square().mean())
    return loss


def gradient_of_a_branch(m, opt, x, n):
    h = m.a(x)
    (slope,) = do.grad(cond(n > 1, lambda: m.b(h).tanh(), lambda: h * h), h, retain_graph=True)
    update(opt, loss := (h * slope).mean())
    return loss


def hooks_around_a_branch(m, opt, x, n):
    def inside():
        (inner := m.b(h)).register_hook(lambda g: g.clip(-0.1, 0.1))
        return inner.tanh()

    (h := m.a(x)).register_hook(lambda g: g + 1)
    update(opt, loss := cond(n > 1, inside, lambda: m.c(x)).sum())
    return loss


@pytest.mark.not_emulated
@pytest.mark.parametrize("step", [descent_in_a_loop, gradient_of_a_branch, hooks_around_a_branch])
def test_autograds_tools_give_the_same_bits_in_every_mode(step):
    assert_modes_agree(step)


def test_eager_mode_takes_a_second_derivative_through_a_loop_and_a_program_refuses():
    def curvature(x):
        _, cube = while_loop(lambda i, p: i < 3, lambda i, p: (i + 1, p * x), [1, x])
        return do.grad(do.grad(cube, x, create_graph=True)[0], x)[0]

    assert curvature(do.to_tensor(2.0, stop_gradient=False)).item() == 12.0
    with pytest.raises(RuntimeError, match="create_graph=True cannot go through a recorded"):
        to_static(curvature)(do.to_tensor(2.0, stop_gradient=False))


def test_a_gradient_inside_a_recorded_loop_cannot_leave_out_earlier_turns():
    w = do.Parameter(2.0)

    def body(i, p):
        return i + 1, p * w + do.grad(p * w, w, retain_graph=True)[0]

    with pytest.raises(RuntimeError, match="cannot go on to earlier iterations"):
        to_static(lambda: while_loop(lambda i, p: i < 2, body, [0, 1.0]))()
