"""Hugging Face's layout: a folder with one safetensors file, or with shards and their index."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from dualopt.checkpoint.container import MAX_HEADER, is_safetensors

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_CHECKPOINTS = (".safetensors", ".index.json", ".bin", ".pt", ".pth", ".pdparams")


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(map(repr, names[:3]))
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"


def weights_in(folder: Path) -> Path:
    """Return the file or the index that holds the weights of a model's folder."""
    single, index = folder / SINGLE, folder / INDEX
    if not os.path.lexists(index):
        if os.path.lexists(single):
            return single
        others = sorted(name for name in os.listdir(folder) if name.endswith(_CHECKPOINTS))
        hint = f" It has {_some(others)}: pass the path of the one to load." if others else ""
        raise FileNotFoundError(f"the folder {str(folder)!r} has no {SINGLE} or {INDEX}.{hint}")
    if single.exists() and SINGLE not in _weight_map(index).values():
        raise ValueError(
            f"it has both {SINGLE} and an index of other files, which may hold different weights. "
            "Pass the path of the one to load."
        )
    return index


def is_index(path: Path) -> bool:
    """Return whether a file is meant as an index: it looks like JSON, and not like safetensors."""
    with path.open("rb") as file:
        head = file.read(64)
    looks_so = path.suffix.lower() == ".json" or re.match(rb'\s*\{\s*"', head) is not None
    return looks_so and not is_safetensors(head)


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value:
            raise ValueError(f"{key!r} is listed twice, with different values")
    return found


def _weight_map(index: Path) -> dict[str, str]:
    if (size := index.stat().st_size) > MAX_HEADER:
        raise ValueError(f"it has {size:,} bytes, too many for an index of shards")
    try:
        document = json.loads(index.read_bytes(), object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the index is not valid JSON: {error}") from None
    shards = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(shards, dict) or not shards:
        raise ValueError(
            'it is no index of shards, which has a "weight_map" from tensors\' names to files'
        )
    for name, shard in shards.items():
        if not isinstance(shard, str) or not shard or not shard.isprintable():
            raise ValueError(f"the index gives {shard!r} for {name!r}, which is no file's name")
    return shards


def _stores(index: Path) -> list[Path]:
    """Return the folders into which a shard may be a symbolic link."""
    folder = index.parent.resolve()
    # The hub's cache keeps each file in blobs/, and links to it from snapshots/REVISION/.
    repositories = [above.parent for above in folder.parents if above.name == "snapshots"]
    # These are not resolved: an archive could bring a blobs/ that is itself a link to elsewhere.
    return [folder, *(at / "blobs" for own in repositories for at in (own, own.parent))]


def _located(shard: str, index: Path) -> Path:
    spelled = PureWindowsPath(shard)  # it takes either slash, and knows of drives
    if spelled.anchor or ".." in spelled.parts:
        raise ValueError(f"the index names {shard!r}, but may only name files inside its folder")
    real = Path(os.path.realpath(file := index.parent / shard))
    if not any(map(real.is_relative_to, _stores(index))):
        raise ValueError(
            f"the index names {shard!r}, a link to {str(real)!r}, which is outside its folder. "
            "Put the file itself there, or load that file on its own."
        )
    return file


class Index:
    """An index whose shards all exist, inside its folder."""

    def __init__(self, path: Path) -> None:
        self._listed = _weight_map(path)
        self.files = {shard: _located(shard, path) for shard in sorted({*self._listed.values()})}
        """Each shard's path, by the index's name for it."""
        if missing := [shard for shard, file in self.files.items() if not os.path.isfile(file)]:
            raise FileNotFoundError(
                f"cannot load {str(path)!r}: {len(missing)} of its {len(self.files)} shards "
                f"cannot be found: {_some(missing)}. The download may be incomplete."
            )

    def homes(self, held: Mapping[str, Sequence[str]]) -> dict[str, str]:
        """Return the shard to read each tensor from, given the names that each shard holds.

        Tensors that the index omits come last. `transformers` loads those too.
        """
        names = {shard: set(own) for shard, own in held.items()}
        for shard, own in names.items():
            if lost := [n for n, home in self._listed.items() if home == shard and n not in own]:
                raise ValueError(
                    f"the index puts {_some(lost)} in {shard!r}, which has no such tensor. "
                    "The index and the shards may be of different revisions."
                )
        homes = dict(self._listed)
        for shard, own_names in held.items():
            for name in own_names:
                if name not in self._listed and homes.setdefault(name, shard) != shard:
                    raise ValueError(
                        f"{name!r} is in both {homes[name]!r} and {shard!r}, and not in the index"
                    )
        return homes
