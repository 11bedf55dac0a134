"""Each parameter as a step sees it, with its own attributes and its group's options merged."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from dualopt.kernels.dtypes import BFLOAT16, FLOAT16, HALVES, DType
from dualopt.kernels.ir.nodes import BLOCK
from dualopt.nn.clip import GradientClip
from dualopt.optimizer.definition import Builtin, Definition
from dualopt.optimizer.groups import Member, ParamGroup, as_regularizer
from dualopt.optimizer.language.context import Form
from dualopt.optimizer.state.layout import MASTER, MASTERS
from dualopt.optimizer.state.placement import SHORTEST_ROW, Peers, Rows, Shard
from dualopt.optimizer.state.widths import (
    Widths,
    asked_for,
    for_rows_of,
    has_blocks,
    without_blocks,
)
from dualopt.options import RATE, Choice
from dualopt.regularizer import Regularizer

NO_CLIP, OPTIMIZERS_CLIP = -2, -1
_COMPACT = {16 + 8 * dtype.itemsize: name for name, dtype in MASTERS.items() if name != MASTER}


@dataclass(frozen=True)
class Signature:
    """All that makes two parameters need different kernels."""

    dtype: DType
    master: str | None
    """The name of its master in the state."""
    clip: type[GradientClip] | None
    decay: type[Regularizer] | None
    choices: tuple[tuple[str, Any], ...]
    scaled: bool
    widths: Widths
    stochastic: bool
    percentile: int
    maximize: bool
    gradient_dtype: DType
    scaled_outside: bool
    by_rows: bool
    peers: Peers | None
    averaged: bool = False
    cautious: bool = False
    cautious_decay: bool = False
    offload: bool = False
    """Whether its state lies in host memory. The kernels are the same, but the layout is not."""
    rule: Definition | None = None
    """The group's rule, where that is not the optimizer's."""
    form: Form | None = None
    """The parameter's shape, where the rule asks for it."""
    elsewhere: bool = False
    """Whether another rank owns the parameter, so that this one only counts its steps."""
    sparse: bool = False
    """Whether only the rows of a sparse gradient are updated."""

    @property
    def needs_norm(self) -> bool:
        """Whether the gradient is measured before the update."""
        by_norm = self.clip is not None and self.clip.norm_over is not None
        return self.scaled or by_norm or self.percentile < 100

    def __str__(self) -> str:
        flags = {
            "masters": self.master == MASTER,
            **{f"{bits}-bit masters": self.master == name for bits, name in _COMPACT.items()},
            **{f"{bits}-bit": True for bits in sorted({bits for _, bits in self.widths})},
            "stochastic rounding": self.stochastic,
            f"percentile {self.percentile}": self.percentile < 100,
            "maximize": self.maximize,
            f"{self.gradient_dtype.name} gradients": self.gradient_dtype != self.dtype,
            "blocks by rows": self.by_rows,
            "sharded": self.peers is not None,
            "on another rank": self.elsewhere,
            "averaged": self.averaged,
            "cautious": self.cautious,
            "cautious decay": self.cautious_decay,
            "offloaded": self.offload,
            "sparse rows": self.sparse,
        }
        parts = [] if self.rule is None else [self.rule.name]
        parts += [self.dtype.name + ("" if self.form is None else str(list(self.form.shape)))]
        parts += [flag for flag, is_set in flags.items() if is_set]
        parts += [kind.__name__ for kind in (self.clip, self.decay) if kind is not None]
        parts += [
            name if value is True else f"{name}={value}"
            for name, value in self.choices
            if value is not False and value is not None
        ]
        return ", ".join(parts)


class Sparsity(NamedTuple):
    """What a plan assumes of a sparse gradient."""

    capacity: int
    """The most rows that it may list."""
    width: int
    decays: bool
    """Whether a weight decay that is not 0 is added to it."""


class Target(NamedTuple):
    """What a step needs to know of one parameter."""

    member: Member
    shard: Shard
    signature: Signature
    scales: dict[str, float]
    """What the rule's `multipliers` gave."""
    multipliers: tuple[float, ...]
    """By what each of the group's numbers is multiplied for this parameter."""
    global_clip: int
    """Whose global norm clips it: a group's number, `OPTIMIZERS_CLIP` or `NO_CLIP`."""
    sparsity: Sparsity | None = None


