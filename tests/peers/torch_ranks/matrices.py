"""Rules with shapes on `DTensor`s, against the same rule in one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import dualopt.torch
from dualopt.optimizer.step import stacks
from tests.peers.torch_ranks.runs import (
    FORMATS,
    Run,
    assert_moved_alike,
    assert_resumes,
    assert_same_bits,
    assert_same_on_all_ranks,
    meshed,
    whole,
)
from tests.shaped import Everything, matrices_worked_on

EVERYTHING = dualopt.torch.from_rule(Everything)
KINDS = ["Muon", "Adafactor"]


def _sharded(shapes, form="fsdp", kind=EVERYTHING, dtype=torch.float64, cut=0, **options):
    torch.manual_seed(0)
    mesh = meshed(form, dist.get_world_size())
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(cut)]
    model = nn.ParameterList(
        distribute_tensor(torch.randn(shape).to(dtype), mesh, placements, src_data_rank=None)
        for shape in shapes
    )
    return Run(model, kind(model.parameters(), lr=0.01, **options))


def a_shaped_rule_sees_whole_tensors(form, path):
    """Shards are uneven or empty, or cut a band of rows. The square one's state has its shape."""
    shapes = [(131, 300), (5, 5), (1, 4), (7, 1), (4, 3, 2, 5), (4, 130, 3), (5,)]
    run = _sharded(shapes, form, max_grad_norm=1.0)
    start, twin = run.weights(), run.twin(max_grad_norm=1.0)
    for step, chosen in enumerate([slice(None), slice(1, 4), slice(None)]):
        for own in (run, twin):
            Run(own.model[chosen], own.opt).train([step])
    assert_same_on_all_ranks(run.weights())
    for p, q in zip(run.parameters, twin.parameters, strict=True):
        assert run.opt.state[p]["m"].placements == p.placements
        for name, wanted in twin.opt.state[q].items():
            torch.testing.assert_close(whole(run.opt.state[p][name]), wanted, rtol=1e-9, atol=1e-12)
    assert_moved_alike(start, run.weights(), twin.weights(), 1e-10)


def each_matrix_is_worked_on_by_one_rank(path):
    """In the smallest workspace, a stack has one matrix for each rank. The odd ones go round."""
    ranks = dist.get_world_size()
    shapes = [(5, 5)] * (2 * ranks + 1) + [(1, 4)] * (ranks - 1)
    for room in (1, 2**20):
        with mock.patch.object(stacks, "_ROOM_ON_CPU", room), matrices_worked_on() as worked:
            start, twin = (run := _sharded(shapes)).weights(), run.twin()
            run.train(range(2))
        assert len(worked) == 2 * 3
        assert_moved_alike(start, run.weights(), twin.train(range(2)).weights(), 1e-10)


def shipped_rules_step_and_resume_shards(name, path):
    shapes, (dtype, options) = [(5, 70), (5, 70), (1, 256)], FORMATS["8bit+masters"]
    kind = dualopt.torch.from_rule(getattr(dualopt.optimizer, name))
    run, second = (_sharded(shapes, "fsdp", kind, dtype, **options) for _ in range(2))
    assert_resumes(run, second, **options)


def other_placements_are_refused(path):
    start = (run := _sharded([(4, 6)], cut=1)).weights()
    with pytest.raises(ValueError, match=r"only along axis 0.*Shard\(dim=1\)"):
        run.train([0])
    assert_same_bits(run.weights(), start)
    model = nn.ParameterList(torch.ones(5) for _ in range(dist.get_world_size()))
    zero = ZeroRedundancyOptimizer(model.parameters(), EVERYTHING, lr=0.01, sharded_over=True)
    with pytest.raises(ValueError, match="sharded_over"):
        Run(model, zero).train([0])
