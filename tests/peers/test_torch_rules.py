"""Shaped rules, a group's own rule and the newer shared options, through `dualopt.torch`."""

import copy
import math
import pickle
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.optim.lr_scheduler import ExponentialLR, OneCycleLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import dualopt
import dualopt.torch as ours
from dualopt import optimizer
from dualopt.optimizer import Accumulator, Choice, Number, rules
from tests.peers.test_torch_adapters import assert_same_bits, parameters_of, through_a_file


def weights(*shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape).to(dtype)) for shape in shapes]


def give_gradients(parameters, step):
    torch.manual_seed(1 + step)
    for p in parameters:
        p.grad = (torch.randn(p.shape) + 0.5).to(p.dtype)


def train(opt, steps, scheduler=None):
    for step in steps:
        give_gradients(parameters_of(opt), step)
        opt.step()
        if scheduler:
            scheduler.step()
    return parameters_of(opt)


def through_a_folder(saving, loading, folder, *, flat=False, **options):
    """Move a model's and an optimizer's state by `torch.distributed.checkpoint`."""

    def state(model, opt):
        model.zero_grad()
        return dict(zip(("model", "opt"), get_state_dict(model, opt, options=how), strict=True))

    how = StateDictOptions(flatten_optimizer_state_dict=flat)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.save(state(*saving), checkpoint_id=folder)
        dcp.load(got := state(*loading), checkpoint_id=folder, **options)
    set_state_dict(
        *loading, model_state_dict=got["model"], optim_state_dict=got["opt"], options=how
    )


class Everything(optimizer.Optimizer):
    """A rule with each kind of state."""

    accumulators = {
        "rows": Accumulator(per="row"),
        "gram": Accumulator(shape=lambda rows, columns: (rows, rows)),
        "start": Accumulator(initial="parameter"),
        "total": Accumulator(per="optimizer", initial=1.0),
    }

    def rule(self, p, g, state, hyper):
        rows = state.rows + rules.mean(g * g, axis=-1)
        gram = state.gram + rules.matrix(lambda x: x @ x.mT, g)
        total = state.total + rules.overall(g * g)
        rules.report("total", total)
        u = rules.matrix(lambda a, x: a @ x, gram, g) / rules.sqrt(rows * total) + p - state.start
        return p - hyper.lr * u, {"rows": rows, "gram": gram, "total": total}


class Fans(optimizer.Optimizer):
    def rule(self, p, g, state, hyper):
        return 10 * rules.fan_out() + rules.fan_in() + 0 * p, {}


def test_a_rule_sees_torchs_axes():
    linear, turned, kernel = weights((2, 3), (2, 3), (4, 2, 1, 3))
    linear.data = linear.data.T.contiguous().T
    kernel.data = kernel.data.contiguous(memory_format=torch.channels_last)
    groups = [{"params": [linear, kernel]}, {"params": [turned], "transposed": True}]
    got = train(ours.from_rule(Fans)(groups), [0])
    assert [p.unique().item() for p in got] == [23, 46, 32]


def test_a_shaped_rule_leaves_the_bits_of_our_own_optimizer_in_any_memory_format():
    theirs = weights((4, 9, 2, 5), (4, 3))
    own = [dualopt.Parameter(p.detach().numpy().copy()) for p in theirs]
    theirs[0].data = theirs[0].data.contiguous(memory_format=torch.channels_last)
    theirs[1].data = theirs[1].data.T.contiguous().T
    strides = [p.stride() for p in theirs]
    options = {"ema_decay": 0.5, "cautious": True, "cautious_decay": True, "weight_decay": 0.1}
    opt, wanted = (
        ours.from_rule(Everything)(theirs, 0.1, **options),
        Everything(0.1, own, **options),
    )
    for step in range(3):
        train(opt, [step])
        for p, other in zip(own, theirs, strict=True):
            p.grad = dualopt.to_tensor(other.grad.numpy())
        wanted.step()
    assert [p.tolist() for p in theirs] == [p.tolist() for p in own]
    assert [p.stride() for p in theirs] == strides
    assert opt.state[theirs[0]]["rows"].shape == (4, 9, 2, 1)
    assert opt.reported()["total"][1].item() == wanted.reported()["total"]["1"].item()