def _cut_by_rows(shard: Shard) -> Shard:
    """Return a table with low-bit blocks of its own for each row, which is updated alone."""
    shape = shard.tensor._data.shape
    if shard.rows is not None or len(shape) != 2 or shape[1] < SHORTEST_ROW:
        return shard
    return shard._replace(rows=Rows(shape[1], shape[1], False))


def _goes_by_rows(rows: Rows | None, *, blocks: bool, noise: bool) -> bool:
    """Return whether flat blocks would cross rows, or flat positions differ from the whole's."""
    if rows is None:
        return False
    return (blocks and rows.whole_size % BLOCK != 0) or (noise and rows.split)


def _master(member: Member, dtype: DType, group: ParamGroup) -> str | None:
    if (bits := group.shared("master_bits")) is None or dtype not in HALVES:
        return MASTER if group["multi_precision"] and dtype in HALVES else None
    if dtype != BFLOAT16:
        raise ValueError(
            f"master_bits is for bfloat16, but {member.key!r} is float16: use multi_precision"
        )
    return _COMPACT[bits]


def target_of(
    definition: Definition,
    member: Member,
    shard: Shard,
    group: ParamGroup,
    scales: Mapping[str, float],
    *,
    scaled: bool,
    scaled_outside: bool,
) -> Target:
    """Merge a parameter's attributes, its group's options and the rule's `multipliers`."""
    parameter, dtype = member.parameter, shard.tensor.dtype
    multipliers = dict.fromkeys(definition.numbers, 1.0) | {Builtin.OWN_DECAY: 0.0}
    for name, scale in scales.items():
        if name not in multipliers:
            raise ValueError(f"multipliers() gave {name!r}, which is neither 'lr' nor a Number")
        multipliers[name] = float(RATE.checked(f"the multiplier of {name}", scale))
    multipliers["lr"] *= getattr(parameter, "optimize_attr", {}).get("learning_rate", 1.0)

    decay = as_regularizer(getattr(parameter, "regularizer", None), "a parameter's regularizer")
    if decay is not None:
        multipliers |= {Builtin.DECAY: 0.0, Builtin.OWN_DECAY: decay.coeff}
    elif isinstance(group["weight_decay"], Regularizer):
        decay = group["weight_decay"]
    clip = group["grad_clip"] if getattr(parameter, "need_clip", True) else None
    choices = [
        name for name, kind in definition.hyperparameters.items() if isinstance(kind, Choice)
    ]
    if group["stochastic_rounding"] and dtype == FLOAT16:
        raise ValueError(
            f"stochastic_rounding is for bfloat16, but {member.key!r} is float16: use "
            "multi_precision"
        )
    large = shard.whole_size >= group["min_8bit_size"]
    widths = asked_for(definition, group) if large else ()
    widths = without_blocks(widths) if shard.exact else widths
    shard = _cut_by_rows(shard) if group.shared("lazy_mode") else shard
    stochastic = group["stochastic_rounding"] and dtype == BFLOAT16
    master = _master(member, dtype, group)
    noise = bool(widths) or stochastic or master == _COMPACT[24]
    if by_rows := _goes_by_rows(shard.rows, blocks=has_blocks(widths), noise=noise):
        assert shard.rows is not None
        widths = for_rows_of(shard.rows.whole_size, widths)
    signature = Signature(
        dtype=dtype,
        master=master,
        clip=None if clip is None else type(clip),
        decay=None if decay is None else type(decay),
        choices=(
            *((name, group[name]) for name in choices),
            *((name, None) for name in sorted(group.unused & {*definition.hyperparameters})),
        ),
        scaled=scaled,
        widths=widths,
        stochastic=stochastic,
        percentile=group["percentile_clipping"],
        maximize=group["maximize"],
        gradient_dtype=dtype if shard.gradient_dtype is None else shard.gradient_dtype,
        scaled_outside=scaled_outside,
        by_rows=by_rows,
        peers=shard.peers,
        averaged=group.uses("ema_decay"),
        cautious=group.shared("cautious"),
        cautious_decay=group.shared("cautious_decay"),
        offload=group.shared("offload") and not shard.tensor._device.is_host,
        rule=None if group.rule is None else definition,
    )
    whose = member.group if group.has_own_clip else OPTIMIZERS_CLIP
    global_clip = whose if clip and clip.norm_over == "all" else NO_CLIP
    return Target(member, shard, signature, dict(scales), tuple(multipliers.values()), global_clip)
