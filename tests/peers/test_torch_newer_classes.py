"""Muon, Adafactor, AdEMAMix, Prodigy, SOAP and schedule-free as torch classes, beside oracles."""

import copy
import inspect

import prodigyopt
import pytest
import pytorch_optimizer
import schedulefree
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

import dualopt.torch as ours
from tests.peers.test_torch_adapters import assert_same_bits, parameters_of, through_a_file
from tests.peers.test_torch_rules import through_a_folder, train, weights

ORACLES = {
    ours.Muon: torch.optim.Muon,
    ours.Adafactor: torch.optim.Adafactor,
    ours.AdEMAMix: pytorch_optimizer.AdEMAMix,
    ours.Prodigy: prodigyopt.Prodigy,
    ours.SOAP: pytorch_optimizer.SOAP,
    ours.ScheduleFreeAdamW: schedulefree.AdamWScheduleFree,
}
SHAPES = {ours.Muon: [(12, 6), (6, 12)], ours.SOAP: [(6, 6), (5,)]}
# Torch's Muon iterates in bfloat16, and the oracle of SOAP factorizes in float32.
TOLERANCES = {ours.Muon: 0.02, ours.SOAP: 1e-3}
ADAMS = {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.3}
CASES = [
    (ours.Muon, {}),
    (ours.Muon, {"momentum": 0.5, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"}),
    (ours.Muon, {"ns_coefficients": (1.5, -0.5, 0.0), "ns_steps": 2, "weight_decay": 0.5}),
    (ours.Adafactor, {}),
    (ours.Adafactor, {"eps": (2.0, 3.0), "beta2_decay": -0.3, "d": 1.1, "weight_decay": 0.3}),
    (ours.AdEMAMix, {"weight_decay": 0.3, "maximize": True}),
    (ours.AdEMAMix, ADAMS | {"betas": (0.8, 0.9, 0.95), "t_alpha_beta3": 4, "alpha": 2.0}),
    (ours.AdEMAMix, {"weight_decay": 0.01, "weight_decouple": True, "fixed_decay": True}),
    (ours.Prodigy, {}),
    (ours.Prodigy, ADAMS | {"beta3": 0.7, "d0": 1e-3, "d_coef": 2.0, "growth_rate": 1.5}),
    (ours.SOAP, ADAMS | {"precondition_frequency": 3, "shampoo_beta": 0.7}),
    (ours.ScheduleFreeAdamW, {}),
    (ours.ScheduleFreeAdamW, ADAMS | {"warmup_steps": 4, "r": 0.5, "weight_lr_power": 1.0}),
]


def start(kind):
    return weights(*SHAPES.get(kind, [(4, 3, 5), (5,)]), dtype=torch.float64)


def assert_alike(kind, got, wanted):
    got, wanted, first = map(nn.utils.parameters_to_vector, (got, wanted, start(kind)))
    assert (got - wanted).norm() < TOLERANCES.get(kind, 1e-9) * (wanted - first).norm()


@pytest.mark.parametrize("kind", ORACLES)
def test_a_class_takes_its_oracles_arguments_in_order_and_with_its_defaults(kind):
    def listed(kind):
        found = inspect.signature(kind.__init__).parameters.values()
        return [(own.name, own.kind, own.default) for own in found if own.kind != own.VAR_KEYWORD]

    assert listed(kind)[: len(wanted := listed(ORACLES[kind]))] == wanted


@pytest.mark.parametrize(("kind", "options"), CASES, ids=lambda x: getattr(x, "__name__", ""))
def test_a_class_matches_its_oracle_under_a_scheduler(kind, options):
    def run(make):
        opt = make(start(kind), **options)
        getattr(opt, "train", bool)()
        train(opt, range(8), ExponentialLR(opt, 0.9))
        getattr(opt, "eval", bool)()
        return parameters_of(opt)

    assert_alike(kind, run(kind), run(ORACLES[kind]))


@pytest.mark.parametrize("kind", [ours.Muon, ours.Adafactor])
def test_a_state_dict_moves_to_torchs_class_and_back(kind):
    own = start(kind)
    train(opt := kind(own, lr=0.02), range(3))
    for make, steps in ((ORACLES[kind], range(3, 6)), (kind, range(6, 9))):
        saved = through_a_file(opt.state_dict())
        (opt := make(own)).load_state_dict(saved)
        train(opt, steps)
    assert_alike(kind, own, train(ORACLES[kind](start(kind), lr=0.02), range(9)))


@pytest.mark.parametrize("kind", [ours.Muon, ours.Adafactor])
def test_a_state_dict_that_torch_began_is_gone_on_from(kind):
    train(theirs := ORACLES[kind](start(kind), lr=0.02), range(3))
    opt = kind(copy.deepcopy(parameters_of(theirs)))
    opt.load_state_dict(through_a_file(theirs.state_dict()))
    assert_alike(kind, train(opt, range(3, 6)), train(theirs, range(3, 6)))


@pytest.mark.parametrize("kind", ORACLES)
def test_a_class_resumes_to_the_bit_from_a_distributed_checkpoint(kind, tmp_path):
    models = [nn.ParameterList(start(kind)) for _ in range(2)]
    opt, resumed = (kind(model.parameters()) for model in models)
    train(opt, range(3))
    through_a_folder((models[0], opt), (models[1], resumed), tmp_path)
    assert_same_bits(train(resumed, [3, 4]), train(opt, [3, 4]))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ours.SOAP, {"merge_dims": True}),
        (ours.SOAP, {"precondition_1d": True}),
        (ours.SOAP, {"data_format": "channels_last"}),
        (ours.Prodigy, {"slice_p": 11}),
        (ours.Prodigy, {"fsdp_in_use": True}),
        (ours.Prodigy, {"beta3": 0}),
        (ours.Adafactor, {"eps": (0, 1e-3)}),
        (ours.AdEMAMix, {"fixed_decay": True}),
        (ours.Muon, {"ns_coefficients": [(1, 0, 0)] * 2}),
    ],
)
def test_what_we_do_not_do_is_refused_by_name(kind, options):
    with pytest.raises(ValueError, match=min(options)):
        kind(start(kind), **options)
    with pytest.raises(ValueError, match=min(options)):
        kind([{"params": start(kind), **options}])


