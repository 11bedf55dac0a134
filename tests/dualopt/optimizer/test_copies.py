"""A copied or pickled optimizer goes on alone, to the bits of the one that it came from."""

import copy
import pickle
import subprocess
import sys

import pytest

import dualopt
from dualopt import amp, kvstore, nn, optimizer, static
from tests.bits import assert_same_bits
from tests.dualopt.optimizer.catalog import CASES, both_modes
from tests.dualopt.optimizer.runs import (
    SETUPS,
    SHAPES,
    Stepper,
    build,
    every_setup,
    everything,
    parameters,
    values,
)

either_copy = pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)
ADAMW = next(case for case in CASES if case.id == "AdamW")


def go_on(params, opt, schedule, scaler, mode, steps):
    step = Stepper(opt, params, scaler)
    for at in steps:
        step(mode, values(SHAPES, params[0].dtype.name, seed=at))
        schedule.step()
    return everything(opt)


@pytest.mark.filterwarnings("ignore:.*without masters")
@either_copy
@every_setup
@both_modes
def test_a_copy_goes_on_alone_to_the_same_bits(clone, setup, mode):
    params = parameters(SHAPES, SETUPS[setup][0])
    scaler = amp.GradScaler(init_loss_scaling=4.0) if "scaled" in setup else None
    run = params, *build(ADAMW, setup, params), scaler
    before = go_on(*run, mode, range(3))
    twin = clone(run)
    later = go_on(*twin, mode, range(3, 6))
    assert_same_bits(everything(run[1]), before)
    assert_same_bits(go_on(*run, mode, range(3, 6)), later)


def test_a_copy_decays_what_the_original_does_though_its_parameters_have_other_names():
    layer = nn.Linear(2, 2)
    opt = optimizer.AdamW(
        0.5,
        parameters=layer.parameters(),
        weight_decay=0.5,
        apply_decay_param_fun={layer.weight.name}.__contains__,
    )
    pairs = [(layer, opt), copy.deepcopy((layer, opt))]
    for model, own in pairs:
        own.minimize(model(dualopt.ones([1, 2])).sum())
    assert_same_bits(*(everything(own) for _, own in pairs))


@either_copy
def test_a_copy_keeps_its_pure_function(clone):
    opt = optimizer.MomentumSGD(0.5, 0.5).init([static.InputSpec([1])])
    _, opt.state = opt.get_function()([[1.0]], [[4.0]], opt.state)
    twin = clone(opt)
    del opt
    params, _ = twin.get_function()([[1.0]], [[4.0]], twin.state)
    assert params[0].item() == 1 - 0.5 * (0.5 * 4 + 4)


def test_an_optimizer_that_serves_a_store_says_why_it_cannot_be_copied():
    store, opt = kvstore.create(), optimizer.SGD(0.1)
    store.init("w", dualopt.ones([1]))
    store.set_optimizer(opt)
    with pytest.raises(TypeError, match="used by a KVStore"):
        copy.deepcopy(opt)


@pytest.mark.host_only
def test_a_pickle_trains_on_in_a_new_process():
    w = dualopt.Parameter([1.0])
    opt = optimizer.Momentum(0.001, parameters=[w])

    def step():
        opt.minimize(w * w)
        opt.clear_grad()

    for _ in range(50):  # far beyond the new process's count of ops and writes
        step()
    script = "import pickle, sys; w, opt = pickle.load(sys.stdin.buffer); opt.minimize(w * w)"
    command = [sys.executable, "-c", f"{script}; print(w.item())"]
    done = subprocess.run(command, input=pickle.dumps((w, opt)), capture_output=True, check=True)
    step()
    assert float(done.stdout) == w.item()


def test_a_shallow_copy_is_refused():
    with pytest.raises(TypeError, match="deepcopy"):
        copy.copy(optimizer.SGD(0.1))


@pytest.mark.parametrize("successor", ["copy", "sharded"])
def test_an_accumulation_that_a_startup_program_ended_stays_ended_in_a_new_engine(successor):
    main, startup, executor = static.Program(), static.Program(), static.Executor()
    with static.program_guard(main, startup):
        layer = nn.Linear(1, 1, weight_attr=nn.initializer.Constant(1.0))
        opt = optimizer.SGD(0.25, layer.parameters(), accumulate_steps=2)
        opt.minimize(layer(dualopt.ones([1, 1])).sum())
    for program in (startup, main, startup):
        executor.run(program)
    if successor == "copy":
        layer, opt = copy.deepcopy((layer, opt))
    else:
        dualopt.distributed.distributed_optimizer(opt, shard=True)
    for expected in (1.0, 0.75):
        opt.minimize(layer(dualopt.ones([1, 1])).sum())
        opt.clear_grad()
        assert layer.weight.item() == expected
