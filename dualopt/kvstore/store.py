"""The key-value store: replicas push gradients to it, and pull weights from it."""

import numbers
import os
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, TypeAlias

from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import EAGER, mode
from dualopt.eager.ops.creation import constant
from dualopt.eager.ops.transfer import convert
from dualopt.eager.ops.writes import check_value
from dualopt.eager.parameter import Parameter
from dualopt.eager.tensor import Tensor
from dualopt.kernels.cpu.device import CPU
from dualopt.kernels.dtypes import BOOL, FLOATS
from dualopt.optimizer.base import Optimizer, custody_of
from dualopt.optimizer.step.custody import Claim
from dualopt.parallel.files import load_states, save_states
from dualopt.parallel.reducer import Reducer, form_of, overwrite
from dualopt.parallel.server import Server
from dualopt.parallel.team import Named, Team
from dualopt.parallel.world import world

KINDS = ("local", "device", "dist_sync")

Keys: TypeAlias = int | str | Sequence[int | str]


def _grouped(key: Keys, value: Any, what: str = "value") -> dict[str, list[Any]]:
    """Return each key's values, from one key or a list of keys, each with one value or a list."""
    if mode.get() is not EAGER:
        raise RuntimeError(
            "a KVStore's calls cannot be recorded. In a program, use distributed_optimizer."
        )
    keys, values = (key, value) if isinstance(key, list | tuple) else ([key], [value])
    if not isinstance(values, list | tuple) or len(values) != len(keys):
        raise ValueError(
            f"{what} must have a tensor, or a list of them, for each of the {len(keys)} keys"
        )
    grouped: dict[str, list[Any]] = {}
    for one, given in zip(keys, values, strict=True):
        if isinstance(one, bool) or not isinstance(one, numbers.Integral | str):
            raise TypeError(f"a key must be an int or a str, got {one!r}")
        items = given if isinstance(given, list | tuple) else [given]
        if not items or not all(hasattr(item, "dtype") for item in items):
            raise TypeError(f"key {one!r} needs a tensor or a list of tensors as its {what}")
        grouped.setdefault(str(one), []).extend(items)
    return grouped


def _as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else constant(value, place="cpu")


def _check_priority(priority: int) -> None:
    if not isinstance(priority, numbers.Integral):
        raise TypeError(f"priority must be an integer, got {priority!r}")


