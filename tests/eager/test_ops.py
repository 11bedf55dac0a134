"""Each op against its formula, against finite differences, and against the other mode."""

import inspect
import pkgutil
from contextlib import nullcontext
from importlib import import_module

import ml_dtypes
import numpy as np
import pytest

import dualopt as do
from dualopt import static
from dualopt.eager import ops
from dualopt.eager.op import Op
from dualopt.eager.ops.global_norm import global_norm
from dualopt.kernels.dtypes import as_dtype
from tests.bits import assert_same_bits
from tests.eager.cases import CASES, DRAWS, FLOATS

each_case = pytest.mark.parametrize("case", CASES, ids=str)


@pytest.fixture
def floats(case, pytestconfig):
    """The emulator is slow to compile, so there the dtypes beside float32 take turns among ops.

    An op meets its other dtype in its first case alone.
    """
    if pytestconfig.getoption("device") != "emulated" or pytestconfig.getoption("full_matrix"):
        return FLOATS
    if case is not next(first for first in CASES if first.op_name == case.op_name):
        return ["float32"]
    others = [dtype for dtype in FLOATS if dtype != "float32"]
    return ["float32", others[len(case.op_name) % len(others)]]


def tensors_of(arrays, stop_gradient=False):
    return [do.to_tensor(array, stop_gradient=stop_gradient) for array in arrays]


def weights_for(shape):
    """Unequal weights of the results, so that a misplaced gradient shows."""
    return np.asarray(np.random.default_rng(1).uniform(0.5, 1.5, shape))


def result_and_gradients(case, inputs, shape):
    result = case.op(*inputs)
    if not result.stop_gradient:
        result.backward(do.to_tensor(weights_for(shape), result.dtype))
    return [result, *(x.grad for x in inputs if x.grad is not None)]


def recorded(case, arrays, *, free):
    main = static.Program()
    shape = np.shape(case.formula(*case.arrays("float64")))
    with static.program_guard(main):
        inputs = [
            static.data(f"x{k}", [None] * array.ndim if free else array.shape, array.dtype)
            for k, array in enumerate(arrays)
        ]
        for variable in inputs:
            variable.stop_gradient = False
        return main, result_and_gradients(case, inputs, shape)


@each_case
def test_values_follow_the_formula_in_each_precision(case, floats):
    for dtype in floats:
        arrays = case.arrays(dtype)
        wide = [a.astype(float) if a.dtype.name in FLOATS else a for a in arrays]
        expected = np.asarray(case.formula(*wide))
        actual = case.op(*tensors_of(arrays)).numpy()
        if expected.dtype.kind != "f":
            assert_same_bits(actual, expected, dtype)
            continue
        assert (actual.dtype.name, actual.shape) == (dtype, expected.shape)
        # A few roundings, each at the size of the largest value.
        bound = 4 * float(ml_dtypes.finfo(as_dtype(dtype)).eps) * np.abs(expected).max(initial=1)
        np.testing.assert_allclose(actual.astype(float), expected, 0, bound, err_msg=dtype)


@each_case
def test_gradients_match_finite_differences(case):
    arrays = case.arrays("float64")
    inputs = tensors_of(arrays)
    weights = weights_for(np.shape(case.formula(*arrays)))
    result, *_ = result_and_gradients(case, inputs, weights.shape)
    if case.writes or not result.is_floating_point():
        assert result.stop_gradient
        return
    for array, tensor in zip(arrays, inputs, strict=True):
        if array.dtype != np.float64:
            assert tensor.grad is None
            continue
        expected, step = np.zeros_like(array), 1e-6
        for at in np.ndindex(array.shape):
            middle, sides = array[at], []
            for offset in (step, -step):
                array[at] = middle + offset
                sides.append(np.array(case.formula(*arrays)))
            array[at] = middle
            expected[at] = np.sum(weights * (sides[0] - sides[1])) / (2 * step)
        actual = np.zeros_like(array) if tensor.grad is None else tensor.grad.numpy()
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-7, strict=True)


@each_case
def test_a_program_gives_the_bits_of_eager_mode(case, floats):
    for dtype, free in [*((dtype, case.free) for dtype in floats), ("float32", False)]:
        arrays = case.arrays(dtype)
        main, fetches = recorded(case, arrays, free=free)
        shape = np.shape(case.formula(*case.arrays("float64")))
        expected = [t.numpy() for t in result_and_gradients(case, tensors_of(arrays), shape)]
        assert [v.dtype for v in fetches] == [array.dtype for array in expected]
        assert free or [v.shape for v in fetches] == [list(array.shape) for array in expected]
        executor, feed = static.Executor(), {f"x{k}": array for k, array in enumerate(arrays)}
        for run in ("planned", "replayed"):
            assert_same_bits(executor.run(main, feed, fetches), expected, f"{dtype}, {run}")


def records_within(item, above=()):
    """Yield the op records that a module's member is, or holds in its closures."""
    if isinstance(item, Op) and item not in above:
        yield item
        item, above = item.gradient, (*above, item)
    if isinstance(item, tuple):
        for part in item:
            yield from records_within(part, above)
    elif inspect.isfunction(item):
        cells = tuple(cell.cell_contents for cell in item.__closure__ or ())
        yield from records_within(cells, above)


class Doubled(do.autograd.PyLayer):
    forward = backward = staticmethod(lambda ctx, x: 2 * x)


