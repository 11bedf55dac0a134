"""The CUDA text, run on the host, gives the LLVM kernels' bits."""

import numpy as np
import pytest

import dualopt
from tests.bits import assert_same_bits
from tests.cuda.emulator.comparisons import compare_norms, compare_steps, compare_views, planted
from tests.cuda.emulator.machine import RefusedError
from tests.dualopt.optimizer.catalog import CASES, every_optimizer
from tests.dualopt.optimizer.runs import every_setup

pytestmark = pytest.mark.usefixtures("emulated_cupy")


@every_setup
@every_optimizer
def test_steps_give_the_bits_of_the_cpu(case, setup):
    compare_steps(case, setup)


@every_setup
@every_optimizer
def test_unaligned_views_give_the_bits_of_the_cpu(case, setup):
    compare_views(case, setup)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (
            "for (int apart = 16; apart >= 32 / RUN; apart /= 2)",
            "for (int apart = 32 / RUN; apart <= 16; apart *= 2)",
        ),
        ("if (offset<RUN>(k) < rest) items", "if (offset<RUN>(k) < rest - 1) items"),
    ],
    ids=["fold-order", "unwritten-tail"],
)
def test_a_planted_bug_changes_bits(right, wrong):
    with planted(right, wrong), pytest.raises(AssertionError, match="is not"):
        compare_norms(CASES[0])


def test_norms_are_folded_in_the_order_of_the_cpu():
    compare_norms(CASES[0])


def test_a_lane_that_leaves_its_warp_is_caught():
    leaving = planted("const i64 start =", "if (lane == 31) return; const i64 start =")
    with leaving, pytest.raises(RefusedError, match="some lanes"):
        compare_steps(CASES[0], "float64-global-l2")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_lookup_has_the_gradient_that_it_has_on_the_cpu(dtype):
    def gradient(place):
        table = dualopt.to_tensor(np.ones((4, 3)), dtype, place, stop_gradient=False)
        weights = dualopt.to_tensor(np.linspace(-3, 7, 15).reshape(5, 3), dtype, place)
        (table[[2, 0, 2, -2, 3]] * weights).sum().backward()
        return table.grad.numpy()

    assert_same_bits(gradient("gpu:1"), gradient("cpu"))
