"""Training runs that ranks do with their own rows, and one process does with as many replicas.

`python -m tests.ranks.training FOLDER REPLICAS [emulated]` saves what each run leaves on this rank.
"""

import copy
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np

import dualopt
from dualopt import amp, jit, kvstore, nn, optimizer, static
from dualopt.distributed import distributed_optimizer, get_rank, get_world_size
from dualopt.io import DataBatch
from dualopt.module import Module
from dualopt.optimizer.state import layout
from dualopt.optimizer.state import store as state_store
from dualopt.parallel import world
from tests.dualopt.parallel.setups import (
    OPTIMIZERS,
    batches,
    bound,
    contexts,
    everything,
    network,
    train,
)
from tests.shaped import Everything, matrices_worked_on

SIZES = [12, 7, 2, 1, 12, 9]  # uneven, and twice with fewer rows than three replicas
RANK, RANKS = get_rank(), get_world_size()


def own(batch):
    """This rank's rows: those that a module gives to the replica of the same number."""
    rows = len(batch.label[0])
    span = slice(*(int(rows * k / RANKS + 0.5) for k in (RANK, RANK + 1)))
    return DataBatch([batch.data[0][span]], [batch.label[0][span]])


def _shaped(parameters):
    """The last bias is cut into blocks, under the same clip as the tensors that lie whole."""
    *first, last = parameters
    groups = [{"params": first}, {"params": [last], "rule": optimizer.Lamb}]
    options = {"optim_bits": 8, "min_8bit_size": 300, "percentile_clipping": 50}
    return Everything(0.1, groups, 0.1, nn.ClipGradByGlobalNorm(0.1), accumulate_steps=2, **options)


def started(name, replicas, sharded, *, noisy=True, **options):
    dtype, make = (OPTIMIZERS | {"shaped": ("float32", _shaped)})[name]
    module = bound(net := network(dtype, noisy=noisy, seed=RANK), replicas)
    opt = make(net.parameters())
    if RANKS > 1 and dualopt.get_device() != "cpu":  # the replicas keep theirs on the device
        opt._groups.set_default("offload", True)
    module.init_optimizer("dist_sync", opt, update_on_kvstore=sharded, **options)
    dualopt.seed(1)
    return module, list(map(own, batches(SIZES, dtype)))


def with_module(name, replicas, sharded):
    return train(*started(name, replicas, sharded))


def with_overflow(name, replicas, sharded):
    module, given = started(
        name, replicas, sharded, noisy=False, scaler=(scaler := amp.GradScaler())
    )
    if RANK == RANKS - 1:
        given[1].data[0][-1] = np.nan
    return train(module, given), scaler.get_scale()


def saving(name, folder, replicas, sharded):
    module, given = started(name, replicas, sharded)
    train(module, given[:3])
    module.save_checkpoint(folder / f"{name} {sharded}", 1, True)


def resuming(name, source, replicas, sharded):
    module, given = started(name, replicas, sharded)
    module.load_params(f"{source}-0001.params")
    module.load_optimizer_states(f"{source}-0001.states")
    return train(module, given[3:])


def fitting(replicas, sharded):
    """The last rank's batches end early."""
    module = Module(network(noisy=True), nn.CrossEntropyLoss(), context=contexts(replicas))
    given = batches([12, 12, 1])
    if RANKS > 1:
        given = [mine for mine in map(own, given) if len(mine.label[0])]
    module.fit(given, kvstore="dist_sync", optimizer="adam", num_epoch=2, update_on_kvstore=sharded)
    return everything(module.network, module.optimizer)


