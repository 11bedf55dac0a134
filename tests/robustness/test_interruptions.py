"""Ctrl-C leaves a step done or not done, and a kill leaves a checkpoint whole."""

import dis
import gc
import itertools
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import dualopt
from dualopt import jit, nn, optimizer
from tests.dualopt.parallel import setups


def interrupted(action, moment):
    """Send SIGINT at the given one of the calls and returns at which Python looks for signals."""
    moments = itertools.count()

    def watch(frame, event, argument):
        # Closing a generator is reported as a call too, but Python looks for no signal there.
        enters = event == "call" and frame.f_code.co_code[frame.f_lasti] == dis.opmap["RESUME"]
        if (enters or event == "c_return") and next(moments) == moment:
            signal.raise_signal(signal.SIGINT)

    gc.disable()  # an interrupt inside Hypothesis's callback for collections would be swallowed
    try:
        sys.setprofile(watch)
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    return False


def counting(size, strided=False, **options):
    """Return an optimizer each of whose elements, of parameters and state, counts its steps."""
    arrays = [np.zeros((size, 2), dtype) for dtype in ("float32", "float64")]
    parameters = [dualopt.Parameter(dualopt.from_dlpack(a.T if strided else a)) for a in arrays]
    for parameter in parameters:
        parameter.grad = dualopt.ones(parameter.shape, parameter.dtype)
    return Counting(1.0, parameters, **options), parameters


class Counting(optimizer.Optimizer):
    accumulators = {"count": optimizer.Accumulator()}

    def rule(self, p, g, state, hyper):
        return p + (g == g), {"count": state.count + 1}


def steps_done(opt, parameters):
    state = [t for own in opt.state_dict()["state"].values() for t in own.values()]
    (count,) = {n for tensor in (*parameters, *state) for n in np.unique(tensor.numpy()).tolist()}
    return count


def assert_whole_at_each_moment(step, count):
    outcomes = set()
    for moment in itertools.count():
        before = count()
        if not interrupted(step, moment):
            break
        outcomes.add(count() - before)
    assert outcomes == {0, 1}
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("strided", [False, True])
def test_an_interrupt_at_any_moment_of_a_step(strided, captured):
    opt, parameters = counting(300, strided, grad_clip=nn.ClipGradByGlobalNorm(1.0))
    step = jit.to_static(opt.step) if captured else opt.step
    step()
    assert_whole_at_each_moment(step, lambda: steps_done(opt, parameters))


@pytest.mark.parametrize("on_store", [False, True])
def test_an_interrupt_at_any_moment_of_the_replicas_update(on_store):
    module = setups.bound(nn.Linear(23, 5, nn.initializer.Constant(0)))
    module.init_optimizer("local", Counting(1.0), update_on_kvstore=on_store)
    (batch,) = setups.batches([4])
    setups.train(module, [batch])

    def count():
        module.forward_backward(batch)
        tensors = [t for replica in module._group.weights.replicas for t in replica.values()]
        return steps_done(module.optimizer, tensors)

    assert_whole_at_each_moment(module.update, count)


def test_an_interrupt_while_several_threads_are_at_work():
    dualopt.set_num_threads(2)
    opt, parameters = counting(300_000)
    opt.step()
    earlier = signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        for delay in np.random.default_rng(0).uniform(1e-4, 3e-3, 30):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    opt.step()
            count = steps_done(opt, parameters)
            time.sleep(0.002)
            assert steps_done(opt, parameters) == count
    finally:
        signal.signal(signal.SIGALRM, earlier)


KILLING = """
import itertools, os, random, signal, sys, time
import numpy as np
import dualopt

def save(number):
    dualopt.save({"number": number, "values": [np.full(200_000, number)] * 3}, sys.argv[1])

began, numbers, delays = time.perf_counter(), set(), random.Random(0)
save(0)
seconds = time.perf_counter() - began
for kill in range(1, 101):
    ready, tell = os.pipe()
    if not (child := os.fork()):
        os.write(tell, b".")
        for number in itertools.count(1000 * kill):
            save(number)
    os.read(ready, 1)
    time.sleep(delays.uniform(0, 3 * seconds))
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    saved = dualopt.load(sys.argv[1])
    assert all((values == saved["number"]).all() for values in saved["values"])
    numbers.add(saved["number"])
print(len(numbers))
"""


def test_a_kill_at_a_hundred_random_moments_of_saving_leaves_a_file_that_loads(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", KILLING, tmp_path / "run"], text=True)
    unfinished = list(tmp_path.glob(".run.*.tmp"))
    for path in unfinished:
        path.unlink()
    assert int(printed) > 1 and len(unfinished) > 10  # some saves ended, and many were cut short
