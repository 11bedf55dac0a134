"""The installation check: train small models in both modes, and compare the bits."""

import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import dualopt
from dualopt import nn, optimizer, static
from dualopt.check_paths import paths_work
from dualopt.kernels.cpu.target import host
from dualopt.kernels.cuda.device import CudaDevice, gpu
from dualopt.kernels.cuda.library import GpuUnavailableError, count_gpus
from dualopt.kernels.device import Device, HostArray
from dualopt.testing import flattened

_STEPS = 30


class Outcome(NamedTuple):
    """What a training run leaves behind."""

    losses: list[float]
    arrays: dict[str, HostArray]


def _problem() -> tuple[HostArray, HostArray, nn.Layer, optimizer.Optimizer]:
    features = np.random.default_rng(0).standard_normal((64, 16), np.float32)
    dualopt.seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    clip = nn.ClipGradByGlobalNorm(0.5)
    opt = optimizer.AdamW(learning_rate=0.01, parameters=model.parameters(), grad_clip=clip)
    return features, features[:, :4].argmax(axis=1), model, opt


def _outcome(losses: list[float], model: nn.Layer, opt: optimizer.Optimizer) -> Outcome:
    states: dict[str, Any] = {"model": model.state_dict(), "optimizer": opt.state_dict()}
    return Outcome(losses, flattened(states))


def train_eagerly() -> Outcome:
    """Train with `backward` and `step`."""
    features, labels, model, opt = _problem()
    x, y = dualopt.to_tensor(features), dualopt.to_tensor(labels)
    losses = []
    for _ in range(_STEPS):
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        opt.step()
        opt.clear_grad()
        losses.append(float(loss))
    return _outcome(losses, model, opt)


def train_statically() -> Outcome:
    """Train by running a recorded program."""
    features, labels, model, opt = _problem()
    program = static.Program()
    with static.program_guard(program):
        x, y = static.data("x", [None, 16], "float32"), static.data("y", [None], "int64")
        loss = nn.functional.cross_entropy(model(x), y)
        opt.minimize(loss)
    executor, feed = static.Executor(), {"x": features, "y": labels}
    losses = [float(executor.run(program, feed=feed, fetch_list=[loss])[0]) for _ in range(_STEPS)]
    return _outcome(losses, model, opt)


def _describe_installation() -> None:
    target = host()
    libraries = ", ".join(f"{name} {version(name)}" for name in ("numpy", "llvmlite", "ml_dtypes"))
    print(f"dualopt {dualopt.__version__} in {Path(dualopt.__file__).parent}")
    print(f"Python {platform.python_version()}, {libraries}")
    print(f"devices: cpu ({target.cpu}, {target.triple}), threads: {dualopt.get_num_threads()}")
    print(f"vector width: {target.lanes} float32 lanes")


def _gpus() -> list[Device]:
    try:
        return [gpu(index) for index in range(count_gpus())]
    except GpuUnavailableError as reason:
        print(f"no GPU: {reason}")
        return []


def check() -> bool:
    """Print a report, and return whether both modes learned, to the same bits, on each device."""
    _describe_installation()
    gpus = _gpus()
    for device in gpus:
        print(f"{device.place.name}: {device.describe()}")
    before, verdicts = dualopt.get_device(), []
    try:
        for name in ("cpu", *(device.place.name for device in gpus)):
            print(f"training on {name}")
            dualopt.set_device(name)
            verdicts.append(_modes_agree())
        verdicts += [paths_work(device) for device in gpus if isinstance(device, CudaDevice)]
    finally:
        dualopt.set_device(before)
    return all(verdicts)


def _modes_agree() -> bool:
    eager, recorded = train_eagerly(), train_statically()
    for mode, (losses, _) in (("eager", eager), ("static", recorded)):
        print(f"{mode}: loss {losses[0]:.4f} -> {losses[-1]:.4f} in {_STEPS} steps")
    a, b = ({k: array.tobytes() for k, array in run.arrays.items()} for run in (eager, recorded))
    differing = [name for name in a | b if a.get(name) != b.get(name)]
    if differing:
        print(f"FAILED: the modes differ in {', '.join(differing)}")
    elif not eager.losses[-1] < eager.losses[0] / 2:
        print("FAILED: the model did not learn")
    elif eager.losses != recorded.losses:
        print("FAILED: the modes differ in their losses")
    else:
        print(f"OK: both modes left identical bits in {len(a)} arrays of parameters and state")
        return True
    return False