class KVStore:
    """Tensors under keys. Make one with `create`.

    A call takes one key or a list of keys, and for each a tensor, or a list with one for each
    replica. The key 3 is the key "3". `priority` is a hint, and changes no result. On a
    "dist_sync" store, all ranks must make the same calls, `pull` apart, in the same order.

    >>> store, out = dualopt.kvstore.create("local"), dualopt.zeros([2])
    >>> store.init("w", dualopt.ones([2]))
    >>> store.set_optimizer(optimizer.SGD(0.25))
    >>> store.pushpull("w", [dualopt.ones([2]), dualopt.ones([2])], out)
    >>> out.tolist()
    [0.5, 0.5]
    """

    def __init__(self, kind: str) -> None:
        if kind not in KINDS:
            raise ValueError(f"a store's kind must be one of {list(KINDS)}, got {kind!r}")
        self._kind, self._world = kind, world() if kind == "dist_sync" else None
        self._values: dict[str, Tensor] = {}
        self._reducer: Reducer | None = None
        self._optimizer: Optimizer | None = None
        self._server: Server | None = None

    @property
    def type(self) -> str:
        """The kind that it was made as."""
        return self._kind

    @property
    def rank(self) -> int:
        """This process's number among the workers."""
        return 0 if self._world is None else self._world.rank

    @property
    def num_workers(self) -> int:
        """How many processes share the store."""
        return 1 if self._world is None else self._world.size

    def _reducer_for(self, first: Tensor | None) -> Reducer:
        if self._reducer is None:
            on_host = self._kind == "local" or first is None
            self._reducer = Reducer(CPU if on_host else first._device, self._world)  # type: ignore[union-attr]
        return self._reducer

    def _serve(self, optimizer: Optimizer, members: Mapping[str, Tensor]) -> Server:
        """Update the values of some keys in the places of an optimizer's parameters."""
        values = {key: self._values[key] for key in members}
        reducer = self._reducer_for(next(iter(values.values())))
        claim = Claim("a KVStore", "push() or update()")
        self._server = Server(custody_of(optimizer), claim, members, values, reducer)
        self._optimizer = optimizer
        return self._server

    def init(self, key: Keys, value: Any) -> None:
        """Store a copy of an initial value under each new key. All ranks get rank 0's."""
        new: dict[str, Tensor] = {}
        for name, given in _grouped(key, value).items():
            if name in self._values or len(given) > 1:
                raise ValueError(f"key {name!r} can be initialized only once, with one value")
            if (tensor := _as_tensor(given[0])).dtype == BOOL:
                raise TypeError(f"key {name!r} must hold numbers that can be summed, got bool")
            new[name] = deepcopy(tensor)  # of a parameter, it keeps the attributes
        if new:
            reducer = self._reducer_for(next(iter(new.values())))
            for tensor in new.values():
                convert(tensor, reducer.device, None)
            reducer.broadcast("init", new)
            self._values |= new

    def _stored(self, key: str) -> Tensor:
        if key not in self._values:
            raise KeyError(f"the store has no key {key!r}: call init first")
        return self._values[key]

    def _terms(self, key: Keys, value: Any) -> dict[str, list[Tensor]]:
        terms = {name: list(map(_as_tensor, given)) for name, given in _grouped(key, value).items()}
        for name, tensors in terms.items():
            wanted = form_of(name, self._stored(name))
            for form in (form_of(name, tensor) for tensor in tensors):
                if form != wanted:
                    raise ValueError(f"the store holds {wanted}, but was given {form}")
        return terms

    def _outs(self, key: Keys, out: Any, like: Mapping[str, Tensor]) -> dict[str, list[Tensor]]:
        outs = _grouped(key, out, "out")
        for name, targets in outs.items():
            source = like[name] if name in like else self._stored(name)
            for target in targets:
                if not isinstance(target, Tensor):
                    raise TypeError(f"out must be a Tensor, got {type(target).__name__}")
                if (given := form_of(name, target)) != (wanted := form_of(name, source)):
                    raise ValueError(f"the store holds {wanted}, but out is {given}")
                check_value(target, source)
        return outs

    def _fill(self, outs: Mapping[str, list[Tensor]]) -> None:
        for name, targets in outs.items():
            value = self._values[name]
            for target in targets:
                overwrite(target, value._device, value._data)

    def _current_server(self, optimizer: Optimizer) -> Server | None:
        """Return the server of all keys that the optimizer has, or takes if it was given none."""
        known = {} if self._server is None else self._server.members
        groups = custody_of(optimizer).engine.groups
        members = {member.key: parameter for parameter, member in groups.members.items()}
        new = {k: v for k, v in self._values.items() if k not in known and v.dtype in FLOATS}
        if groups.adopts and (taken := [key for key in new if key not in members]):
            members |= {k: v if isinstance(v := new[k], Parameter) else Parameter(v) for k in taken}
            groups.add({"params": [(key, members[key]) for key in taken]})
        if found := {key: members[key] for key in new if key in members}:
            return self._serve(optimizer, {**known, **found})
        return self._server

    def push(self, key: Keys, value: Any, priority: int = 0) -> None:
        """Sum each key's values, in order. Step the optimizer on the sums, or else store them."""
        _check_priority(priority)
        if not (terms := self._terms(key, value)):
            return
        server = None if self._optimizer is None else self._current_server(self._optimizer)
        if self._optimizer is not None:
            for name in terms:
                if server is None or name not in server.members:
                    raise ValueError(
                        f"the optimizer has no parameter with the key {name!r}. Give it "
                        "(key, parameter) pairs, or no parameters, so that it takes the store's."
                    )
        replicas = range(max(map(len, terms.values())))
        by_replica = [
            [own[k] if k < len(own) else None for own in terms.values()] for k in replicas
        ]
        forms = [server.forms[k] if server else form_of(k, self._values[k]) for k in terms]
        reducer = self._reducer_for(None)
        sums = reducer.combine(forms, by_replica, [1] * len(replicas), "sum", shards=bool(server))
        if server is not None:
            server.step(sums)
            return
        for name, total in sums.items():
            overwrite(self._values[name], reducer.device, total)

    def pull(self, key: Keys, out: Any, priority: int = 0) -> None:
        """Copy each key's value into its tensors in `out`."""
        _check_priority(priority)
        self._fill(self._outs(key, out, {}))

    def pushpull(self, key: Keys, value: Any, out: Any = None, priority: int = 0) -> None:
        """Do `push`, and then `pull` into `out`, which is by default `value`."""
        outs = self._outs(key, value if out is None else out, {})
        self.push(key, value, priority)
        self._fill(outs)

    def broadcast(self, key: Keys, value: Any, out: Any, priority: int = 0) -> None:
        """Do `init`, and then `pull`."""
        _check_priority(priority)
        like = {name: _as_tensor(given[0]) for name, given in _grouped(key, value).items()}
        outs = self._outs(key, out, like)
        self.init(key, value)
        self._fill(outs)

    def set_optimizer(self, optimizer: Optimizer) -> None:
        """Have `push` update the stored values. With several ranks, the state is sharded.

        An optimizer without parameters takes the store's keys. One with parameters lends each
        parameter's options to the value under its key, and the parameter itself stays as it is.
        """
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"set_optimizer takes one of dualopt's optimizers, got {optimizer!r}")
        earlier, self._server = self._server, None
        try:
            self._current_server(optimizer)
        except BaseException:
            self._server = earlier
            raise
        self._optimizer = optimizer

    def _updating(self, call: str) -> Optimizer:
        if self._optimizer is None:
            raise RuntimeError(f"call set_optimizer before {call}")
        self._current_server(self._optimizer)
        return self._optimizer

    def save_optimizer_states(self, fname: str | os.PathLike[str]) -> None:
        """Write the optimizer's whole `state_dict()`. All ranks call this, and rank 0 writes."""
        save_states(self._updating("save_optimizer_states"), fname, self._world)

    def load_optimizer_states(self, fname: str | os.PathLike[str]) -> None:
        """Load what any number of ranks, or a plain optimizer, saved."""
        load_states(self._updating("load_optimizer_states"), fname)


def team_of(
    optimizer: Optimizer, replicas: Sequence[Named], store: KVStore | None, *, on_store: bool
) -> Team:
    """Return the team of a module's replicas, whose gradients a store sums, if there is one.

    Args:
        on_store: Whether the store also holds the weights and updates them.
    """
    first = next(iter(replicas[0].values()))
    reducer = Reducer(first._device, None) if store is None else store._reducer_for(first)

    def serve(members: Named) -> Server:
        assert store is not None
        store._values |= {key: reducer.beside(parameter) for key, parameter in members.items()}
        return store._serve(optimizer, members)

    shared = len(replicas) > 1 or reducer.world is not None
    claim = Claim("a Module's replicas", "update()") if shared else None
    return Team(custody_of(optimizer), claim, replicas, reducer, serve if on_store else None)


@checked
def create(name: str = "local") -> KVStore:
    """Return a new store.

    Args:
        name: "local" sums on the host, and "device" on the device of the first value. "dist_sync"
            sums there too, and then across the ranks that `mpiexec` started.
    """
    return KVStore(name)