def test_the_cases_reach_every_op_record():
    modules = [
        import_module(f"{ops.__name__}.{m.name}") for m in pkgutil.iter_modules(ops.__path__)
    ]
    records = {op for module in modules for op in records_within(tuple(vars(module).values()))}
    programs = [recorded(case, case.arrays("float32"), free=case.free)[0] for case in CASES]
    gru = do.nn.GRU(1, 1)
    with static.program_guard(draws := static.Program()):
        for draw in DRAWS.values():
            draw("float32")
        do.nn.functional.dropout(do.ones([1]))
        global_norm(do.ones([1]))
        x = do.to_tensor([[[[1.0]]]], stop_gradient=False)
        attended = do.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        do.grad(attended, x, create_graph=True)
        gru(x[0], sequence_length=do.to_tensor([1]))
        Doubled.apply(x)
    programs += [program.clone(for_test=True) for program in programs]
    reached = {step.op for program in [*programs, draws] for step in program._instructions}
    assert len(records) > 70
    assert {op.name for op in records - reached} == {"transfer"}  # tests/cuda has two devices


def test_the_cases_name_every_public_op_and_method():
    members = {**vars(do.Tensor), **{name: getattr(do, name) for name in do.__all__}}
    public = {
        name
        for name, member in members.items()
        if getattr(getattr(member, "fget", member), "__module__", "").startswith(ops.__name__)
        and not name.startswith("__")
    }
    not_ops = {"from_dlpack", "get_default_dtype", "set_default_dtype", "set_value", "to"}
    not_ops |= {"finfo", "iinfo", "is_tensor", "masked_select", "nonzero", "unique"}
    assert public - {case.op_name for case in CASES} - set(DRAWS) == not_ops


def test_a_method_is_the_function_of_its_name():
    shared = [name for name in do.__all__ if name in vars(do.Tensor)]
    assert len(shared) > 60
    apart = [name for name in shared if getattr(do, name) is not getattr(do.Tensor, name)]
    assert apart == ["grad", "shape"]  # properties, which mean something else in Paddle too


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_matrix_times_its_own_transpose_has_the_bits_of_two_matrices(dtype):
    a = do.randn([67, 131], dtype)
    assert_same_bits((a @ a.T).numpy(), (a @ a.clone().T).numpy())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_adds_up_in_float32(dtype):
    ones = do.ones([8192, 2], dtype)
    assert ones.sum(0).tolist() == [8192, 8192]
    assert (ones.T @ ones).tolist() == [[8192, 8192]] * 2
    assert do.full([8192], 1024, dtype).mean().item() == 1024


def test_large_inputs_do_not_overflow_the_exponentials():
    x = do.to_tensor([-1e4, 0.0, 1e4])
    assert ops.normalizing.softmax(x).tolist() == [0, 0, 1]
    assert ops.normalizing.log_softmax(x).tolist() == [-2e4, -1e4, 0]
    assert x.logsumexp().item() == 1e4
    assert x.sigmoid().tolist() == [0, 0.5, 1]
    assert do.full([2], -np.inf).logsumexp().item() == -np.inf


@pytest.mark.parametrize(
    "op",
    [
        lambda x: do.maximum(x, 0),
        lambda x: do.maximum(0, x),
        lambda x: do.minimum(x, 0),
        lambda x: do.minimum(0, x),
        lambda x: x.clip(0, 1),
        do.max,
        do.min,
        ops.pointwise.relu,
    ],
)
def test_choosing_between_values_never_hides_a_nan(op):
    assert np.isnan(op(do.to_tensor([1.0, np.nan])).numpy().flat[-1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x + do.ones([4]), ValueError, r"add: shapes \(2, 3\) and \(4,\) do not"),
        (lambda x: x @ x, ValueError, "3 columns, 2 rows"),
        (lambda x: x @ 2, ValueError, "each operand needs an axis"),
        (lambda x: x.reshape([4, -1]), ValueError, r"\(2, 3\) cannot become \[4, -1\]"),
        (lambda x: x.reshape([-1, -1]), ValueError, "only one size can be -1"),
        (lambda x: x.sum(2), ValueError, r"axis must be in \[-2, 2\), got 2"),
        (lambda x: x.sum([0, -2]), ValueError, "distinct"),
        (lambda x: x[:0].max(), ValueError, "empty axis"),
        (lambda x: x.transpose([0, 0]), ValueError, "each of the 2 axes once"),
        (lambda x: x.expand([4, 3]), ValueError, "does not broadcast"),
        (lambda x: x.split(2, 1), ValueError, "size 3 cannot be cut"),
        (lambda x: x.split(0), ValueError, "at least one section"),
        (lambda x: x.clip(2, 1), ValueError, "min must not be above max"),
        (lambda x: do.concat([x, x.T]), ValueError, "differ outside axis 0"),
        (lambda x: do.concat([]), ValueError, "at least one tensor"),
        (lambda x: do.where(x, x, x), TypeError, "must be bool"),
        (lambda x: x & x, TypeError, "& takes bool tensors"),
        (lambda x: do.full([2], None), TypeError, "fill_value must be one real number"),
        (lambda x: do.zeros([-1]), ValueError, "at least 0"),
        (lambda x: do.arange(0, 3, 0), ValueError, "step must not be 0"),
        (lambda x: x.cast("complex64"), TypeError, "dtype must be one of"),
    ],
)
@pytest.mark.parametrize("recording", [False, True])
def test_bad_arguments_are_refused_alike_in_both_modes(call, error, message, recording):
    x = do.ones([2, 3])
    mode = static.program_guard(static.Program()) if recording else nullcontext()
    with mode, pytest.raises(error, match=message):
        call(x)