def mixed():
    model = torch.nn.ParameterList(weights((4, 3), (4, 3), (5,), (5,)))
    named = list(model.named_parameters())
    groups = [
        {"params": named[:2]},
        {"params": named[2:3], "rule": ours.AdamW, "betas": (0.5, 0.6)},
        {"params": named[3:], "rule": ours.from_rule(optimizer.Lion), "beta1": 0.5},
    ]
    return model, ours.from_rule(Everything)(groups, 0.1, ema_decay=0.5, max_grad_norm=1.0)


@pytest.mark.parametrize("way", ["file", "pickle", "folder", "flat folder"])
def test_every_kind_of_state_resumes_to_the_bit(way, tmp_path):
    (model, opt), (other, resumed) = mixed(), mixed()
    train(opt, range(2))
    if way == "file":
        other.load_state_dict(model.state_dict())
        resumed.load_state_dict(through_a_file(opt.state_dict()))
    elif way == "pickle":
        resumed = pickle.loads(pickle.dumps(opt))
    else:
        through_a_folder((model, opt), (other, resumed), tmp_path, flat="flat" in way)
    assert_same_bits(train(resumed, [2, 3]), train(opt, [2, 3]))
    assert_same_bits(resumed.state_dict()["state"], opt.state_dict()["state"])
    assert list(resumed.reported()["total"]) == ["0", "1"]
    assert [group.get("rule") for group in resumed.param_groups] == [
        None,
        ours.AdamW,
        optimizer.Lion,
    ]


def test_shared_state_goes_on_from_a_parameter_that_no_longer_has_gradients():
    first, second = weights((4, 3), (4, 3))
    opt = ours.from_rule(Everything)([first, second])
    first.grad = torch.ones(4, 3)
    opt.step()
    opt.load_state_dict(opt.state_dict())
    first.grad, second.grad = None, torch.ones(4, 3)
    opt.step()
    assert opt.state[second]["total"] == 1 + 12 + 12


def test_an_unfit_parameter_is_named_before_any_state_is_made():
    model = torch.nn.Linear(3, 4)
    for given, name in ((model.named_parameters(), "'bias'"), (model.parameters(), r"'1' \(shape")):
        opt = ours.from_rule(Everything)(given)
        with pytest.raises(ValueError, match=f"two axes, but parameter {name}.*another rule"):
            train(opt, [0])
        assert not opt.state


def test_overall_sums_are_refused_where_other_ranks_hold_parameters():
    with pytest.raises(ValueError, match="sharded_over must be off"):
        train(ours.from_rule(Everything)(weights((4, 3)), sharded_over=True), [0])


def test_groups_with_rules_match_torchs_optimizers_under_one_clip_scheduler_and_scaler():
    def run(make, clip):
        opts, scaler = make(*(own := weights((5,), (5,), (5,), (5,)))), torch.amp.GradScaler("cpu")
        schedulers = [ExponentialLR(opt, 0.9) for opt in opts]
        for step in range(4):
            give_gradients(own, step)
            for p in own:
                p.grad = scaler.scale(p.grad) * (torch.inf if step == 2 else 1)
            if clip:
                list(map(scaler.unscale_, opts))
                torch.nn.utils.clip_grad_norm_(own, 1.0)
            list(map(scaler.step, opts))
            scaler.update()
            for scheduler in schedulers:
                scheduler.step()
        return own

    def together(a, b, c, d):
        groups = [
            {"params": [a]},
            {"params": [b], "rule": ours.AdamW, "betas": (0.5, 0.6), "lr": 0.01},
            {"params": [c], "rule": ours.Adagrad},
            {"params": [d], "rule": ours.Rprop},
        ]
        return [ours.SGD(groups, 0.1, 0.9, weight_decay=0.2, max_grad_norm=1.0)]

    def apart(a, b, c, d):
        return [
            torch.optim.SGD([a], 0.1, 0.9, weight_decay=0.2),
            torch.optim.AdamW([b], 0.01, (0.5, 0.6)),
            torch.optim.Adagrad([c], 0.1, weight_decay=0.2),
            torch.optim.Rprop([d], 0.1),
        ]

    torch.testing.assert_close(run(together, clip=False), run(apart, clip=True))


