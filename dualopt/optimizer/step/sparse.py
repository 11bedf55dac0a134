"""Sparse gradients in a step: when only their rows are updated, and the kernels for that.

Only the listed rows are updated under `lazy_mode`, and wherever a gradient of zero would leave the
other rows as they are. Any other sparse gradient is spread over a table of zeros.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from dualopt.eager.tensor import Tensor
from dualopt.kernels.ir.nodes import BLOCK, Node, ordered
from dualopt.kernels.ir.shaped import Shaped
from dualopt.kernels.listed_rows import summing_rows, updating_rows
from dualopt.optimizer.groups import Groups
from dualopt.optimizer.state.placement import SHORTEST_ROW
from dualopt.optimizer.state.widths import has_blocks
from dualopt.optimizer.step import slots
from dualopt.optimizer.step.gradients import SparseRows
from dualopt.optimizer.step.signature import Sparsity, Target
from dualopt.optimizer.step.tracing import START, Outcome, Traced
from dualopt.regularizer import Regularizer

_LEAST_CAPACITY = 64
_ACROSS_ELEMENTS = frozenset({"tensor_sum", "axis_sum", "apply", "overall"})
_KEEP_ZERO = frozenset({"neg", "abs", "sqrt", "cast", "div"})


def lazy_refusal(obstacle: str, advice: str) -> ValueError:
    """Return the error for what `lazy_mode` cannot be combined with."""
    return ValueError(f"lazy_mode=True cannot be used with {obstacle}. {advice}")


def refuse_lazy(groups: Groups, user: str) -> None:
    """Raise if a group has `lazy_mode`, for a user that has only dense gradients."""
    if any(group.shared("lazy_mode") for group in groups.groups):
        raise lazy_refusal(f"{user}, whose gradients are dense", "Pass lazy_mode=False.")


def trace_rows(dense: Traced) -> Traced:
    """Return the kernels that do an elementwise step on the listed rows alone."""
    before = [
        own if own.passes[-1].kernel.name == START else summing_rows(own)
        for own in dense.before_gate
    ]
    return dense._replace(before_gate=before, update=updating_rows(dense.update, slots.GRADIENT))


def _is_elementwise(traced: Traced) -> bool:
    nodes = ordered(n for s in traced.outcome.stores for n in (s.target, s.value))
    return not any(n.op in _ACROSS_ELEMENTS or isinstance(n.attr, Shaped) for n in nodes)


def _obstacle(target: Target, traced: Traced, groups: Groups, width: int) -> tuple[str, str] | None:
    """Return what keeps a step from going by rows of some width, and what to do about it."""
    signature, rows = target.signature, target.shard.rows
    if groups.definition.accumulate_steps > 1:
        return "accumulate_steps", "Call backward() several times before each step()."
    if signature.averaged:
        return "ema_decay, whose average moves in every row", "Set ema_decay=0 in its group."
    if signature.cautious:
        return "cautious=True, which rescales by all rows", "Set cautious=False in its group."
    if not _is_elementwise(traced):
        name = (signature.rule or groups.definition).name
        return (
            f"{name}, whose rule is not elementwise",
            'Give it another rule, in a group such as {"params": [...], "rule": Adagrad}.',
        )
    if signature.by_rows:
        fits = rows is not None and rows.size == width
    else:
        fits = width % BLOCK == 0 or not has_blocks(signature.widths)
    if not fits:
        return (
            f"8-bit or 4-bit state, which needs rows of at least {SHORTEST_ROW} values",
            "Give its group optim_bits=16 or 32.",
        )
    return None


def _rests_without_gradient(outcome: Outcome, *, decays: bool) -> bool:
    """Return whether algebra shows that a gradient of zero changes no element."""
    zeros = {outcome.gradient} if decays else {outcome.gradient, outcome.decay}
    equal: dict[Node, Node | None] = {}  # None stands for zero
    for n in ordered(x for pair in outcome.moves for x in pair):
        args, equal[n] = [equal[arg] for arg in n.args], n
        if (
            n in zeros
            or (n.op == "const" and n.number == 0)
            or (n.op == "mul" and None in args)
            or (n.op in _KEEP_ZERO and args[0] is None)
        ):
            equal[n] = None
        elif n.op in ("add", "sub") and args[1] is None:
            equal[n] = args[0]
        elif (n.op == "add" and args[0] is None) or (n.op == "select" and args[1] is args[2]):
            equal[n] = args[1]
    return all(equal[old] is equal[new] for old, new in outcome.moves)


def with_sparsity(target: Target, sparsity: Sparsity, dense: Traced, groups: Groups) -> Target:
    """Return a target whose gradient is sparse, or raise if `lazy_mode` cannot be had for it."""
    obstacle = _obstacle(target, dense, groups, sparsity.width)
    if groups.groups[target.member.group].shared("lazy_mode"):
        if obstacle is not None:
            raise lazy_refusal(
                obstacle[0], f"Parameter {target.member.key!r} has a sparse gradient. {obstacle[1]}"
            )
    elif obstacle is not None or not _rests_without_gradient(dense.outcome, decays=sparsity.decays):
        return target._replace(sparsity=sparsity)
    return target._replace(sparsity=sparsity, signature=replace(target.signature, sparse=True))


def _decays(groups: Groups, parameter: Tensor) -> bool:
    decay = groups.groups[groups.members[parameter].group]["weight_decay"]
    has_own = getattr(parameter, "regularizer", None) is not None
    return has_own or (isinstance(decay, Regularizer) and decay.coeff != 0)


def sparsities_for(
    planned: Mapping[Tensor, Sparsity],
    groups: Groups,
    parameters: Sequence[Tensor],
    rows: SparseRows,
) -> Mapping[Tensor, Sparsity]:
    """Return what a plan must know of this step's gradients: `planned` itself, if that serves.

    Room only grows, by doubling, so that batches of varying size need few plans.
    """
    new = dict(planned)
    if planned.keys() != rows.keys():
        for parameter in planned.keys() & set(parameters) - rows.keys():
            del new[parameter]
    for parameter, (_, values) in rows.items():
        count, width = values.shape
        capacity = max(1 << (count - 1).bit_length(), _LEAST_CAPACITY)
        if parameter in planned:
            capacity = max(capacity, planned[parameter].capacity)
        new[parameter] = Sparsity(capacity, max(width, 1), _decays(groups, parameter))
    return planned if new == planned else new
