"""Sharing host memory with NumPy through DLPack."""

import ml_dtypes
import numpy as np
import pytest

import dualopt as do

pytestmark = pytest.mark.host_only


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "int64", "uint8"])
def test_memory_is_shared_both_ways_with_its_strides(dtype):
    array = np.zeros((2, 3), dtype)
    tensor = do.from_dlpack(array.T)
    tensor[2, 0] = 5
    np.from_dlpack(tensor[1:])[0, 1] = 7
    assert array.tolist() == [[0, 0, 5], [0, 7, 0]]
    assert tensor.dtype == dtype and tensor.place == do.CPUPlace()


def test_bfloat16_is_refused_both_ways_with_the_way_out():
    with pytest.raises(BufferError, match="bfloat16.*float32"):
        np.from_dlpack(do.to_tensor([1.0], "bfloat16", do.CPUPlace()))
    with pytest.raises(BufferError, match="bfloat16.*float32"):
        do.from_dlpack(np.ones(2, ml_dtypes.bfloat16))


def test_read_only_memory_is_never_written():
    array = np.zeros(2)
    array.flags.writeable = False
    tensor = do.from_dlpack(array)
    for write in (tensor.set_value, tensor.add_):
        with pytest.raises(ValueError, match="read-only"):
            write([1.0, 1.0])
    assert not array.any()


def test_other_objects_and_dtypes_are_refused():
    with pytest.raises(TypeError, match="needs an object with __dlpack__, got list"):
        do.from_dlpack([1.0])
    with pytest.raises(TypeError, match="complex64"):
        do.from_dlpack(np.ones(2, np.complex64))
