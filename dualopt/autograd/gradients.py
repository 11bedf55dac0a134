"""`grad`, which returns chosen gradients, and `backward` for several outputs."""

from collections.abc import Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from dualopt.eager import autodiff
from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import mode
from dualopt.eager.leaves import add_share, fitting
from dualopt.eager.ops.creation import clone
from dualopt.eager.origins import Origin, changed_error, node_of
from dualopt.eager.tensor import Tensor, tick
from dualopt.eager.tracking import Walk
from dualopt.kernels.interrupts import to_the_end

_Tensors: TypeAlias = Tensor | Sequence[Tensor]
_Seeds: TypeAlias = Tensor | Sequence[Tensor | None] | None
_Node: TypeAlias = Origin | Tensor


def _listed(name: str, given: Any, *, may_be_empty: bool = False) -> list[Tensor]:
    is_one = isinstance(given, Tensor) or not isinstance(given, Iterable)
    tensors = [given] if is_one else list(given)
    for item in tensors:
        if not isinstance(item, Tensor):
            raise TypeError(f"{name} takes a tensor or a list of them, got {type(item).__name__}")
    if not tensors and not may_be_empty:
        raise ValueError(f"{name} must hold at least one tensor")
    return tensors


def _seeds(name: str, given: _Seeds, outputs: list[Tensor]) -> list[Tensor | None]:
    if given is None:
        return [None] * len(outputs)
    seeds = list(given) if isinstance(given, list | tuple) else [given]
    if len(seeds) != len(outputs):
        raise ValueError(f"{name} has {len(seeds)} gradient(s) for {len(outputs)} output(s)")
    return [None if g is None else fitting(x, g) for x, g in zip(outputs, seeds, strict=True)]


def _refuse_dump(path: str | None) -> None:
    if path is not None:
        raise ValueError(
            "dump_backward_graph_path is not supported. Record the step, and draw its program "
            "with to_dot()."
        )


@checked
def backward(
    tensors: _Tensors,
    grad_tensors: _Seeds = None,
    retain_graph: bool = False,
    *,
    dump_backward_graph_path: str | None = None,
) -> None:
    """Add the gradients of several tensors to their leaves' `.grad`, in one pass.

    Args:
        grad_tensors: The gradient with respect to each tensor. None stands for ones.
        retain_graph: Whether to keep what a second pass through the same ops needs.

    >>> x = dualopt.to_tensor([3.0], stop_gradient=False)
    >>> dualopt.autograd.backward([x * x, x * 5], [None, dualopt.full([1], 2.0)])
    >>> x.grad.tolist()
    [16.0]
    """
    _refuse_dump(dump_backward_graph_path)
    losses = _listed("tensors", tensors)
    autodiff.walk(losses, _seeds("grad_tensors", grad_tensors, losses), retain_graph=retain_graph)


class _Route(NamedTuple):
    """The nodes that lie behind some outputs, by what a walk to some inputs does with them."""

    skipped: set[_Node]
    ends: set[_Node]
    leaves: list[Tensor]


def _route(outputs: list[Tensor], targets: set[_Node], blocked: set[_Node]) -> _Route:
    earliest = min(node.time if isinstance(node, Origin) else 0 for node in targets)
    sources: dict[Origin, list[_Node]] = {}
    seen, waiting = dict[_Node, None](), list(map(node_of, outputs))
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen[node] = None
            if isinstance(node, Origin) and node.time > earliest and node not in blocked:
                sources[node] = list(map(node_of, node.sources()))
                waiting += sources[node]
    needed, passed = targets - blocked, set[_Node]()
    for origin in sorted(sources, key=attrgetter("time")):
        # A freed origin has forgotten its sources. The walk says so when it gets there.
        if not sources[origin] or not needed.isdisjoint(sources[origin]):
            needed.add(origin)
            passed.add(origin)
    leaves = [node for node in seen if isinstance(node, Tensor)]
    return _Route({*blocked, *(seen.keys() - needed)}, needed - passed, leaves)


