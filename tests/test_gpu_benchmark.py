"""The GPU benchmark's arithmetic, on made-up times."""

import pytest

from benchmarks import gpu_formats, on_gpu
from benchmarks.workloads import Workload


def test_a_row_gives_bandwidths_and_ratios():
    cells = on_gpu.row(Workload("many", device="gpu"), {"dualopt": 1, "copy": 0.5, "torch": 4})
    assert cells[1:] == ["1", "28.67", "57.34", "50%", "4", "7.168", "4.00×", "2× torch: met"]


@pytest.mark.parametrize(
    ("size", "copy", "verdict"),
    [("gpt2", 0.91, "met"), ("gpt2", 0.89, "MISSED"), ("many", 1, "not measured")],
)
def test_without_torch_only_the_copys_target_is_judged(size, copy, verdict):
    cells = on_gpu.row(Workload(size, device="gpu"), {"dualopt": 1, "copy": copy})
    assert len(cells) == len(on_gpu.HEADER.split("|"))
    assert cells[-2] == "absent"
    assert cells[-1].endswith(verdict)


def test_a_formats_rows_set_each_installed_peer_beside_ours():
    ours, peer = "dualopt.torch.AdamW", "bitsandbytes.optim.AdamW8bit"
    rows = gpu_formats.rows("8 bits, no masters", {ours: 2, peer: 7}, {ours: 2.0625, peer: 2.03})
    expected = [("2", "2.06", "1.00×"), ("7", "2.03", "3.50×"), ("absent", "", "")]
    assert [row[2:] for row in rows] == expected
