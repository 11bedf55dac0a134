"""Layers that hold other layers, or parameters, in order."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from dualopt.eager.capturing import attributes_of
from dualopt.eager.parameter import Parameter
from dualopt.eager.shapes import as_int
from dualopt.nn.layer import Layer


def _name_at(names: list[str], key: int, what: str) -> str:
    position: int = as_int(key, f"a {what}'s position")
    if not -len(names) <= position < len(names):
        raise IndexError(f"position {position} is out of range for {len(names)} {what}s")
    return names[position]


def _next_name(holder: Layer, position: int) -> str:
    while hasattr(holder, str(position)):
        position += 1
    return str(position)


class LayerList(Layer):
    """A list of layers, whose parameters a model finds. Those in a plain list it would not.

    >>> len(nn.LayerList(nn.Linear(2, 2) for _ in range(3)).parameters())
    6
    """

    _layer_names: list[str]
    """The attributes that hold layers, in their order."""

    def __init__(self, sublayers: Iterable[Layer] | None = None) -> None:
        super().__init__()
        self._find_layers()
        self.extend(() if sublayers is None else sublayers)

    def _find_layers(self) -> None:
        self._layer_names = [name for name, _ in self._members(Layer)]

    def __setattr__(self, name: str, value: Any) -> None:
        is_new, was_layer = name not in attributes_of(self), self._holds_layer(name)
        super().__setattr__(name, value)
        if self._holds_layer(name) == was_layer:
            return
        if is_new:
            self._layer_names.append(name)
        else:
            self._find_layers()

    def __delattr__(self, name: str) -> None:
        was_layer = self._holds_layer(name)
        super().__delattr__(name)
        if was_layer:
            self._layer_names.remove(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes_of(self).update(state)
        self._find_layers()  # a shallow copy must not share the list

    def _holds_layer(self, name: str) -> bool:
        return isinstance(attributes_of(self).get(name), Layer)

    def _hold(self, name: str, layer: Layer) -> None:
        if not isinstance(layer, Layer):
            raise TypeError(f"{type(self).__name__} holds instances of Layer, got {layer!r}")
        self.add_sublayer(name, layer)

    def append(self, sublayer: Layer) -> Self:
        """Add a layer at the end, named by its position."""
        self._hold(_next_name(self, len(self)), sublayer)
        return self

    def extend(self, sublayers: Iterable[Layer]) -> Self:
        """Add layers at the end."""
        for layer in list(sublayers):
            self.append(layer)
        return self

    def insert(self, index: int, sublayer: Layer) -> None:
        """Put a layer before a position, and name all by their new positions."""
        layers = list(self)
        layers.insert(as_int(index, "index"), sublayer)
        self._renumber(layers)

    def pop(self, key: int | slice = -1) -> Any:
        """Take out and return what `self[key]` is, and name the rest by their new positions."""
        taken, layers = self[key], list(self)
        del layers[key]
        self._renumber(layers)
        return taken

    def __delitem__(self, key: int | slice) -> None:
        self.pop(key)

    def _renumber(self, layers: list[Layer]) -> None:
        checked = LayerList(layers)
        for name in self._layer_names:
            super().__delattr__(name)
        self._layer_names = []
        self.extend(checked)

    def _name_of(self, key: int | str) -> str:
        names = self._layer_names
        if isinstance(key, str):
            if not self._holds_layer(key):
                raise KeyError(f"no layer is named {key!r}; the names are {names}")
            return key
        return _name_at(names, key, "layer")

    def __getitem__(self, key: int | str | slice) -> Any:
        if isinstance(key, slice):
            return self._part([(name, getattr(self, name)) for name in self._layer_names[key]])
        return getattr(self, self._name_of(key))

    def _part(self, members: list[tuple[str, Layer]]) -> Layer:
        return LayerList(layer for _, layer in members)

    def __setitem__(self, key: int | str, layer: Layer) -> None:
        self._hold(self._name_of(key), layer)

    def __iter__(self) -> Iterator[Any]:
        return iter([getattr(self, name) for name in self._layer_names])

    def __len__(self) -> int:
        return len(self._layer_names)


class Sequential(LayerList):
    """Layers that are called in turn, each on the output of the one before.

    Args:
        layers: Layers, `(name, layer)` pairs, or one mapping of names to layers.

    >>> nn.Sequential(nn.Linear(4, 2), nn.ReLU())
    Sequential(
      (0): Linear(in_features=4, out_features=2, dtype=float32)
      (1): ReLU()
    )
    """

    def __init__(self, *layers: Layer | tuple[str, Layer] | Mapping[str, Layer]) -> None:
        super().__init__()
        only = layers[0] if len(layers) == 1 else None
        items: Iterable[Any] = only.items() if isinstance(only, Mapping) else layers
        for item in items:
            if isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str):
                if self._holds_layer(item[0]):
                    raise ValueError(f"two layers are named {item[0]!r}; give each its own name")
                self._hold(*item)
            else:
                self.append(item)

    def _part(self, members: list[tuple[str, Layer]]) -> Layer:
        return Sequential(*members)

    def forward(self, input: Any) -> Any:
        for layer in self:
            input = layer(input)
        return input


class ParameterList(Layer):
    """A list of parameters, which a model finds. Those in a plain list it would not.

    >>> weights = nn.ParameterList(dualopt.create_parameter([2], "float32") for _ in range(2))
    >>> list(weights.state_dict()), weights[-1].shape
    (['0', '1'], [2])
    """

    def __init__(self, parameters: Iterable[Parameter] | None = None) -> None:
        super().__init__()
        self.extend(() if parameters is None else parameters)

    def append(self, parameter: Parameter) -> Self:
        """Add a parameter at the end, named by its position."""
        return self.extend([parameter])

    def extend(self, parameters: Iterable[Parameter]) -> Self:
        """Add parameters at the end."""
        for position, parameter in enumerate(list(map(_as_parameter, parameters)), len(self)):
            self.add_parameter(_next_name(self, position), parameter)
        return self

    def _name_of(self, key: int) -> str:
        return _name_at([name for name, _ in self._members(Parameter)], key, "parameter")

    def __getitem__(self, key: int | slice) -> Any:
        if isinstance(key, slice):
            return ParameterList(list(self)[key])
        return getattr(self, self._name_of(key))

    def __setitem__(self, key: int, parameter: Parameter) -> None:
        self.add_parameter(self._name_of(key), _as_parameter(parameter))

    def __iter__(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self._members(Parameter))

    def __len__(self) -> int:
        return len(self._members(Parameter))


def _as_parameter(given: Any) -> Parameter:
    if not isinstance(given, Parameter):
        raise TypeError(
            f"ParameterList holds instances of Parameter, got {type(given).__name__}. "
            "Make one with create_parameter, or with Parameter(values)."
        )
    return given
