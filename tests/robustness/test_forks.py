"""A child that is forked while another thread is inside dualopt can go on training."""

import subprocess
import sys

FORKING = """
import os, signal, threading, dualopt
from dualopt import jit, optimizer
from dualopt.kernels.cpu import compiler

w = dualopt.Parameter([1.0])
opt = optimizer.SGD(0.1, [w])

def train(opt):
    opt.minimize((w * dualopt.rand([1])).sum())
    opt.clear_grad()

captured = jit.to_static(lambda: train(opt))
captured()

def child_trains():
    if not (child := os.fork()):
        signal.alarm(30)
        train(opt), captured(), jit.to_static(train)(optimizer.Lion(0.1, parameters=[w]))
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0

inside, go_on = threading.Event(), threading.Event()

def pause():
    inside.set()
    go_on.wait()
"""

HOLDING_EVERY_LOCK = """
import gc, sys
from dualopt.kernels.cpu.target import in_llvm

def locks_of_ours():
    kinds = type(threading.Lock()), type(threading.RLock())
    ours = [x for x in gc.get_objects() if str(type(x).__module__).startswith("dualopt.")]
    modules = [m for name, m in sys.modules.items() if name.startswith("dualopt.")]
    members = [v for x in ours + modules for v in getattr(x, "__dict__", {}).values()]
    return {v for v in members if isinstance(v, kinds)} - {in_llvm}

held = locks_of_ours()
assert len(held) > 10
thread = threading.Thread(target=lambda: ([lock.acquire() for lock in held], pause()), daemon=True)
thread.start(), inside.wait()
assert child_trains()
"""

COMPILING = """
optimized = compiler.optimized

def slowly(*arguments):
    pause()
    return optimized(*arguments)

compiler.optimized = slowly
os.register_at_fork(before=go_on.set)  # it runs before ours, which must then wait
os.environ["DUALOPT_CACHE_DIR"] = os.devnull
thread = threading.Thread(target=dualopt.randn, args=[[3]])
thread.start(), inside.wait()
assert child_trains()
"""


def run(script):
    subprocess.run([sys.executable, "-W", "ignore", "-c", FORKING + script], check=True, timeout=90)


def test_a_child_forked_while_another_thread_holds_every_lock():
    run(HOLDING_EVERY_LOCK)


def test_a_child_forked_while_another_thread_compiles():
    run(COMPILING)
