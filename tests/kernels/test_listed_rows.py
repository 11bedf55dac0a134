"""Kernels over the listed rows of a table."""

import numpy as np
import pytest

from dualopt.kernels import listed_rows
from dualopt.kernels.dtypes import UINT32
from dualopt.kernels.ir.access import WHOLE_SIZE
from dualopt.kernels.ir.nodes import ROW_SIZE
from dualopt.kernels.launch import Launch
from tests.kernels.harness import REFERENCE


@pytest.mark.parametrize("width", [3, 16, 300])
def test_spare_places_and_those_beyond_the_count_are_left_out(device, width):
    ids, values = np.array([3, 4, 0, 1]), np.arange(1, 4 * width + 1, dtype=UINT32).reshape(4, -1)
    expected = np.zeros((5, width), UINT32)  # the table has 4 rows, and one more guards its end
    expected[[3, 0]] = values[[0, 2]]
    for own in (device, REFERENCE):
        arrays = [own.upload(x) for x in (ids, values, np.zeros_like(expected))]
        names = listed_rows.IDS.name, listed_rows.VALUES, listed_rows.TABLE
        columns = dict(zip(names, own.starts(arrays), strict=True))
        columns |= {listed_rows.COUNT.name: 3, ROW_SIZE.name: width, WHOLE_SIZE.name: 4 * width}
        kernel = listed_rows.spreading(UINT32, undo=False)
        with own.active():
            own.runner([Launch(kernel, np.array([64 * width]), columns)]).run([])
        np.testing.assert_array_equal(own.download(arrays[-1]), expected)
