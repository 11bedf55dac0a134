"""Reading a state dict of bitsandbytes' optimizers, by the tables that it holds."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dualopt.torch.link import permuted, unpermuted
from dualopt.torch.memory import memory_order

_WRAPPER = "__bnb_optimizer_quant_state__"
_BLOCK_SIZES = (256, 2048)  # the second is that of its older releases
_NAMES = {"Adam": ("exp_avg", "exp_avg_sq"), "Lion": ("exp_avg",), "Adagrad": ("sum",)}
_ITS_OWN = ("state", "qmap", "absmax", "max", "new_max", "gnorm_vec", "unorm_vec")


def is_theirs(entry: Any) -> bool:
    """Return whether a parameter's state was saved by bitsandbytes."""
    return isinstance(entry, Mapping) and (_WRAPPER in entry or "state1" in entry)


def _peaks(values: torch.Tensor, size: int) -> float:
    """Return the sum of the blocks' largest magnitudes. In the right order, each is about 1."""
    padded = torch.nn.functional.pad(values.abs().flatten(), (0, -values.numel() % size))
    return float(padded.view(-1, size).amax(1).double().sum())


def _decoded(entry: Mapping[str, Any], number: int) -> torch.Tensor:
    stored: torch.Tensor = entry[f"state{number}"]
    if stored.dtype != torch.uint8:
        return stored
    table, scales = entry.get(f"qmap{number}"), entry.get(f"absmax{number}")
    if table is None or table.numel() != 256 or (scales is None and f"max{number}" not in entry):
        raise ValueError(f"bitsandbytes' state{number} has no qmap{number} and absmax{number}")
    values = table.float().to(stored.device)[stored.int()]
    if scales is None:  # one scale for the whole tensor
        scaled: torch.Tensor = values * entry[f"max{number}"].float().to(stored.device)
        return scaled
    count = stored.numel()
    sizes = [size for size in _BLOCK_SIZES if -(-count // size) == scales.numel()]
    if not sizes:
        raise ValueError(f"bitsandbytes' absmax{number} does not fit its state{number}")
    # Its CUDA kernels cut blocks in the memory's order, and its others in that of the axes.
    orders = dict.fromkeys([memory_order(stored), None])
    order = max(orders, key=lambda order: _peaks(permuted(values, order), sizes[0]))
    values = permuted(values, order)
    scales = scales.float().to(stored.device).repeat_interleave(sizes[0])[:count]
    return unpermuted(values * scales.view(values.shape), order)


def translated(
    entry: Mapping[str, Any], group: Mapping[str, Any], names: Sequence[str], ours: str
) -> dict[str, Any]:
    """Return an entry under torch's names.

    Args:
        names: Those of its first and second state in our class, which is called `ours`.
    """
    entry = {**entry, **entry.get(_WRAPPER, {})}
    betas = tuple(group.get("betas", ()))  # its classes of one state differ only in these
    kind = (
        "Adam" if "state2" in entry else "Lion" if all(betas) else "" if any(betas) else "Adagrad"
    )
    if names != _NAMES.get(kind):
        raise ValueError(
            f"this state dict was saved by bitsandbytes, by a class whose state {ours} cannot use. "
            "The state dicts of its Adam, AdamW, Lion and Adagrad load into dualopt's classes of "
            "the same algorithm."
        )
    kept = {k: v for k, v in entry.items() if k != _WRAPPER and k.rstrip("12") not in _ITS_OWN}
    return kept | {name: _decoded(entry, number) for number, name in enumerate(names, 1)}