def _unused_error(at: int, tensor: Tensor) -> ValueError:
    why = "has stop_gradient=True" if tensor.stop_gradient else "has no part in the outputs"
    return ValueError(
        f"inputs[{at}] {why}, so it has no gradient. Pass allow_unused=True to get None for it."
    )


@checked
def grad(
    outputs: _Tensors,
    inputs: _Tensors,
    grad_outputs: _Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool = False,
    no_grad_vars: Tensor | Iterable[Tensor] | None = None,
    *,
    dump_backward_graph_path: str | None = None,
) -> list[Any]:
    """Return `sum(grad_outputs[i] * d outputs[i] / d x)` for each `x` in `inputs`.

    No leaf's `.grad` changes, and only the ops between the inputs and the outputs are visited.

    Args:
        inputs: Leaves or computed tensors.
        grad_outputs: The gradient with respect to each output. None stands for ones.
        retain_graph: Whether to keep what a second pass needs. By default, `create_graph`.
        create_graph: Whether the results can be differentiated in turn, as for a gradient penalty.
        allow_unused: Whether an input with no part in the outputs gives None, and not an error.
        no_grad_vars: Tensors that no gradient flows through.

    >>> x = dualopt.to_tensor(2.0, stop_gradient=False)
    >>> (slope,) = dualopt.grad(x**3, x, create_graph=True)
    >>> slope.item(), dualopt.grad(slope, x)[0].item()
    (12.0, 12.0)
    """
    _refuse_dump(dump_backward_graph_path)
    if not only_inputs:
        raise ValueError("only_inputs must be True. backward() gives every leaf its gradient.")
    ends, starts = _listed("outputs", outputs), _listed("inputs", inputs)
    barred = (
        [] if no_grad_vars is None else _listed("no_grad_vars", no_grad_vars, may_be_empty=True)
    )
    current, began = mode.get(), tick()
    seeds = _seeds("grad_outputs", grad_outputs, ends)
    for output in ends:
        current.check_loss(output)
    for tensor in (*starts, *barred):
        if tensor._origin is not None:
            tensor._origin.check_whole("grad()")
    live = [at for at, output in enumerate(ends) if not output.stop_gradient]
    targets = set(map(node_of, starts))
    route = _route([ends[at] for at in live], targets, set(map(node_of, barred)))
    live = [at for at in live if node_of(ends[at]) not in route.skipped]
    retained: dict[Tensor, Tensor] = {}
    walk = Walk(bool(create_graph), route.skipped, route.ends, dict.fromkeys(targets), retained)
    with autodiff.walking_as(walk):
        first = autodiff.first_gradients([ends[at] for at in live], [seeds[at] for at in live])
        leaves: dict[Tensor, Tensor] = {}
        visited = autodiff.propagate(first, partial(_add_if_asked, leaves, walk))
        found = [leaves.get(x) if x.is_leaf else walk.asked[x._origin] for x in starts]
        for at, (x, gradient) in enumerate(zip(starts, found, strict=True)):
            if gradient is None and not allow_unused:
                raise _unused_error(at, x)
            if gradient is not None and gradient._dtype != x._dtype:
                raise changed_error(x, "the forward pass")
        results = [None if gradient is None else clone(gradient) for gradient in found]

    def finish() -> None:
        keeps = create_graph if retain_graph is None else retain_graph
        current.end_grad(starts, route.leaves, began, () if keeps else visited)
        for tensor, gradient in retained.items():
            current.set_gradient(tensor, gradient)

    to_the_end(finish)
    return results


def _add_if_asked(leaves: dict[Tensor, Tensor], walk: Walk, leaf: Tensor, share: Tensor) -> None:
    if leaf in walk.asked and leaf not in walk.skipped:
        add_share(leaves, leaf, share)
