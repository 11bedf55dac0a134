"""`step_in_backward()` under torch leaves an ordinary step's bits, and frees each gradient."""

import copy
import gc
from functools import partial

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import dualopt.torch as ours
from dualopt import optimizer


class Tied(nn.Module):
    """Its embedding is also its head, and its layers can be checkpointed."""

    def __init__(self, dtype=torch.float32, reentrant=None, order=(0, 1, 2)):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(20, 16)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(3))
        self.reentrant, self.order = reentrant, order
        self.to(dtype)

    def forward(self, seed):
        x = self.embedding(torch.randint(20, (8,), generator=torch.Generator().manual_seed(seed)))
        for layer in (self.layers[at] for at in self.order if seed != 2 or at != 1):
            plain = self.reentrant is None
            x = layer(x) if plain else checkpoint(layer, x, use_reentrant=self.reentrant)
        return (x @ self.embedding.weight.T).float().square().mean()


def train(model, opt, steps=range(4), schedule=None):
    for seed in steps:
        opt.zero_grad()
        model(seed).backward()
        opt.step()
        if schedule is not None:
            schedule.step()


def assert_same(first, second):
    found = [(model.state_dict(), opt.state_dict()["state"]) for model, opt in (first, second)]
    torch.testing.assert_close(*found, rtol=0, atol=0)


def muon(parameters):
    matrices = [p for p in parameters if p.dim() == 2]
    others = [p for p in parameters if p.dim() != 2]
    return ours.Muon([{"params": matrices}, {"params": others, "rule": ours.AdamW}], lr=0.01)


SMALL = {"master_bits": 24, "optim_bits": 4, "min_8bit_size": 30, "percentile_clipping": 40}
CASES = {
    "each-alone": (ours.AdamW, 0, {}),
    "one-bucket": (ours.AdamW, 1 << 20, {}),
    "small": (partial(ours.AdamW, **SMALL), 600, {"dtype": torch.bfloat16}),
    "reentrant": (ours.AdamW, 600, {"reentrant": True}),
    "shared-checkpointed": (ours.AdamW, 0, {"reentrant": False, "order": (0, 1, 0)}),
    "own-rule": (ours.from_rule(optimizer.Adam), 600, {}),
    "muon": (muon, 600, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_changes_no_bit_under_a_scheduler(case):
    make, bucket_bytes, options = CASES[case]
    runs = []
    for early in (False, True):
        opt = make(list((model := Tied(**options)).parameters()))
        schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
        if early:
            opt.step_in_backward(bucket_bytes)
        train(model, opt, schedule=schedule)
        assert all(p.grad is None for p in model.parameters()) == early
        runs.append((model, opt))
    assert_same(*runs)


def test_it_can_be_turned_off_and_on_and_goes_on_after_a_load_and_with_a_new_group():
    runs = []
    for early in (False, True):
        model = Tied()
        opt = ours.AdamW(model.layers.parameters())
        model.layers[0].requires_grad_(False)
        train(model, opt, [0])
        with opt.step_in_backward(0) if early else torch.enable_grad():
            train(model, opt, [1])
            opt.load_state_dict(copy.deepcopy(opt.state_dict()))
            model.zero_grad()
            model.layers[0].requires_grad_(True)
            opt.add_param_group({"params": model.embedding.weight, "lr": 0.1})
            train(model, opt, [2, 3])
        train(model, opt, [4])
        assert all(p.grad is not None for p in model.parameters())
        runs.append((model, opt))
    assert_same(*runs)


@pytest.mark.parametrize(("bucket_bytes", "most"), [(0, 1), (3 * 4096, 3), (None, 8)])
def test_only_one_bucket_of_gradients_is_alive(bucket_bytes, most):
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(8)))
    made, alive = [], []

    def count(p):
        made.append(StorageWeakRef(p.grad.untyped_storage()))
        alive.append(sum(not reference.expired() for reference in made))

    for p in model.parameters():
        p.register_post_accumulate_grad_hook(count)
    opt = ours.AdamW(model.parameters())
    if bucket_bytes is not None:
        opt.step_in_backward(bucket_bytes)
    model(torch.ones(32)).sum().backward()
    assert max(alive) == most


def test_a_second_gradient_before_the_step_is_an_error():
    opt = ours.AdamW((model := Tied()).parameters())
    opt.step_in_backward()
    model(0).backward()
    with pytest.raises(RuntimeError, match=r"second gradient.*Call step\(\) after each"):
        model(1).backward()
    opt.zero_grad()
    opt.step()
    train(model, opt, [1])
    assert {int(state["step"]) for state in opt.state.values()} == {2}


def test_state_that_is_replaced_after_a_failed_pass_is_the_one_that_is_updated():
    opt = ours.AdamW([p := nn.Parameter(torch.ones(4))])
    opt.step_in_backward(0)
    x = torch.ones(4, requires_grad=True).clone()
    x.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (x * p).sum().backward()
    opt.state[p] = copy.deepcopy(opt.state[p])
    opt.step()
    p.sum().backward()
    assert opt.state[p]["step"] == 2


def test_a_weight_that_reentrant_checkpoints_share_is_an_error():
    opt = ours.AdamW((model := Tied(reentrant=True, order=(0, 0))).parameters())
    opt.step_in_backward()
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        model(0).backward()


def test_what_needs_all_gradients_is_refused_by_name(monkeypatch):
    model = Tied()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="max_grad_norm"):
        ours.AdamW(model.parameters(), max_grad_norm=1.0).step_in_backward()
    with pytest.raises(RuntimeError, match="Prodigy, which has overall"):
        ours.Prodigy(model.parameters()).step_in_backward()
    with pytest.raises(ValueError, match="bucket_bytes must be at least 0"):
        ours.AdamW(model.parameters()).step_in_backward(-1)
    opt = ours.AdamW(model.parameters(), ema_decay=0.5)
    opt.step_in_backward(0)
    for other in (opt, ours.SGD(model.parameters())):
        with pytest.raises(RuntimeError, match="already on"):
            other.step_in_backward()
    with monkeypatch.context() as patch:
        patch.setattr(torch.distributed, "is_initialized", lambda: True)
        with pytest.raises(RuntimeError, match="DDP"):
            model(0).backward()
    opt.param_groups[0]["max_grad_norm"] = 1.0
    with pytest.raises(RuntimeError, match="max_grad_norm"):
        model(0).backward()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    opt.param_groups[0]["max_grad_norm"] = None
    train(model, opt, [0])
    with opt.averaged(), pytest.raises(RuntimeError, match="hold the averaged weights"):
        model(0).backward()
    (scaler := torch.amp.GradScaler("cpu")).scale(model(0)).backward()
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(opt)


def test_a_rate_that_is_set_after_backward_gets_a_warning():
    opt = ours.AdamW((model := Tied()).parameters())
    opt.step_in_backward()
    model(0).backward()
    opt.param_groups[0]["lr"] = 0.5
    with pytest.warns(UserWarning, match=r"lr changed between backward\(\) and step\(\)"):
        opt.step()


def test_an_optimizer_that_is_dropped_updates_no_more():
    ours.AdamW((model := Tied()).parameters()).step_in_backward()
    gc.collect()
    model(0).backward()
    assert all(p.grad is not None for p in model.parameters())
