"""Reading and writing by index, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import dualopt as do
from dualopt import static
from tests.bits import assert_same_bits


@st.composite
def arrays_and_keys(draw):
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
    items = []
    for size in shape:
        choices = [st.slices(size)]
        if size:
            position = st.integers(-size, size - 1)
            lookup = hnp.arrays(np.int64, st.sampled_from([(1,), (2,), (3, 1)]), elements=position)
            mask = position.map(lambda at, size=size: np.arange(size) == at % size)
            choices += [position, lookup, lookup.map(np.ndarray.tolist), mask]
        items.append(draw(st.one_of(choices)))
    start = draw(st.integers(0, len(items)))
    stop = draw(st.integers(start, len(items)))
    items = draw(st.sampled_from([items, items[:stop], [*items[:start], ..., *items[stop:]]]))
    for _ in range(draw(st.integers(0, 2))):
        items.insert(draw(st.integers(0, len(items))), None)
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape), tuple(items)


@settings(max_examples=200)
@given(arrays_and_keys())
def test_indexing_and_its_gradient_match_numpy_in_both_modes(drawn):
    array, key = drawn
    counts = np.zeros_like(array)
    np.add.at(counts.reshape(-1), array[key].astype(int), 1)

    def read(x):
        x.stop_gradient = False
        part = x[key]
        part.sum().backward()
        return [part, x.grad]

    assert_same_bits([t.numpy() for t in read(do.to_tensor(array))], [array[key], counts])
    with static.program_guard(main := static.Program()):
        fetches = read(static.data("x", [None] * array.ndim))
    assert_same_bits(static.Executor().run(main, {"x": array}, fetches), [array[key], counts])


@settings(max_examples=200)
@given(arrays_and_keys(), st.booleans())
def test_writing_by_index_matches_numpy_in_both_modes(drawn, one_number):
    array, key = drawn
    value = -5.0 if one_number else -1 - array[key]  # a repeated index gets one value
    expected = array.copy()
    expected[key] = value
    x = do.to_tensor(array)
    x[key] = value
    assert_same_bits(x.numpy(), expected)
    with static.program_guard(main := static.Program()):
        variable = static.data("x", [None] * array.ndim)
        variable[key] = value
    assert_same_bits(static.Executor().run(main, {"x": array}, [variable]), [expected])


def test_slices_share_memory_and_lookups_do_not():
    x = do.zeros([3, 2])
    view, copy = x[1:].T, x[[1, 2]]
    x[2] = 7
    assert view.tolist() == [[0, 7], [0, 7]]
    assert copy.tolist() == [[0, 0], [0, 0]]


def test_a_mask_of_several_axes_reads_and_writes_what_it_marks():
    x = do.to_tensor([[1, -2], [-3, 4]])
    assert x[x < 0].tolist() == [-2, -3]
    x[x < 0] = 0
    assert x.tolist() == [[1, 0], [0, 4]]


def test_a_write_from_overlapping_memory_reads_the_old_values():
    x = do.arange(5)
    x[1:] = x[:-1]
    assert x.tolist() == [0, 0, 1, 2, 3]


@pytest.mark.parametrize("width", [1, 64])
def test_gradients_of_repeated_indices_add_up_in_the_order_of_the_indices(width):
    table = do.to_tensor(np.zeros((2, width), np.float32), stop_gradient=False)
    seeds = np.float32([1e8, 1, 5, -1e8, 1]).repeat(width).reshape(5, width)
    table[[0, 0, 1, 0, 0]].backward(do.to_tensor(seeds))
    assert table.grad.tolist() == [[1] * width, [5] * width]  # 1e8 swallows only the first 1


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (2, IndexError, "index 2 is out of range for axis 0 of size 2"),
        ([0, -3], IndexError, "index -3 is out of range"),
        ((0, 0, 0), IndexError, "too many indices"),
        ([True, False, True], IndexError, "mask of size 3 does not fit"),
        ([0.5], TypeError, "must hold integers"),
        (1.0, TypeError, "must be an integer"),
        (True, TypeError, "not an index"),
        (np.array(True), TypeError, "not an index"),
    ],
)
def test_a_bad_index_is_refused_and_writes_nothing(key, error, message):
    x = do.zeros([2, 3])
    with pytest.raises(error, match=message):
        x[key].numpy()  # a GPU raises when the host waits
    with pytest.raises(error, match=message):
        x[key] = 1
    assert not x.numpy().any()
