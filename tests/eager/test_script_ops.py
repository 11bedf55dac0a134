"""The edges of einsum, norms, scatters and sampling. cases.py has their ordinary calls."""

from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dualopt as do
from dualopt import jit, static
from tests.bits import assert_same_bits


def run_free(function, *arrays):
    """Run a program in which every size is declared None."""
    with static.program_guard(main := static.Program()):
        feeds = [static.data(f"x{k}", [None] * x.ndim, x.dtype) for k, x in enumerate(arrays)]
        out = function(*feeds)
    return static.Executor().run(main, {f"x{k}": x for k, x in enumerate(arrays)}, [out])[0]


@pytest.mark.host_only
@given(st.lists(st.text("abcd", max_size=3), min_size=1, max_size=3), st.data())
def test_any_equation_gives_numpys_sums(terms, data):
    sizes = {letter: data.draw(st.sampled_from([2, 3, 1, 0])) for letter in "abcd"}
    letters = data.draw(st.permutations(sorted(set("".join(terms)))))
    equation = f"{','.join(terms)}->{''.join(letters[: data.draw(st.integers(0, 4))])}"
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-9, 9, [sizes[letter] for letter in term]) for term in terms]
    found = do.einsum(equation, *map(do.to_tensor, arrays))
    assert_same_bits(found.numpy(), np.asarray(np.einsum(equation, *arrays)))


@pytest.mark.not_emulated
def test_einsum_broadcasts_a_size_of_one_and_returns_no_view():
    x, y = np.arange(6).reshape(2, 3), np.arange(2).reshape(2, 1)
    for pair in [(x, y), (y, x)]:
        assert do.einsum("ij,kj", *pair).tolist() == np.einsum("ij,kj", *pair).tolist()
    source = do.ones([2, 2])
    do.einsum("ij->ji", source).zero_()
    assert source.sum().item() == 4


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: do.einsum("ij,ij", x, y),
        lambda x, y: do.einsum("ii", x[:, :1]),
        lambda x, y: do.allclose(x, y[:1, :1]),
        lambda x, y: do.bmm(x[..., None], y[:1, None]),
        lambda x, y: do.add_n([x, x[:1]]),
    ],
)
def test_sizes_that_eager_mode_refuses_are_refused_when_a_program_runs(function):
    arrays = np.ones((2, 3), "float32"), np.ones((3, 2), "float32")
    with pytest.raises(ValueError, match="shape|sizes"):
        function(*map(do.to_tensor, arrays))
    with pytest.raises(ValueError, match="cannot become"):
        run_free(function, *arrays)


@pytest.mark.not_emulated
@pytest.mark.parametrize("p", [2, 1, 3, 0.5, np.inf, -1])
def test_the_norm_of_zeros_has_a_gradient_of_zeros(p):
    x = do.to_tensor([[0.0, 0.0], [0.0, -2.0]], stop_gradient=False)
    (found := x.norm(p, 1)).sum().backward()
    assert found.tolist() == [0, 2 if p > 0 else 0]
    assert x.grad.tolist() == [[0, 0], [0, -1 if p > 0 else 0]]


@pytest.mark.not_emulated
def test_a_norm_does_not_overflow_on_the_way_nor_hide_a_nan():
    assert do.full([4], 30_000, "float16").norm().item() == 60_000
    assert do.to_tensor([1e10, 1.0]).norm(50).item() == 1e10
    for p in (2, 3, -1, np.inf):
        assert np.isnan(do.to_tensor([1.0, np.nan]).norm(p).item())
    assert do.to_tensor([1.0, np.inf]).norm(3).item() == np.inf


@pytest.mark.not_emulated
@pytest.mark.parametrize("p", [3, np.inf])
def test_the_norm_of_no_elements_is_zero(p):
    empty = np.ones((2, 0), "float32")
    assert do.to_tensor(empty).norm(p, 1).tolist() == [0, 0]
    assert run_free(lambda x: x.norm(p, 1), empty).tolist() == [0, 0]


@pytest.mark.not_emulated
def test_an_index_may_be_a_column_whose_width_is_free():
    x, column = np.arange(6.0).reshape(3, 2), np.array([[2], [0]])
    assert_same_bits(run_free(do.index_select, x, column), x[[2, 0]])
    assert_same_bits(run_free(do.scatter, x, column, x[:2]), x[[1, 1, 0]])
    with pytest.raises(ValueError, match="cannot become"):
        run_free(do.index_select, x, column.T)


