"""Runs move over to dualopt.torch: from bitsandbytes, and with a user's own rule."""

import copy
import pickle

import bitsandbytes
import pytest
import torch
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils._pytree import tree_map_only

import dualopt.torch as ours
from dualopt import optimizer
from tests.peers.test_torch_adapters import assert_same_bits, through_a_file, train, weights


def trained_by_bitsandbytes(name, memory_format=torch.contiguous_format):
    torch.manual_seed(0)
    large = torch.ones(16, 32, 3, 3).contiguous(memory_format=memory_format)
    params = [large.requires_grad_(), torch.ones(10, requires_grad=True)]
    opt = getattr(bitsandbytes.optim, name)(params, 0.01, weight_decay=0.1)
    for _ in range(10):
        for p in params:
            scales = torch.logspace(-1, 1, p.numel()).view(p.shape)
            p.grad = torch.empty_like(p).copy_((torch.randn(p.shape) + 0.3) * scales)
        opt.step()
    return opt, params


@pytest.mark.parametrize(
    ("theirs", "name", "tolerance"),
    [
        ("AdamW8bit", "AdamW8bit", 0.05),
        ("AdamW8bit", "AdamW", 1e-3),
        ("AdamW32bit", "AdamW32bit", 1e-3),
        ("Adam32bit", "Adam32bit", 1e-3),
        ("Adam8bit", "Adam8bit", 0.05),
        ("Lion8bit", "Lion", 1e-3),
        ("Lion8bit", "Lion8bit", 0.15),
        ("Adagrad8bit", "Adagrad8bit", 0.05),
    ],
)
def test_the_step_after_a_checkpoint_of_bitsandbytes_is_its_own_next_step(theirs, name, tolerance):
    peer, params = trained_by_bitsandbytes(theirs)
    starts, twins = copy.deepcopy(params), copy.deepcopy(params)
    (opt := getattr(ours, name)(twins)).load_state_dict(through_a_file(peer.state_dict()))
    for p, twin in zip(params, twins, strict=True):
        twin.grad = p.grad.clone()
    peer.step(), opt.step()
    for p, twin, start in zip(params, twins, starts, strict=True):
        assert (twin - p).norm() < tolerance * (p - start).norm()
    assert opt.state[twins[0]]["step"] == 11


@pytest.mark.parametrize("cut", ["by axes", "by memory"])
def test_bitsandbytes_blocks_of_channels_last_weights_are_read_in_the_order_they_were_cut(cut):
    """Its kernels for the CPU cut by axes. Those for CUDA walk the memory, as for a flat tensor."""
    peer, (p, bias) = trained_by_bitsandbytes("AdamW8bit")
    saved = through_a_file(peer.state_dict())
    (wanted := ours.AdamW([p, bias])).load_state_dict(saved)

    def relaid(tensor):
        if cut == "by axes":
            return tensor.contiguous(memory_format=torch.channels_last)
        return tensor.view(16, 3, 3, 32).permute(0, 3, 1, 2)

    saved["state"][0] = tree_map_only(
        lambda t: torch.is_tensor(t) and t.dim() == 4, relaid, saved["state"][0]
    )
    (opt := ours.AdamW([q := relaid(p.detach()), bias])).load_state_dict(saved)
    for name in ("exp_avg", "exp_avg_sq"):
        assert_same_bits(opt.state[q][name], relaid(wanted.state[p][name]))


def test_a_checkpoint_of_another_of_bitsandbytes_rules_is_refused():
    peer, params = trained_by_bitsandbytes("Lion8bit")
    with pytest.raises(ValueError, match="saved by bitsandbytes"):
        ours.AdamW8bit(params).load_state_dict(peer.state_dict())


def test_an_8_bit_class_keeps_8_bits_under_bitsandbytes_default_of_32():
    opt = ours.AdamW8bit(weights(), optim_bits=32)
    assert opt.state[train(opt, [1])[0]]["exp_avg"].dtype == torch.uint8


def test_torchs_class_cannot_take_our_codes_for_moments():
    opt = ours.AdamW8bit(weights())
    theirs = torch.optim.AdamW(train(opt, [1]))
    theirs.load_state_dict(through_a_file(opt.state_dict()))
    with pytest.raises(KeyError, match="exp_avg"):
        theirs.step()


class Halving(optimizer.Optimizer):
    """Descent whose own methods and attributes halve the rate."""

    def __init__(self, learning_rate, every=2, **options):
        super().__init__(learning_rate, **options)
        self.every, self.calls = every, 0

    def rule(self, p, g, state, hyper):
        return p - hyper.lr * g, {}

    def halve(self):
        for group in self.param_groups:
            group["lr"] /= 2

    def step(self):
        super().step()
        self.calls += 1
        if self.calls % self.every == 0:
            self.halve()


def test_a_rules_own_methods_and_attributes_are_the_torch_classs():
    p = torch.zeros((), requires_grad=True)
    p.grad = torch.ones(())
    opt = ours.from_rule(Halving)([p], 8.0, every=2)
    opt.step(), opt.step(), opt.step()
    assert (p.item(), opt.calls) == (-20, 3)
    opt.halve()
    opt.every = 1
    opt = pickle.loads(pickle.dumps(opt))
    (p,) = opt.param_groups[0]["params"]
    p.grad = torch.ones(())
    opt.step(), opt.step()
    assert (p.item(), opt.calls) == (-23, 5)
    assert not hasattr(opt, "minimize")


def test_one_cycle_drives_a_rules_beta1_across_a_resume():
    def run(kind, **options):
        opt = kind(weights(), **options)
        schedule = OneCycleLR(opt, 0.01, total_steps=10)
        train(opt, range(4), schedule)
        opt.load_state_dict(through_a_file(opt.state_dict()))
        return train(opt, range(4, 8), schedule)

    got = run(ours.from_rule(optimizer.Adam), beta2=0.9)
    assert_same_bits(got, run(ours.Adam, betas=(0.9, 0.9)))
