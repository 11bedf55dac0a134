"""Appending backward ops to a program, and cloning a program with or without them."""

import gc
import weakref

import numpy as np
import pytest

import dualopt as do
from dualopt import static
from tests.bits import assert_same_bits


def test_append_backward_records_once_and_leaves_eager_gradients_alone(net):
    with static.program_guard(net.main):
        ((parameter, gradient),) = static.append_backward(net.loss)
        length = len(net.main)
        assert static.append_backward(net.loss)[0][1] is gradient is net.w.grad
    assert parameter is net.w and len(net.main) == length
    executor = static.Executor()
    for _ in range(2):
        assert executor.run(net.main, net.feed, [gradient])[0].tolist() == [6, 8]
    assert net.w.grad is None


def test_pairs_come_in_creation_order_and_follow_the_lists():
    a, b, c, unused = (do.Parameter(1.0) for _ in range(4))
    with static.program_guard(static.Program()):
        loss = c * a * b * do.Parameter(1.0, trainable=False)

        def names(*lists):
            return [p.name for p, _ in static.append_backward(loss, *lists)]

        assert names() == [a.name, b.name, c.name]
        assert names([c.name, unused, a, a]) == [c.name, a.name]
        assert names(None, {b.name}) == [a.name, c.name]
        with pytest.raises(ValueError, match="'absent' is neither a parameter nor"):
            names(["absent"])


def test_a_negative_zero_gradient_is_kept():
    w = do.Parameter([1.0])
    with static.program_guard(main := static.Program()):
        ((_, gradient),) = static.append_backward((w * -0.0).sum())
    assert_same_bits(static.Executor().run(main, {}, [gradient]), [np.float32([-0.0])])


def test_free_sizes_that_broadcast_only_in_some_runs_get_the_right_gradient():
    with static.program_guard(main := static.Program()):
        x, y = static.data("x", [None]), static.data("y", [None])
        x.stop_gradient = False
        (x * y).sum().backward()
        gradient = x.grad
    for fed, expected in [([1.0], [5]), ([1.0, 1.0], [2, 3])]:
        assert (
            static.Executor().run(main, {"x": fed, "y": [2, 3]}, gradient)[0].tolist() == expected
        )


def test_hundreds_of_parts_of_free_size_are_joined_and_differentiated():
    with static.program_guard(main := static.Program()):
        x = static.data("x", [None])
        x.stop_gradient = False
        do.concat([x * k for k in range(400)]).sum().backward()
        gradient = x.grad
    assert static.Executor().run(main, {"x": [1.0]}, gradient) == [sum(range(400))]


def test_a_loss_is_differentiated_only_in_the_mode_and_program_that_made_it():
    w = do.Parameter([1.0])
    with static.program_guard(static.Program()):
        recorded = w.sum()
    with pytest.raises(RuntimeError, match="none is being recorded"):
        static.append_backward(recorded)
    with pytest.raises(RuntimeError, match="belongs to a program"):
        recorded.backward()
    for loss in (recorded, w.exp().sum()):
        with (
            static.program_guard(static.Program()),
            pytest.raises(ValueError, match="not recorded"),
        ):
            static.append_backward(loss)
    assert w.grad is None


def test_a_recorded_write_between_forward_and_backward_is_an_error(net):
    with static.program_guard(net.main):
        net.w.zero_()
        with pytest.raises(RuntimeError, match="was changed"):
            static.append_backward(net.loss)


def test_a_clone_for_test_drops_the_backward_ops_and_what_depends_on_them(net):
    forward = str(net.main)
    with static.program_guard(net.main):
        ((_, gradient),) = static.append_backward(net.loss)
        net.w.subtract_(gradient)
    test, whole, executor = net.main.clone(for_test=True), net.main.clone(), static.Executor()
    assert str(test) == forward and str(whole) == str(net.main)
    assert executor.run(test, net.feed, [net.loss]) == [22] and net.w.tolist() == [1, 2]
    executor.run(whole, net.feed)
    assert executor.run(test, net.feed, [net.loss]) == [-78]
    with pytest.raises(ValueError, match="another program"):
        executor.run(test, net.feed, [gradient])


def test_a_clone_grows_by_itself_and_repeats_no_name(net):
    with static.program_guard(net.main):
        static.append_backward(net.loss)
        later = net.loss + 1
    length, test = len(net.main), net.main.clone(for_test=True)
    with static.program_guard(test):
        names = {(later * 2).name for _ in range(length)}
    assert later.name not in names and len(net.main) == length


@pytest.mark.not_emulated
def test_a_chain_of_10000_ops_gives_the_bits_of_eager_mode_and_is_freed():
    w, values = do.Parameter([0.9999, 1.0001]), np.float32([[1, 2], [3, 4]])

    def chain(y):
        for _ in range(5000):
            y = y * w + 0.001
        y.sum().backward()
        return [y, w.grad]

    with static.program_guard(main := static.Program()):
        fetches = chain(static.data("x", [None, 2]))
    executor = static.Executor()
    expected = [t.numpy() for t in chain(do.to_tensor(values))]
    assert_same_bits(executor.run(main, {"x": values}, fetches), expected)
    assert np.isfinite(expected[1]).all()
    last = weakref.ref(fetches[0])
    del main, fetches
    gc.collect()
    gc.collect()  # the first frees the program, and with it the executor's plan
    assert last() is None
