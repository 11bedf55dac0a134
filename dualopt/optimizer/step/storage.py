"""Storage: the codec in which a traced step finds the parameter and each quantity of its state."""

import zlib
from collections.abc import Mapping
from functools import partial
from typing import Any

from dualopt.kernels.codecs.codec import Codec, StateCodec
from dualopt.kernels.codecs.four_bit import FourBit, RelativeFourBit
from dualopt.kernels.codecs.low_bit import EightBit
from dualopt.kernels.codecs.masters import Compact, Mastered, StochasticBfloat16
from dualopt.kernels.codecs.noise import derive, rounding_bits
from dualopt.kernels.codecs.plain import OfShape, PerTensor, Plain
from dualopt.kernels.codecs.sixteen_bit import SixteenBit
from dualopt.kernels.dtypes import FLOAT64, INT64, UINT64, compute_dtype
from dualopt.kernels.ir.access import FIRST, index, row, word
from dualopt.kernels.ir.nodes import ROW_SIZE, Store
from dualopt.kernels.ir.trace import Operand, TraceError, Value, typed
from dualopt.optimizer.declarations import Accumulator
from dualopt.optimizer.definition import Definition
from dualopt.optimizer.language.shapes import state_shape
from dualopt.optimizer.state import layout
from dualopt.optimizer.state.layout import Initial, Quantity
from dualopt.optimizer.state.widths import is_exact
from dualopt.optimizer.step import slots
from dualopt.optimizer.step.overall import newest_slot
from dualopt.optimizer.step.signature import Signature

_WEIGHTS = zlib.crc32(slots.PARAMETER.encode())
"""The stream of noise that rounds the weights, from which the others are numbered."""


