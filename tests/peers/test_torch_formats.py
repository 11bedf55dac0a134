"""Compact masters, and state in 16, 8 and 4 bits, in `dualopt.torch`."""

import copy
import io
import pickle

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import dualopt
import dualopt.torch as ours

FORMATS = {
    "32": {"multi_precision": True},
    "16": {"optim_bits": 16, "master_bits": 32},
    "8": {"optim_bits": 8, "master_bits": 32},
    "4": {"optim_bits": 4, "master_bits": 24},
    "4 and 8": {"optim_bits": {"exp_avg": 4, "exp_avg_sq": 8}, "master_bits": 24},
    "4 and 32": {"optim_bits": {"exp_avg": 4}, "stochastic_rounding": True},
}
SHAPES = [(3, 256), (5, 70), (4, 65), (301,), (4, 8, 3, 3)]


def build(options, kind=ours.AdamW, last=torch.channels_last):
    random = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=random).bfloat16() for shape in SHAPES]
    values[-1] = values[-1].contiguous(memory_format=last)
    params = list(map(torch.nn.Parameter, values))
    return params, kind(params, lr=1e-3, min_8bit_size=0, **options)


def train(params, opt, steps):
    for step in steps:
        random = torch.Generator().manual_seed(step)
        for p in params:
            p.grad = torch.empty_like(p).copy_(torch.randn(p.shape, generator=random))
        opt.step()


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def copy_weights(params, source):
    with torch.no_grad():
        for p, own in zip(params, source, strict=True):
            p.copy_(own)


def assert_same(first, second):
    (params, opt), (others, other) = first, second
    torch.testing.assert_close(params, others, rtol=0, atol=0)
    states = opt.state_dict()["state"], other.state_dict()["state"]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_a_run_resumes_to_the_bit(name):
    run, resumed = build(FORMATS[name]), build(FORMATS[name])
    train(*run, range(3))
    resumed[1].load_state_dict(through_a_file(run[1].state_dict()))
    copy_weights(resumed[0], run[0])
    copies = [resumed, copy.deepcopy(run), pickle.loads(pickle.dumps(run))]
    for own in (run, *copies):
        train(*own, range(3, 5))
    for own in copies:
        assert_same(own, run)


def moments(opt):
    """Return the moments as a 32-bit optimizer reads them."""
    params, wide = build(FORMATS["32"], last=torch.contiguous_format)
    wide.load_state_dict(opt.state_dict())
    return [wide.state[p][name] for p in params for name in ("exp_avg", "exp_avg_sq")]


def distance(found, wanted):
    return max(float((a - b).norm() / b.norm()) for a, b in zip(found, wanted, strict=True))


@pytest.mark.parametrize("bits", [4, {"exp_avg": 4}, {"moment1": 4, "exp_avg_sq": 16}])
def test_state_has_the_bits_of_our_own_optimizer(bits):
    """That one decodes by a kernel of its own, and cuts the same blocks in rows of 256."""
    theirs = {"exp_avg": "moment1", "exp_avg_sq": "moment2"}
    own_bits = bits if bits == 4 else {theirs.get(name, name): n for name, n in bits.items()}
    p, w = torch.nn.Parameter(torch.ones(32, 256)), dualopt.Parameter(dualopt.ones([32, 256]))
    opt = ours.Adam([p], lr=0.01, optim_bits=bits)
    own = dualopt.optimizer.Adam(0.01, parameters=[("0", w)], optim_bits=own_bits)
    own._custody.engine.seed = 0  # as `rounding_seed`
    for step in range(3):
        train([p], opt, [step])
        w.grad = dualopt.to_tensor(p.grad.numpy())
        own.step()
    assert torch.equal(p, torch.tensor(w.numpy()))
    wide, own_wide = ours.Adam([p]), dualopt.optimizer.Adam(0.01, parameters=[("0", w)])
    wide.load_state_dict(opt.state_dict())
    own_wide.set_state_dict(own.state_dict())
    for name, own_name in theirs.items():
        wanted = own_wide._custody.engine.store.of(w)[own_name].numpy()
        assert torch.equal(wide.state[p][name], torch.tensor(wanted))


