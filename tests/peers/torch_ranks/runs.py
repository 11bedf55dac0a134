"""A small network in each parallel form and storage format, and its twin in one process."""

from functools import cache

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dualopt.torch

_EIGHT = {"optim_bits": 8, "min_8bit_size": 64}
_MIXED = {"exp_avg": 4, "exp_avg_sq": 8}
FORMATS = {
    "float32": (torch.float32, {}),
    "8bit": (torch.float32, _EIGHT),
    "masters": (torch.float16, {"multi_precision": True}),
    "stochastic": (torch.bfloat16, {"stochastic_rounding": True}),
    "8bit+masters": (torch.bfloat16, {"multi_precision": True, **_EIGHT}),
    "4bit": (torch.bfloat16, {"master_bits": 24, **_EIGHT, "optim_bits": 4}),
    "4+8bit": (torch.bfloat16, {"master_bits": 32, **_EIGHT, "optim_bits": _MIXED}),
    "16bit": (torch.bfloat16, {"master_bits": 32, **_EIGHT, "optim_bits": 16}),
}
SHARDED = ["fsdp", "hsdp", "columns", "columns-aligned", "fsdp+columns"]


@cache
def mesh_of(*shape):
    """Return a mesh of the first ranks. All ranks must ask for it."""
    ranks = torch.arange(torch.Size(shape).numel()).view(shape)
    return DeviceMesh("cpu", ranks, mesh_dim_names=("outer", "inner")[: len(shape)])


def _grid(ranks):
    """With two ranks the outer axis has both, with three the inner one, and with four each two."""
    return mesh_of(*{1: (1, 1), 2: (2, 1), 3: (1, 3), 4: (2, 2)}[ranks])


def meshed(form, ranks):
    return _grid(ranks) if form in ("hsdp", "fsdp+columns") else mesh_of(ranks)


def network(form, dtype, seed=0):
    """Its shards are uneven, and its last layer's are empty on all ranks but one."""
    torch.manual_seed(seed)
    hidden = 1536 if form == "columns-aligned" else 72  # whole blocks on 2 and on 3 ranks, or not
    sizes = [(5, 65), (65, hidden), (hidden, 67), (67, 1)]
    return nn.Sequential(*(x for size in sizes for x in (nn.Linear(*size), nn.Tanh()))).to(dtype)


def spread(model, form, mesh):
    if "columns" in form:
        plan = {"2": ColwiseParallel(), "4": RowwiseParallel()}
        parallelize_module(model, mesh["inner"] if mesh.ndim == 2 else mesh, plan)
    if form == "fsdp+columns":
        return fully_shard(model, mesh=mesh["outer"])
    return fully_shard(model, mesh=mesh) if "sdp" in form else model


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def like(parameter, values):
    """Return whole values, laid out as a parameter is."""
    if not isinstance(parameter, DTensor):
        return torch.empty_like(parameter).copy_(values)
    mesh, placements = parameter.device_mesh, parameter.placements
    return distribute_tensor(values.to(parameter.dtype), mesh, placements, src_data_rank=None)


def stays_wide(parameter):
    """Return whether blocks of 256 would cross the edges of a parameter's shards."""
    cuts = [
        (p.dim, at)
        for at, p in enumerate(getattr(parameter, "placements", ()))
        if hasattr(p, "dim")
    ]
    row = parameter.shape[1:].numel()
    return any(
        row < 64 if axis == 0 else axis > 1 or row % (256 * parameter.device_mesh.size(at)) != 0
        for axis, at in cuts
    )


class Run:
    def __init__(self, model, optimizer):
        self.model, self.opt, self.parameters = model, optimizer, list(model.parameters())

    @classmethod
    def of(cls, form, storage, *, seed=0, mesh=None, kind=dualopt.torch.AdamW, **more):
        """Without a mesh, the run is whole."""
        dtype, options = FORMATS[storage]
        model = network(form, dtype, seed)
        model = model if mesh is None else spread(model, form, mesh)
        return cls(model, kind(model.parameters(), lr=0.01, **options, **more))

    @classmethod
    def on_all_ranks(cls, form, storage, **more):
        return cls.of(form, storage, mesh=meshed(form, dist.get_world_size()), **more)

    def twin(self, kind=None, **options):
        """Return a run in one process from the same weights, whose state is wide where ours is."""
        model = nn.ParameterList(whole(p).clone() for p in self.parameters)
        pairs = zip(self.parameters, model, strict=True)
        # Sixteen bits need no blocks, and Adadelta never has fewer.
        is_16 = options.get("optim_bits") == 16 or isinstance(self.opt, dualopt.torch.Adadelta)
        wide = {} if is_16 else {"optim_bits": 32}
        groups = [{"params": [q]} | (wide if stays_wide(p) else {}) for p, q in pairs]
        return Run(model, (kind or type(self.opt))(groups, **{"lr": 0.01} | options))

    def train(self, steps):
        """Step by gradients that depend only on the step, and whose rows differ in scale."""
        for step in steps:
            draws = torch.Generator().manual_seed(step)
            for p in self.parameters:
                scales = torch.randn((*p.shape[:1], *[1] * (p.dim() - 1)), generator=draws).exp()
                p.grad = like(p, torch.randn(p.shape, generator=draws) * scales)
            self.opt.step()
            self.opt.zero_grad()
        return self

    def train_beside(self, twin, data=0):
        """Train by real backward passes, and give the twin the same gradients."""
        draws = torch.Generator().manual_seed(data)
        for _ in range(3):
            inputs = torch.randn(4, 5, generator=draws).to(self.parameters[0].dtype)
            (self.model(inputs) - 1).square().sum().backward()
            for p, q in zip(self.parameters, twin.parameters, strict=True):
                q.grad = whole(p.grad).clone()
            for run in (self, twin):
                run.opt.step()
                run.opt.zero_grad()

    def weights(self):
        return torch.cat([whole(p).double().flatten() for p in self.parameters])

    def masters(self):
        return torch.cat([whole(x).double().flatten() for x in self.opt.master_weights().values()])


def assert_same_bits(found, wanted):
    assert torch.equal(found, wanted), f"{(found != wanted).double().mean():.2%} of values differ"


def assert_resumes(run, second, **options):
    """A run goes on from its own shards, and a second from the whole state, as one process does."""
    twin = run.twin(**options).train(range(4))
    saved = run.train(range(2)).opt.state_dict()
    gathered = {at: {k: whole(v) for k, v in own.items()} for at, own in saved["state"].items()}
    second.model.load_state_dict(run.model.state_dict())
    second.opt.load_state_dict(saved | {"state": gathered})
    run.opt.load_state_dict(saved)
    for resumed in (run, second):
        assert_same_bits(resumed.train(range(2, 4)).weights(), twin.weights())


def assert_moved_alike(start, found, wanted, tolerance):
    error = float((found - wanted).norm() / (wanted - start).norm())
    assert error < tolerance, error


def assert_same_on_all_ranks(values):
    gathered = [torch.empty_like(values) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, values)
    assert_same_bits(torch.stack(gathered), gathered[0].expand(len(gathered), -1))