@pytest.mark.parametrize("kind", [ours.AdEMAMix, ours.ScheduleFreeAdamW, ours.Prodigy, ours.SOAP])
def test_an_oracles_state_dict_with_other_state_is_refused(kind):
    getattr(theirs := ORACLES[kind](start(kind)), "train", bool)()
    train(theirs, range(2))
    with pytest.raises(ValueError, match="this optimizer's options need"):
        kind(start(kind)).load_state_dict(theirs.state_dict())


def schedule_free(dtype=torch.float32, **options):
    model = nn.ParameterList(weights((300,), dtype=dtype))
    return model, ours.ScheduleFreeAdamW(model.parameters(), 0.1, **options)


FORMATS = [
    {},
    {"dtype": torch.bfloat16, "multi_precision": True},
    {"dtype": torch.bfloat16, "stochastic_rounding": True},
]


@pytest.mark.parametrize("options", FORMATS, ids=["float32", "masters", "bfloat16"])
def test_a_checkpoint_from_eval_mode_has_the_average_and_resumes_to_the_bit(options):
    (model, opt), (other, resumed) = schedule_free(**options), schedule_free(**options)
    wanted = train(schedule_free(**options)[1], range(6))
    train(opt, range(4))
    with opt.averaged():
        average = copy.deepcopy(model.state_dict())
    opt.eval(), opt.eval()
    assert_same_bits(model.state_dict(), average)
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(through_a_file(opt.state_dict()))
    for own in (opt, resumed):
        for refused in (own.step, own.averaged):
            with pytest.raises(RuntimeError, match=r"call opt.train\(\)"):
                refused()
        own.train(), own.train()
        assert_same_bits(train(own, [4, 5]), wanted)


