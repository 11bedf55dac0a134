"""The plan of a step: the traced kernels bound to parameters, state and run-time numbers."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import numpy as np

from dualopt.eager.interrupts import uninterrupted
from dualopt.eager.tensor import Tensor
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import BOOL, FLOAT64
from dualopt.kernels.launch import Array, Column, Launch, Live, Words
from dualopt.kernels.pipeline import Merge, Shares
from dualopt.optimizer import percentile
from dualopt.optimizer.gate import GLOBAL_NORM, gate
from dualopt.optimizer.merging import runner_of
from dualopt.optimizer.placement import Ranks
from dualopt.optimizer.rows import Row
from dualopt.optimizer.state import State
from dualopt.optimizer.tracing import Definition, Signature, Traced, state_slot


def by_signature(rows: Sequence[Row]) -> dict[Signature, list[int]]:
    """Return the positions of the rows that share each launch."""
    shared = defaultdict(list)
    for at, row in enumerate(rows):
        shared[row.signature].append(at)
    return dict(shared)


def device_of(rows: Sequence[Row]) -> Device:
    """Return the device of these parameters, if they can all be updated in one step."""
    device = rows[0].share.tensor._device
    for row in rows:
        if row.share.tensor._device is not device:
            raise ValueError(
                f"parameter {rows[0].member.key!r} is on {device.place.name}, but "
                f"{row.member.key!r} is on {row.share.tensor.place.name}. "
                "Use one optimizer for each device."
            )
        if not device.is_writable(row.share.tensor._data):
            raise ValueError(f"parameter {row.member.key!r} lies in read-only memory")
    arrays = [row.share.tensor._data for row in rows]
    starts = zip(device.addresses(arrays), arrays, rows, strict=True)
    spans = sorted((at, at + a.nbytes, row.member.key) for at, a, row in starts if at and a.size)
    for (_, end, key), (start, _, other) in pairwise(spans):
        if start < end:
            raise ValueError(
                f"parameters {key!r} and {other!r} share memory. To tie weights, use one Parameter "
                "in both places."
            )
    return device


def misfit_error() -> ValueError:
    """Return the error for gradients that the kernels would misread."""
    return ValueError(
        "the gradients no longer have their parameters' dtypes and device. After "
        "converting a model, compute its gradients, or record its program, again."
    )


class UpdatePlan:
    """One step's launches. It keeps parameters and state alive, and never a gradient."""

    def __init__(
        self,
        definition: Definition,
        device: Device,
        rows: Sequence[Row],
        states: Sequence[State],
        traced: Callable[[Signature], Traced],
        groups: int,
        gate_tensors: Mapping[str, Tensor],
        ranks: Ranks | None,
    ) -> None:
        self.device = device
        self.position = {row.member.parameter: at for at, row in enumerate(rows)}
        self.rate: float | Tensor | None = None
        self._keys = [row.member.key for row in rows]
        self.in_order = list(range(len(rows)))
        self._state = [{name: tensor._data for name, tensor in s.items()} for s in states]

        # A kernel walks memory in order, so a strided parameter is updated in a dense twin.
        arrays = [row.share.tensor._data for row in rows]
        self._dense = [a if a.flags.c_contiguous else device.copy(a) for a in arrays]
        self._twins = [(a, d) for a, d in zip(arrays, self._dense, strict=True) if a is not d]

        self._locate = device.locator(self._dense)
        self._is_one_call = device.is_host and not self._twins and ranks is None

        names = definition.numbers
        self._numbers = device.mirror(np.zeros(2 + groups * len(names)))
        self._tensors: dict[int, Tensor] = {}
        multipliers = [[row.multipliers.get(name, 1.0) for name in names] for row in rows]
        self._multipliers = device.upload(np.array(multipliers))
        self._norms = device.zeros((4, len(rows)), FLOAT64)

        columns, global_norm = self._norm_columns(rows)
        rate, stride = device.address(self._numbers.array), 8 * len(names)
        self._gate_arrays = {name: tensor._data for name, tensor in gate_tensors.items()}
        self._gate_arrays["verdict"] = device.zeros((2,), BOOL)
        shared = {name: device.address(array) for name, array in self._gate_arrays.items()}
        shared |= {"rate": rate, "still scaled": rate + 8}
        columns |= {name: np.full(len(rows), address) for name, address in shared.items()}
        columns["group"] = rate + 16 + stride * np.array([row.member.group for row in rows])
        columns["multipliers"] = device.address(self._multipliers) + stride * np.arange(len(rows))
        columns["parameter"] = np.array(device.addresses(self._dense))
        sizes = np.array([array.size for array in arrays], np.int64)

        places = np.array([(row.share.first, row.member.parameter.size) for row in rows])
        measures: list[Launch | Merge] = []
        updates: list[Launch | Merge] = []
        for signature, chosen in by_signature(rows).items():
            kernels = traced(signature)
            own: dict[str, Column] = {name: column[chosen] for name, column in columns.items()}
            own["gradient"] = Live(chosen)
            for field in kernels.fields:
                own[state_slot(field)] = device.addresses([self._state[at][field] for at in chosen])
            shares = None if ranks is None else Shares(*places[chosen].T)
            for pipeline in kernels.before_gate:
                measures += pipeline.bind(device, sizes[chosen], own, shares)
            if kernels.ranking is not None:
                updates.append(
                    Launch(kernels.ranking, np.full(len(chosen), percentile.WINDOW), own)
                )
            updates += kernels.update.bind(device, sizes[chosen], own, shares)
        if gate_tensors:
            everyone = {name: column.min(keepdims=True) for name, column in columns.items()}
            kernel = gate(definition.window, scaled="scale" in gate_tensors)
            measures.append(Launch(kernel, np.array([len(rows)]), everyone))
        self._runner = runner_of(device, [*measures, *global_norm, *updates], ranks)

    def _norm_columns(self, rows: Sequence[Row]) -> tuple[dict[str, Words], list[Launch]]:
        """Lay out the sums of squares so that each global clip's stand together, in order."""
        scopes: dict[int | None, list[int]] = defaultdict(list)
        for at, row in enumerate(rows):
            scopes[row.clip_scope].append(at)
        plain, shrunk, norm, limit = self.device.address(self._norms) + 8 * len(rows) * np.arange(4)
        own, first, taken = np.zeros(len(rows), np.int64), np.zeros(len(rows), np.int64), 0
        for members in scopes.values():
            own[members], first[members] = 8 * (taken + np.arange(len(members))), 8 * taken
            taken += len(members)
        columns = {
            "squares": plain + own,
            "shrunk squares": shrunk + own,
            "global norm": norm + first,
            percentile.LIMIT.name: limit + own,
        }
        clips = [members for scope, members in scopes.items() if scope is not None]
        heads = {name: column[[m[0] for m in clips]] for name, column in columns.items()}
        launch = Launch(GLOBAL_NORM, np.array([len(members) for members in clips]), heads)
        return columns, [launch] if clips else []

    def _set_number(self, at: int, value: float | Tensor) -> None:
        if isinstance(value, Tensor):
            self._tensors[at] = value
            # The device's copy is about to differ, so whatever number comes next must be sent.
            self._numbers.host[at] = np.nan
        else:
            self._tensors.pop(at, None)
            self._numbers.host[at] = value

    def set_rate(self, rate: float | Tensor) -> None:
        """Set the rate. A tensor is read at each run."""
        self._set_number(0, rate)
        self.rate = rate

    def set_still_scaled(self, still_scaled: bool) -> None:
        """Say whether the gradients are yet to be divided by the loss scale."""
        self._set_number(1, float(still_scaled))

    def set_group_numbers(self, values: Sequence[float | Tensor]) -> None:
        """Set the numbers of all groups, one group after another."""
        for at, value in enumerate(values, 2):
            self._set_number(at, value)

    def addresses(self, positions: list[int], gradients: list[Array]) -> list[int] | Words:
        """Return the address of each row's gradient, or 0. Strided ones are replaced by copies."""
        if positions is self.in_order and (located := self._locate(gradients)) is not None:
            return located
        for at, gradient in zip(positions, gradients, strict=True):
            if gradient.dtype != (own := self._dense[at]).dtype:
                raise misfit_error()
            if gradient.shape != own.shape:
                raise ValueError(
                    f"the gradient of {self._keys[at]!r} has shape {gradient.shape}, "
                    f"but the parameter has {own.shape}"
                )
        found = self.device.addresses(gradients)
        if 0 in found:
            for at in [at for at, address in enumerate(found) if not address]:
                gradients[at] = self.device.copy(gradients[at])
                found[at] = self.device.address(gradients[at]) or 1  # empty, but not missing
        return self.spread(positions, found)

    def spread(self, positions: list[int], found: list[int]) -> list[int]:
        """Return an address for each row, from those of the rows at `positions`."""
        if positions is self.in_order or positions == self.in_order:
            return found
        spread = [0] * len(self.in_order)
        for position, address in zip(positions, found, strict=True):
            spread[position] = address
        return spread

    def _read_tensors(self) -> None:
        numbers = self._numbers
        for at, tensor in self._tensors.items():
            if tensor._device is not self.device:
                numbers.host[at] = tensor.item()
        numbers.push()
        for at, tensor in self._tensors.items():
            if tensor._device is self.device:
                numbers.array[at : at + 1] = tensor._data.reshape(1)

    def run(self, gradient_addresses: list[int] | Words) -> None:
        """Do one step. An interrupt finds it done or not begun."""
        if self._tensors:
            self._read_tensors()
        elif not self.device.is_host:
            self._numbers.push()
        if self._is_one_call:
            self._runner.run(gradient_addresses)
            return
        with uninterrupted():
            for strided, dense in self._twins:
                dense[...] = strided
            self._runner.run(gradient_addresses)
            for strided, dense in self._twins:
                strided[...] = dense
