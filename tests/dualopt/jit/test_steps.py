"""A captured training step leaves what the eager one leaves."""

import numpy as np
import pytest

import dualopt as do
from dualopt import amp, jit, nn, optimizer, static
from dualopt.nn import functional as F
from tests.bits import assert_same_bits


def batches(*sizes):
    rng = np.random.default_rng(0)
    for size in sizes or (4, 4, 3, 4, 5):
        x, y = rng.standard_normal((size, 5), "float32"), rng.integers(3, size=size)
        yield do.to_tensor(x), do.to_tensor(y)


def assert_as_eager(script):
    """`script(model, capture)` gives the same bits whether or not `capture` is `to_static`."""
    results = []
    for capture in (lambda function, **options: function, jit.to_static):
        do.seed(0)
        model = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 3))
        returned = script(model, capture)
        gradients = [p.grad for p in model.parameters()]
        results.append([returned, model.state_dict(), gradients, do.get_rng_state()["draws"]])
    assert_same_bits(*results)


@pytest.mark.parametrize(
    "specs", [None, [static.InputSpec([None, 5]), static.InputSpec([-1], int)]]
)
def test_a_whole_step_with_noise_and_a_schedule_stepped_inside(specs):
    def script(model, capture):
        schedule = optimizer.lr.LinearWarmup(optimizer.lr.StepDecay(0.1, 1), 2, 0.0, 0.1)
        opt = optimizer.AdamW(schedule, parameters=model.parameters())

        def step(x, y):
            loss = F.cross_entropy(model(x + do.randn(x.shape)), y)
            loss.backward()
            opt.step()
            schedule.step()
            opt.clear_grad()
            return loss

        step = capture(step, input_spec=specs)
        return [(step(*batch), opt.get_lr()) for batch in batches()]

    assert_as_eager(script)


def test_a_schedule_that_reads_the_loss_gets_each_runs_loss():
    def script(model, capture):
        schedule = optimizer.lr.ReduceOnPlateau(1.0, patience=0, factor=0.5)
        opt = optimizer.SGD(schedule, model.parameters())

        @capture
        def step(x, y):
            opt.clear_grad()
            opt.minimize(loss := F.cross_entropy(model(x), y))
            schedule.step(metrics=loss)

        rates = [step(*batch) or schedule() for batch in batches()]
        assert len(set(rates)) > 1
        return rates

    assert_as_eager(script)


@pytest.mark.parametrize("unscale", [None, "inside", "outside"])
def test_the_loss_scale_stays_live(unscale):
    def script(model, capture):
        opt = optimizer.Adam(0.1, parameters=model.parameters())
        scaler = amp.GradScaler(init_loss_scaling=2.0**19, incr_every_n_steps=2)

        @capture
        def backward(x, y):
            with amp.auto_cast():
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()

        @capture
        def update():
            if unscale == "inside":
                scaler.unscale_(opt)
            scaler.step(opt)
            scaler.update()
            opt.clear_grad()

        scales = []
        for at, batch in enumerate(batches(*[4] * 7)):
            backward(*batch)
            if unscale == "outside" and at % 2:
                scaler.unscale_(opt)
            update()
            scales.append(scaler.get_scale())
        assert len(set(scales)) > 1
        return scales

    assert_as_eager(script)


def test_gradients_add_up_across_calls_until_eager_code_clears_them():
    def script(model, capture):
        opt = optimizer.SGD(0.1, model.parameters())
        backward = capture(lambda x, y: F.cross_entropy(model(x), y).backward())
        for at, batch in enumerate(batches()):
            backward(*batch)
            if at == 2:
                opt.step()
                opt.clear_grad()

    assert_as_eager(script)


def test_freezing_a_new_group_a_new_layer_and_a_new_dtype_are_followed():
    def script(model, capture):
        opt = optimizer.Momentum(0.1, parameters=model[0].parameters())

        @capture
        def step(x, y):
            F.cross_entropy(model(x), y).backward()
            opt.step()
            model.clear_gradients()

        changes = [
            lambda: setattr(model[0].bias, "stop_gradient", True),
            lambda: opt.add_param_group({"params": model[2].parameters()}),
            lambda: setattr(model[0].bias, "stop_gradient", False),
            lambda: model.__setitem__(1, nn.Tanh()),
            lambda: opt.set_lr(0.5),
            lambda: model.to(dtype="float64"),
            lambda: None,
        ]
        for change, batch in zip(changes, batches(*[4] * 7), strict=True):
            step(*batch)
            change()

    assert_as_eager(script)


def test_writes_reach_arguments_and_buffers_but_not_tensors_made_inside():
    def script(model, capture):
        total, x = do.zeros([]), do.ones([2, 3])

        @capture
        def count(x):
            fresh = do.to_tensor(1.0).add_(1)
            total.set_value(total + fresh)
            x[0] = x[1] * total
            return x

        assert all(count(x) is x for _ in range(3))
        count(x.T)
        return total, x

    assert_as_eager(script)


def test_an_arguments_gradient_and_cleared_zeros_are_seen_inside_and_outside():
    def script(model, capture):
        @capture
        def saliency(x):
            before = model[0].bias.grad
            model(x).sum().backward()
            model.clear_gradients()
            return before, x.grad, model[0].bias.grad

        x = do.randn([2, 5])
        x.stop_gradient = False
        return [saliency(x), saliency(x), x.grad]

    assert_as_eager(script)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda opt, schedule: opt.set_lr(0.5),
        lambda opt, schedule: opt.get_lr(),
        lambda opt, schedule: opt.param_groups[0].update(learning_rate=0.5),
        lambda opt, schedule: schedule(),
        lambda opt, schedule: schedule.last_epoch,
        lambda opt, schedule: optimizer.lr.StepDecay(1.0, 1),
        lambda opt, schedule: optimizer.SGD(1.0),
        lambda opt, schedule: do.seed(1),
    ],
)
def test_what_would_freeze_a_rate_or_a_seed_is_refused(mistake):
    opt, schedule = optimizer.SGD(0.1, [do.Parameter([1.0])]), optimizer.lr.StepDecay(1.0, 1)
    with pytest.raises(RuntimeError, match="only once"):
        jit.to_static(mistake)(opt, schedule)
    assert do.in_dynamic_mode() and opt.get_lr() == 0.1


def test_what_a_program_could_not_repeat_is_refused():
    w = do.Parameter([1.0])
    opt = optimizer.SGD(0.5, [w])
    with pytest.raises(RuntimeError, match="computed from parameters outside"):
        jit.to_static(lambda x: x.sum().backward())(w * 2)
    with pytest.raises(ValueError, match="shares memory"):
        jit.to_static(lambda x: (opt.minimize(w * w), x + 1))(w.detach())
    with pytest.raises(RuntimeError, match="froze or unfroze"):
        jit.to_static(lambda: (opt.minimize(w * w), setattr(w, "stop_gradient", True)))()
    assert w.tolist() == [1] and w.grad is None
