"""A captured forward pass, differentiated from eager code."""

import pytest

import dualopt as do
from dualopt import jit, optimizer, static
from dualopt.jit import frames
from tests.dualopt.jit.test_steps import assert_as_eager, batches


@pytest.mark.parametrize("specs", [None, [static.InputSpec([None, 5])]])
def test_contributions_inside_and_outside_add_up_in_eagers_order(specs):
    def script(model, capture):
        w = model[0].weight
        inner = capture(lambda x: model(x * w[:, 0]) * (x @ w).mean() + w.sum(), input_spec=specs)
        for batch, _ in batches():
            x = batch * w[:, 1]
            (inner(x).square().mean() + inner(x.tanh()).sum() * w.mean() + x.sum()).backward()

    assert_as_eager(script)


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1, 2, 3), (2, 4)])
def test_any_subset_of_the_outputs_has_eagers_gradient(used):
    def script(model, capture):
        @capture
        def several(x):
            hidden = model[0](x)
            return hidden, model[2](hidden).T, hidden, x, hidden.detach()

        x = do.randn([40, 5])
        x.stop_gradient = False
        outputs = several(x)
        assert outputs[0] is outputs[2] and outputs[3] is x and outputs[4].stop_gradient
        loss = sum(outputs[at].sin().T.sum() + outputs[at].sum() for at in used)
        loss.backward()
        return loss, x.grad

    assert_as_eager(script)


def test_a_layer_trains_and_needs_one_frame_for_each_call_in_flight(monkeypatch):
    made = []
    monkeypatch.setattr(frames, "Frame", lambda d, new=frames.Frame: made.append(d) or new(d))

    def script(model, capture):
        assert capture(model) is model
        opt = optimizer.Adam(0.1, parameters=model.parameters())
        for x, _ in batches(2, 9, 2, 30, 9):
            loss = (model(x) * model(x + do.rand(x.shape))).sum()
            loss.backward(retain_graph=True)
            loss.backward()
            opt.step()
            opt.clear_grad()

    assert_as_eager(script)
    assert len(made) == 2


def test_a_step_before_backward_or_a_second_backward_is_an_error():
    w = do.Parameter([1.0], name="early")
    square = jit.to_static(lambda: w * w)
    loss = square()
    w.set_value([2.0])
    with pytest.raises(RuntimeError, match="early.* was changed.*to_static"):
        loss.backward()
    (loss := square()).backward()
    with pytest.raises(RuntimeError, match="already run"):
        loss.backward()
    assert w.grad.tolist() == [4]


def test_only_what_the_functions_own_backward_used_is_used_up():
    w = do.Parameter([3.0])

    @jit.to_static
    def both():
        (first := w * 2).backward()
        return first, w * w

    first, second = both()
    second.backward()
    assert w.grad.tolist() == [8]
    with pytest.raises(RuntimeError, match="already run"):
        first.backward()


def test_under_no_grad_nothing_is_kept():
    w = do.Parameter([3.0])
    square = jit.to_static(lambda: w * w)
    with do.no_grad():
        assert square().stop_gradient
    assert not square().stop_gradient
