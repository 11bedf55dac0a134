"""dualopt.torch works with the rest of torch, and refuses clearly what it cannot do."""

import weakref

import pytest
import torch
from torch import nn

import dualopt.torch as ours
from tests import test_documentation as documentation


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(4, 4))


def loss_of(model):
    inputs = torch.linspace(-1, 2, 54).reshape(2, 3, 3, 3).sin()
    return model(inputs.to(model[0].weight.dtype)).square().sum()


def train(model, opt, steps=3, set_to_none=True):
    for _ in range(steps):
        opt.zero_grad(set_to_none)
        loss_of(model).backward()
        opt.step()


def replace_data(model, opt):
    model[0].weight.data = torch.full((4, 3, 3, 3), 0.1)


def transpose_in_place(model, opt):
    model[3].weight.data = model[3].weight.data.t()


def replace_a_moment(model, opt):
    opt.state[model[3].bias]["exp_avg"] = torch.ones(4)


def add_a_group(model, opt):
    model.append(nn.Linear(4, 2))
    opt.add_param_group({"params": model[-1].parameters(), "betas": (0.5, 0.6)})


CHANGES = {
    "dtype": lambda model, opt: model.to(torch.float64),
    "channels last": lambda model, opt: model.to(memory_format=torch.channels_last),
    "new data": replace_data,
    "transposed": transpose_in_place,
    "state cleared": lambda model, opt: opt.state.clear(),
    "one state dropped": lambda model, opt: opt.state.pop(model[0].bias),
    "state edited": lambda model, opt: opt.state[model[0].bias]["exp_avg"].zero_(),
    "count edited": lambda model, opt: opt.state[model[0].bias]["step"].fill_(50),
    "state replaced": replace_a_moment,
    "frozen": lambda model, opt: model[0].requires_grad_(False),
    "new group": add_a_group,
}


@pytest.mark.filterwarnings("ignore:grad and param do not obey the gradient layout contract")
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_acts_as_it_does_in_torch(change, set_to_none):
    def run(library):
        model = network()
        opt = library.AdamW(model.parameters(), 0.01)
        train(model, opt, 3, set_to_none)
        CHANGES[change](model, opt)
        if library is torch.optim:  # it casts its state only in a load
            opt.load_state_dict(opt.state_dict())
        train(model, opt, 3, set_to_none)
        return [p.float() for p in model.parameters()]

    torch.testing.assert_close(run(ours), run(torch.optim))


def test_masters_follow_new_weights_and_a_new_dtype():
    model = network().bfloat16()
    opt = ours.AdamW(model.parameters(), multi_precision=True)
    train(model, opt)
    nn.init.constant_(model[3].bias, 5.0)
    train(model, opt, 1)
    assert (opt.state[model[3].bias]["master"] - 5).abs().max() < 0.01
    train(model.float(), opt, 1)
    assert sorted(opt.state[model[3].bias]) == ["exp_avg", "exp_avg_sq", "step"]
    assert opt.state[model[3].bias]["step"] == 5


VIEWS = {
    "plain": lambda base: base[0, :24].view(4, 6),
    "transposed": lambda base: base[0, :24].view(6, 4).t(),
    "sliced": lambda base: base[1:5, 2:14:2],
}


@pytest.mark.parametrize("gradient", VIEWS)
@pytest.mark.parametrize("parameter", VIEWS)
def test_strided_tensors_are_updated_in_place_and_nothing_around_them(parameter, gradient):
    def run(library):
        torch.manual_seed(0)
        base = torch.randn(6, 30)
        p = nn.Parameter(VIEWS[parameter](base))
        opt = library.Adam([p], 0.1)
        for _ in range(3):
            p.grad = VIEWS[gradient](torch.randn(6, 30))
            opt.step()
        return base

    torch.testing.assert_close(run(ours), run(torch.optim))


def test_a_grad_scaler_unscales_and_skips_a_step_that_overflowed():
    def run(library):
        model = network()
        opt, scaler = library.SGD(model.parameters(), 0.1, 0.9), torch.amp.GradScaler("cpu")
        for factor in (1, torch.inf, 1):
            opt.zero_grad()
            scaler.scale(loss_of(model) * factor).backward()
            scaler.step(opt)
            scaler.update()
        return list(model.parameters()), scaler.get_scale()

    torch.testing.assert_close(run(ours), run(torch.optim))


