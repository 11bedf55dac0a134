"""Rows: each parameter as a step sees it, with its own attributes and its group's merged."""

from collections.abc import Mapping
from typing import NamedTuple

from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import BFLOAT16, FLOAT16, HALVES
from dualopt.optimizer.groups import Member, ParamGroup, as_regularizer
from dualopt.optimizer.placement import Share
from dualopt.optimizer.tracing import Definition, Signature
from dualopt.options import RATE, Choice
from dualopt.regularizer import Regularizer


class Row(NamedTuple):
    """What a plan needs to know of one parameter."""

    member: Member
    share: Share
    signature: Signature
    multipliers: dict[str, float]
    """By what the group's numbers are multiplied for this parameter, where not by 1."""
    clip_scope: int | None
    """Whose global norm clips it: -1 for the optimizer's, else its group's number."""


def group_numbers(definition: Definition, group: ParamGroup) -> list[float | Tensor]:
    """Return a group's run-time numbers, in the order of `definition.numbers`."""
    clip, decay = group["grad_clip"], group["weight_decay"]
    low, high = (0.0, 0.0) if clip is None else clip.limits
    shared = {
        "lr": group["learning_rate"],
        "clip low": low,
        "clip high": high,
        "decay": decay.coeff if isinstance(decay, Regularizer) else 0.0,
        "own decay": 1.0,
    }
    return [shared[name] if name in shared else group[name] for name in definition.numbers]


def make_row(
    definition: Definition,
    member: Member,
    share: Share,
    group: ParamGroup,
    scales: Mapping[str, float],
    *,
    scaled: bool,
) -> Row:
    """Merge a parameter's attributes, its group's options and the optimizer's multipliers."""
    parameter = member.parameter
    multipliers = {"lr": 1.0, "own decay": 0.0}
    for name, scale in scales.items():
        if name not in definition.numbers:
            raise ValueError(f"multipliers() gave {name!r}, which is neither 'lr' nor a Number")
        multipliers[name] = float(RATE.checked(f"the multiplier of {name}", scale))
    multipliers["lr"] *= getattr(parameter, "optimize_attr", {}).get("learning_rate", 1.0)

    decay = as_regularizer(getattr(parameter, "regularizer", None), "a parameter's regularizer")
    if decay is not None:
        multipliers |= {"decay": 0.0, "own decay": decay.coeff}
    elif isinstance(group["weight_decay"], Regularizer):
        decay = group["weight_decay"]
    clip = group["grad_clip"] if getattr(parameter, "need_clip", True) else None
    choices = [
        name for name, kind in definition.hyperparameters.items() if isinstance(kind, Choice)
    ]
    if group["stochastic_rounding"] and parameter.dtype == FLOAT16:
        raise ValueError(f"stochastic_rounding is for bfloat16, but {member.key!r} is float16")
    signature = Signature(
        dtype=parameter.dtype,
        master=group["multi_precision"] and parameter.dtype in HALVES,
        clip=None if clip is None else type(clip),
        decay=None if decay is None else type(decay),
        choices=(
            *((name, group[name]) for name in choices),
            *((name, None) for name in sorted(group.unused)),
        ),
        scaled=scaled,
        eight_bit=group["optim_bits"] == 8 and parameter.size >= group["min_8bit_size"],
        stochastic=group["stochastic_rounding"] and parameter.dtype == BFLOAT16,
        percentile=group["percentile_clipping"],
        maximize=group["maximize"],
    )
    scope = member.group if group.has_own_clip else -1
    in_scope = scope if clip and clip.norm_over == "all" else None
    return Row(member, share, signature, multipliers, in_scope)
