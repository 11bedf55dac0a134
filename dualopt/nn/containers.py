"""Layers that hold other layers in order."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from dualopt.eager.capturing import attributes_of
from dualopt.eager.shapes import as_int
from dualopt.nn.layer import Layer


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
        position = len(self)
        while hasattr(self, str(position)):
            position += 1
        self._hold(str(position), sublayer)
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
        position: int = as_int(key, "a layer's position")
        if not -len(names) <= position < len(names):
            raise IndexError(f"position {position} is out of range for {len(names)} layers")
        return names[position]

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