def test_with_a_shape_normal_reads_tensors_as_numbers():
    drawn = do.normal(do.to_tensor([5.0], "float64", stop_gradient=False), 0.0, [2])
    assert (drawn.tolist(), drawn.dtype, drawn.stop_gradient) == ([5, 5], "float32", True)


@pytest.mark.not_emulated
def test_auto_cast_keeps_scans_from_overflowing():
    x = do.full([2], 2.0**15, "float16")
    with do.amp.auto_cast():
        found = x.cumsum()[-1], x.cumprod()[-1], x.prod(), x.log2()[0], x.log10()[0]
    assert [part.item() for part in found[:4]] == [2**16, 2**30, 2**30, 15]
    assert all(part.dtype == "float32" for part in found)


@pytest.mark.host_only
@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduce", ["assign", "add", "mul", "amax", "amin"])
def test_many_integers_at_one_position_combine_exactly(reduce, include_self):
    rng = np.random.default_rng(0)
    x, values = (rng.integers(-(2**60), 2**60, size) | 1 for size in (6, 37))
    at = rng.integers(-3, 2, 37)
    ufuncs = {"add": np.add, "mul": np.multiply, "amax": np.maximum, "amin": np.minimum}
    expected = x.copy()
    for place in set(at % 6):
        met = np.concat([x[place : place + include_self], values[at % 6 == place]])
        expected[place] = met[-1] if reduce == "assign" else ufuncs[reduce].reduce(met)

    def put(x, at, values):
        return x.put_along_axis(at, values, 0, reduce, include_self)

    assert_same_bits(put(*map(do.to_tensor, (x, at, values))).numpy(), expected)
    if include_self and reduce == "amax":
        assert_same_bits(run_free(put, x, at, values), expected)


@pytest.mark.not_emulated
def test_a_scatter_leaves_other_elements_and_its_operand_alone():
    x, nowhere = do.to_tensor([1.0, 2.0, 3.0]), do.zeros([0], "int64")
    for reduce in ("assign", "add", "mul", "mean", "amax", "amin"):
        found = x.put_along_axis([0, 1], [np.nan, np.inf], 0, reduce, include_self=False)
        np.testing.assert_array_equal(found.numpy(), [np.nan, np.inf, 3])
    assert x.scatter(nowhere, do.zeros([0])).tolist() == x.tolist() == [1, 2, 3]
    with pytest.raises(IndexError, match="index 3 is out of range"):
        x.scatter([3], do.ones([1])).numpy()


@pytest.mark.not_emulated
@pytest.mark.parametrize("replacement", [False, True])
def test_a_captured_function_samples_what_eager_mode_does(replacement):
    def sample(logits):
        values, ids = logits.topk(3)
        return ids.take_along_axis(do.multinomial(values.exp(), 2, replacement), 1)

    logits, drawn = do.to_tensor(np.arange(40, dtype="float32").reshape(8, 5) / 9), []
    for function in (sample, jit.to_static(sample)):
        do.seed(1)
        drawn.append([function(logits).tolist() for _ in range(3)])
    assert drawn[0] == drawn[1] and drawn[0][0] != drawn[0][1] and np.min(drawn) == 2


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1.0, -1.0, 1.0], "at least 0, got -1.0"),
        ([1.0, np.nan, 1.0], "got nan"),
        ([0.0, 0.0, 0.0], "are all 0"),
        ([0.0, 1.0, 0.0], "cannot draw 2 different categories"),
    ],
)
def test_multinomial_refuses_weights_that_it_cannot_draw_from(weights, message):
    with pytest.raises(ValueError, match=message):
        do.multinomial(do.to_tensor(weights), 2).numpy()


def test_a_new_tensor_takes_a_device_and_may_require_a_gradient():
    here = do.ones([2])
    for made in (do.zeros(2, 3, device="cpu"), do.randn_like(here, device=do.CPUPlace())):
        assert (made.place.name, made.stop_gradient) == ("cpu", True)
    w = do.linspace(1, 2, 2, requires_grad=True)
    (w * w).sum().backward()
    assert (w.place, w.grad.tolist()) == (here.place, [2, 4])
    with pytest.raises(TypeError, match="needs a float dtype, got int64"):
        do.arange(3, requires_grad=True)
    with static.program_guard(static.Program()), pytest.raises(ValueError, match="Leave it out"):
        do.ones([1], device="cpu")


