"""Which way a convolution takes on a GPU."""

import pytest

import dualopt as do
from dualopt import amp, jit
from dualopt.kernels.cuda.paths import plain_path
from dualopt.nn import functional as F
from tests.dualopt.nn.test_images import with_gradients

PASSES = ("conv2d", "conv2d_input_grad", "conv2d_weight_grad")


@pytest.fixture(autouse=True)
def _on_the_gpu(emulated_cupy):
    do.set_device("gpu:1")


@pytest.mark.parametrize(("plain", "path"), [(False, "cuDNN"), (True, "cuBLASLt")])
def test_all_three_passes_go_to_cudnn_unless_the_plain_path_is_on(plain, path):
    step = jit.to_static(lambda g, *inputs: with_gradients(F.conv2d, g, *inputs))
    with plain_path(plain):
        paths = step.profile(*(do.ones([2, 2, side, side]) for side in (2, 4, 3))).paths
    assert [paths[name] for name in PASSES] == [(path,)] * 3


def test_float32_is_exact_until_tf32_is_switched_on():
    x, weight = do.to_tensor([[[[1 + 2.0**-20]]]]), do.to_tensor([[[[1.0]]]])
    assert F.conv2d(x, weight).item() == 1 + 2.0**-20
    amp.set_tf32(True)
    try:
        assert F.conv2d(x, weight).item() == 1
    finally:
        amp.set_tf32(False)
