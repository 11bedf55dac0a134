"""Recomputation, hooks and `PyLayer`s before, inside, around and after branches and loops."""

import pytest

import dualopt as do
from dualopt.autograd import PyLayer, recompute
from dualopt.nn import functional as F
from dualopt.static.nn import cond, while_loop
from tests.bits import assert_same_bits
from tests.dualopt.control.modes import assert_modes_agree, called

pytestmark = pytest.mark.not_emulated


class Halving(PyLayer):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.tanh())
        return y

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensor()[0] / 2


def step_through(call, *, loops):
    def block(layer, x):
        h = Halving.apply(F.dropout(layer(x), 0.25))
        h.register_hook(lambda g: g + 0.125)
        return h.sin()

    def flow(model, n, first, second):
        if loops:  # with no turn, `first` has no gradient
            turn = lambda k, y: [k + 1, call(block, model.c, y * first)]  # noqa: E731
            return while_loop(lambda k, y: k < n, turn, [do.zeros([], "int64"), second])[1].exp()
        return cond(n > 1, lambda: call(block, model.c, first), lambda: second * second).exp()

    def step(model, opt, x, n):
        # The later of the two has no gradient in some runs, in which the earlier still has one.
        second, first = call(lambda: (block(model.a, x), block(model.b, x)))
        loss = call(flow, model, n, first, second).mean()
        loss.backward()
        opt.step()
        opt.clear_grad()
        return loss

    return step


@pytest.mark.parametrize("loops", [False, True])
def test_all_modes_have_the_bits_of_plain_eager_calls(loops):
    plain = step_through(lambda function, *args: function(*args), loops=loops)
    assert_same_bits(called(step_through(recompute, loops=loops)), called(plain))
    assert_modes_agree(step_through(recompute, loops=loops))


@pytest.mark.parametrize("capture", [lambda step: step, do.jit.to_static])
def test_a_parameters_hook_is_not_called_in_a_run_that_gives_it_no_gradient(capture):
    w, other, seen = do.Parameter(2.0), do.Parameter(1.0), []
    w.register_hook(lambda g: seen.append(g.item()) or g + 1)
    step = capture(lambda uses: cond(uses, lambda: w * 3, lambda: other * 1).backward())
    step(do.to_tensor(False))
    assert (seen, w.grad) == ([], None)
    step(do.to_tensor(True))
    assert (seen, w.grad.item()) == ([3], 4)