def test_unique_gives_each_value_once_with_its_positions():
    x = do.to_tensor([[3, 1], [3, 2]], "bfloat16")
    values, *rest = x.unique(True, True, True, dtype="int32")
    assert (values.dtype, values.tolist()) == ("bfloat16", [1, 2, 3])
    assert [part.tolist() for part in rest] == [[1, 3, 0], [2, 0, 2, 1], [1, 1, 2]]


def test_the_ops_are_also_in_the_tensor_package():
    from dualopt.tensor import triu

    assert triu is do.triu is do.tensor.triu and not hasattr(do.tensor, "nn")


def test_masks_give_positions_and_elements():
    x = do.to_tensor([[0.0, np.nan], [-2.0, -0.0]], stop_gradient=False)
    assert x.nonzero().tolist() == [[0, 1], [1, 0]]
    assert [axis.tolist() for axis in do.where(x < 0)] == [[1], [0]]
    x.masked_select(do.to_tensor([True, False])).sum().backward()
    assert x.grad.tolist() == [[1, 0], [1, 0]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: do.einsum("ij,jk", x), ValueError, "needs 2 operands, got 1"),
        (lambda x: do.einsum("ij,jk", x, x), ValueError, "'j' has the sizes 3 and 2"),
        (lambda x: do.einsum("i", x), ValueError, r"'i' do not fit an operand of shape \[2, 3\]"),
        (lambda x: do.einsum("i1", x), ValueError, "letters and at most one"),
        (lambda x: do.einsum("ij->k", x), ValueError, "'k' is in no operand"),
        (lambda x: do.einsum("ij->ii", x), ValueError, "more than once"),
        (lambda x: do.einsum("...j->j", x), ValueError, "the result needs '...'"),
        (lambda x: do.einsum(x, x), TypeError, "equation first"),
        (lambda x: x.norm(3, [0, 1]), ValueError, "matrix norm's p must be one of"),
        (lambda x: x.norm("nuc", 0), ValueError, "needs two axes"),
        (lambda x: x.norm("max"), ValueError, "must be a number, got 'max'"),
        (lambda x: x.astype("int64").norm(), TypeError, "needs floats"),
        (lambda x: do.bmm(x, x), ValueError, "Use matmul"),
        (lambda x: do.dot(x, x[0]), ValueError, r"dot needs an operand of shape \[2, 3\]"),
        (lambda x: x.allclose(x, -1), ValueError, "at least 0"),
        (lambda x: x.topk(4), ValueError, "k must be from 0 to the size of the axis, 3"),
        (lambda x: x.chunk(2, 1), ValueError, "size 3 cannot be cut"),
        (lambda x: x.tile(2, 3), TypeError, "got 3 as its `name`"),
        (lambda x: x.slice([0, 1], [0], [1]), ValueError, "a start and an end for each"),
        (lambda x: x.view("int32"), TypeError, "astype"),
        (lambda x: x.roll([1, 2], 0), ValueError, "one shift for each axis"),
        (lambda x: x.moveaxis([0, 0], [0, 1]), ValueError, "distinct axes"),
        (lambda x: x.scatter([0, 1], x[:1]), ValueError, "scatter needs an operand of shape"),
        (lambda x: x.gather_nd([[0, 0, 0]]), ValueError, "from 1 to 2"),
        (lambda x: x.put_along_axis([[0]], 1, 0, "max"), ValueError, "reduce must be one of"),
        (lambda x: x[:1].put_along_axis([[0], [1]], 1, 1), ValueError, "does not broadcast"),
        (lambda x: x.index_select(1, do.to_tensor([0])), TypeError, "index before the axis"),
        (lambda x: x.gather(1, do.to_tensor([[0]])), TypeError, "use take_along_axis"),
        (lambda x: x.index_select([[0, 1]]), ValueError, "takes a vector as its index"),
        (lambda x: x.unique(dtype="float32"), TypeError, "must be an integer type"),
        (lambda x: do.cumsum([1, 2]), TypeError, "x must be a tensor, got list"),
        (lambda x: x.expand_as(np.ones(3)), TypeError, "y must be a tensor, got ndarray"),
        (lambda x: do.normal(x, 1.0, [2, 3]), ValueError, "Leave shape out"),
        (lambda x: do.where(x > 0, x), TypeError, "both x and y"),
        (lambda x: do.normal(x, -1.0), ValueError, "std must be at least 0"),
    ],
)
@pytest.mark.parametrize("recording", [False, True])
def test_bad_arguments_are_refused_alike_in_both_modes(call, error, message, recording):
    x = do.ones([2, 3])
    mode = static.program_guard(static.Program()) if recording else nullcontext()
    with mode, pytest.raises(error, match=message):
        call(x)
