"""Saving and resuming sharded runs through `torch.distributed.checkpoint`."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import dualopt.torch
from tests.peers.torch_ranks.runs import (
    FORMATS,
    Run,
    assert_moved_alike,
    assert_same_bits,
    mesh_of,
    meshed,
    network,
)
from tests.release import SAMPLES, torch_states

BEFORE, AFTER = range(3), range(3, 6)
ROUNDED = {"8bit": 0.02, "4+8bit": 0.15, "4bit": 0.15}
ROUTES = {
    "folder": {},
    "flat": {"flatten_optimizer_state_dict": True},
    "full": {"full_state_dict": True},
    "broadcast": {"full_state_dict": True, "cpu_offload": True, "broadcast_from_rank0": True},
}


def _get(run, route):
    both = get_state_dict(run.model, run.opt, options=StateDictOptions(**ROUTES[route]))
    return dict(zip(("model", "opt"), both, strict=True))


def _set(run, route, state):
    options = StateDictOptions(**ROUTES[route])
    set_model_state_dict(run.model, state["model"], options=options)
    set_optimizer_state_dict(run.model, run.opt, state["opt"], options=options)
    return run


def _load(run, route, path, **options):
    dcp.load(state := _get(run, route), checkpoint_id=path, **options)
    return _set(run, route, state)


def a_run_resumes_to_the_bit(form, storage, route, path):
    first, second = (Run.on_all_ranks(form, storage, seed=seed) for seed in (0, 1))
    state = _get(first.train(BEFORE), route)
    if "full_state_dict" in ROUTES[route]:
        _set(second, route, copy.deepcopy(state))
    else:
        dcp.save(state, checkpoint_id=path)
        _load(second, route, path)
    assert_same_bits(second.train(AFTER).weights(), first.train(AFTER).weights())


def a_folder_loads_on_fewer_ranks_and_whole(form, storage, path):
    first, fewer = Run.on_all_ranks(form, storage), dist.get_world_size() - 1
    dcp.save(_get(first.train(BEFORE), "folder"), checkpoint_id=path)
    start, wanted = first.weights(), first.train(AFTER).weights()
    mesh = meshed(form, fewer)
    if dist.get_rank() < fewer:
        second = _load(Run.of(form, storage, seed=1, mesh=mesh), "folder", path, no_dist=True)
        assert_same_bits(second.train(AFTER).weights(), wanted)
        return
    for route_options in ({}, {"planner": dualopt.torch.LoadPlanner()}):
        alone = _load(Run.of(form, storage, seed=1), "folder", path, no_dist=True, **route_options)
        if storage in ROUNDED:  # what the shards kept wide is now rounded
            assert_moved_alike(start, alone.train(AFTER).weights(), wanted, ROUNDED[storage])
        else:
            assert_same_bits(alone.train(AFTER).weights(), wanted)


def a_whole_run_goes_on_in_shards(route, order, path):
    """Its square matrix has ranges of one shape in either order of the axes."""

    def run_of(*tensors):
        model = nn.ParameterList(tensors)
        return Run(model, dualopt.torch.AdamW(model.parameters(), lr=0.01, **FORMATS["8bit"][1]))

    route, matrix = route.replace("plain", "folder"), torch.zeros(512, 512)
    first = run_of(matrix.T if order == "transposed" else matrix, torch.zeros(300)).train(BEFORE)
    dcp.save(_get(first, route), checkpoint_id=path)
    mesh = mesh_of(dist.get_world_size())
    second = run_of(
        *(distribute_tensor(torch.ones(p.shape), mesh, [Shard(0)]) for p in first.parameters)
    )
    _load(second, route, path, planner=dualopt.torch.LoadPlanner())
    start, found, wanted = first.weights(), *(run.train(AFTER).weights() for run in (second, first))
    assert_moved_alike(start, found, wanted, 0.1)
    if order == "rows":
        assert_same_bits(found[:-300], wanted[:-300])


def a_folder_loads_into_any_format(form, change, path):
    """The planner's load must equal that of the state dict itself, and keep the masters."""
    old, new = change.split(" to ")
    first = Run.on_all_ranks(form, old).train(BEFORE)
    dcp.save(state := _get(first, "folder"), checkpoint_id=path)
    second, third = (Run.on_all_ranks(form, new, seed=1) for _ in range(2))
    _load(second, "folder", path, planner=dualopt.torch.LoadPlanner())
    _set(third, "folder", state)
    assert_same_bits(second.masters(), start := first.masters())
    assert_same_bits(second.train(AFTER).masters(), third.train(AFTER).masters())
    assert_moved_alike(start, second.masters(), first.train(AFTER).masters(), 0.3)


def master_weights_are_sharded_as_the_model_is(form, path):
    full = network(form, torch.float32, seed=1).state_dict()
    first, second = (Run.on_all_ranks(form, "16bit") for _ in range(2))
    first.opt.set_master_weights(full, first.model)
    assert_same_bits(first.masters(), torch.cat([x.double().flatten() for x in full.values()]))
    second.opt.set_master_weights(first.opt.master_weights(first.model), second.model)
    assert_same_bits(second.train(BEFORE).masters(), first.train(BEFORE).masters())