@pytest.mark.parametrize("options", FORMATS[:2], ids=["float32", "masters"])
def test_a_distributed_checkpoint_from_eval_mode_resumes(options, tmp_path):
    saving, (model, resumed) = schedule_free(**options), schedule_free(**options)
    wanted = copy.deepcopy(train(saving[1], range(4)))
    saving[1].eval()
    through_a_folder(saving, (model, resumed), tmp_path)
    resumed.train()
    (assert_same_bits if options else torch.testing.assert_close)(list(model), wanted)


def test_weights_that_are_set_in_eval_mode_count_as_the_average():
    def run(kind):
        (opt := kind(weights((300,)), 0.1)).train()
        (p,) = train(opt, range(3))
        opt.eval()
        p.data.fill_(1.0)
        opt.train()
        return p

    torch.testing.assert_close(run(ours.ScheduleFreeAdamW), run(ORACLES[ours.ScheduleFreeAdamW]))


class Conv1D(nn.Module):
    """A linear layer's parameters, as transformers' class of this name keeps them."""

    def __init__(self, linear):
        super().__init__()
        self.weight, self.bias = nn.Parameter(linear.weight.detach().T.contiguous()), linear.bias


def language_model(*, tied):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 12), nn.Linear(6, 9, bias=False))
    if tied:
        model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("tied", [False, True])
def test_for_model_gives_muon_the_hidden_matrices_and_adamw_the_rest(tied):
    model, other = language_model(tied=tied), language_model(tied=tied)
    opt = ours.Muon.for_model(model, 0.02, head_ratio=0.5, adamw={"betas": (0.5, 0.6)})
    assert [group["param_names"] for group in opt.param_groups] == [
        [name] for name in ["1.weight", "0.weight", *([] if tied else ["2.weight"]), "1.bias"]
    ]
    groups = [{"params": other[0].weight}, {"params": other[1].bias, "weight_decay": 0}]
    groups += [] if tied else [{"params": other[2].weight, "lr": 0.01}]
    apart = (
        ours.Muon([other[1].weight], 0.02),
        torch.optim.AdamW(groups, 0.001, (0.5, 0.6), 1e-8, 0.1),
    )
    for step in range(3):
        train(opt, [step])
        for p, twin in zip(model.parameters(), other.parameters(), strict=True):
            twin.grad = p.grad
        for own in apart:
            own.step()
    torch.testing.assert_close(model.state_dict(), other.state_dict())


def test_for_model_refuses_an_option_that_adamw_lacks():
    with pytest.raises(TypeError, match="unknown option 'wd'"):
        ours.Muon.for_model(language_model(tied=False), 0.02, adamw={"wd": 0.1})


@pytest.mark.parametrize("kind", [ours.Prodigy, ours.SOAP])
def test_scaled_or_rotated_moments_are_never_loaded_as_adams(kind):
    train(opt := kind(weights((4, 4))), range(2))
    with pytest.raises(ValueError, match="another optimizer class: .* AdamW does not use"):
        ours.AdamW(weights((4, 4))).load_state_dict(opt.state_dict())


def test_for_model_sorts_a_parametrized_weight_by_its_layer():
    layers = nn.Embedding(9, 6), nn.Conv2d(6, 4, 3), nn.Linear(4, 9)
    model = nn.Sequential(*map(nn.utils.parametrizations.spectral_norm, layers))
    groups = ours.Muon.for_model(model, 0.02).param_groups
    assert [group["param_names"] for group in groups[:3]] == [
        [f"{at}.parametrizations.weight.original"] for at in (1, 0, 2)
    ]


def test_for_model_updates_a_conv1d_as_the_linear_layer_that_it_is():
    model, other = language_model(tied=True), language_model(tied=True)
    other[1] = Conv1D(other[1])
    model[1].weight.grad = torch.randn(12, 6)
    other[1].weight.grad = model[1].weight.grad.T.contiguous()
    for own in (model, other):
        ours.Muon.for_model(own, 0.1, normuon=True, num_heads={"1.weight": 4}).step()
    torch.testing.assert_close(other[1].weight.T, model[1].weight)
    assert not torch.equal(model[1].weight, language_model(tied=True)[1].weight)