class Storage:
    """The state of one signature. A quantity joins it when a trace first touches that."""

    def __init__(self, definition: Definition, signature: Signature) -> None:
        self._definition, self._signature = definition, signature
        self._dtype, self._choices = compute_dtype(signature.dtype), dict(signature.choices)
        self.quantities: dict[str, Quantity] = {}
        self.count = self.keep(layout.STEP, PerTensor("", INT64)).read()

    def keep(self, name: str, codec: StateCodec, **described: Any) -> StateCodec:
        """Add a quantity to the state, and return its codec in the slots that the plan fills."""
        declared = self._definition.accumulators.get(name)
        is_broadcast = declared is not None and declared.per != "element"  # so it is read often
        offload = self._signature.offload and not is_broadcast
        self.quantities[name] = Quantity(codec, offload=offload, **described)
        return codec.named(slots.state_slot(name))

    def _noise(self, stream: str) -> Value:
        """Return random bits that depend on the seed, parameter, step, stream and element."""
        kept = PerTensor("", INT64)
        own = self.keep(layout.NOISE, kept, initial=Initial.NOISE_KEY, optional=True).read()
        key = derive(derive(own.view(UINT64), self.count.view(UINT64)), typed(_WEIGHTS, UINT64))
        first = word(FIRST)
        if self._signature.by_rows:
            first = first + row() * (word(slots.WHOLE_ROW_SIZE) - word(ROW_SIZE))
        return rounding_bits(key, first, index(), zlib.crc32(stream.encode()) ^ _WEIGHTS)

    def parameter(self) -> Codec:
        """Return the codec of the parameter, with its master."""
        plain, master = Plain(slots.PARAMETER, self._signature.dtype), self._signature.master
        if self._signature.stochastic:
            return StochasticBfloat16(plain, self._noise(plain.name))
        if master is None:
            return plain
        if master == layout.MASTER:
            return Mastered(plain, self.copy_of_weights(master).name)
        kept = Plain("", layout.MASTERS[master])
        codec = Compact(plain, Plain(self.keep(master, kept, optional=True).name, kept.dtype).slot)
        return codec.rounding_by(partial(self._noise, plain.name))

    def copy_of_weights(self, name: str) -> StateCodec:
        """Return the codec of a quantity that starts as the weights, also after a load."""
        return self.keep(name, Plain("", self._dtype), initial=Initial.PARAMETER, optional=True)

    def accumulator(self, name: str) -> StateCodec:
        """Return the codec of one of the rule's accumulators."""
        declared = self._definition.accumulators[name]
        if declared.scalar:
            return self.keep(name, PerTensor("", FLOAT64), initial=declared.initial)
        if declared.per == "optimizer":
            return PerTensor(newest_slot(name).name, FLOAT64)
        if self._definition.starts_as_weights(name):
            return self.keep(name, Plain("", self._dtype), initial=Initial.PARAMETER)
        if declared.per != "element" or declared.shape is not None:
            return self.keep(name, self._shaped(name, declared), initial=declared.initial)
        codecs = self._codecs(name, declared)
        pages = () if declared.history is None else (self._choices[declared.history],)
        codec = self.keep(
            name,
            codecs.pop(dict(self._signature.widths).get(name, 32)),
            others=tuple(codecs.values()),
            initial=declared.initial,
            pages=pages,
            sum_of=declared.sum_of,
            relative_to=declared.relative_to,
        )
        return codec.at(self.count % pages[0] if pages else 0, partial(self._noise, codec.name))

    def _shaped(self, name: str, declared: Accumulator) -> StateCodec:
        shape, form = state_shape(name, declared), self._signature.form
        is_sharded = form is not None and form.split and shape == form.shape  # as all of that shape
        return Plain("", self._dtype) if is_sharded else OfShape("", self._dtype, shape)

    def _codecs(self, name: str, declared: Accumulator) -> dict[int, StateCodec]:
        """Return an accumulator's codec for each number of bits."""
        dtype, by_rows, signed = self._dtype, self._signature.by_rows, not declared.nonnegative
        if is_exact(self._definition, name, self._choices):
            return {32: Plain("", dtype)}
        return {
            32: Plain("", dtype),
            16: SixteenBit("", dtype, declared.nonnegative),
            8: EightBit("", dtype, signed, declared.keeps_sign, by_rows=by_rows),
            4: FourBit("", dtype, signed, declared.keeps_sign, by_rows=by_rows)
            if declared.relative_to is None
            else RelativeFourBit("", dtype, by_rows=by_rows),
        }

    def _linked(self, name: str, changed: Mapping[str, Operand]) -> StateCodec:
        """Return an accumulator's codec, which knows the one that it may be relative to."""
        codec, other = self.accumulator(name), self._definition.accumulators[name].relative_to
        if other is None or not isinstance(codec, RelativeFourBit):
            return codec
        base = self.accumulator(other)
        new = base.rounded(typed(changed[other], self._dtype)) if other in changed else base.read()
        return codec.over(base.read(), new)

    def read(self, name: str) -> Value:
        """Return an accumulator's value."""
        return self._linked(name, {}).read()

    def as_stored(self, name: str, value: Value) -> Value:
        """Return what the next step will read, if this one stores `value`."""
        if (other := self._definition.accumulators[name].relative_to) is not None:
            raise TraceError(
                f"as_stored does not support {name!r}, which is declared with relative_to={other!r}"
            )
        return self.accumulator(name).rounded(value)

    def write(self, name: str, changed: Mapping[str, Operand]) -> list[Store]:
        """Return the stores of one of the accumulators that a rule has changed."""
        return self._linked(name, changed).write(changed[name])

    def check_pairs(self, changed: Mapping[str, Operand]) -> None:
        """Raise unless each accumulator changes together with the one that it is relative to."""
        for name, declared in self._definition.accumulators.items():
            other, is_used = declared.relative_to, name in self.quantities or name in changed
            if other is not None and is_used and (name in changed) != (other in changed):
                raise TraceError(
                    f"{name!r} is relative to {other!r}, so the rule must return both or neither"
                )
