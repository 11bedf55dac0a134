"""Each pass does its job, and none changes a bit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dualopt as do
from dualopt import static
from dualopt.graph import passes
from dualopt.nn import functional as F
from tests.bits import assert_same_bits


def recorded(function, *shapes):
    with static.program_guard(main := static.Program()):
        results = function(*(static.data(f"x{k}", shape) for k, shape in enumerate(shapes)))
    feed = {f"x{k}": np.ones(shape, "float32") for k, shape in enumerate(shapes)}
    return main, feed, results


def ops_left(function, *shapes):
    return [
        s.op.name for s in static.Executor().optimized(*recorded(function, *shapes))._instructions
    ]


def test_pruning_keeps_writes_and_what_is_fetched():
    counter = do.zeros([])
    assert ops_left(lambda x: (x.exp(), do.assign(x.sum(), counter), x.sin())[2], [3]) == [
        "sum",
        "write",
        "sin",
    ]


def test_constants_are_folded_but_not_random_written_or_existing_tensors():
    assert ops_left(lambda x: x @ do.arange(3.0).exp().reshape([3, 1]), [1, 3]) == ["matmul"]
    assert ops_left(lambda: do.rand([2]).exp()) == ["uniform", "exp"]
    existing = do.ones([2])
    assert ops_left(existing.exp) == ["exp"]
    main, feed, total = recorded(lambda: do.zeros([]).add_(1))
    executor = static.Executor()
    assert [executor.run(main, feed, total)[0] for _ in range(2)] == [1, 1]


def test_repeats_are_merged_unless_a_write_lies_between_or_a_zero_has_another_sign():
    w = do.ones([2])
    assert ops_left(lambda x: [x.exp().sum(), x.exp().sum()], [2]) == ["exp", "sum"]
    assert ops_left(lambda: [w.exp(), w.zero_(), w.exp()]) == ["exp", "write", "exp"]
    assert ops_left(lambda: [do.rand([2]), do.rand([2])]) == ["uniform"] * 2
    assert ops_left(lambda x: [x * 0.0, x * -0.0, x * 0.0], [2]) == ["multiply"] * 2


def test_chains_fuse_up_to_a_broadcast_or_a_library_call():
    assert ops_left(lambda x: do.where(x > 0, x * x + 1, -x).sqrt(), [4]) == ["fused"]
    assert ops_left(lambda x: (x * 2).exp() + 1, [4]) == ["multiply", "exp", "add"]
    assert ops_left(lambda x, b: x + b * 2, [4, 2], [2]) == ["multiply", "add"]
    assert ops_left(lambda x: [y := x * 2, y + 1], [4]) == ["fused"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_fused_chain_rounds_after_each_op(dtype):
    main, feed, y = recorded(lambda x: (x.astype(dtype) + 2.0**-12 - 1).astype("float32"), [2])
    assert static.Executor().run(main, feed, y)[0].tolist() == [0, 0]


def test_buffers_are_reused_and_the_profile_says_so():
    def deep(x):
        for _ in range(20):
            x = x.exp()
        return x

    profile = static.Executor().profile(*recorded(deep, [1024]))
    assert (profile.planned_bytes, profile.unshared_bytes) == (2 * 4096, 21 * 4096)
    (entry,) = profile.entries
    assert entry[:2] == ("exp", "float32[1024]") and entry.calls == 20 and entry.seconds > 0
    assert "test_passes.py:" in str(profile) and "8,192 bytes planned" in str(profile)


def test_plans_survive_the_growth_of_their_shared_buffer():
    with static.program_guard(main := static.Program()):
        total = (static.data("x", [None]).exp() + 1).sum()
    executor = static.Executor()
    for size in (1, 1000, 1, 5000, 1000):
        assert executor.run(main, {"x": np.zeros(size)}, total) == [2 * size]


def _write(a, b):
    target = a.clone()
    before = target * 1
    target[1:] = b[:-1]
    return before - target


MOVES = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a / b,
    lambda a, b: a * 0.3,
    lambda a, b: -a,
    lambda a, b: a.abs().sqrt(),
    do.maximum,
    lambda a, b: do.where(a > b, a, 0.0),
    lambda a, b: (a > b).astype("float32"),
    lambda a, b: a.astype("bfloat16"),
    lambda a, b: a.astype("float16"),
    lambda a, b: a.astype("float64"),
    lambda a, b: F.gelu(a),
    lambda a, b: F.softmax(a, 0),
    lambda a, b: a.tanh(),
    lambda a, b: a.T,
    lambda a, b: a[::-1],
    lambda a, b: a.reshape([-1]).reshape(b.shape),
    lambda a, b: a @ b.T,
    lambda a, b: (a * 2) @ (a * 2).T,
    lambda a, b: a + b.sum(0),
    lambda a, b: a - b.mean(1, keepdim=True),
    lambda a, b: do.full(a.shape, 0.1) * 3,
    lambda a, b: a + do.arange(a.shape[0]),
    lambda a, b: do.rand(a.shape),
    lambda a, b: do.assign(b, a),
    lambda a, b: a.add_(1),
    _write,
]
graphs = st.lists(
    st.tuples(st.integers(0, len(MOVES) - 1), st.integers(1, 4), st.integers(1, 6), st.booleans()),
    min_size=4,
    max_size=14,
)


def play(graph, x, state):
    """Apply each move, twice for some, to recent values. Return the last and a few others."""
    values = [state, x]
    for move, a, b, twice in graph:
        operands = [values[-min(back, len(values))] for back in (a, b)]
        values.extend(MOVES[move](*operands) for _ in range(1 + twice))
    return values[::-5]


@pytest.mark.in_turns("alone", always=None)
@pytest.mark.parametrize("alone", [*passes.PASSES, None], ids=lambda f: f.__name__ if f else "all")
@settings(max_examples=30)
@given(graph=graphs, size=st.sampled_from([3, 17]))
def test_random_graphs_keep_eagers_bits(alone, graph, size):
    first, *batches = np.random.default_rng(size).standard_normal((3, size, size), "float32")
    do.seed(1)
    state = do.to_tensor(first)
    expected = [[t.numpy() for t in play(graph, do.to_tensor(x), state)] for x in batches]

    do.seed(1)
    recorded_state, executor = do.to_tensor(first), static.Executor()
    with static.program_guard(main := static.Program()):
        fetches = play(graph, static.data("x", [None, None]), recorded_state)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes, "PASSES", (passes.prune, alone) if alone else passes.PASSES)
        assert_same_bits([executor.run(main, {"x": x}, fetches) for x in batches], expected)
    assert_same_bits(recorded_state, state)
