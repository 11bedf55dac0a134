"""Programs to save for inference. Together they hold every op that the release could save."""

import numpy as np

import dualopt as do
from dualopt import amp, nn, static
from dualopt.nn import functional as F
from tests.release.values import numbers


def _weights(*shapes):
    return [do.to_tensor(numbers(shape, 50 + at)) for at, shape in enumerate(shapes)]


def _attention(x, labels):
    q, k, v = x, x * 0.5, x.tanh()
    length = x.shape[1]
    return [
        F.scaled_dot_product_attention(q, k, v),
        F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.25),
        F.scaled_dot_product_attention(q, k, v, do.ones([length, length], "bool").triu()),
        F.scaled_dot_product_attention(q, k, v, x[0, :, 0, :1] * x[0, :, 1, 0]),
        F.scaled_dot_product_attention(q, k[:, :, :2], v[:, :, :2], dropout_p=0.5),
        nn.MultiHeadAttention(24, 2)(x.flatten(2)),
        nn.TransformerEncoderLayer(6, 2, 8, activation="gelu")(x[:, :, 0]),
    ]


def _convolution(x, labels):
    full, grouped, bias = _weights((2, 3, 3, 3), (6, 1, 2, 2), (2,))
    return [
        F.conv2d(x, full, bias, padding="SAME"),
        F.conv2d(x, full, stride=2, padding=[1, 2]),
        F.conv2d(x, grouped, dilation=2, groups=3),
        F.conv2d(x.transpose([0, 2, 3, 1]), full, bias, data_format="NHWC"),
    ]


def _pooling(x, labels):
    return [
        F.max_pool2d(x, 2),
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 2, 1, 1),
        F.avg_pool2d(x, 3, 2, 1, exclusive=False),
        F.adaptive_avg_pool2d(x, [2, 3]),
    ]


def _normalization(x, labels):
    mean, spread, scale, shift, gain, bias = _weights(*[(3,)] * 4, (4, 6), (4, 6))
    return [
        F.batch_norm(x, mean, spread.square(), scale, shift),
        nn.BatchNorm2D(3)(x),
        nn.BatchNorm1D(6)(x[:, 0, 0]),
        F.layer_norm(x, 6),
        F.layer_norm(x, [4, 6], gain, bias, 0.125),
        F.softmax(x, 1),
        F.log_softmax(x),
    ]


def _split(x, labels):
    parts = [*x.split(3, -1), *x.split([1, -1, 2], 2), *x.split([1, -1])]
    return [*parts, do.concat([x, x[:1]]), x.T.contiguous(), x[labels % 2], x[:1].expand(x.shape)]


def _cross_entropy(x, labels):
    logits, (weight, table) = x[:, 0, 0], _weights((6,), (6, 2))
    return [
        F.cross_entropy(logits, labels),
        F.cross_entropy(logits, labels, reduction="none", ignore_index=2),
        F.cross_entropy(logits, labels, weight.abs(), label_smoothing=0.125),
        F.cross_entropy(logits, F.softmax(-logits), soft_label=True, reduction="sum"),
        F.cross_entropy(F.softmax(logits), labels, use_softmax=False),
        F.one_hot(labels, 6),
        F.embedding(labels, table, padding_idx=2),
    ]


def _elementwise(x, labels):
    x, y = x[:, 0, 0], x[:, 1, 1].abs() + 0.5
    unary = "neg abs sign floor ceil round exp expm1 sin cos tanh erf isnan isinf isfinite"
    binary = "add subtract multiply divide floor_divide remainder maximum minimum equal not_equal"
    binary += " less_than less_equal greater_than greater_equal"
    return [
        *(getattr(do, name)(x) for name in unary.split()),
        *(getattr(do, name)(x, y) for name in binary.split()),
        *(f(y) for f in (do.sqrt, do.log, do.log1p)),
        *(f(x) for f in (F.relu, F.sigmoid, F.silu, F.gelu)),
        *(f(x > 0, y > 1) for f in (do.logical_and, do.logical_or, do.logical_xor)),
        *(F.gelu(x, True), y**x, ~(x > 0), do.where(x > 0, x, y), x.astype("int32")),
    ]


def _reductions(x, labels):
    folds = [do.sum, do.mean, do.max, do.min, do.argmax, do.argmin]
    return [*(f(x, 2) for f in folds), (x > -1).all(-1), (x > 1).any(1), x @ x.mT]


def _made_and_written(x, labels):
    """Of a random value, only what every draw shares is kept."""
    rows, (total,) = x.shape[0], _weights((6,))
    total.add_(x[0, 0, 0])
    total[labels[:1]] = 0.5
    draws = [do.rand([rows]) < 1, do.randn([rows]).isfinite(), do.randint(3, 4, [rows])]
    return [total * 2, do.arange(rows), do.full([rows], 2.5), *draws, do.randperm(5).sum()]


def _half_precision(x, labels):
    with amp.auto_cast(dtype="bfloat16"):
        return [nn.Linear(6, 2)(x), F.conv2d(x, *_weights((2, 3, 3, 3)))]


_BUILDERS = [_attention, _convolution, _pooling, _normalization, _split, _cross_entropy]
_BUILDERS += [_elementwise, _reductions, _made_and_written, _half_precision]
PROGRAMS = {build.__name__[1:]: build for build in _BUILDERS}


def results_of(prefix):
    """Run a saved program at two sizes of its free axis."""
    program, names, fetches = static.load_inference_model(prefix, executor := static.Executor())
    results = {}
    for rows in (2, 3):
        arrays = [numbers((rows, 3, 4, 6), rows), np.int64([2, 5, 0][:rows])]
        found = executor.run(program, dict(zip(names, arrays, strict=True)), fetches)
        results[f"{prefix.name} {rows} types"] = [f"{a.dtype.name}{a.shape}" for a in found]
        results[f"{prefix.name} {rows}"] = np.concatenate(
            [a.astype("float32").ravel() for a in found]
        )
    return results


def write(folder):
    from dualopt.static.forms import FORMS

    results, unused = {}, set(FORMS)
    for name, build in PROGRAMS.items():
        do.seed(7)
        main, startup, executor = static.Program(), static.Program(), static.Executor()
        with static.program_guard(main, startup):
            feeds = [static.data("x", [None, 3, 4, 6]), static.data("labels", [None], "int64")]
            fetches = build(*feeds)
        executor.run(startup)
        static.save_inference_model(folder / name, feeds, fetches, executor, program=main)
        unused -= {op for op, *_ in do.load(folder / f"{name}.program.safetensors")["ops"]}
        results |= results_of(folder / name)
    assert not unused, f"no sample holds {sorted(unused)}"
    return results
