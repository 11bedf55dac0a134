"""Attention's two paths, cuDNN and tiles, against a float64 formula and across the modes."""

import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest

import dualopt
from dualopt import amp, nn, static
from dualopt.kernels.attention import cudnn, tiles
from dualopt.kernels.cuda.cudnn import is_usable
from dualopt.kernels.cuda.paths import plain_path
from dualopt.kernels.places import device_at
from tests.bits import assert_same_bits

attend = nn.functional.scaled_dot_product_attention

TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 3e-3, "bfloat16": 2e-2}


@dataclass(frozen=True)
class Case:
    dtype: str = "bfloat16"
    batch: int = 3
    queries: int = 37
    keys: int | None = None
    heads: int = 4
    shared: int = 4
    size: int = 16
    value_size: int | None = None
    causal: bool = False
    mask: str | None = None
    p: float = 0.0
    layout: str = "packed"

    def arrays(self):
        """Return q, k, v and the result's gradient, in values that the dtype holds."""
        keys, wide = self.keys or self.queries, self.value_size or self.size
        shapes = [(self.queries, self.heads, self.size), (keys, self.shared, self.size)]
        shapes += [(keys, self.shared, wide), (self.queries, self.heads, wide)]
        rng = np.random.default_rng(0)
        return [self.rounded(rng.normal(size=(self.batch, *shape))) for shape in shapes]

    def rounded(self, x):
        return dualopt.to_tensor(x, self.dtype, "cpu").numpy().astype("float64")

    def mask_array(self):
        if self.mask is None:
            return None
        rng, keys = np.random.default_rng(1), self.keys or self.queries
        if self.mask in ("padding", "far"):  # on the left; the last example is all padding
            firsts = np.linspace(0, keys, self.batch).reshape(-1, 1, 1, 1)
            visible = np.arange(keys) >= firsts
            return visible if self.mask == "padding" else self.rounded(np.where(visible, 0, -1e4))
        shape = (self.heads if self.mask == "by head" else 1, self.queries, keys)
        added = np.where(rng.random(shape) < 0.2, -np.inf, self.rounded(rng.normal(size=shape)))
        added[:, 2] = -np.inf
        return added

    def attend(self, q, k, v):
        mask = self.mask_array()
        if mask is not None:
            mask = dualopt.to_tensor(mask, None if mask.dtype == bool else self.dtype)
        return attend(q, k, v, mask, self.p, self.causal)

    def laid_out(self, *qkv):
        if self.layout == "packed":
            return dualopt.concat(qkv, 2).split([x.shape[2] for x in qkv], 2)
        if self.layout == "heads first":
            return [dualopt.concat([x.transpose(1, 2)]).transpose(1, 2) for x in qkv]
        if self.layout == "unaligned":
            return [dualopt.concat([x[..., :1], x], 3)[..., 1:] for x in qkv]
        return qkv

    def run(self, q, k, v, g):
        """Return the result and the three gradients."""
        for x in (q, k, v):
            x.stop_gradient = False
        out = self.attend(*self.laid_out(q, k, v))
        out.backward(g)
        return [out, q.grad, k.grad, v.grad]

    def survivors(self):
        """Recover dropout's mask from the result, by values that each show one key."""
        q, k, v, _ = (np.zeros_like(x) for x in self.arrays())
        (_, keys, _, size), found = v.shape, []
        for first in range(0, keys, size):
            dualopt.seed(5)
            shown = v + np.eye(keys, size, -first)[:, None]
            found.append(self.attend(*(dualopt.to_tensor(x, self.dtype) for x in (q, k, shown))))
        return (dualopt.concat(found, 3) != 0).numpy()[..., :keys].swapaxes(1, 2)

    def formula(self, kept):
        q, k, v, g = (x.swapaxes(1, 2) for x in self.arrays())
        k, v = (np.repeat(x, self.heads // self.shared, 1) for x in (k, v))
        scores, mask = q @ k.swapaxes(2, 3) / self.size**0.5, self.mask_array()
        if mask is not None:
            scores += np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
        if self.causal:
            scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
        raised = np.exp(scores - np.maximum(scores.max(-1, keepdims=True), -1e300))
        weights, factor = raised / np.maximum(raised.sum(-1, keepdims=True), 1), kept / (1 - self.p)
        by_weight = g @ v.swapaxes(2, 3) * factor
        by_score = weights * (by_weight - (weights * by_weight).sum(-1, keepdims=True))
        by_score /= self.size**0.5
        shared = by_score.swapaxes(2, 3) @ q, (weights * factor).swapaxes(2, 3) @ g
        dk, dv = (x.reshape(self.batch, self.shared, -1, *x.shape[2:]).sum(2) for x in shared)
        return [x.swapaxes(1, 2) for x in ((weights * factor) @ v, by_score @ k, dk, dv)]

    def errors(self):
        """Return each result's largest error, as a share of its largest value."""
        expected = self.formula(self.survivors() if self.p else 1)
        dualopt.seed(5)
        found = self.run(*(dualopt.to_tensor(x, self.dtype) for x in self.arrays()))
        pairs = zip(found, expected, strict=True)
        return [abs(x.numpy().astype("float64") - y).max() / abs(y).max() for x, y in pairs]


FOR_CUDNN = {
    "causal": Case(causal=True),
    "grouped, unaligned": Case("float16", shared=2, layout="unaligned"),
    "padding": Case(mask="padding"),
    "causal padding, heads first": Case(mask="padding", causal=True, layout="heads first"),
    "large finite padding": Case(mask="far", layout="dense"),
    "added, one shared head": Case("float16", mask="added", shared=1),
    "causal dropout": Case(causal=True, p=0.25),
    "grouped dropout with padding": Case(mask="padding", p=0.25, shared=2),
}
FOR_TILES = {
    "float32": Case("float32", causal=True, mask="padding", shared=2, p=0.25),
    "more keys": Case("float64", keys=45, value_size=3, causal=True, layout="unaligned"),
    "fewer keys": Case("float64", keys=20, causal=True, mask="by head", shared=2, layout="dense"),
    "odd size": Case(size=12, mask="added", layout="heads first"),
    "one query": Case("float16", queries=1, keys=9, layout="dense"),
}
LARGE = {
    "long": Case(batch=2, queries=640, size=64, causal=True),
    "long dropout": Case(batch=2, queries=300, size=128, shared=2, causal=True, p=0.1),
    "long padding": Case("float16", queries=515, size=64, mask="padding"),
}
CASES = FOR_CUDNN | FOR_TILES | LARGE


@pytest.fixture
def tiled(monkeypatch):
    """The passes that have been bound in tiles."""
    passes = []
    for name in ("bind_forward", "bind_backward"):

        def spy(*args, name=name, real=getattr(tiles, name)):  # noqa: B008
            passes.append(name)
            return real(*args)

        monkeypatch.setattr(tiles, name, spy)
    return passes


def cut_small(monkeypatch, heads):
    """Have a call of cuDNN take so many heads of 37 tokens, and a tile 10 of their queries."""
    monkeypatch.setattr(cudnn, "MOST_SCORES", heads * 37 * 37)
    for name in ("ON_HOST", "ON_GPU"):
        monkeypatch.setattr(tiles, name, tiles.Limits(heads * 37 * 16, 10))


@pytest.mark.parametrize(
    "name",
    [*FOR_CUDNN, *FOR_TILES, *(pytest.param(n, marks=pytest.mark.not_emulated) for n in LARGE)],
)
def test_the_result_and_its_gradients_match_the_formula(name, tiled):
    case = CASES[name]
    assert all(error < TOLERANCES[case.dtype] for error in case.errors())
    assert bool(tiled) == (name in FOR_TILES or not is_usable(device_at(None)))


@pytest.mark.parametrize(
    ("name", "heads"),
    [("grouped dropout with padding", 2), ("causal", 8), ("more keys", 3), ("float32", 8)],
)
def test_cutting_the_work_into_pieces_keeps_it_right(name, heads, monkeypatch):
    cut_small(monkeypatch, heads)
    assert all(error < TOLERANCES[CASES[name].dtype] for error in CASES[name].errors())


def test_each_piece_drops_its_own_share_of_weights(monkeypatch):
    cut_small(monkeypatch, 1)
    kept = Case(p=0.25).survivors()
    assert len({head.tobytes() for example in kept for head in example}) == 12
    assert abs(kept.mean() - 0.75) < 0.02


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("name", ["causal", "causal dropout"])
def test_the_backward_pass_takes_the_path_of_the_forward_pass(name, plain):
    if not is_usable(device_at(None)):
        pytest.skip("there is one path")
    case, runs = CASES[name], []
    for later in (plain, not plain):
        *qkv, g = (dualopt.to_tensor(x, case.dtype, stop_gradient=False) for x in case.arrays())
        dualopt.seed(5)
        with plain_path(plain):
            out = case.attend(*qkv)
        with plain_path(later):
            out.backward(g.detach())
        runs.append([x.grad for x in qkv])
    assert_same_bits(*runs)


def test_a_padding_mask_with_one_row_would_get_wrong_gradients(monkeypatch, pytestconfig):
    if pytestconfig.getoption("device") != "emulated":
        pytest.skip("it plants a fault that a later cuDNN may forgive")
    monkeypatch.setattr(cudnn._Binding, "_bias_shape", lambda self, block: (3, 1, 1, 37))
    out, *gradients = FOR_CUDNN["padding"].errors()
    assert out < TOLERANCES["bfloat16"] < min(gradients)


@pytest.mark.parametrize("name", ["grouped dropout with padding", "grouped, unaligned", "float32"])
def test_a_captured_step_leaves_the_bits_of_eager_with_new_dropout_each_time(name):
    case, runs = CASES[name], []

    def step(*inputs):
        return case.run(*(x.detach() for x in inputs))

    for function in (step, dualopt.jit.to_static(step)):
        dualopt.seed(3)
        inputs = [dualopt.to_tensor(x, case.dtype) for x in case.arrays()]
        runs.append([function(*inputs) for _ in range(4)])
    assert_same_bits(*runs)
    assert (runs[0][2][0] != runs[0][3][0]).any() == bool(case.p)


def test_views_of_a_projection_that_are_captured_as_arguments_keep_their_bits():
    case = CASES["causal"]
    views = case.laid_out(*(dualopt.to_tensor(x, case.dtype) for x in case.arrays()[:3]))
    assert_same_bits(dualopt.jit.to_static(case.attend)(*views), case.attend(*views))


def test_a_plan_moves_nothing_around_attention_on_a_packed_projection():
    with static.program_guard(main := static.Program()):
        x, g = (
            static.data("x", [None, 16, 48], "bfloat16"),
            static.data("g", [None, 16, 16], "bfloat16"),
        )
        x.stop_gradient = False
        out = attend(*x.reshape([0, 0, 6, 8]).split(3, 2), is_causal=True).flatten(2)
        out.backward(g)
        fetches = [out, x.grad]
    feed = {v.name: dualopt.randn([2, *v.shape[1:]], "bfloat16") for v in (x, g)}
    text = str(static.Executor().optimized(main, feed, fetches))
    assert "attention_grad" in text and "concat" not in text and "unslice" not in text


def test_weights_on_request_are_dropped_as_they_are_without():
    layers = [nn.MultiHeadAttention(8, 2, 0.5, need_weights=wanted) for wanted in (False, True)]
    layers[1].set_state_dict(layers[0].state_dict())
    x, results = dualopt.randn([2, 5, 8]), []
    for layer in layers:
        dualopt.seed(1)
        results.append(layer(x))
    np.testing.assert_allclose(results[0].numpy(), results[1][0].numpy(), atol=1e-5)


def test_a_mask_that_needs_a_gradient_gets_one():
    case = Case("float64", mask="added", shared=2)
    q, k, v, g = map(dualopt.to_tensor, case.arrays())
    mask, step = case.mask_array(), np.random.default_rng(2).normal(size=(37, 37)) * 1e-6
    attend(q, k, v, leaf := dualopt.to_tensor(mask, stop_gradient=False)).backward(g)
    up, down = (
        (attend(q, k, v, dualopt.to_tensor(mask + s)) * g).sum().item() for s in (step, -step)
    )
    assert (leaf.grad.numpy() * step).sum() == pytest.approx((up - down) / 2, rel=1e-6)


def test_keys_that_a_batch_shares_get_the_sum_of_its_gradients():
    case = Case("float64", layout="dense")
    q, k, v, g = case.arrays()
    shared = case.run(*map(dualopt.to_tensor, (q, k[:1], v[:1], g)))
    repeated = case.run(*map(dualopt.to_tensor, (q, k[[0] * 3], v[[0] * 3], g)))
    assert_same_bits(shared, [*repeated[:2], *(x.sum(0, keepdim=True) for x in repeated[2:])])


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_nothing_to_attend_to_gives_zeros(batch, queries, keys):
    q, k, v, g = (dualopt.ones([batch, n, 2, 4]) for n in (queries, keys, keys, queries))
    found = Case(layout="dense", p=0.5).run(q, k, v, g)
    assert_same_bits(found, [dualopt.zeros_like(x) for x in (g, q, k, v)])


def test_a_program_for_evaluation_drops_nothing_and_can_be_saved(tmp_path):
    with static.program_guard(main := static.Program()):
        x = static.data("x", [None, None, 6, 4])
        out = attend(*x.split(3, 2), dropout_p=0.5, is_causal=True)
    static.save_inference_model(
        tmp_path / "m", [x], [out], executor := static.Executor(), program=main
    )
    loaded, _, fetches = static.load_inference_model(tmp_path / "m", executor)
    given = dualopt.randn([2, 5, 6, 4])
    expected = [attend(*given.split(3, 2), is_causal=True)]
    assert_same_bits(executor.run(main.clone(for_test=True), {"x": given}, [out]), expected)
    assert_same_bits(executor.run(loaded, {"x": given}, fetches), expected)


def test_auto_cast_treats_attention_as_a_product():
    x = dualopt.ones([1, 2, 1, 4])
    for black, dtype in ((None, "bfloat16"), (["matmul"], "float32")):
        with amp.auto_cast(dtype="bfloat16", custom_black_list=black):
            assert attend(x, x, x).dtype == dtype


@pytest.mark.host_only
def test_no_matrix_of_scores_is_kept():
    case = Case("float32", batch=1, queries=4096, heads=1, shared=1, size=8, layout="dense")
    inputs = [dualopt.to_tensor(x, "float32") for x in case.arrays()]
    case.run(*inputs)  # compiling takes memory too
    tracemalloc.start()
    try:
        case.run(*inputs)
        assert tracemalloc.get_traced_memory()[1] < 4096 * 4096 * 4 / 8
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(1, 2, 2, 4), (1, 2, 2, 3), (1, 2, 2, 4)], "do not fit"),
        ([(1, 2, 2, 4), (1, 2, 2, 4), (1, 3, 2, 4)], "do not fit"),
        ([(1, 2, 3, 4), (1, 2, 2, 4), (1, 2, 2, 4)], "3 heads cannot attend to keys with 2"),
        ([(1, 2, 2, 4)] * 3 + [(3, 2)], "does not broadcast"),
    ],
)
def test_shapes_that_do_not_fit_are_named(shapes, message):
    with pytest.raises(ValueError, match=message):
        attend(*map(dualopt.ones, map(list, shapes)))