def with_own_loop(how, replicas, sharded):
    """Rank 0's weights must reach the others, also after a startup program."""
    main, startup, rows = static.Program(), static.Program(), dualopt.ones([])
    with static.program_guard(main, startup):
        dualopt.seed(RANK)
        net = nn.Sequential(nn.Linear(23, 70), nn.BatchNorm1D(70), nn.Linear(70, 5))
    parameters = None if how == "program" else net.parameters()
    opt = optimizer.AdamW(0.01, parameters=parameters, grad_clip=nn.ClipGradByGlobalNorm(0.1))
    given = list(map(own, batches([12, 7, 10])))
    if RANKS == 1:
        (module := bound(net, replicas)).init_optimizer(None, opt)
        return train(module, given)["weights"]
    distributed_optimizer(opt, sharded, buffers=net.buffers(), rows=rows)

    def step(x, y):
        nn.functional.cross_entropy(net(x), y).backward()
        opt.step()
        opt.clear_grad()

    if how == "program":
        with static.program_guard(main, startup):
            x, y = static.data("x", [None, 23]), static.data("y", [None], "int64")
            opt.minimize(nn.functional.cross_entropy(net(x), y))
        (executor := static.Executor()).run(startup)
    run = {
        "eager": lambda *arrays: step(*map(dualopt.to_tensor, arrays)),
        "to_static": jit.to_static(step),
        "program": lambda x, y: executor.run(main, {"x": x, "y": y}),
    }[how]
    for batch in given:
        rows.set_value(len(batch.label[0]))
        run(*batch.data, *batch.label)
    return everything(net, opt)["weights"]


def with_missing_gradients(replicas, sharded):
    """Only rank 0 has a gradient for `some`, and none has one for `unused`."""
    some, unused = dualopt.Parameter(dualopt.ones([700])), dualopt.Parameter([1.0])
    opt = optimizer.Adam(0.1, parameters=[some, unused], weight_decay=0.5)
    if RANKS > 1:
        distributed_optimizer(opt, sharded)
    for _ in range(2):
        if RANK == 0:
            some.grad = dualopt.arange(700, dtype="float32") * (1 / replicas)
        opt.step()
    return [some, unused, opt.state_dict()]


FORMATS = [
    {"optim_bits": 4, "master_bits": 24},
    {"optim_bits": {"moment1": 4, "moment2": 8}, "master_bits": 32},
    {"optim_bits": 16, "stochastic_rounding": True},
]


def with_small_formats():
    """Return a checkpoint, and the ends of the run that saved it and of one that loaded it.

    The checkpoint is one process's on any number of ranks, so each number loads any other's.
    """

    def begun():
        dualopt.seed(0)
        ones = partial(dualopt.ones, dtype="bfloat16")
        lists = [[dualopt.Parameter(ones([size])) for size in (1, 257, 1025)] for _ in FORMATS]
        groups = [{"params": own} | kept for own, kept in zip(lists, FORMATS, strict=True)]
        opt = optimizer.AdamW(0.01, parameters=groups, min_8bit_size=0)
        parameters = [p for own in lists for p in own]
        return parameters, distributed_optimizer(opt, True) if RANKS > 1 else opt

    def trained(parameters, opt, steps):
        for step in steps:
            for p in parameters:  # on each rank the same, and so coarse that the mean is exact
                drawn = np.random.default_rng(step).integers(-8, 8, p.shape)
                p.grad = dualopt.to_tensor(drawn * 3.0 * 2**step, "bfloat16")
            opt.step()
        return [opt.master_weights(), opt.state_dict()]

    first, second = begun(), begun()
    weights, saved = checkpoint = copy.deepcopy(trained(*first, range(2)))
    second[1].set_master_weights({k: x for k, x in weights.items() if int(k) < 6})
    for p, q in zip(first[0][6:], second[0][6:], strict=True):  # these have no masters
        q.set_value(p)
    second[1].set_state_dict(saved)
    return checkpoint, trained(*first, range(2, 4)), trained(*second, range(2, 4))