@pytest.mark.parametrize("rule", [ours.Adam, optimizer.Adam])
def test_a_groups_rule_follows_cycled_betas(rule):
    def run(opt):
        return train(opt, range(5), OneCycleLR(opt, 0.1, total_steps=8))

    got = run(ours.Lion([{"params": weights((5,)), "rule": rule}]))
    torch.testing.assert_close(got, run(torch.optim.Adam(weights((5,)))))


def test_a_group_keeps_its_rules_state_names_and_bits():
    a, b, c = weights((64, 64), (64, 64), (64, 64))
    groups = [{"params": [a], "rule": ours.RMSprop}, {"params": [b], "rule": ours.AdamW32bit}]
    train(opt := ours.AdamW8bit(groups), [0])
    assert opt.state[a]["square_avg"].dtype == torch.uint8
    assert opt.state[b]["exp_avg"].dtype == torch.float32
    train(opt := ours.SGD([{"params": [c], "rule": optimizer.AdamW8bit, "eps": 0.5}]), [0])
    assert opt.state[c]["moment1"].dtype == torch.uint8
    assert opt.param_groups[0]["epsilon"] == 0.5


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"rule": torch.optim.AdamW}, "must be a class of dualopt"),
        ({"rule": "adamw"}, "must be a class of dualopt"),
        ({"rule": ours.AdamW, "momentum": 0.5}, "AdamW takes no 'momentum'"),
        ({"rule": ours.AdamW, "beta2": 0.5}, "AdamW takes no 'beta2'"),
        ({"rule": optimizer.AdamW, "eps": 0.5}, "AdamW takes no 'eps'"),
        ({"rule": ours.AdamW, "betas": (0.5, 2)}, r"betas\[1\] must be in"),
        ({"rule": ours.AdamW, "rounding_seed": 1}, "applies to all groups"),
    ],
)
def test_a_bad_group_is_refused_and_not_added(group, message):
    opt = ours.SGD(weights((5,)))
    with pytest.raises((TypeError, ValueError), match=message):
        opt.add_param_group({"params": weights((5,)), **group})
    assert len(opt.param_groups) == 1


def test_a_state_dict_of_other_rules_is_refused():
    opts = [
        ours.AdamW([{"params": weights((5,)), **own}])
        for own in ({}, {"rule": ours.Lamb}, {"rule": ours.RAdam})
    ]
    for saving, loading in zip(opts, opts[1:] + opts[:1], strict=True):
        with pytest.raises(ValueError, match="but was saved under"):
            loading.load_state_dict(saving.state_dict())


def test_a_label_under_the_key_rule_is_left_alone():
    opt = ours.AdamW([{"params": weights((5,)), "rule": "no decay"}])
    opt.load_state_dict(through_a_file(opt.state_dict()))
    assert_same_bits(train(opt, [0]), train(ours.AdamW(weights((5,))), [0]))
    assert opt.param_groups[0]["rule"] == "no decay"


class Namesake(optimizer.Optimizer):
    hyperparameters = {"ema_decay": Number(2.0), "cautious": Choice("no")}

    def __init__(self, *given, cautious_decay=0.0, **options):
        super().__init__(*given, **options)
        self.shift, self.reported = cautious_decay, "its own"

    def rule(self, p, g, state, hyper):
        return 0 * p + hyper.ema_decay * len(hyper.cautious) + self.shift, {}


