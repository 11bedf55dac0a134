"""The smaller names that Paddle's static scripts use."""

import numpy as np
import pytest

import dualopt as do
from dualopt import nn, optimizer, static


@pytest.mark.parametrize("is_sparse", [False, True])
def test_an_embedding_trains_the_rows_that_were_looked_up(is_sparse):
    with static.program_guard(main := static.Program(), static.Program()):
        ids, ones = static.data("ids", [None], "int64"), nn.initializer.Constant(1.0)
        rows = static.nn.embedding(ids, (4, 2), is_sparse, padding_idx=0, param_attr=ones)
        optimizer.SGD(0.25).minimize(rows.sum())
        with pytest.raises(ValueError, match=r"size must be \[rows, width\]"):
            static.nn.embedding(ids, [4])
    (found,) = static.Executor().run(static.CompiledProgram(main), {"ids": [3, 0, 3, 1]}, [rows])
    np.testing.assert_array_equal(found[:, 0], [1, 0, 1, 1])
    assert main.all_parameters()[0][1:, 0].tolist() == [0.75, 1, 0.5]


def test_each_branch_is_a_block():
    with static.program_guard(main := static.Program()):
        x = static.data("x", [])
        assert main.num_blocks == 1
        static.nn.cond(x > 0, x.exp, lambda: do.abs(x))
    assert main.num_blocks == 3
