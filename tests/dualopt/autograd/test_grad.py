"""`grad` and `autograd.backward`: their arguments, and gradient penalties in every mode."""

import pytest

import dualopt as do
from dualopt import nn, static
from tests.bits import assert_same_bits
from tests.dualopt.autograd.modes import WAYS, batches, leaf, trained

pytestmark = pytest.mark.not_emulated


def items(gradients):
    return [None if g is None else g.item() for g in gradients]


def test_it_returns_gradients_of_leaves_and_computed_tensors_and_leaves_none():
    x, w = leaf(2.0), do.Parameter(5.0)
    h = x * x
    y = h * w + x
    assert items(do.grad(y, [x, h, y, x])) == [21, 5, 1, 21]
    assert x.grad is w.grad is h.grad is None


def test_seeds_weigh_the_outputs():
    x = leaf(2.0)
    assert items(do.grad([x * x, x * 3], x, [None, do.to_tensor(4.0)])) == [16]
    do.autograd.backward([x * x, x * 3], [do.to_tensor(3.0), None])
    assert x.grad.item() == 15


def test_each_result_has_memory_of_its_own():
    x, y, seed = leaf([1.0]), leaf([1.0]), do.ones([1])
    by_x, by_y = do.grad(x + y, [x, y], seed)
    by_x.add_(1)
    assert items([by_x, by_y, seed]) == [2, 1, 1]


def test_no_gradient_flows_through_no_grad_vars():
    x = leaf(2.0)
    h = x * x
    assert items(do.grad(h * 3 + x, x, no_grad_vars={h})) == [1]


@pytest.mark.parametrize(
    ("unused", "why"), [(lambda: leaf(1.0), "no part in"), (lambda: do.ones([]), "stop_gradient")]
)
def test_an_unused_input_is_an_error_that_frees_nothing_unless_it_is_allowed(unused, why):
    x = leaf(2.0)
    y = x * x
    with pytest.raises(ValueError, match=rf"inputs\[1\] has {why}"):
        do.grad(y, [x, unused()])
    assert items(do.grad(y, [x, unused()], allow_unused=True)) == [4, None]


def test_only_the_ops_between_inputs_and_outputs_are_visited_and_freed():
    x, w = leaf([[2.0]]), leaf([[3.0]])
    h, aside = x * x, w.exp()
    without_gradient = do.linalg.qr(w)[1].abs()
    assert items(do.grad(h * without_gradient + aside, h)) == [3]
    do.autograd.backward([h, aside])
    assert x.grad.item() == 4
    with pytest.raises(RuntimeError, match="already run through this graph"):
        do.grad(h + x, x)


def test_one_result_of_several_gets_its_whole_gradient():
    a, b = leaf([1.0, 2.0]).split(2)
    assert items(do.grad(a * b + a, [a, b])) == [3, 1]


@pytest.mark.parametrize(
    ("options", "keeps"),
    [({}, False), ({"retain_graph": True}, True), ({"create_graph": True}, True)],
)
def test_the_graph_is_kept_on_request_and_with_create_graph(options, keeps):
    x = leaf(2.0)
    y = x * x
    with do.no_grad():
        (slope,) = do.grad(y, x, **options)
    assert slope.stop_gradient != options.get("create_graph", False)
    if keeps:
        assert items(do.grad(y, x)) == [4]
    else:
        with pytest.raises(RuntimeError, match="retain_graph=True"):
            do.grad(y, x)


def test_a_seed_can_be_differentiated():
    x, seed = leaf(3.0), leaf(1.0)
    (slope,) = do.grad(x * x, x, seed, create_graph=True)
    assert items(do.grad(slope, seed)) == [6]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"only_inputs": False}, ValueError, "only_inputs must be True"),
        ({"dump_backward_graph_path": "here"}, ValueError, "to_dot"),
        ({"grad_outputs": [None, None]}, ValueError, r"2 gradient\(s\) for 1 output"),
        ({"grad_outputs": [[1.0, 2.0]]}, ValueError, "has shape"),
        ({"inputs": []}, ValueError, "at least one tensor"),
        ({"inputs": "x"}, TypeError, "inputs takes a tensor or a list of them, got str"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    x = leaf(2.0)
    with pytest.raises(error, match=message):
        do.grad(**{"outputs": x * x, "inputs": x} | arguments)


def critic():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.25), nn.Linear(8, 1))


