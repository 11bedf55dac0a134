"""Tensors and parameters as Python objects: dtypes, promotion, copies and conversions."""

import copy
import operator

import numpy as np
import pytest

import dualopt as do
from tests.bits import assert_same_bits


@pytest.mark.parametrize(
    ("data", "dtype"),
    [(1.5, "float32"), ([1], "int64"), (True, "bool"), (np.zeros(2), "float64"), ([], "float32")],
)
def test_arrays_keep_their_dtype_and_python_data_gets_the_default(data, dtype):
    assert do.to_tensor(data).dtype == dtype


def test_the_default_dtype_reaches_data_creation_and_division():
    do.set_default_dtype("float64")
    made = [do.to_tensor(0.1), do.zeros([1]), do.rand([1]), do.to_tensor(1) / 2]
    assert {t.dtype.name for t in made} == {do.get_default_dtype()} == {"float64"}
    with pytest.raises(TypeError, match="must be a float type, got int32"):
        do.set_default_dtype("int32")


@pytest.mark.parametrize("data", ["text", [None], 1j])
def test_only_real_numbers_make_a_tensor(data):
    with pytest.raises(TypeError, match="holds real numbers"):
        do.to_tensor(data)


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("float32", "float64", "float64"),
        ("float16", "float32", "float32"),
        ("float16", "bfloat16", "float32"),
        ("bfloat16", "int64", "bfloat16"),
        ("float32", "bool", "float32"),
        ("int32", "int64", "int64"),
        ("uint8", "int8", "int16"),
        ("float16", 2.5, "float16"),
        ("bfloat16", 2, "bfloat16"),
        ("float32", np.float64(2), "float32"),
        ("float32", np.ones(2), "float64"),
        ("int32", 2, "int32"),
        ("int32", 2.5, "float32"),
        ("bool", 2, "int64"),
    ],
)
def test_operands_promote_in_either_order(left, right, result):
    x, y = do.ones([2], left), do.ones([2], right) if isinstance(right, str) else right
    assert (x * y).dtype.name == (y * x).dtype.name == result


def test_a_number_beside_half_precision_is_not_rounded_first():
    assert (do.full([], 2.0**-10, "float16") * 2.0**20).item() == 1024


def test_overflow_and_division_by_zero_give_infinities_without_a_warning():
    assert (do.ones([]) / 0).item() == (do.ones([]) * 1e300).item() == np.inf


def test_to_tensor_and_numpy_both_copy():
    array = np.zeros(2)
    tensor = do.to_tensor(array)
    array[0] = 1
    tensor.numpy()[1] = 1
    do.to_tensor(tensor).fill_(1)
    assert tensor.tolist() == [0, 0]


def test_a_tensor_of_one_element_converts_to_python_numbers():
    x = do.to_tensor([2.5], "bfloat16")
    assert (float(x), int(x), bool(x), f"{x:.2f}") == (2.5, 2, True, "2.50")
    assert operator.index(do.to_tensor(3)) == 3
    with pytest.raises(ValueError, match=r"got shape \[2\]"):
        bool(do.ones([2]))
    with pytest.raises(TypeError, match="only an integer tensor"):
        operator.index(x)


def test_a_tensor_describes_itself_and_iterates_over_rows():
    x = do.to_tensor([[1, 2, 3], [4, 5, 6]], "bfloat16")
    assert (x.shape, x.ndim, x.size, len(x)) == ([2, 3], 2, 6, 2)
    assert [row.tolist() for row in x] == [[1, 2, 3], [4, 5, 6]]
    assert repr(x).startswith(f"Tensor(shape=[2, 3], dtype=bfloat16, place={x.place}")
    with pytest.raises(TypeError, match="0-d tensor has no length"):
        list(x[0, 0])


@pytest.mark.parametrize(
    ("write", "error", "message"),
    [
        (lambda x: x.set_value([1]), ValueError, r"shape \(1,\), but the tensor has \(2,\)"),
        (lambda x: x.set_value([0.5, 1.0]), TypeError, "float64, but the tensor has int64"),
        (lambda x: x.add_(0.5), TypeError, "cannot be written into int64"),
        (lambda x: x.add_(do.ones([2, 2], "int64")), ValueError, "does not broadcast"),
    ],
)
def test_a_write_that_does_not_fit_changes_nothing(write, error, message):
    x = do.to_tensor([3, 4])
    with pytest.raises(error, match=message):
        write(x)
    assert x.tolist() == [3, 4]


def test_a_tensor_is_unequal_to_what_holds_no_numbers():
    assert do.ones([]) not in (None, "text", object())


def test_parameter_names_are_unique():
    first, second = do.Parameter([1.0], name="twice"), do.Parameter([1.0], name="twice")
    assert first.name == "twice" != second.name


def test_a_deep_copy_of_a_parameter_has_its_attributes_and_its_own_memory():
    original = do.Parameter([1.0], trainable=False)
    original.optimize_attr["learning_rate"], original.need_clip = 0.5, False
    twin = copy.deepcopy(original)
    original.set_value([2.0])
    assert_same_bits(twin.numpy(), np.float32([1]))
    assert (twin.trainable, twin.need_clip) == (False, False)
    assert twin.optimize_attr == {"learning_rate": 0.5} and twin.name != original.name


def test_a_parameter_refuses_integers_and_negative_rates():
    with pytest.raises(TypeError, match="must hold floats, got int64"):
        do.Parameter([1])
    with pytest.raises(ValueError, match="at least 0, got -1"):
        do.Parameter([1.0]).optimize_attr["learning_rate"] = -1
