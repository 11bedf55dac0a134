"""Formulas that read an operand at positions which they compute."""

import numpy as np
import pytest

from dualopt.kernels.dtypes import BFLOAT16
from dualopt.kernels.ir.access import index
from dualopt.kernels.pointwise import bind_pointwise
from dualopt.kernels.tables import Whole


def shifted(table, row, shift):
    return table[row, index() + shift] + table[row, table.shape[1] - 1]


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_a_table_of_any_strides_is_read_at_clamped_positions(device, dtype):
    values = np.arange(120).reshape(40, 3).astype(dtype)
    rows = np.array([[2], [-(2**62)], [1], [2**62]])
    with device.active():
        table, out = Whole(device.upload(values)[::-1].T), device.empty((4, 45), values.dtype)
        bind_pointwise(device, shifted, out, table, device.upload(rows), -2, along=1)()
    picked = values[::-1].T[[2, 0, 1, 2]]
    expected = picked[:, np.clip(np.arange(45) - 2, 0, 39)] + picked[:, -1:]
    np.testing.assert_array_equal(device.download(out), expected)


def test_an_empty_table_is_refused(device):
    out = device.zeros((1, 1), BFLOAT16)
    with pytest.raises(ValueError, match="no element to read"):
        bind_pointwise(device, shifted, out, Whole(out[:0]), 0, 0, along=1)