def test_a_rules_own_names_win_over_the_shared_ones():
    kind = ours.from_rule(Namesake)
    assert train(kind(weights(())), [0])[0] == 4
    opt = kind(weights(()), ema_decay=5.0, cautious="yes", cautious_decay=0.5)
    assert train(opt, [0])[0] == 15.5 and opt.reported == "its own"
    assert [list(entry) for entry in opt.state.values()] == [["step"]]
    (resumed := kind(weights(()), cautious_decay=0.25)).load_state_dict(opt.state_dict())
    assert train(resumed, [0])[0] == 15.25


def test_an_optimizer_from_before_the_shared_options_goes_on():
    train(opt := ours.AdamW(weights((5,))), [0])
    old = copy.deepcopy(opt)
    for options in (old.defaults, *old.param_groups):
        del options["ema_decay"], options["cautious"], options["cautious_decay"]
    assert_same_bits(train(pickle.loads(pickle.dumps(old)), [1]), train(opt, [1]))


def test_from_rule_takes_a_preset():
    opt = ours.from_rule(optimizer.AdamW8bit)(weights((64, 64)), 0.1, betas=(0.5, 0.6))
    own = dualopt.Parameter(parameters_of(opt)[0].detach().numpy().copy())
    (p,) = train(opt := copy.deepcopy(opt), [0])
    own.grad = dualopt.to_tensor(p.grad.numpy())
    optimizer.AdamW8bit([own], 0.1, (0.5, 0.6)).step()
    assert p.tolist() == own.tolist() and opt.state[p]["moment1"].dtype == torch.uint8


@pytest.mark.parametrize("kind", [ours.AdamW, ours.from_rule(optimizer.AdamW)])
def test_averaged_swaps_in_torchs_moving_average_and_restores_every_bit(kind):
    model = torch.nn.ParameterList(weights((4, 3, 2, 5), (5,), (5,)))
    model.to(memory_format=torch.channels_last)
    opt = kind([{"params": list(model)[:2]}, {"params": model[2], "ema_decay": 0}], ema_decay=0.75)
    wanted = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.75))
    for step in range(3):
        train(opt, [step])
        wanted.update_parameters(model)
    opt.load_state_dict(through_a_file(opt.state_dict()))
    before, twin = copy.deepcopy(list(model)), copy.deepcopy(opt)
    with pytest.raises(KeyError), opt.averaged():
        torch.testing.assert_close(list(model), [*list(wanted.module)[:2], before[2]])
        for refused in (opt.step, opt.averaged().__enter__, lambda: opt.load_state_dict({})):
            with pytest.raises(RuntimeError, match="hold the averaged weights"):
                refused()
        raise KeyError
    assert_same_bits(list(model), before)
    assert_same_bits(train(opt, [3]), train(twin, [3]))


def test_averaged_needs_an_average():
    opt = ours.AdamW(weights((5,)))
    with pytest.raises(RuntimeError, match="Pass ema_decay"), opt.averaged():
        pass
    train(opt, [0])


def test_grad_norm_is_unscaled_and_infinite_after_an_overflow():
    own, scaler = weights((5,), (7,)), torch.amp.GradScaler("cpu")
    opt = ours.AdamW(
        [{"params": own[:1]}, {"params": own[1:], "rule": ours.SGD}], max_grad_norm=math.inf
    )
    with pytest.raises(RuntimeError, match="after a step"):
        opt.grad_norm()
    for step, factor in enumerate([math.inf, 1, math.inf, 1]):
        give_gradients(own, step)
        wanted = factor * torch.cat([p.grad for p in own]).double().norm()
        for p in own:
            p.grad = scaler.scale(p.grad) * factor
        scaler.step(opt)
        scaler.update()
        torch.testing.assert_close(opt.grad_norm(), wanted)
    with pytest.raises(RuntimeError, match="needs the optimizer's max_grad_norm"):
        ours.AdamW(own).grad_norm()


def test_an_interpreted_step_leaves_the_kernels_bits():
    wanted, (_, opt) = train(mixed()[1], range(2)), mixed()
    with rules.interpreted():
        assert_same_bits(train(opt, range(2)), wanted)
