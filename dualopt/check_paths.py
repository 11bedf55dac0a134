"""The check of a GPU's paths: cuBLASLt, cuDNN and the CUDA graph, and then the plain path."""

from typing import NamedTuple

import numpy as np

import dualopt
from dualopt import Tensor, amp, jit, nn, optimizer
from dualopt.graph.profile import Profile
from dualopt.kernels.cuda import cudnn
from dualopt.kernels.cuda.device import CudaDevice
from dualopt.kernels.cuda.paths import SWITCH, is_plain, plain_path
from dualopt.kernels.device import HostArray
from dualopt.nn import functional as F

_STEPS = 5  # the third is captured
_HEADS, _HEAD_SIZE = 2, 64
_MOST_ERROR = 0.05  # of a parameter's change; bfloat16's rounding leaves about a hundredth


class _Network(nn.Layer):
    """A convolution, attention over its pixels, and products."""

    def __init__(self) -> None:
        super().__init__()
        self.convolution = nn.Conv2D(8, 16, 3, padding=1)
        self.projection = nn.Linear(16, 3 * _HEADS * _HEAD_SIZE)
        self.head = nn.Linear(_HEADS * _HEAD_SIZE, 8)

    def forward(self, images: Tensor) -> Tensor:
        pixels = dualopt.transpose(dualopt.flatten(self.convolution(images), 2), [0, 2, 1])
        heads = dualopt.reshape(self.projection(pixels), [0, 0, 3 * _HEADS, _HEAD_SIZE])
        q, k, v = dualopt.split(heads, 3, axis=2)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        logits: Tensor = self.head(dualopt.flatten(attended, 2))
        return logits


class _Run(NamedTuple):
    changes: dict[str, HostArray]
    """What training added to each parameter."""
    profile: Profile | None


def _train(place: str, *, captured: bool = False) -> _Run:
    """Train in float32 on the CPU, and under bfloat16 on a GPU."""
    dualopt.set_device("cpu")
    dualopt.seed(0)
    network, rng = _Network(), np.random.default_rng(0)
    first = {name: p.numpy().astype(np.float64) for name, p in network.named_parameters()}
    network.to(place)
    dualopt.set_device(place)
    opt = optimizer.SGD(0.05, network.parameters())
    arrays = rng.standard_normal((2, 8, 4, 4), np.float32), rng.integers(8, size=(2, 16))
    batch = [dualopt.to_tensor(array) for array in arrays]

    def step(images: Tensor, labels: Tensor) -> None:
        with amp.auto_cast(place != "cpu", dtype="bfloat16"):
            loss = F.cross_entropy(network(images), labels)
        loss.backward()
        opt.step()
        opt.clear_grad()

    static_step = jit.to_static(step)
    for _ in range(_STEPS):
        (static_step if captured else step)(*batch)
    changes = {name: p.numpy() - first[name] for name, p in network.named_parameters()}
    return _Run(changes, static_step.profile(*batch) if captured else None)


def _matches(place: str, expected: _Run) -> bool:
    """Train in both modes, say what ran, and compare with the CPU and with each other."""
    eager, static = _train(place), _train(place, captured=True)
    assert static.profile is not None
    for op, ways in static.profile.paths.items():
        print(f"  {op} ran by {' and '.join(ways)}")
    print(f"  a static step makes {static.profile.replay}")
    errors = {
        name: float(np.linalg.norm(eager.changes[name] - change) / np.linalg.norm(change))
        for name, change in expected.changes.items()
    }
    if wrong := [name for name, error in errors.items() if not error <= _MOST_ERROR]:
        print(f"FAILED: {', '.join(wrong)} did not move as on the CPU")
    elif apart := [k for k, v in eager.changes.items() if not np.array_equal(v, static.changes[k])]:
        print(f"FAILED: the modes differ in {', '.join(apart)}")
    else:
        print(f"OK: both modes left identical bits, within {max(errors.values()):.1%} of the CPU")
        return True
    return False


def paths_work(device: CudaDevice) -> bool:
    """Run each path on a GPU, print which ran, and return whether all were right."""
    before, place, verdicts = dualopt.get_device(), device.place.name, []
    if device.products.unavailable:
        print(f"products go through CuPy, since {device.products.unavailable}")
    if cudnn.load_cudnn() is None:
        print("cuDNN is not installed: dualopt's cudnn13 or cudnn12 extra brings it")
    try:
        expected = _train("cpu")
        for plain in (True,) if is_plain() else (False, True):
            print(f"the plain path ({SWITCH}=1)" if plain else "the default paths", "on", place)
            with plain_path(plain):
                verdicts.append(_matches(place, expected))
    finally:
        dualopt.set_device(before)
    return all(verdicts)
