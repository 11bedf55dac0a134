"""The GPU benchmark's arithmetic, on made-up times."""

from benchmarks import gpu_formats, on_gpu
from benchmarks.workloads import Workload


def test_a_row_gives_bandwidths_and_ratios():
    cells = on_gpu.row(Workload("many", device="gpu"), {"dualopt": 1, "copy": 0.5, "torch": 4})
    assert cells[1:] == ["1", "28.67", "57.34", "50%", "4", "7.168", "4.00×"]


def test_without_torch_its_columns_say_so():
    cells = on_gpu.row(Workload("gpt2", device="gpu"), {"dualopt": 1, "copy": 0.91})
    assert len(cells) == len(on_gpu.HEADER.split("|"))
    assert cells[-4:] == ["91%", "absent", "absent", "absent"]


def test_a_formats_rows_set_each_installed_peer_beside_ours():
    ours, peer = "dualopt.torch.AdamW", "bitsandbytes.optim.AdamW8bit"
    rows = gpu_formats.rows("8 bits, no masters", {ours: 2, peer: 7}, {ours: 2.0625, peer: 2.03})
    expected = [("2", "2.06", "1.00×"), ("7", "2.03", "3.50×"), ("absent", "", "")]
    assert [row[2:] for row in rows] == expected
