"""Where a run knows more than its recording did: what has a gradient, and what was cleared."""

import numpy as np
import pytest

import dualopt as do
from dualopt import nn, optimizer, static
from dualopt.autograd import PyLayer
from dualopt.jit import to_static
from dualopt.nn.utils import clip_grad_value_
from dualopt.static.nn import cond, while_loop
from tests.bits import assert_same_bits
from tests.dualopt.control.modes import assert_modes_agree, begin, free_batch

pytestmark = pytest.mark.not_emulated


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


def test_a_gradient_that_is_set_after_a_branch_shares_its_memory():
    def step(m, opt, x, n):
        loss, square = either(m, x, n), x.T @ x
        m.c.weight.grad = square.T
        square.add_(1)
        opt.step()
        opt.clear_grad()
        return loss

    assert_modes_agree(step)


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
        step(do.ones([2, 4]), do.to_tensor(7)).numpy()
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


def test_a_dense_share_that_a_run_lacks_does_not_make_a_sparse_gradient_dense():
    table = nn.Embedding(5, 2, sparse=True)

    @to_static
    def step(ids):
        penalty = cond(ids[0] > 1, table.weight.sum, lambda: 0.0)
        (table(ids).sum() + penalty).backward()
        table.weight.clear_grad()

    step(np.array([2, 1]))
    with pytest.raises(RuntimeError, match="sparse gradient on one path"):
        step(np.array([0, 1]))


class Doubled(PyLayer):
    @staticmethod
    def forward(ctx, x, y, *, materialize):
        ctx.set_materialize_grads(materialize)
        return 2 * x, 2 * y

    @staticmethod
    def backward(ctx, dx, dy):
        return 2 * dx, None if dy is None else 2 * dy


def uses_one_result(m, opt, x, n, materialize=True):
    p, q = Doubled.apply(m.a(x), m.b(x), materialize=materialize)
    (loss := cond(n > 1, p.sum, q.sum)).backward()
    opt.step()
    opt.clear_grad()
    return loss


def test_a_py_layer_gets_zeros_for_the_result_that_a_run_does_not_use():
    assert_modes_agree(uses_one_result)


def test_a_py_layer_cannot_get_none_in_only_some_runs():
    m, opt = begin()
    step = to_static(lambda x, n: uses_one_result(m, opt, x, n, materialize=False))
    with pytest.raises(RuntimeError, match=r"Doubled\.backward would get None only in some runs"):
        step(do.ones([2, 4]), do.to_tensor(2))


@pytest.mark.parametrize("steps_otherwise", [False, True])
def test_each_branch_knows_that_the_gradients_are_unscaled(steps_otherwise):
    scaler = do.amp.GradScaler(init_loss_scaling=4.0, use_dynamic_loss_scaling=False)

    def step(m, opt, x, n):
        scaler.scale(loss := m.a(x).sin().sum()).backward()
        scaler.unscale_(opt)
        cond(
            n > 1, lambda: scaler.step(opt), (lambda: scaler.step(opt)) if steps_otherwise else None
        )
        scaler.update()
        opt.clear_grad()
        return loss

    assert_modes_agree(step)


def test_a_step_cannot_depend_on_whether_a_branch_has_unscaled():
    (m, opt), scaler = begin(), do.amp.GradScaler()
    with static.program_guard(static.Program()):
        scaler.scale(m.a.bias.sum()).backward()
        cond(static.data("p", [], "bool"), lambda: scaler.unscale_(opt))
        with pytest.raises(RuntimeError, match="still scaled depends on which branch"):
            scaler.step(opt)
        scaler.update()
        with pytest.raises(RuntimeError, match="must end each step that it begins"):
            repeat(2, lambda: scaler.unscale_(opt))


def test_each_branch_can_step_in_its_own_backward_pass():
    def weights(wrap):
        m, opt = begin()

        def step(x, n):
            cond(n > 1, lambda: m.a(x).sum().backward(), lambda: m.a(m.b(x)).sum().backward())
            opt.step()

        with opt.step_in_backward():
            step = wrap(step)
            for n in (2, 0, 2):
                step(do.ones([2, 4]), do.to_tensor(n))
        return m.parameters()

    assert_same_bits(weights(to_static), weights(lambda f: f))


def test_a_loaded_layer_compares_a_size_that_is_free_again(tmp_path):
    spec = [static.InputSpec([None])]
    do.jit.save(lambda x: cond(x.shape[0] == 2, x.sum, x.mean), tmp_path / "m", spec)
    loaded = to_static(do.jit.load(tmp_path / "m").forward, spec)
    assert [loaded(do.ones([size])).item() for size in (2, 3)] == [2, 1]


def test_a_loop_on_gradients_alone_is_left_out_for_evaluation():
    m, _ = begin()
    with static.program_guard(main := static.Program()):
        (loss := m.a.bias.sum()).backward()
        while_loop(lambda g: m.count < 2, lambda g: g * m.count.add_(1), [m.a.bias.grad])
    static.Executor().run(main.clone(for_test=True), {}, [loss])
    assert m.count.item() == 0


def test_a_hook_is_not_called_for_each_part_of_a_gradient():
    w, escaped = do.Parameter([2.0]), []

    def branch():
        escaped.append(h := 3 * w)
        h.register_hook(lambda gradient: gradient.clip(max=1))
        return h * h

    with pytest.raises(RuntimeError, match="hook would get its gradient in parts"):
        (cond(True, branch) + escaped[0]).backward()
