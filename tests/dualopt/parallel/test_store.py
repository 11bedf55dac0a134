"""The store's own calls."""

import numpy as np
import pytest

import dualopt
from dualopt import kvstore, nn, optimizer
from dualopt.kernels.dtypes import FLOATS, INTEGERS
from tests.bits import assert_same_bits


@pytest.fixture(params=["local", "device", "dist_sync"])
def store(request):
    made = kvstore.create(request.param)
    assert (made.type, made.rank, made.num_workers) == (request.param, 0, 1)
    return made


@pytest.mark.parametrize("dtype", sorted(FLOATS | INTEGERS, key=str), ids=str)
def test_a_push_sums_in_order_and_rounds_once(store, dtype):
    rng = np.random.default_rng(0)
    terms = (rng.uniform(1, 3, (4, 3, 100)) * 3.0 ** rng.integers(3, size=(4, 3, 100))).astype(
        dtype
    )
    wide = terms.astype("float32") if dtype.itemsize == 2 and dtype in FLOATS else terms
    store.init(3, dualopt.zeros([100, 3], dtype))
    store.push("3", [dualopt.to_tensor(term).T for term in terms], priority=-1)
    outs = [dualopt.zeros([100, 3], dtype), dualopt.zeros([3, 100], dtype).T]
    store.pull(3, outs)
    assert_same_bits(outs, [(((wide[0] + wide[1]) + wide[2]) + wide[3]).astype(dtype).T] * 2)


def test_lists_of_keys_broadcast_and_pushpull_in_place(store):
    outs = [dualopt.zeros([2]), [dualopt.zeros([]), dualopt.zeros([])], dualopt.zeros([0])]
    first = [dualopt.ones([2]), np.float32(5), dualopt.ones([0])]
    store.broadcast(["a", "b", "c"], first, outs)
    first[0].set_value([7, 7])
    store.pushpull(["b", "c"], outs[1:])
    store.pull("a", outs[0])
    assert [outs[0].tolist(), *(out.item() for out in outs[1])] == [[1, 1], 10, 10]


@pytest.mark.parametrize("with_parameters", [False, True])
def test_the_optimizer_steps_once_on_all_sums_and_resumes(store, with_parameters, tmp_path):
    def make(parameters):
        return optimizer.AdamW(0.1, parameters=parameters, grad_clip=nn.ClipGradByGlobalNorm(1))

    def serve(store, values):
        store.init("a", values[0])
        store.set_optimizer(make(list(zip("ab", lent, strict=True)) if with_parameters else None))
        store.init("b", values[1])

    own = [dualopt.Parameter(dualopt.randn(shape)) for shape in ([300], [2, 3])]
    lent, outs = [dualopt.Parameter(p.numpy()) for p in own], [p.detach().clone() for p in own]
    plain, first = make(list(zip("ab", own, strict=True))), [p.numpy() for p in own]
    serve(store, own)
    for step in range(3):
        terms = [[dualopt.randn(p.shape) for _ in range(2)] for p in own]
        store.pushpull(["a", "b"], terms, outs)
        for parameter, (one, other) in zip(own, terms, strict=True):
            parameter.grad = one + other
        plain.step()
        assert_same_bits(outs, own)
        if step == 1:
            store.save_optimizer_states(tmp_path / "states")
            assert_same_bits(dualopt.load(tmp_path / "states"), plain.state_dict())
            serve(store := kvstore.create(store.type), outs)
            store.load_optimizer_states(tmp_path / "states")
    assert_same_bits(lent, first)


ONE = np.ones(2, "float32")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: s.init(["new", "a"], [ONE, ONE]), ValueError, "only once"),
        (lambda s: s.init("new", ONE > 0), TypeError, "bool"),
        (lambda s: s.init(1.5, ONE), TypeError, "int or a str"),
        (lambda s: s.push(["a", "new"], [ONE, ONE]), KeyError, "call init first"),
        (lambda s: s.push(["a", "a"], [ONE]), ValueError, "2 keys"),
        (lambda s: s.push("a", [ONE, ONE[:1]]), ValueError, r"float32\[2\].*float32\[1\]"),
        (lambda s: s.push("a", ONE.astype("float64")), ValueError, "float64"),
        (lambda s: s.push("a", [1.0, 1.0]), TypeError, "needs a tensor"),
        (lambda s: s.pushpull("a", ONE), TypeError, "out must be a Tensor"),
        (lambda s: s.pushpull("a", ONE, dualopt.ones([3])), ValueError, "out is"),
        (lambda s: s.set_optimizer("sgd"), TypeError, "dualopt's optimizers"),
        (lambda s: s.save_optimizer_states("x"), RuntimeError, "call set_optimizer"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(store, call, error, message):
    store.init("a", 3 * ONE)
    with pytest.raises(error, match=message):
        call(store)
    store.broadcast("new", ONE, out := dualopt.zeros([2]))
    store.pull("a", out)
    assert out.tolist() == [3, 3]


def test_a_key_that_the_optimizer_lacks_is_refused(store):
    store.init(["0", "w"], [ONE, ONE])
    store.set_optimizer(optimizer.SGD(1.0, [dualopt.Parameter(ONE)]))
    with pytest.raises(ValueError, match="no parameter with the key 'w'"):
        store.push([0, "w"], [ONE, ONE])
