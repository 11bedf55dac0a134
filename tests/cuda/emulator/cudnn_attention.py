"""cuDNN's attention, as a card showed it: what it takes, what it declines, and its one trap."""

import math

import numpy as np

from tests.cuda.emulator.cudnn import Operation, cudnnGraphNotSupportedError, data_type
from tests.cuda.emulator.machine import RefusedError


def _is_dense(tensor):
    return tensor.stride == [math.prod(tensor.dim[at + 1 :]) for at in range(4)]


def _check(q, k, v, others, statistics, *, attn_scale, use_causal_mask, bias=None, dropout=None):
    batch, _, length, size = q.dim
    if q.data_type == data_type.FLOAT or size % 8 or size > 256 or length == k.dim[2] == 1:
        raise cudnnGraphNotSupportedError
    seen = statistics.dim == [*q.dim[:3], 1] and statistics.data_type == data_type.FLOAT
    seen &= _is_dense(statistics) and attn_scale > 0 and k.dim == v.dim
    for x in (q, k, v, *others):  # heads side by side, as in a projection
        row = x.stride[2]
        seen &= x.dim == [batch, x.dim[1], length, size] and x.data_type == q.data_type
        seen &= x.stride == [length * row, size, row, 1] and row % 8 == 0 and row >= x.dim[1] * size
    if bias is not None:
        seen &= bias.dim[0] in (1, batch) and bias.dim[1:] in ([1, length, length], [1, 1, length])
        seen &= _is_dense(bias) and bias.data_type == q.data_type and not use_causal_mask
    if dropout is not None:
        seen &= 0 < dropout[0] < 1
        seen &= all((x.dim, x.data_type) == ([1] * 4, data_type.INT64) for x in dropout[1:])
    if not seen:
        raise RefusedError("attention in this form has not been seen to be right")


def _each_head(x, q):
    return np.repeat(x, q.shape[1] // x.shape[1], axis=1)


def _scores(read, q, k, *, attn_scale, use_causal_mask, bias=None, dropout=None):
    """Return the scores, and dropout's factor for each."""
    scores = attn_scale * q @ _each_head(k, q).swapaxes(2, 3)
    if bias is not None:
        if not np.isfinite(read(bias)).all():
            raise RefusedError("only a finite bias has been seen to be right")
        scores += read(bias)
    if use_causal_mask:
        scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
    if dropout is None:
        return scores, 1
    p, *words = dropout
    draws = np.random.default_rng([read(word).item() for word in words]).random(scores.shape)
    return scores, (draws >= p) / (1 - p)


def sdpa(*, q, k, v, generate_stats, **options):
    def check(out, statistics, barred):
        _check(q, k, v, [out], statistics, **options)
        return 0

    def compute(read):
        scores, factors = _scores(read, read(q), read(k), **options)
        log_sums = np.logaddexp.reduce(scores, axis=-1, keepdims=True)
        return (np.exp(scores - log_sums) * factors) @ _each_head(read(v), scores), log_sums

    return Operation(1 + generate_stats, check, compute)


def sdpa_backward(*, q, k, v, o, dO, stats, use_deterministic_algorithm, **options):  # noqa: N803
    def check(*gradients, barred):
        if not use_deterministic_algorithm:
            raise RefusedError("the default backward pass does not repeat")
        _check(q, k, v, [o, dO, *gradients], stats, **options)
        return 2 * math.prod(q.dim[:3]) * k.dim[2]

    def compute(read):
        given, bias = dict(options), options.get("bias")
        if bias is not None and bias.dim[2] == 1:  # the trap: no error, and wrong gradients
            del given["bias"]
        scores, factors = _scores(read, read(q), read(k), **given)
        weights, g = np.exp(scores - read(stats)), read(dO)
        by_weight = g @ _each_head(read(v), scores).swapaxes(2, 3) * factors
        by_score = weights * (by_weight - (g * read(o)).sum(-1, keepdims=True))
        by_score *= options["attn_scale"]
        shared = by_score.swapaxes(2, 3) @ read(q), (weights * factors).swapaxes(2, 3) @ g
        summed = (x.reshape(*k.dim[:2], -1, *k.dim[2:]).sum(2) for x in shared)
        return by_score @ _each_head(read(k), scores), *summed

    return Operation(3, check, compute)
