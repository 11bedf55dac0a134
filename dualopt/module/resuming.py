"""The files of a module's checkpoint, and what else `fit` needs to go on with the same bits."""

import glob
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from dualopt.checkpoint.files import as_path, load_onto
from dualopt.eager.generator import get_rng_state, set_rng_state
from dualopt.kernels.cpu.device import CPU
from dualopt.module.updater import Updater
from dualopt.options import count
from dualopt.parallel.files import save_once

Prefix: TypeAlias = str | os.PathLike[str]


def checkpoint_path(prefix: Prefix, epoch: int, kind: str) -> Path:
    """Return the path of one file of the checkpoint after so many epochs."""
    return Path(f"{as_path(prefix)}-{count('epoch', epoch, 0):04d}.{kind}")


def save(prefix: Prefix, epoch: int, updater: Updater, data: Any) -> None:
    """Write the checkpoint's last file, which marks it as whole."""
    own = {
        "random": get_rng_state(),
        "data": data.state_dict() if hasattr(data, "state_dict") else None,
    }
    ranks = [own] if updater.world is None else updater.world.poll("a checkpoint", own)
    scaler = updater.scaler and updater.scaler.state_dict()
    save_once(
        {"ranks": ranks, "scaler": scaler}, checkpoint_path(prefix, epoch, "fit"), updater.world
    )


def latest(prefix: Prefix, most: int, updater: Updater) -> int:
    """Return the most epochs, up to `most`, after which there is a whole checkpoint, or 0."""
    stem = f"{as_path(prefix)}-"
    numbers = (name[len(stem) : -len(".fit")] for name in glob.glob(f"{glob.escape(stem)}*.fit"))
    done = max((int(n) for n in numbers if n.isdecimal() and int(n) <= most), default=0)
    if updater.world is not None:
        updater.world.meet("the search for a checkpoint", [f"{done} epochs on its disk"])
    return done


def restore(
    prefix: Prefix, epoch: int, updater: Updater, data: Any, load_params: Callable[[Path], None]
) -> None:
    """Go on from a checkpoint. On another number of ranks, the iterators start afresh."""
    saved = load_onto(path := checkpoint_path(prefix, epoch, "fit"), CPU)
    ranks = saved.get("ranks") if isinstance(saved, Mapping) else None
    if not (isinstance(ranks, list) and ranks and all(isinstance(own, Mapping) for own in ranks)):
        raise ValueError(f"{str(path)!r} was not written by fit")
    if (saved.get("scaler") is None) != (updater.scaler is None):
        raise ValueError(
            f"{str(path)!r} was saved {'with' if updater.scaler is None else 'without'} a scaler, "
            "unlike this run. Pass the same scaler option, or another checkpoint prefix."
        )
    updater.load(checkpoint_path(prefix, epoch, "states"))
    load_params(checkpoint_path(prefix, epoch, "params"))
    rank, size = (0, 1) if updater.world is None else (updater.world.rank, updater.world.size)
    own = ranks[rank % len(ranks)]
    set_rng_state(own.get("random"))
    if updater.scaler is not None:
        updater.scaler.load_state_dict(saved["scaler"])
    if own.get("data") is not None and len(ranks) == size and hasattr(data, "set_state_dict"):
        data.set_state_dict(own["data"])