@pytest.mark.parametrize("old", FORMATS)
def test_any_format_loads_into_any_other_in_either_memory_format(old):
    params, opt = build(FORMATS[old])
    train(params, opt, range(3))
    saved, wanted = through_a_file(opt.state_dict()), moments(opt)
    for new, last in zip(FORMATS, [torch.contiguous_format, torch.channels_last] * 3, strict=True):
        others, other = build(FORMATS[new], last=last)
        other.load_state_dict(saved)
        copy_weights(others, params)  # after the state, so a master must wait for them
        assert distance(moments(other), wanted) < {"32": 1e-9, "16": 4e-3, "8": 0.04}.get(new, 0.3)
        other.param_groups[0]["lr"] = 0.0
        train(others, other, [3])
        error = distance(other.master_weights().values(), opt.master_weights().values())
        assert error <= {"4": 2**-15, "4 and 8": 2**-15, "4 and 32": 2**-8}.get(new, 2**-24)


def test_a_relative_moment_follows_a_live_change_of_its_base():
    params, opt = build({"master_bits": 24, "optim_bits": (bits := {"exp_avg": 4})})
    others, other = build({"master_bits": 24, "optim_bits": {"exp_avg": 4, "exp_avg_sq": 4}})
    train(params, opt, range(3))
    other.load_state_dict(opt.state_dict())
    copy_weights(others, params)
    bits["exp_avg_sq"] = 4
    train(params, opt, [3]), train(others, other, [3])
    assert_same((params, opt), (others, other))


def test_a_history_and_its_sum_resume_in_4_bits():
    options = {"batch_num": 3, **FORMATS["4"]}
    run, resumed = (build(options, ours.from_rule(dualopt.optimizer.ASGD)) for _ in range(2))
    train(*run, range(2))
    resumed[1].load_state_dict(through_a_file(run[1].state_dict()))
    copy_weights(resumed[0], run[0])
    train(*run, [2]), train(*resumed, [2])
    assert_same(resumed, run)


def test_a_new_bridge_takes_state_where_it_lies():
    params, opt = build({"master_bits": 32}, ours.AdamW4bit)
    train(params, opt, [0])
    before = [dict(opt.state[p]) for p in params]
    opt.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))]})
    train(params, opt, [1])
    for p, entry in zip(params, before, strict=True):
        assert all(opt.state[p][k] is old for k, old in entry.items() if not k.endswith(".order"))
    assert before[0]["exp_avg"].shape == (3, 128) and before[3]["exp_avg"].shape == (151,)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda e: e.pop("exp_avg_sq.codes"), "relative to exp_avg_sq"),
        (lambda e: e.pop("exp_avg.scale"), "uint8 codes beside"),
        (lambda e: e.update({"exp_avg.codes": e["exp_avg.codes"].float()}), "uint8 codes beside"),
        (lambda e: e.update({"exp_avg.codes": e["exp_avg.codes"][1:]}), "4-bit codes of exp_avg"),
        (lambda e: e.update({"exp_avg.range": e["exp_avg_sq.range4"]}), "has both"),
        (lambda e: e.update({"exp_avg": torch.zeros(SHAPES[0])}), "different values"),
        (lambda e: e.update({"exp_avg_sq": torch.zeros(SHAPES[0])}), "different values"),
        (lambda e: e.update(master=torch.zeros(SHAPES[0])), "has both"),
        (lambda e: e.update({"master remainder8": e["master remainder8"].float()}), "dtype"),
    ],
)
def test_damaged_state_is_refused(damage, message):
    train(*(run := build(FORMATS["4"])), [0])
    saved, opt = through_a_file(run[1].state_dict()), build(FORMATS["32"])[1]
    damage(saved["state"][0])
    with pytest.raises(ValueError, match=message):
        opt.load_state_dict(saved)
    assert not opt.state