def with_penalty(model, x):
    mixed = x * do.rand([4])
    mixed.stop_gradient = False
    (slope,) = do.grad(model(mixed), mixed, create_graph=True)
    return model(x).mean() + slope.square().mean()


@pytest.mark.parametrize("way", WAYS)
def test_a_gradient_penalty_trains_to_the_bits_of_eager_mode(way):
    assert_same_bits(trained(way, critic, with_penalty), trained("eager", critic, with_penalty))


@pytest.mark.parametrize("way", ["eager", "whole step"])
def test_a_gradient_penalty_trains_to_the_same_bits_with_a_step_in_backward(way):
    actual = trained(way, critic, with_penalty, prepare=lambda _, opt: opt.step_in_backward(1))
    assert_same_bits(actual, trained("eager", critic, with_penalty))


def test_a_scaled_penalty_in_half_precision_has_the_same_bits_when_captured():
    def weights(capture):
        do.seed(0)
        model, scaler = critic(), do.amp.GradScaler(init_loss_scaling=64.0)
        opt = do.optimizer.SGD(0.1, model.parameters())

        def step(x):
            with do.amp.auto_cast():
                loss = with_penalty(model, x)
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
            opt.clear_grad()

        before = model[0].weight.numpy()
        capture(step)(do.to_tensor(batches(1)[0]))
        assert (model[0].weight.numpy() != before).any()
        return model.parameters()

    assert_same_bits(weights(do.jit.to_static), weights(lambda step: step))


def test_it_does_not_count_as_the_backward_pass_of_minimize():
    w = do.Parameter([3.0])
    with static.program_guard(main := static.Program()):
        loss = (w * w).sum()
        (slope,) = do.grad(loss, w)
        do.optimizer.SGD(0.25, [w]).minimize(loss)
    assert static.Executor().run(main, {}, [slope])[0] == 6
    assert w.item() == 1.5


def test_a_second_derivative_through_a_captured_call_is_an_error():
    x = leaf(2.0)
    (slope,) = do.grad(do.jit.to_static(lambda x: x * x)(x) * x, x, create_graph=True)
    assert slope.item() == 12
    with pytest.raises(NotImplementedError, match=r"call grad\(\) inside"):
        slope.backward()


@pytest.mark.parametrize("loops", [False, True])
def test_a_second_derivative_through_control_flow_works_eagerly_and_raises_when_recorded(loops):
    def second(x):
        if loops:
            (y,) = static.nn.while_loop(lambda y: y < 5, lambda y: [y * x], [x])
        else:
            y = static.nn.cond(x > 0, lambda: x * x * x, lambda: x)
        return do.grad(do.grad(y + x * x, x, create_graph=True), x)

    assert items(second(leaf(2.0))) == [14]
    with pytest.raises(RuntimeError, match="recorded cond or while_loop"):
        do.jit.to_static(second)(leaf(2.0))


def test_a_captured_output_that_feeds_another_has_no_whole_gradient_outside():
    h, y = do.jit.to_static(lambda x: (h := x * 2, h * h))(leaf(1.0))
    for ask in (lambda: do.grad(y + h, h), h.retain_grads, lambda: h.register_hook(print)):
        with pytest.raises(RuntimeError, match="another of its results"):
            ask()
    assert items(do.grad(y * y, y)) == [8]


def test_a_captured_grad_refuses_an_argument_that_the_function_also_holds():
    held, other = (do.to_tensor(value, stop_gradient=False) for value in (3.0, 5.0))
    slope = do.jit.to_static(lambda x: do.grad(x * held, x)[0])
    assert slope(other).item() == 3
    with pytest.raises(RuntimeError, match="also uses it directly"):
        slope(held)


def test_a_captured_grad_that_could_miss_a_path_outside_is_an_error():
    w = do.Parameter(2.0)
    slope = do.jit.to_static(lambda x: do.grad(x * w, w))
    assert items(slope(do.to_tensor(3.0))) == [3]
    with pytest.raises(RuntimeError, match="computed from parameters outside"):
        slope(w * 3)
    assert items(do.jit.to_static(lambda x: do.grad(x * w, x))(w * 3)) == [2]
