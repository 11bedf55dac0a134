"""Compact masters, and state in 16, 8 and 4 bits, in `dualopt.torch`."""

import copy
import io
import pickle

import pytest
import torch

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
