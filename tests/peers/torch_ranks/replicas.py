"""DDP and ZeRO, under which each rank has whole parameters."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import dualopt.torch
from tests.peers.torch_ranks.runs import (
    FORMATS,
    Run,
    assert_moved_alike,
    assert_same_bits,
    assert_same_on_all_ranks,
    network,
)

ZERO_CASES = ["all", "one-parameter", "one-gradient", "a-group"]


def ddp_has_the_bits_of_one_process_whatever_the_seeds(storage, path):
    dtype, options = FORMATS[storage]
    model = nn.parallel.DistributedDataParallel(network("ddp", dtype, seed=dist.get_rank()))
    run = Run(model, dualopt.torch.AdamW(model.parameters(), lr=0.01, **options))
    torch.manual_seed(99)
    run.train_beside(twin := run.twin(**options), data=dist.get_rank())
    assert_same_on_all_ranks(run.weights())
    assert_same_bits(run.weights(), twin.weights())


def _zero(storage, seed):
    dtype, options = FORMATS[storage]
    model = network("zero", dtype, seed)
    options = {"lr": 0.01, "max_grad_norm": 1.0, "sharded_over": True, **options}
    return Run(model, ZeroRedundancyOptimizer(model.parameters(), dualopt.torch.AdamW, **options))


def zero_resumes_to_the_bit(storage, path):
    first = _zero(storage, 0)
    start, twin = (
        first.weights(),
        first.twin(dualopt.torch.AdamW, max_grad_norm=1.0, **FORMATS[storage][1]),
    )
    first.train(range(3)).opt.consolidate_state_dict()
    if dist.get_rank() == 0:
        torch.save([first.model.state_dict(), first.opt.state_dict()], path)
    dist.barrier()
    wanted = first.train(range(3, 6)).weights()
    # A parameter's position in its rank's optimizer keys its noise.
    noisy = "8bit" in storage or storage == "stochastic"
    assert_moved_alike(start, wanted, twin.train(range(6)).weights(), 0.1 if noisy else 1e-3)
    for run in (_zero(storage, 1).train([9]), Run.of("zero", storage, max_grad_norm=1.0)):
        weights, state = torch.load(path, weights_only=True)
        run.model.load_state_dict(weights)
        run.opt.load_state_dict(state)
        if isinstance(run.opt, ZeroRedundancyOptimizer):
            run.opt.consolidate_state_dict()
            assert_same_bits(run.train(range(3, 6)).weights(), wanted)
        else:
            assert_moved_alike(start, run.train(range(3, 6)).weights(), wanted, 1e-3)


def a_clip_under_zero_is_global(case, path):
    parameters = [
        nn.Parameter(torch.zeros(100)) for _ in range(1 if case == "one-parameter" else 4)
    ]
    groups = [{"params": parameters}]
    if case == "a-group":
        groups = [{"params": parameters[:1], "max_grad_norm": 2.0}, {"params": parameters[1:]}]
    options = {"lr": 1.0, "max_grad_norm": None if case == "a-group" else 2.0}
    opt = ZeroRedundancyOptimizer(groups, dualopt.torch.SGD, sharded_over=True, **options)
    for step in range(3):  # the ranks that have no gradient change from step to step
        given = parameters[step : step + 1] if case == "one-gradient" else parameters
        before = torch.cat(groups[0]["params"]).detach()
        for p in given:
            p.grad = torch.ones(100)
        opt.step()
        opt.zero_grad()
        assert abs((torch.cat(groups[0]["params"]) - before).norm() - 2) < 1e-5
    assert case != "a-group" or (parameters[-1] == -3).all()


def sharded_over_may_name_a_group(path):
    pair = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        parameter = nn.Parameter(torch.zeros(1))
        parameter.grad = torch.tensor([3.0 + dist.get_rank()])
        dualopt.torch.SGD([parameter], lr=1, max_grad_norm=1, sharded_over=pair.group_name).step()
        torch.testing.assert_close(parameter.detach(), -parameter.grad / 5)


def zero_takes_over_from_one_process(storage, path):
    alone, zero = Run.of("zero", storage, max_grad_norm=1.0).train(range(3)), _zero(storage, 1)
    zero.model.load_state_dict(alone.model.state_dict())
    zero.opt.load_state_dict(copy.deepcopy(alone.opt.state_dict()))
    start = zero.weights()
    zero.train(range(3, 6)).opt.consolidate_state_dict()
    assert_moved_alike(start, zero.weights(), alone.train(range(3, 6)).weights(), 1e-3)