def with_the_store(replicas, sharded):
    store, outs = kvstore.create("dist_sync"), []
    if sharded:
        store.set_optimizer(optimizer.Lamb(0.1, multi_precision=True))
    for dtype in ("float16", "bfloat16", "float64", *(() if sharded else ("int8", "int64"))):
        store.broadcast(
            dtype, dualopt.full([1000], 1 + RANK, dtype), out := dualopt.zeros([1000], dtype)
        )
        numbers = range(RANK * replicas, (RANK + 1) * replicas)
        terms = [(np.random.default_rng(k).random(1000) * 30).astype(out.dtype) for k in numbers]
        store.pushpull(dtype, terms, out)
        outs.append(out)
    return outs


def with_owners(replicas):
    """A store's optimizer gets a second group late, and some steps leave out some keys."""
    store, shapes = kvstore.create("dist_sync"), [(3, 5)] * 6 + [(30,), (23, 70), (70, 5)]
    named = [(str(k), dualopt.Parameter(dualopt.ones(shape))) for k, shape in enumerate(shapes)]
    store.init([key for key, _ in named], [p for _, p in named])
    store.set_optimizer(opt := Everything(0.1, named[:7]))
    with matrices_worked_on() as worked:
        for step, chosen in enumerate([named[:7], named[7:8], named, named[2:]]):
            if step == 1:
                opt.add_param_group({"params": named[7:]})
                opt.set_state_dict(opt.state_dict())
            numbers = range(RANK * replicas, (RANK + 1) * replicas)
            draws = [np.random.default_rng([step, k]) for k in numbers]
            terms = [[rng.random(p.shape, "float32") for rng in draws] for _, p in chosen]
            store.pushpull([key for key, _ in chosen], terms, [p for _, p in chosen])
    states = (opt._custody.engine.store.of(p) for _, p in named[:6])
    work = worked.count((3, 5)), sum("left" in state for state in states)
    return [[p for _, p in named], opt.state_dict(), opt.reported()], work


def state_bytes(sharded):
    net = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 7)).to(dtype="bfloat16")
    opt = optimizer.AdamW(parameters=net.parameters(), multi_precision=True)
    distributed_optimizer(opt, sharded).minimize(net(dualopt.ones([1, 300], "bfloat16")).sum())
    return sum(
        t._data.nbytes for p in net.parameters() for t in opt._custody.engine.store.of(p).values()
    )


RUNS = {
    **{name: partial(with_module, name) for name in OPTIMIZERS},
    **{how: partial(with_own_loop, how) for how in ("eager", "to_static", "program")},
    "overflow": partial(with_overflow, "masters"),
    "fit": fitting,
    "missing gradients": with_missing_gradients,
    "store": with_the_store,
}


def main(folder, replicas, emulated=None):
    folder, replicas, results = Path(folder), int(replicas), {}
    world.BUCKET_BYTES = 4096  # so that tensors cross from one bucket into the next
    if emulated:
        from tests.cuda.emulator import library, machine

        layout.LEAST_OFFLOADED = state_store.LEAST_OFFLOADED = 512  # for small shards too
    with library.emulated() if emulated else nullcontext():
        dualopt.set_device("gpu:1" if emulated else "cpu")
        for sharded in (True, False):
            for name in ("adamw with a clip", "8-bit") if emulated else RUNS:
                results[f"{name} {sharded}"] = RUNS[name](replicas, sharded)
            if not emulated:
                results[f"bytes {sharded}"] = state_bytes(sharded)
                for name in ("8-bit", "shaped") if sharded else ("8-bit",):
                    saving(name, folder, replicas, sharded)
                    source = folder.parent / "2 ranks" / f"{name} True"
                    if source.parent.is_dir():
                        resumed = resuming(name, source, replicas, sharded)
                        results[f"resumed {name} {sharded}"] = resumed
        if emulated:
            assert machine.counts["offloaded"] or RANKS == 1
        else:
            results["owners"], results["work"] = with_owners(replicas)
            results["small formats"] = with_small_formats()
            results["shaped overflow"] = with_overflow("shaped", replicas, True)
        dualopt.save(results, folder / f"rank {RANK}")


if __name__ == "__main__":
    main(*sys.argv[1:])
