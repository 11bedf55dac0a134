"""A planner for `torch.distributed.checkpoint.load`, for a folder of another storage format.

That function asks a folder for exactly the keys and shapes of the state dict that it is given.
This planner first rewrites that to what the folder holds, and `load_state_dict` converts.
"""

from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch.distributed import tensor as dtensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

from dualopt.optimizer.state.layout import AVERAGE, MASTERS, NOISE, STEP
from dualopt.torch.low_bit import BITS, CODES, ORDER, SUFFIXES
from dualopt.torch.options import OURS, is_blank
from dualopt.torch.schedule_free import TRAINING_WEIGHTS
from dualopt.torch.shards import is_distributed

_MAY_LACK = {*OURS, *MASTERS, AVERAGE, NOISE, STEP, TRAINING_WEIGHTS}


def _whole(stored: Any) -> torch.Tensor:
    return torch.empty(stored.size, dtype=stored.properties.dtype)


def _laid_out(like: Any, stored: Any) -> torch.Tensor:
    """Return a tensor to load into, whose first axes are sharded as another's are."""
    dtype = stored.properties.dtype
    if like.shape == stored.size:
        return torch.empty_like(like, dtype=dtype)
    if not is_distributed(like):
        return _whole(stored)
    mesh, placements = like.device_mesh, like.placements
    return dtensor.empty(stored.size, dtype=dtype, device_mesh=mesh, placements=placements)


def _fits(own: torch.Tensor, stored: Any) -> bool:
    return (own.shape, own.dtype) == (stored.size, stored.properties.dtype)


def _accumulator(own: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the tensors to load one accumulator into. Both mappings are by suffix."""
    like = own[CODES] if CODES in own else own[""]
    if "" in stored and stored[""].properties.dtype != torch.uint8:
        return {"": _laid_out(like, stored[""])}
    if all(end in own and _fits(own[end], stored[end]) for end in stored):
        return {end: own[end] for end in stored}
    found = {end: _whole(value) for end, value in stored.items()}
    if "" in stored and not is_distributed(like) and like.shape == stored[""].size:
        # No order was saved, so it must be this model's.
        found[""] = torch.empty_like(like, dtype=torch.uint8)
    return found


def _other_master(path: str, key: str, saved: Mapping[str, Any]) -> str | None:
    """Return the form of the folder's master, if a key is that of a master in another form."""
    parameter, dot, own = key.rpartition(".")
    if own not in MASTERS or path + key in saved:
        return None
    form = next((form for form in MASTERS if path + parameter + dot + form in saved), None)
    if form and parameter:
        raise ValueError(
            f"the checkpoint has {form!r} where this optimizer has {own!r}, and torch would drop "
            "it from a flattened state dict. Load it with the options that saved it, and then "
            "change them."
        )
    return form


def _adapt(template: Any, path: str, saved: Mapping[str, Any]) -> None:
    if isinstance(template, list):
        for at, item in enumerate(template):
            _adapt(item, f"{path}{at}.", saved)
    if not isinstance(template, MutableMapping):
        return
    for key, value in list(template.items()):
        stem = str(key).removesuffix(CODES)
        if (
            isinstance(value, torch.Tensor)
            and key in template
            and (stem != str(key) or any(path + stem + end in saved for end in BITS))
        ):
            own = {end: template[stem + end] for end in SUFFIXES if stem + end in template}
            stored = {e: saved[path + stem + e] for e in SUFFIXES if path + stem + e in saved}
            if stored and not stem.endswith((*BITS, ORDER)):
                for end in own:
                    del template[stem + end]
                template.update({stem + e: t for e, t in _accumulator(own, stored).items()})
        elif _is_optimizers(path, key) and (form := _other_master(path, str(key), saved)):
            template[form] = _laid_out(template.pop(key), saved[path + form])
        elif is_blank(value) and f"{path}{key}" in saved and _is_optimizers(path, key):
            template[key] = None  # left blank, it makes torch take the folder for one of torch 2.3
        elif str(key).rsplit(".", 1)[-1] in _MAY_LACK and _is_optimizers(path, key):
            if f"{path}{key}" not in saved and not isinstance(value, Mapping):
                template[key] = {}
        else:
            _adapt(value, f"{path}{key}.", saved)


def _is_optimizers(path: str, key: Any) -> bool:
    return not {"state", "param_groups"}.isdisjoint(f"{path}{key}".split("."))


class LoadPlanner(DefaultLoadPlanner):
    """Loads a checkpoint folder whose optimizer state has another format than the optimizer's.

    Pass `planner=LoadPlanner()` to `torch.distributed.checkpoint.load`. It takes state and masters
    in any format, a folder without our options or masters, and 8-bit codes that were saved under
    their accumulators' own keys.
    """

    def set_up_planner(
        self, state_dict: dict[str, Any], metadata: Any = None, is_coordinator: bool = False
    ) -> None:
        """Rewrite the state dict in place, and go on as torch's planner does."""
        _adapt(state_dict, "", metadata.state_dict_metadata)
        super().set_up_planner(state_dict, metadata, is_coordinator)
