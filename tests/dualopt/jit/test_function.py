"""Arguments, results, and the cache of programs."""

import copy
import gc
import weakref
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import dualopt as do
from dualopt import jit, nn, static
from dualopt.graph.layouts import arrangement
from tests.bits import assert_same_bits


def counted(function, **options):
    recordings = []
    return jit.to_static(lambda *a: recordings.append(1) or function(*a), **options), recordings


def test_each_signature_is_recorded_once():
    scale, recordings = counted(lambda x, by: x * by)
    one, two = do.ones([1]), do.ones([2])
    calls = [(one, 1), (two, 1), (one.astype("float64"), 1), (one, 0.0), (one, -0.0), (one, one)]
    for x, by in calls * 2:
        assert_same_bits(scale(x, by), x * by)
    assert len(recordings) == len(calls)


def test_free_sizes_share_one_program_and_others_are_checked():
    spec = static.InputSpec([None, 2], name="rows")

    def mean(x):
        return x.sum() / x.shape[0], x.shape[0]

    captured = jit.to_static(mean, [spec], full_graph=True)
    assert [t.item() for t in captured(x=np.ones((3, 2), "float32"))] == [2, 3]
    assert captured.program(do.ones([1, 2])) is captured.program(do.ones([7, 2]))
    assert "program(rows: float32[None, 2])" in str(captured.program(do.ones([1, 2])))
    with pytest.raises(ValueError, match=r"shape \(2, 3\), but its input_spec"):
        captured(do.ones([2, 3]))
    with pytest.raises(TypeError, match="dtype float64, but its input_spec"):
        captured(np.ones((2, 2)))
    with pytest.raises(TypeError, match="more arguments"):
        jit.to_static(mean, [spec, spec])(do.ones([1, 2]))


def test_the_cache_is_bounded_and_thrashing_draws_one_warning():
    shift, recordings = counted(lambda k: do.ones([]) + k)
    with pytest.warns(UserWarning, match="keeps being recorded") as caught:
        assert [shift(k).item() for k in [*range(80), 79, 0]] == [*range(1, 81), 80, 1]
    assert len(caught) == 1 and len(recordings) == 81


class Moody(nn.Layer):
    def __init__(self):
        super().__init__()
        self.by = do.Parameter([2.0])

    @jit.to_static
    def forward(self, x):
        return x * self.by if self.training else x


def test_a_method_keeps_a_program_for_each_object_and_training_flag():
    layer, x = Moody(), do.ones([1])
    programs = [set_mode().forward.program(x) for set_mode in (layer.train, layer.eval) * 2]
    assert programs[:2] == programs[2:] and programs[0] is not programs[1]
    twin = copy.deepcopy(layer.train())
    twin.by.set_value([5.0])
    assert [layer(x).item(), twin(x).item(), twin.eval()(x).item()] == [2, 5, 1]
    alive = weakref.ref(twin)
    del twin
    gc.collect()
    assert alive() is None


def test_a_flag_that_the_function_sets_is_set_by_each_call():
    layer = Moody()
    evaluate, recordings = counted(lambda x: layer.eval()(x) + 0)
    for _ in range(2):
        layer.train()
        assert evaluate(do.ones([1])).item() == 1 and not layer.training
    assert len(recordings) == 1


def test_containers_come_and_go_as_they_are():
    @dataclass(frozen=True)
    class Batch:
        x: object
        note: str

    Pair = namedtuple("Pair", "a b")
    double = jit.to_static(
        lambda b, *, d: OrderedDict(p=Pair([b.x * 2], Batch(d["k"] + 1, b.note)))
    )
    result = double(Batch(do.ones([]), "hi"), d={"k": np.float32([1])})
    assert type(result) is OrderedDict and result["p"].a[0].item() == 2
    assert (result["p"].b.x.tolist(), result["p"].b.note) == ([2], "hi")
    with pytest.raises(TypeError, match="hashable values.*got set"):
        double({1}, d=None)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose([2, 0, 1]),
        lambda x: x[:, :-1],
        lambda x: x[:, :, ::3],
        lambda x: x[::-1, 1:, ::-2],
        lambda x: x[:, :1].expand([-1, 30, -1]),
        lambda x: x[:1, :1, :1].expand([3, 4, 50]),
        lambda x: x[:, 2:3],
    ],
)
def test_arguments_and_results_keep_the_layout_on_which_sums_depend(view):
    def sums(x):
        return x.sum(), x.sum(0), x.mean([0, 2]), x[0] @ x[0].T, x[0] @ x[0, 0]

    x = do.randn([9, 20, 33])
    assert_same_bits(jit.to_static(sums)(view(x)), sums(view(x)))
    returned = jit.to_static(view)(x)
    assert arrangement(returned._data) == arrangement(view(x)._data)
    assert_same_bits([returned, *sums(returned)], [view(x), *sums(view(x))])


def test_control_flow_on_a_value_raises_at_the_users_line():
    @jit.to_static
    def branch(x):
        if x.sum() > 0:
            return x
        return -x

    with pytest.raises(RuntimeError, match="where.*to_static") as caught:
        branch(do.ones([1]))
    assert any("if x.sum() > 0" in str(entry.statement) for entry in caught.traceback)
    jit.enable_to_static(False)
    try:
        assert branch(-do.ones([1])).item() == 1
    finally:
        jit.enable_to_static(True)


def test_a_program_that_is_being_recorded_takes_the_ops():
    double = jit.to_static(lambda x: x * 2)
    assert len(jit.to_static(lambda x: double(double(x))).program(do.ones([1]))) == 2
    with static.program_guard(main := static.Program()):
        double(static.data("x", [1]))
    assert len(main) == 1


def test_the_optimized_program_and_the_profile_can_be_seen():
    chain, x = jit.to_static(lambda x: x * 2 + 1), do.ones([4])
    assert (len(chain.program(x)), len(chain.optimized(x))) == (2, 1)
    assert [entry.op for entry in chain.profile(x).entries] == ["multiply+add"]


@pytest.mark.host_only
def test_threads_get_their_own_results():
    total = jit.to_static(lambda x: (x + 1).sum())
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda k: total(np.full(9000, k / 1)).item(), range(99))
        assert list(results) == [9000 * (k + 1) for k in range(99)]


@pytest.mark.parametrize(
    "options",
    [{"full_graph": False}, {"backend": "CINN"}, {"input_spec": [3]}, {"function": 3}],
)
def test_options_that_we_do_not_have_are_refused(options):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(options))}"):
        jit.to_static(**options)


def test_arrays_of_any_layout_share_a_program_with_tensors_and_are_not_kept():
    (product, recordings), given = counted(lambda x: (x @ x.T)[1:]), np.arange(24.0).reshape(4, 6)
    for array in [given[:, :4].copy(), given[:, 2:], given[::-1, :4].T, given[:, :4].astype(">f8")]:
        expected = do.to_tensor(array)
        assert_same_bits(product(array), (expected @ expected.T)[1:])
        assert_same_bits(product(expected), product(array))
    assert len(recordings) == 2  # the second is for the array that had to be converted
    for function in map(jit.to_static, [lambda x: x, lambda x: x.T]):
        results = [function(given) for _ in range(2)]
        given += 1
        assert results[1].sum().item() == (given - 1).sum()
