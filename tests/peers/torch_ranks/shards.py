"""Steps on `DTensor`s: FSDP2, HSDP and tensor parallelism."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import dualopt.torch
from tests.peers.torch_ranks.runs import (
    FORMATS,
    Run,
    assert_moved_alike,
    assert_resumes,
    assert_same_bits,
    assert_same_on_all_ranks,
    like,
    mesh_of,
    stays_wide,
)

WITH_NORMS = {
    "clip": ("float32", dualopt.torch.SGD, {"max_grad_norm": 0.01}),
    "clip+8bit": ("8bit", dualopt.torch.SGD, {"max_grad_norm": 0.01, "momentum": 0.5}),
    "lamb": ("float32", dualopt.torch.Lamb, {}),
    "percentile": ("float32", dualopt.torch.SGD, {"percentile_clipping": 1}),
}


def shards_have_the_bits_of_one_process(form, storage, path):
    run, options = Run.on_all_ranks(form, storage), FORMATS[storage][1]
    torch.manual_seed(dist.get_rank())
    start, data = run.weights(), 0 if "columns" in form else dist.get_rank()
    run.train_beside(twin := run.twin(**options), data)
    assert_same_bits(run.weights(), twin.weights())
    assert (run.weights() != start).double().mean() > 0.9
    for p in run.parameters:
        moment = run.opt.state[p]["exp_avg"]
        assert getattr(moment, "placements", None) == getattr(p, "placements", None)
        has_codes = (
            ("8bit" in storage or storage == "4bit") and p.numel() >= 64 and not stays_wide(p)
        )
        assert (moment.dtype == torch.uint8) == has_codes


def norms_are_of_whole_tensors(form, case, path):
    storage, kind, options = WITH_NORMS[case]
    run = Run.on_all_ranks(form, storage, kind=kind, **options)
    start, twin = run.weights(), run.twin(**FORMATS[storage][1], **options)
    assert_same_on_all_ranks(found := run.train(range(4)).weights())
    assert_moved_alike(start, found, twin.train(range(4)).weights(), 1e-3)


def _by_hand(cases, dtype=torch.float32, kind=dualopt.torch.AdamW, **options):
    torch.manual_seed(0)
    mesh = mesh_of(dist.get_world_size())
    model = nn.ParameterList(
        distribute_tensor(torch.randn(shape).to(dtype), mesh, [placement], src_data_rank=None)
        for shape, placement in cases
    )
    return Run(model, kind(model.parameters(), lr=0.01, **options))


def any_box_is_stepped_and_reloaded(storage, path):
    cases = [((3, 256), Shard(0)), ((1, 512), Shard(0)), ((4, 8, 3, 3), Shard(0))]
    cases += [((70, 1), Shard(1)), ((3, 301), Shard(1)), ((2, 6, 256), Shard(1))]
    cases += [((3, 70), Replicate()), ((3, 256), Replicate()), ((300,), Replicate())]
    cases += [((), Replicate()), ((0, 70), Shard(0))]
    cases += [] if FORMATS[storage][0] == torch.bfloat16 else [((3, 4, 7), Shard(2))]
    dtype, options = FORMATS[storage]
    run, second = (_by_hand(cases, dtype, **options) for _ in range(2))
    assert_resumes(run, second, **options)


def one_rank_may_move_its_state(path):
    """That rank plans anew, and must still exchange the sums that the others expect."""
    cases = [((5, 3), Shard(0)), ((7,), Shard(0)), ((4, 5), Shard(1))]
    run = _by_hand(cases, kind=dualopt.torch.Lamb, max_grad_norm=1.0)
    start, twin = run.weights(), run.twin(max_grad_norm=1.0)
    for step, chosen in enumerate([[2], [0, 2], [1], [0], [0, 1, 2]]):
        for own in (run, twin):
            Run(nn.ParameterList(own.parameters[at] for at in chosen), own.opt).train([step])
        if dist.get_rank() == 0:
            entry = run.opt.state[run.parameters[2]]
            entry["exp_avg"] = entry["exp_avg"].clone()
    assert_moved_alike(start, run.weights(), twin.weights(), 1e-5)


def partial_gradients_are_summed(path):
    run = _by_hand([((5,), Replicate()), ((5,), Shard(0))], kind=dualopt.torch.SGD)
    start = run.weights()
    for placement in (Replicate(), Partial(), Partial()):
        for p in run.parameters:
            p.grad = DTensor.from_local(torch.ones(5), p.device_mesh, [placement])
        run.opt.step()
    wanted = start - 0.01 * (1 + 2 * dist.get_world_size())
    assert_moved_alike(start, run.weights(), wanted, 1e-4)


def sharded_over_the_mesh_itself_is_refused(path):
    """It would count each tensor's norm once for every rank."""
    run = Run.on_all_ranks("fsdp", "float32", max_grad_norm=1.0, sharded_over=True)
    with pytest.raises(ValueError, match="sharded_over"):
        run.train([0])


KINDS = ["Adadelta", "Adagrad", "Adamax", "ASGD", "Lion", "NAdam", "RAdam", "RMSprop", "Rprop"]


def every_rule_steps_and_reloads_shards(name, path):
    cases, options = (
        [((5, 70), Shard(0)), ((1, 70), Shard(0)), ((70,), Shard(0))],
        FORMATS["8bit"][1],
    )
    run = _by_hand(cases, kind=getattr(dualopt.torch, name), **options)
    twin = run.twin(**options).train(range(4))
    run.opt.load_state_dict(run.train(range(2)).opt.state_dict())
    assert_same_bits(run.train(range(2, 4)).weights(), twin.weights())


def an_overflow_in_one_shard_skips_the_step_on_all_ranks(path):
    run, scaler = _by_hand([((6,), Shard(0))], max_grad_norm=1.0), torch.amp.GradScaler("cpu")
    (parameter,), start = run.parameters, run.weights()
    scaler.scale(torch.ones(()))
    for last, moved in ((torch.inf, False), (1.0, True)):
        parameter.grad = like(parameter, torch.tensor([1, 1, 1, 1, 1, last]))
        scaler.step(run.opt)
        scaler.update()
        assert ((run.weights() != start) == moved).all()
