"""Attention by cuDNN's repeatable algorithms, in the forms that were checked on a card.

Sizes, dtypes and options decide whether cuDNN is used, and layouts never do: an operand that does
not lie as a projection's heads do is copied first.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dualopt.kernels.attention.problem import Attention, Block, part
from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.codecs.noise import derive
from dualopt.kernels.cuda.cudnn import ALIGNMENT, Graph, Layout, find_graph, is_usable
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, HALVES, INT64, UINT64, DType
from dualopt.kernels.ir.access import index
from dualopt.kernels.ir.reductions import line_max
from dualopt.kernels.ir.trace import Value, maximum, typed, where
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import Formula, bind_pointwise, unchanged
from dualopt.kernels.scratch import SharedScratch

MOST_SCORES = 1 << 27
"""In one call. The repeatable backward pass needs two bytes of workspace for each."""

_FEWEST_QUERIES = 16  # decoding has a new form at each token, and a graph takes long to build
# It hides a key, and the softmax's arithmetic stays finite.
_LOWEST_BIAS = {FLOAT16: -65504.0, BFLOAT16: -(2.0**24)}
_LARGEST_OFFSET = 64
_WORD = Layout(INT64, (1, 1, 1, 1), (1, 1, 1, 1))


class _Options(NamedTuple):
    scale: float
    causal: bool
    biased: bool
    dropout: float

    def keywords(self, *extras: Any) -> dict[str, Any]:
        """`extras` are the tensors of the bias, and of dropout's seed and offset."""
        keywords: dict[str, Any] = {"attn_scale": self.scale, "use_causal_mask": self.causal}
        if self.biased:
            keywords["bias"] = extras[0]
        if self.dropout:
            keywords["dropout"] = (self.dropout, *extras[-2:])
        return keywords


def _describe_forward(graph: Any, *given: Any) -> Any:
    q, k, v, *extras, options = given
    return graph.sdpa(q=q, k=k, v=v, generate_stats=True, **options.keywords(*extras))


def _describe_backward(graph: Any, *given: Any) -> Any:
    q, k, v, out, dout, statistics, *extras, options = given
    tensors = {"q": q, "k": k, "v": v, "o": out, "dO": dout, "stats": statistics}
    keywords = options.keywords(*extras)
    return graph.sdpa_backward(**tensors, use_deterministic_algorithm=True, **keywords)


def _added(mask: Value, last: Value) -> Value:
    bias = where(mask, typed(0, FLOAT32), -math.inf) if mask.dtype == BOOL else mask
    return where(index() <= last, bias, -math.inf)


def _bias(mask: Value, last: Value, lowest: Value) -> Value:
    """Return a finite bias of the same softmax, which is 0 for a row that sees no key.

    A row that is far from 0 is moved there: its log-sum would lose the digits that gradients need.
    """
    bias = _added(mask, last)
    largest = line_max(bias)
    moved = bias - where(abs(largest) > _LARGEST_OFFSET, largest, 0)
    return where(largest == -math.inf, 0, maximum(moved, lowest.astype(FLOAT32)))


def _sees_any(bias: Value, mask: Value, last: Value) -> Value:
    """`bias` only gives the line its length."""
    return line_max(_added(mask, last)) != -math.inf


def _where_seeing(x: Value, sees: Value) -> Value:
    return where(sees, x, 0)


def _seed_and_offset(seed: Value, number: Value) -> Value:
    """Fill words of which the first is a block's own seed, and the others are 0."""
    own = derive(seed.astype(UINT64), number.astype(UINT64)) >> 1
    return where(index() == 0, own.astype(INT64), 0)


def _dense(dtype: DType, *shape: int) -> Layout:
    return Layout(dtype, shape, tuple([math.prod(shape[at + 1 :]) for at in range(len(shape))]))


def _heads(x: Array, shape: Sequence[int] | None = None) -> Layout:
    """Return `[batch, length, heads, size]` as cuDNN's axes. With `shape`, it is a dense array."""
    batch, length, heads, size = shape or x.shape
    row = heads * size if shape else x.strides[1] // x.dtype.itemsize
    return Layout(x.dtype, (batch, heads, length, size), (length * row, size, row, 1))


def is_checked_form(problem: Attention) -> bool:
    """Return whether cuDNN's gradients were seen to be right for such sizes and options."""
    mask, size = problem.mask, problem.q.shape[3]
    return bool(
        problem.queries == problem.keys >= _FEWEST_QUERIES
        and size == problem.v.shape[3]
        and (mask is None or mask.shape[1] == 1)
    )


