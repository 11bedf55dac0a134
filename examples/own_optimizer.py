"""Add AdaBelief (Zhuang et al., 2020), and time it beside the same rule in torch ops."""

import argparse
import statistics
import time
from importlib import import_module
from importlib.util import find_spec

import numpy as np

import dualopt
from dualopt import nn
from dualopt.optimizer import Accumulator, Number, Optimizer
from dualopt.optimizer.rules import sqrt

RATE, STEPS = 1e-3, 20


class AdaBelief(Optimizer):
    """Adam, but scaled by how far each gradient strays from the running mean."""

    hyperparameters = {
        "beta1": Number(0.9, at_least=0, below=1),
        "beta2": Number(0.999, at_least=0, below=1),
        "epsilon": Number(1e-16, at_least=0),
    }
    accumulators = {"mean": Accumulator(), "variance": Accumulator(nonnegative=True)}

    def rule(self, p, g, state, hyper):
        m = hyper.beta1 * state.mean + (1 - hyper.beta1) * g
        s = hyper.beta2 * state.variance + (1 - hyper.beta2) * (g - m) ** 2 + hyper.epsilon
        c1, c2 = 1 - hyper.beta1**hyper.step, 1 - hyper.beta2**hyper.step
        return p - hyper.lr / c1 * m / (sqrt(s / c2) + hyper.epsilon), {"mean": m, "variance": s}


def torch_steps(torch, parameters, gradients, beta1=0.9, beta2=0.999, epsilon=1e-16):
    """Take one step of the same rule at each `next`, in place and with a kept work buffer."""
    state = [[torch.zeros_like(p) for _ in range(3)] for p in parameters]
    for t in range(1, STEPS + 1):
        c1, root_c2 = 1 - beta1**t, (1 - beta2**t) ** 0.5
        for p, g, (m, s, work) in zip(parameters, gradients, state, strict=True):
            torch.sub(g, m.lerp_(g, 1 - beta1), out=work)
            s.mul_(beta2).addcmul_(work, work, value=1 - beta2).add_(epsilon)
            torch.sqrt(s, out=work).add_(epsilon * root_c2)
            p.addcdiv_(m, work, value=-RATE * root_c2 / c1)
        yield


def median_ms(step):
    """Take `STEPS` steps, and return the median time of one."""
    seconds = []
    for _ in range(STEPS):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds)


def check_modes():
    """Train a small model both ways, with a clip and a decay that the rule knows nothing of."""

    def build():
        model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
        return model, AdaBelief(RATE, model.parameters(), 0.01, nn.ClipGradByGlobalNorm(1.0))

    batches = np.random.default_rng(0).standard_normal((5, 32, 8), np.float32)
    dualopt.testing.assert_modes_agree(build, lambda model, x: (model(x) ** 2).mean(), batches)
    print("eager and static training leave identical bits")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024, help="of each of 16 square matrices")
    width = parser.parse_args().width
    check_modes()

    start, gradients = np.random.default_rng(0).standard_normal((2, 16, width, width), np.float32)
    ours = [dualopt.Parameter(dualopt.to_tensor(values)) for values in start]
    for p, g in zip(ours, gradients, strict=True):
        p.grad = dualopt.to_tensor(g)
    opt = AdaBelief(RATE, ours)
    print(opt.explain())
    our_ms = median_ms(opt.step)
    print(f"dualopt: {our_ms:.3f} ms per step on {start.size:,} values")

    if find_spec("torch") is None:
        print("torch is not installed, so there is no comparison with it")
        return
    torch = import_module("torch")
    torch.set_num_threads(dualopt.get_num_threads())
    theirs = [torch.tensor(values) for values in start]
    steps = torch_steps(torch, theirs, [torch.tensor(g) for g in gradients])
    their_ms = median_ms(lambda: next(steps))
    print(f"torch ops: {their_ms:.3f} ms per step, {their_ms / our_ms:.1f} times as long")
    for p, q in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(p.numpy(), q.numpy(), rtol=0, atol=1e-5)
    print(f"the two agree within 1e-5 after {STEPS} steps")


if __name__ == "__main__":
    main()