def test_a_closure_runs_with_gradients_on_and_its_loss_is_returned():
    p = nn.Parameter(torch.ones(()))

    def closure():
        (loss := p * p).backward()
        return loss

    with torch.no_grad():
        assert ours.SGD([p], 0.25).step(closure) == 1
    assert p == 0.5


def test_each_hook_runs_once_and_sees_the_state():
    model, calls = network(), []
    opt = ours.AdamW(model.parameters())
    opt.register_step_pre_hook(lambda *_: calls.append(len(opt.state)))
    opt.register_step_post_hook(lambda *_: calls.append(len(opt.state)))
    opt.register_state_dict_pre_hook(lambda _: calls.append("saving"))
    opt.register_state_dict_post_hook(lambda _, saved: calls.append(len(saved["state"])))
    opt.register_load_state_dict_pre_hook(lambda _, d: {**d, "state": {0: d["state"][0]}})
    opt.register_load_state_dict_post_hook(lambda _: calls.append(len(opt.state)))
    train(model, opt, 1)
    opt.load_state_dict(opt.state_dict())
    assert calls == [0, 4, "saving", 4, 1]


def test_autograd_notices_a_step_between_forward_and_backward():
    model = network()
    opt = ours.SGD(model.parameters())
    train(model, opt)
    loss = loss_of(model)
    opt.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_no_gradient_is_kept_alive():
    model = network()
    opt = ours.AdamW(model.parameters())
    train(model, opt)
    memory = [weakref.ref(p.grad.untyped_storage()) for p in model.parameters()]
    opt.zero_grad()
    assert [ref() for ref in memory] == [None] * 4


@pytest.mark.parametrize("limit", [0.1, 1000.0])
def test_the_fused_clip_is_clip_grad_norm_over_all_groups(limit):
    model, peer_model = network(), network()
    groups = [{"params": model[at].parameters()} for at in (0, 3)]
    train(model, ours.SGD(groups, 0.1, max_grad_norm=limit))
    peer = torch.optim.SGD(peer_model.parameters(), 0.1)
    peer.register_step_pre_hook(
        lambda *_: (nn.utils.clip_grad_norm_(peer_model.parameters(), limit), None)[1]
    )
    train(peer_model, peer)
    torch.testing.assert_close(model.state_dict(), peer_model.state_dict())


@pytest.mark.parametrize("wrong", [torch.ones(3), torch.ones(1, 2), torch.ones(2).half()])
def test_a_gradient_of_another_shape_or_dtype_is_refused_before_anything_moves(wrong):
    params = [nn.Parameter(torch.ones(2)) for _ in range(2)]
    torch.cat(params).sum().backward()
    params[1].grad.data = wrong
    with pytest.raises(RuntimeError, match="but its parameter has"):
        ours.SGD(params).step()
    assert params[0].tolist() == [1, 1]


def test_a_sparse_parameter_is_refused_before_anything_moves():
    dense, table = nn.Parameter(torch.ones(2)), nn.Parameter(torch.eye(2).to_sparse())
    dense.grad, table.grad = torch.ones(2), torch.eye(2).to_sparse()
    with pytest.raises(RuntimeError, match="parameter '1' .* is sparse"):
        ours.SGD([dense, table]).step()
    assert dense.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("cause", "options"), [("complex", {"dtype": torch.complex64}), ("meta", {"device": "meta"})]
)
def test_an_unsupported_parameter_is_refused_once_it_has_a_gradient(cause, options):
    odd, plain = nn.Parameter(torch.ones(2, **options)), nn.Parameter(torch.ones(()))
    opt = ours.SGD([odd, torch.ones(2, dtype=torch.uint8), plain], 0.5)
    plain.grad = torch.ones(())
    opt.step()
    odd.grad = torch.ones_like(odd)
    with pytest.raises(RuntimeError, match=cause):
        opt.step()
    assert plain == 0.5


@pytest.mark.parametrize("option", ["differentiable", "optim_bit"])
def test_an_unsupported_or_unknown_option_is_refused_by_name(option):
    with pytest.raises((TypeError, ValueError), match=option):
        ours.AdamW(network().parameters(), **{option: True})


def test_the_documented_examples_that_need_torch_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for docstring in documentation.docstrings_with_examples(with_torch=True):
        assert not documentation.docstring_failures(docstring)
    pages = documentation.pages_with_examples(with_torch=True)
    assert "torch.md" in [page.name for page in pages]
    for page in pages:
        done = documentation.run_page(page, tmp_path)
        assert done.returncode == 0, done.stderr
