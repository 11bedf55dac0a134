"""What makes an optimizer plan again, and what must not."""

import copy

import numpy as np
import pytest

import dualopt
from dualopt import nn, optimizer
from dualopt.optimizer.step import engine
from dualopt.regularizer import L2Decay
from tests.bits import assert_same_bits
from tests.dualopt.optimizer.catalog import both_modes
from tests.dualopt.optimizer.runs import Stepper, everything, parameters, values


@pytest.fixture
def planned(monkeypatch):
    """The key of each parameter that an engine has looked at."""
    keys, real = [], engine.target_of

    def counting(definition, member, *args, **kwargs):
        keys.append(member.key)
        return real(definition, member, *args, **kwargs)

    monkeypatch.setattr(engine, "target_of", counting)
    return keys


def test_a_first_gradient_or_a_new_group_plans_only_its_own_parameter(planned):
    params = parameters([(2,)] * 8)
    opt = optimizer.Adam(parameters=params[:4])
    for at, p in enumerate(params):
        if at >= 4:
            opt.add_param_group({"params": [p]})
        p.grad = dualopt.ones([2])
        opt.step()
    assert planned == [str(at) for at in range(8)]


def test_changing_another_model_plans_nothing(planned, monkeypatch):
    (w,) = parameters([(2,)])
    w.grad, opt = dualopt.ones([2]), optimizer.Adam(parameters=[w])
    opt.step()
    monkeypatch.setattr(engine, "UpdatePlan", None)
    other = nn.Linear(2, 2).to(dtype="float64")
    other.weight.need_clip = False
    optimizer.SGD(parameters=other.parameters())
    opt.step()
    assert planned == ["0"]


@both_modes
def test_the_order_in_which_parameters_joined_changes_no_bit(mode):
    shapes = [(300,), (5,), (7, 3), (1000,)]
    params = parameters(shapes)
    groups = [{"params": params[::2]}, {"params": params[1::2], "optim_bits": 8}]
    opt = optimizer.Adam(
        0.1, parameters=groups, grad_clip=nn.ClipGradByGlobalNorm(0.5), min_8bit_size=8
    )
    step = Stepper(opt, params)
    for last in (3, 0, 2, 1):
        step(mode, [g if at == last else None for at, g in enumerate(values(shapes))])
    at_once = copy.deepcopy((opt, params))
    for own in (step, Stepper(*at_once)):
        own(mode, values(shapes, seed=1))
    assert_same_bits(everything(opt), everything(at_once[0]))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda w: w.optimize_attr.update(learning_rate=0.5), 2.5),
        (lambda w: setattr(w, "need_clip", False), 1.0),
        (lambda w: setattr(w, "regularizer", L2Decay(1.0)), -1.0),
    ],
)
def test_a_parameters_own_attribute_acts_from_the_next_step(change, expected):
    w = dualopt.Parameter([4.0])
    w.grad, opt = dualopt.full([1], 2.0), optimizer.SGD(1.0, [w], None, nn.ClipGradByValue(1.0))
    opt.step()
    change(w)
    opt.step()
    assert w.item() == expected


def test_a_late_parameter_that_overlaps_an_earlier_one_is_refused_and_nothing_changes():
    flat = dualopt.zeros([6])
    first, late = dualopt.Parameter(flat[2:6]), dualopt.Parameter(flat[0:3])
    opt = optimizer.SGD(1.0, [first, late])
    first.grad = dualopt.ones([4])
    opt.step()
    late.grad = dualopt.ones([3])
    with pytest.raises(ValueError, match="share memory"):
        opt.step()
    late.grad = None
    opt.step()
    assert flat.tolist() == [0, 0, -2, -2, -2, -2]


def test_a_parameter_that_is_converted_while_a_step_plans_is_not_misread():
    layer = nn.Linear(64, 64, bias_attr=False).to(dtype="float64")

    class Converting(optimizer.SGD):
        def multipliers(self, parameter):  # as another thread might, at the worst moment
            layer.to(dtype="float32")
            return {}

    layer.weight.set_value(np.zeros((64, 64)))
    layer.weight.grad = dualopt.ones([64, 64], "float64")
    opt = Converting(1.0, layer.parameters())
    opt.step()  # updates the array that the parameter had when the step began
    opt.step()
    assert layer.weight.dtype == "float32" and (layer.weight.numpy() == -1).all()


@both_modes
@pytest.mark.parametrize("name", ["decay", "rate", "noise", "scale", "group", "gradient", "calls"])
def test_a_hyperparameter_and_an_accumulator_may_share_a_name_with_the_engines_own(name, mode):
    kept = "kept" if name == "noise" else name

    class Own(optimizer.Optimizer):
        hyperparameters = {name: optimizer.Number(0.5)}
        accumulators = {kept: optimizer.Accumulator(initial=name)}

        def rule(self, p, g, state, hyper):
            return p - (hyper[name] + state[kept]) * g, {}

    w = dualopt.Parameter([2.0])
    Stepper(Own(1.0, [w], weight_decay=0.25), [w])(mode, [np.ones(1, "float32")])
    assert w.item() == 2 - (0.5 + 0.5) * (1 + 0.25 * 2)


def test_minimize_warns_when_the_loss_uses_none_of_its_parameters():
    own, other = parameters([(1,), (1,)])
    with pytest.warns(UserWarning, match="updates nothing"):
        optimizer.SGD(0.1, [own]).minimize(other.sum())


def test_init_says_that_all_its_parameters_are_frozen():
    with pytest.raises(ValueError, match="frozen"):
        optimizer.SGD(0.1).init([dualopt.Parameter([1.0], trainable=False)])


def test_a_name_must_be_a_string():
    with pytest.raises(TypeError, match="`name`, which must be a string"):
        optimizer.SGD(0.1, None, None, None, False, 0.9)


def test_a_new_group_may_change_the_multipliers_of_earlier_parameters():
    class SharedRate(optimizer.SGD):
        def multipliers(self, parameter):
            return {"lr": 1 / len(self.param_groups)}

    w = dualopt.Parameter([1.0])
    opt = SharedRate(0.5, [w])
    w.sum().backward()
    opt.step()
    opt.add_param_group({"params": [dualopt.Parameter([1.0])]})
    opt.step()
    assert w.item() == 1 - 0.5 - 0.25
