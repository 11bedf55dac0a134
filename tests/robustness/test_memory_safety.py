"""Kernels write through raw pointers, and still touch only the elements that they were given."""

import ctypes
import gc
import mmap
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dualopt
from dualopt import jit, nn, optimizer, static
from dualopt.kernels.cpu.device import CPU
from dualopt.nn import functional as F
from tests.bits import assert_same_bits
from tests.dualopt.optimizer import runs
from tests.dualopt.optimizer.catalog import CASES
from tests.dualopt.parallel import setups

GUARD = 0xA5


class Fenced:
    """An array in a field of guard bytes, which ends at a page that it is fatal to touch."""

    def __init__(self, values, steps=None, order=None, slack=0):
        steps, order = steps or [1] * values.ndim, order or range(values.ndim)
        room = [values.shape[axis] * abs(steps[axis]) for axis in order]
        nbytes = (int(np.prod(room)) + slack) * values.itemsize
        end = -(-(nbytes + 64) // mmap.PAGESIZE) * mmap.PAGESIZE
        self.field = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)[:end]
        last_page = ctypes.c_void_p(self.field.ctypes.data + end)
        assert ctypes.CDLL(None).mprotect(last_page, mmap.PAGESIZE, 0) == 0
        self.field[:] = GUARD
        spread = np.ndarray(room, values.dtype, self.field, end - nbytes).transpose(
            np.argsort(order)
        )
        self.array = spread[(*(slice(None, None, step) for step in steps), ...)]
        self.array[...] = values
        self.tensor = dualopt.Tensor(self.array, CPU)

    def taken(self):
        """Return the values, if all other bytes are intact."""
        values, bits = self.array.copy(), self.array.view(f"u{self.array.itemsize}")
        bits[...] = int.from_bytes(bytes([GUARD]) * bits.itemsize, "little")
        assert (self.field == GUARD).all()
        return values


def layouts(ndim):
    steps = st.lists(st.sampled_from([1, 1, 1, 2, -1, 3]), min_size=ndim, max_size=ndim)
    return st.tuples(steps, st.permutations(range(ndim)), st.sampled_from([0, 0, 1, 7]))


SIZES = st.integers(0, 1100) | st.sampled_from([1, 15, 16, 17, 255, 256, 257, 512, 513])
SHAPES = st.tuples() | st.tuples(SIZES) | st.tuples(st.integers(0, 5), SIZES)


@pytest.mark.parametrize("setup", runs.SETUPS)
@settings(max_examples=15)
@given(data=st.data())
def test_a_step_stays_inside_parameters_gradients_and_state(setup, data):
    case = data.draw(st.sampled_from([c for c in CASES if c.id in ("ASGD", "AdamW", "Lamb")]))
    shapes, dtype = data.draw(st.lists(SHAPES, min_size=3, max_size=4)), runs.SETUPS[setup][0]
    dense = [runs.values(shapes, dtype, seed) for seed in range(2)]
    fenced = [[Fenced(x, *data.draw(layouts(x.ndim))) for x in arrays] for arrays in dense]
    state, results = [], []
    for values, gradients in (dense, ([one.tensor for one in own] for own in fenced)):
        parameters = list(map(dualopt.Parameter, values))
        opt, _ = runs.build(case, setup, parameters)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        with warnings.catch_warnings(action="ignore"):
            opt.step()
        for own in map(opt._custody.engine.store.of, parameters if results else []):
            for name, tensor in own.items():
                state.append(Fenced(tensor.numpy()))
                own[name] = state[-1].tensor
        opt._custody.engine.replace_state({})
        for _ in range(3):
            opt.step()
        results.append(runs.everything(opt))
    assert_same_bits(*results)
    assert_same_bits([one.taken() for one in fenced[0]], results[0]["parameters"])
    assert_same_bits([one.taken() for one in fenced[1]], dense[1])
    assert [one.taken() for one in state]


OPS = [
    F.gelu,
    F.relu,
    F.softmax,
    lambda x: F.log_softmax(x, 0),
    lambda x: F.layer_norm(x, x.shape[1]),
]