def codes_are_never_loaded_as_moments(path):
    first = Run.on_all_ranks("fsdp", "8bit").train(BEFORE)
    dcp.save(_get(first, "folder"), checkpoint_id=path)
    for kind in (torch.optim.AdamW, dualopt.torch.AdamW):
        with pytest.raises(dcp.CheckpointException, match="Missing key"):
            _load(Run.on_all_ranks("fsdp", "float32", kind=kind), "folder", path)
    wide = Run.on_all_ranks("fsdp", "float32", seed=1)
    start = _load(wide, "folder", path, planner=dualopt.torch.LoadPlanner()).weights()
    assert_moved_alike(start, wide.train(AFTER).weights(), first.train(AFTER).weights(), 0.05)


def the_releases_codes_load_into_shards(path):
    folder = SAMPLES / "torch_states" / "AdamW8bit"
    alone, run = torch_states.Run("AdamW8bit"), torch_states.Run("AdamW8bit")
    alone.restore(torch.load(folder.with_suffix(".pt"), weights_only=True))
    fully_shard(run.model, mesh=mesh_of(dist.get_world_size()))
    run = Run(run.model, dualopt.torch.AdamW8bit(run.model.parameters(), **torch_states.EIGHT_BIT))
    start = _load(run, "folder", folder, planner=dualopt.torch.LoadPlanner()).weights()
    wanted = Run(alone.model, alone.opt).train(AFTER).weights()
    assert_moved_alike(start, run.train(AFTER).weights(), wanted, 0.05)


def a_full_state_dict_is_never_mixed_with_old_state(path):
    """Torch keeps the optimizer's own value under each key that a full state dict lacks."""
    first = Run.of("fsdp", "8bit").train(BEFORE)
    state, start = copy.deepcopy(_get(first, "folder")), first.weights()
    with pytest.raises(ValueError, match="different values.*full_state_dict"):
        _set(Run.on_all_ranks("fsdp", "8bit"), "full", copy.deepcopy(state))
    second = Run.on_all_ranks("fsdp", "8bit", seed=1)
    set_model_state_dict(second.model, state["model"], options=StateDictOptions(**ROUTES["full"]))
    set_optimizer_state_dict(second.model, second.opt, state["opt"])
    assert_moved_alike(start, second.train(AFTER).weights(), first.train(AFTER).weights(), 0.05)


def the_releases_codes_are_not_lost_in_a_broadcast(path):
    """Only the first rank gets keys that the optimizer does not save. The others must say so."""
    run, first = torch_states.Run("AdamW8bit"), dist.get_rank() == 0
    saved = torch.load(SAMPLES / "torch_states" / "AdamW8bit.pt", weights_only=True)
    names, opt = list(saved["model"]), saved["opt"]
    opt["state"] = {names[at]: entry for at, entry in opt["state"].items()}
    opt["param_groups"][0]["params"] = names
    with nullcontext() if first else pytest.raises(ValueError, match="do not match"):
        _set(run, "broadcast", saved if first else {"model": {}, "opt": {}})


def a_mix_of_rules_resumes_with_its_average(path):
    def mixed(seed, mesh):
        model = network("fsdp", torch.float64, seed)
        model = model if mesh is None else fully_shard(model, mesh=mesh)
        options = {"ema_decay": 0.5, "max_grad_norm": 1.0}
        return Run(model, dualopt.torch.Muon.for_model(model, 0.01, **options))

    mesh = meshed("fsdp", dist.get_world_size())
    first, second, twin = mixed(0, mesh), mixed(1, mesh), mixed(0, None)
    start = twin.weights()
    dcp.save(_get(first.train(BEFORE), "folder"), checkpoint_id=path)
    _load(second, "folder", path)
    for run in (first, second, twin.train(BEFORE)):
        run.train(AFTER)
    torch.testing.assert_close(second.opt.grad_norm(), twin.opt.grad_norm())
    with second.opt.averaged(), twin.opt.averaged():
        assert_moved_alike(start, second.weights(), twin.weights(), 1e-9)
        assert not torch.equal(second.weights(), first.weights())
    assert_same_bits(second.weights(), first.weights())


def schedule_free_resumes_from_eval_mode(path):
    kind = dualopt.torch.ScheduleFreeAdamW
    first, second = (Run.on_all_ranks("fsdp", "masters", seed=k, kind=kind) for k in (0, 1))
    with first.train(BEFORE).opt.averaged():
        average = first.weights()
    first.opt.eval()
    assert_same_bits(first.weights(), average)
    dcp.save(_get(first, "folder"), checkpoint_id=path)
    for run in (first, _load(second, "folder", path)):
        run.opt.train()
    assert_same_bits(second.train(AFTER).weights(), first.train(AFTER).weights())
