"""The mode, gradient tracking and `auto_cast` belong to one thread, and outlive no `with` body."""

import asyncio
import contextvars
import itertools
import sys
import threading
from contextlib import ExitStack

import numpy as np
import pytest

import dualopt
from dualopt import amp, jit, nn, optimizer, static
from dualopt.eager import autocast, capturing, generator
from dualopt.kernels import settings
from tests.robustness.test_interruptions import interrupted

SCOPES = {
    "no_grad": dualopt.no_grad,
    "auto_cast": amp.auto_cast,
    "program_guard": lambda: static.program_guard(static.Program(), static.Program()),
    "replaying": lambda: generator.replaying({"seed": 1, "draws": 0}),
}
each_scope = pytest.mark.parametrize("make", SCOPES.values(), ids=SCOPES)


def in_force():
    programs = static.default_main_program(), static.default_startup_program()
    hooks = autocast.policy.get(), capturing.watcher.get(), generator.current()
    return dualopt.is_grad_enabled(), dualopt.in_dynamic_mode(), *programs, *hooks


def interrupted_at_bytecode(action, moment):
    """Return the KeyboardInterrupt raised at one bytecode of the scopes' code, or of `action`."""
    moments = itertools.count()

    def trace(frame, event, argument):
        frame.f_trace_opcodes = frame.f_code.co_filename in (settings.__file__, __file__)
        if event == "opcode" and next(moments) == moment:
            raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    try:
        sys.settrace(trace)
        action()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.settrace(earlier)
    return None


@each_scope
@pytest.mark.parametrize("decorating", [False, True])
def test_an_interrupt_at_any_bytecode_of_a_scope_leaves_the_settings_as_before(make, decorating):
    scope = make()

    def body():
        with scope:
            pass

    before, kept = in_force(), []  # a prompt keeps the traceback, and so all its frames
    action = scope(int) if decorating else body
    while (interrupt := interrupted_at_bytecode(action, len(kept))) is not None:
        kept.append(interrupt)
        assert in_force() == before
    assert len(kept) > 50
    with scope:
        inside = in_force()
        kept.clear()
        assert in_force() == inside != before


@pytest.mark.parametrize("captured", [False, True])
def test_an_interrupt_anywhere_in_a_training_step_leaves_the_settings_as_before(captured):
    model, x = nn.Linear(2, 2), dualopt.ones([1, 2])
    opt = optimizer.SGD(0.01, model.parameters())

    def step():
        with amp.auto_cast(dtype="bfloat16"):
            loss = model(x).sum()
        loss.backward()
        opt.step()
        opt.clear_grad()

    step(), jit.to_static(step)()
    before = in_force()
    for moment in itertools.count(0, 41 if captured else 3):
        action = jit.to_static(step) if captured else step
        if not interrupted(action, moment):
            break
        assert in_force() == before
        action()
    assert moment > 300


def test_an_interrupted_backward_changes_all_gradients_or_none():
    weights, outcomes = [dualopt.Parameter([1.0]) for _ in range(3)], set()
    for moment in itertools.count():
        for w in weights:
            w.grad = np.ones(1, "float32")
        if not interrupted(sum(weights).backward, moment):
            break
        outcomes.add(tuple(w.grad.item() for w in weights))
    assert outcomes == {(1, 1, 1), (2, 2, 2)}


@each_scope
def test_a_thread_that_starts_in_a_copied_context_inherits_nothing(make):
    before, seen = in_force(), []
    with make():
        context = contextvars.copy_context()
        thread = threading.Thread(target=context.run, args=[lambda: seen.append(in_force())])
        thread.start()
        thread.join()
        assert in_force() != before
    assert seen == [before]


def test_the_tasks_of_one_thread_keep_their_settings_apart():
    async def task(enabled):
        with dualopt.set_grad_enabled(enabled):
            await asyncio.sleep(0)
            return dualopt.is_grad_enabled()

    async def both():
        return await asyncio.gather(task(False), task(True))

    assert asyncio.run(both()) == [False, True]


@each_scope
def test_a_scope_can_be_entered_again_by_hand_and_by_an_exit_stack(make):
    before, scope = in_force(), make()
    with ExitStack() as stack:
        stack.enter_context(scope)
        inside = in_force()
        scope.__enter__()
        assert hasattr(scope, "__exit__")
        scope.__exit__(None, None, None)
        assert in_force() == inside != before
    assert in_force() == before


def test_threads_inside_one_scope_each_get_their_own_settings_back():
    shared, entered, may_leave = dualopt.no_grad(), threading.Event(), threading.Event()
    afterwards = []

    def work():
        with shared:
            entered.set()
            may_leave.wait()
        afterwards.append(dualopt.is_grad_enabled())

    thread = threading.Thread(target=work)
    thread.start()
    entered.wait()
    with dualopt.no_grad():
        with shared:
            may_leave.set()
            thread.join()
        afterwards.append(dualopt.is_grad_enabled())
    assert afterwards == [True, False]