class _Binding:
    """Collects the calls of one pass."""

    def __init__(self, device: Device, problem: Attention) -> None:
        self._device, self._problem, self.shared = device, problem, SharedScratch(device)
        self._calls: list[Call] = []
        biased = problem.mask is not None  # the bias is then causal itself
        self._options = _Options(
            problem.scale, problem.causal and not biased, biased, problem.dropout
        )
        per_head = problem.group * problem.queries * problem.keys
        self._blocks = list(problem.blocks(MOST_SCORES // per_head))

    def _shape(self, x: Array, block: Block) -> tuple[int, ...]:
        examples, heads = block.shape
        return examples, x.shape[1], heads * x.shape[2] // self._problem.k.shape[2], x.shape[3]

    def _cut(self, x: Array, block: Block) -> Array:
        """Return a block's part of `[batch, length, heads, size]`."""
        group = x.shape[2] // self._problem.k.shape[2]
        heads = slice(block.heads.start * group, block.heads.stop * group)
        return part(x, block.examples, slice(None), heads)

    def _statistics(self, block: Block) -> Array:
        return self._cut(self._problem.statistics.swapaxes(1, 2), block).swapaxes(1, 2)

    def _bias_shape(self, block: Block) -> tuple[int, ...]:
        """A bias with one row for all queries gets silently wrong gradients, so it has them all."""
        problem = self._problem
        assert problem.mask is not None
        heads = 1 if problem.mask.shape[1] == 1 else block.shape[1] * problem.group
        return min(len(problem.mask), block.shape[0]), heads, problem.queries, problem.keys

    def _graph(self, block: Block, layouts: Sequence[Layout]) -> Graph | None:
        """Return the forward graph for q, k, v and out; with dout and gradients, the other."""
        problem = self._problem
        statistics = _dense(FLOAT32, *layouts[0].shape[:3], 1)
        extras = [_dense(problem.q.dtype, *self._bias_shape(block))] if self._options.biased else []
        extras += [_WORD, _WORD] if problem.dropout else []
        if len(layouts) == 4:
            describe, outs, inputs = _describe_forward, [layouts[3], statistics], layouts[:3]
        else:
            describe, outs, inputs = _describe_backward, [*layouts[5:]], [*layouts[:5], statistics]
        return find_graph(self._device, describe, outs, [*inputs, *extras], self._options)

    def is_supported(self, *, backward: bool) -> bool:
        """Return whether cuDNN takes each block's forward pass, and if asked its backward one."""
        q, k, v, out = self._problem[:4]
        for block in {block.shape: block for block in self._blocks}.values():
            dense = [_heads(x, self._shape(x, block)) for x in (q, k, v, out, out, q, k, v)]
            if not self._graph(block, dense[:4]) or (backward and not self._graph(block, dense)):
                return False
        return True

    def _run(self, formula: Formula, out: Array, *inputs: Any, along: int | None = None) -> Array:
        self._calls.append(bind_pointwise(self._device, formula, out, *inputs, along=along))
        return out

    def _lies_ready(self, x: Array, shape: tuple[int, ...]) -> bool:
        """Return whether only whole, aligned gaps after each position set it apart from dense."""
        (_, length, heads, size), item, row = shape, x.dtype.itemsize, x.strides[1]
        steps = zip(shape, x.strides, (length * row, row, size * item, item), strict=True)
        return bool(
            x.shape == shape
            and all(count == 1 or step == wanted for count, step, wanted in steps)
            and row >= heads * size * item
            and not (row % ALIGNMENT or self._device.address(x) % ALIGNMENT)
        )

    def _operand(self, x: Array, block: Block) -> Array:
        shape, x = self._shape(x, block), self._cut(x, block)
        if self._lies_ready(x, shape):
            return x
        return self._run(unchanged, self._device.scratch(shape, x.dtype), x)

    def _extras(self, number: int, block: Block) -> tuple[list[Array], Array | None]:
        """Return the graph's last inputs, and with a mask which queries see any key."""
        problem, new = self._problem, self._device.scratch
        extras, sees = [], None
        if problem.mask is not None:
            mask, shape = part(problem.mask, block.examples), self._bias_shape(block)
            if mask.shape[1] > 1:
                mask = self._cut(problem.mask.swapaxes(1, 2), block).swapaxes(1, 2)
            last: Any = problem.keys
            if problem.causal:
                last = self._run(index, new((problem.queries, 1), INT64))
            lowest = _LOWEST_BIAS[problem.q.dtype]
            bias = self._run(_bias, new(shape, problem.q.dtype), mask, last, lowest, along=3)
            sees = self._run(_sees_any, new((*shape[:3], 1), BOOL), bias, mask, last, along=3)
            extras, sees = [bias], sees.swapaxes(1, 2)
        if problem.dropout:
            apart = ALIGNMENT // INT64.itemsize
            words = self._run(_seed_and_offset, new((apart + 1,), INT64), problem.seed, number)
            extras += [words, words[apart:]]
        return extras, sees

    def _each_block(self) -> Iterator[tuple[Block, list[Array], list[Array], Array | None]]:
        for number, block in enumerate(self._blocks):
            with self.shared.frame():
                inputs = [self._operand(x, block) for x in self._problem[:3]]
                yield block, inputs, *self._extras(number, block)

    def _aligned(self, statistics: Array) -> Array:
        """Return a block's statistics, or scratch for them if they start at an odd place."""
        if self._device.address(statistics) % ALIGNMENT:
            return self._device.scratch(statistics.shape, statistics.dtype)
        return statistics

    def forward(self) -> Call | None:
        for block, inputs, extras, sees in self._each_block():
            out, kept = self._cut(self._problem.out, block), self._statistics(block)
            if (graph := self._graph(block, [_heads(x) for x in (*inputs, out)])) is None:
                return None
            statistics = self._aligned(kept)
            self._calls.append(graph.bind([out, statistics], [*inputs, *extras]))
            if statistics is not kept:
                self._run(unchanged, kept, statistics)
            if sees is not None:
                self._run(_where_seeing, out, out, sees)
        return in_turn(*self._calls)

    def backward(self, dout: Array, *gradients: Array) -> Call | None:
        for block, inputs, extras, sees in self._each_block():
            inputs.append(self._operand(self._problem.out, block))
            if sees is None:
                inputs.append(self._operand(dout, block))
            else:  # a query whose result has no gradient adds nothing to any other
                seeing = self._device.scratch(inputs[3].shape, dout.dtype)
                inputs.append(self._run(_where_seeing, seeing, self._cut(dout, block), sees))
            outs = [self._cut(x, block) for x in gradients]
            if (graph := self._graph(block, [_heads(x) for x in (*inputs, *outs)])) is None:
                return None
            statistics = self._aligned(kept := self._statistics(block))
            if statistics is not kept:
                self._run(unchanged, statistics, kept)
            self._calls.append(graph.bind(outs, [*inputs, statistics, *extras]))
        return in_turn(*self._calls)


def _binding(device: Device, problem: Attention) -> _Binding | None:
    """Return what binds a pass, if cuDNN does the forward one. Both passes ask just this.

    Only cuDNN can draw its dropout again, so it must then take the backward pass as well.
    """
    q = problem.q
    fits = q.dtype in HALVES and q.shape[3] % 8 == 0 and problem.dropout < 1 and problem.scale > 0
    if not (fits and is_checked_form(problem) and is_usable(device)):
        return None
    binding = _Binding(device, problem)
    return binding if binding.is_supported(backward=problem.dropout > 0) else None


def _required(call: Call | None) -> Call:
    if call is None:
        raise RuntimeError(
            "cuDNN takes this attention on dense arrays, but declines it on views of a projection. "
            "Pass copies of the queries, keys and values, or set DUALOPT_PLAIN_CUDA=1."
        )
    return call


def bind_forward(device: Device, problem: Attention) -> Call | None:
    """Return the call that fills `out` and `statistics`, or None if cuDNN is not to."""
    binding = _binding(device, problem)
    if binding is None:
        return None
    with binding.shared.serving():
        return _required(binding.forward())


def bind_backward(
    device: Device, problem: Attention, dout: Array, dq: Array, dk: Array, dv: Array
) -> Call | None:
    """Return the call that fills the three gradients, or None if cuDNN is not to."""
    binding = _binding(device, problem)
    if binding is None or not binding.is_supported(backward=True):
        return None
    with binding.shared.serving():
        return _required(binding.backward(dout, dq, dk, dv))