@given(
    st.tuples(st.integers(1, 9), SIZES.filter(bool)), layouts(2), st.sampled_from(OPS), st.data()
)
def test_an_op_reads_only_its_operand(shape, layout, op, data):
    (x,) = runs.values([shape], data.draw(st.sampled_from(["float32", "float64", "bfloat16"])))
    fenced = Fenced(x, *layout)
    assert_same_bits(op(fenced.tensor), op(dualopt.to_tensor(x)))
    assert_same_bits(fenced.taken(), x)


@given(st.tuples(*[st.integers(33, 100)] * 3), layouts(2), layouts(2), st.booleans())
def test_a_small_product_stays_inside_its_matrices(sizes, left, right, biased):
    m, k, n = sizes
    x, y, bias, out = runs.values([(m, k), (k, n), (n,), (m, n)])
    fenced = [Fenced(out), Fenced(x, *left), Fenced(y, *right), Fenced(bias)]
    arrays = [one.array for one in fenced]
    CPU.product(*arrays[:3], arrays[3] if biased else None)()
    found, *inputs = (one.taken() for one in fenced)
    assert_same_bits(inputs, [x, y, bias])
    np.testing.assert_allclose(found, x.astype(float) @ y + biased * bias, atol=1e-4)
    CPU.product(out, x, y)()
    assert_same_bits(found, out + bias if biased else out)


@pytest.mark.parametrize("shape", [(3, 1), (300, 10_000), (3, 10_001)])
def test_a_gradient_of_a_free_size_that_turns_out_wrong_is_refused(shape):
    w = dualopt.Parameter(dualopt.zeros([10_000, 300]))
    with static.program_guard(main := static.Program()):
        w.grad = static.data("g", [None, None])
        optimizer.SGD(1.0, [w]).step()
    with pytest.raises(ValueError, match=r"but the parameter has \(10000, 300\)"):
        static.Executor().run(main, {"g": np.ones(shape, "float32")})
    assert not w.numpy().any()


@pytest.mark.parametrize("captured", [False, True])
def test_parameters_and_gradients_can_be_replaced_converted_and_freed_between_steps(captured):
    """Large arrays go back to the system when freed, so a stale address would be fatal."""
    layer = nn.Layer()
    layer.w = dualopt.Parameter(np.zeros(5_000_000, "float32"))
    w, opt = layer.w, optimizer.Momentum(1.0, 0.0, layer.parameters())
    step = jit.to_static(opt.step) if captured else opt.step
    for count, dtype in enumerate(["float32", "float64", "float64", "float32"], 1):
        layer.to(dtype=dtype)
        w.grad = dualopt.from_dlpack(np.ones(w.shape[0] * count, dtype)[::count])
        step()
        opt.clear_grad()
        opt.set_state_dict(opt.state_dict())
        gc.collect()
        step()
    layer.w = dualopt.Parameter(np.zeros(3, "float32"))
    w.grad = dualopt.ones(w.shape)
    step()
    assert (np.unique(w.numpy()).tolist(), layer.w.tolist()) == ([-5], [0, 0, 0])


def test_a_network_that_is_converted_behind_its_replicas_is_refused():
    module = setups.bound(net := setups.network("float64"), 1)
    module.init_optimizer("dist_sync")
    net.to(dtype="float32")
    with pytest.raises(ValueError, match="the replicas hold"):
        setups.train(module, setups.batches([4]))


def test_separate_optimizers_step_from_several_threads_at_once():
    dualopt.set_num_threads(2)

    def trained(case):
        x, parameters = dualopt.ones([64, 300]), runs.parameters([(300, 1000), (1000,)])
        opt = case.make(parameters, grad_clip=nn.ClipGradByGlobalNorm(1.0))
        for _ in range(10):
            opt.minimize(F.gelu(F.linear(x, *parameters)).mean())
            opt.clear_grad()
        return runs.everything(opt)

    cases = CASES[::3] * 2
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(list(pool.map(trained, cases)), list(map(trained, cases)))