def test_a_dict_of_bits_names_the_rules_accumulators():
    p, q = (torch.nn.Parameter(torch.ones(64, 64)) for _ in range(2))
    with pytest.raises(ValueError, match=r"'sum', but the accumulators are \['exp_avg'"):
        ours.Adam([p], optim_bits={"sum": 8})
    with pytest.raises(ValueError, match="twice"):
        ours.Adam([p], optim_bits={"exp_avg": 8, "moment1": 4})
    groups = [{"params": [p]}, {"params": [q], "rule": ours.Lion}]
    opt = ours.Adam(groups, optim_bits={"exp_avg": 16, "exp_avg_sq": 8})
    opt.param_groups[0].update(opt.state_dict()["param_groups"][0], params=[p])  # as ZeRO's load
    train([p, q], opt, [0])
    dtypes = [opt.state[x][k].dtype for x, k in ((p, "exp_avg_sq"), (q, "exp_avg"))]
    assert dtypes == [torch.uint8, torch.bfloat16]


def network():
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(4, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Conv2d(4, 4, 3)
    layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers).to(memory_format=torch.channels_last)


@pytest.mark.parametrize("options", [{"master_bits": 32}, {"multi_precision": True}])
@pytest.mark.parametrize("kind", [ours.AdamW, ours.ScheduleFreeAdamW, ours.SGD])
def test_masters_follow_a_float32_model(kind, options):
    full, half = network(), network().bfloat16()
    opts = kind(full.parameters(), lr=1e-4), kind(half.parameters(), lr=1e-4, **options)
    opts[1].set_master_weights(full.state_dict(), half)
    for opt in opts:
        opt.param_groups[0]["momentum"] = 0.9  # as a scheduler does. SGD then starts anew
    for step in range(3):
        train(list(half.parameters()), opts[1], [step])
        for p, q in zip(full.parameters(), half.parameters(), strict=True):
            p.grad = q.grad.float()
        opts[0].step()
    exported = opts[1].master_weights(half)
    assert exported["0.weight"] is exported["2.weight"]
    torch.testing.assert_close(exported, full.state_dict(), rtol=0, atol=0, check_dtype=False)


def test_schedule_free_evaluates_from_a_compact_master():
    train(*(run := build(FORMATS["4"], ours.ScheduleFreeAdamW)), range(3))
    (params, opt), before = run, copy.deepcopy(run)
    with opt.averaged():
        average = copy.deepcopy(params)
    opt.eval()
    torch.testing.assert_close(params, average, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=r"opt.train\(\)"):
        opt.master_weights()
    opt.train()
    assert_same(run, before)


def test_bad_master_weights_change_nothing():
    model, good = network().bfloat16(), {"0.bias": torch.ones(4)}
    opt, before = ours.AdamW(model.named_parameters(), master_bits=24), model[0].bias.clone()
    for error, message, bad in [
        (ValueError, "no parameter '1.running_mean'", {"1.running_mean": torch.ones(4)}),
        (ValueError, r"shape \[4\], but its new values have \[5\]", {"1.bias": torch.ones(5)}),
        (TypeError, "tensor of floats", {"1.bias": torch.arange(4)}),
    ]:
        with pytest.raises(error, match=message):
            opt.set_master_weights(good | bad)
    with pytest.raises(ValueError, match="none of this optimizer's"):
        opt.set_master_weights(good, network())
    with pytest.raises(ValueError, match="no master"):
        ours.AdamW(model.parameters()).set_master_weights(good, model)
    assert torch.equal(model[0].bias, before) and not opt.state


def test_master_weights_leave_no_parameter_out_of_a_distributed_checkpoints_template():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2).bfloat16(), torch.nn.LayerNorm(2))
    opt = ours.AdamW(model.parameters(), master_bits=24)
    opt.set_master_weights({"0.bias": torch.ones(2)}, model)
    assert get_optimizer_state_dict(model, opt)["state"].keys() == model.state_dict().keys()


def test_a_bfloat16_model_is_told_how_to_keep_its_state_small():
    with pytest.warns(UserWarning, match="master_bits=24.*stochastic_rounding.*optim_bits=16"):
        train(*build({}), [0])
