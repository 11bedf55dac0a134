"""Branches, on flat lists of tensors: run at once, or recorded with a block for each."""

from collections.abc import Callable, Mapping, Sequence

from dualopt.eager.dispatch import Mode, mode
from dualopt.eager.op import Op
from dualopt.eager.ops.creation import clone
from dualopt.eager.regions import Inside, Shares, enclose
from dualopt.eager.shapes import Spec
from dualopt.eager.tensor import Tensor, tick
from dualopt.graph.absent import no_gradient
from dualopt.graph.control.recorded import Recorded, check_predicate, is_true, joined, spec_of
from dualopt.graph.instruction import Block
from dualopt.graph.recorder import Recorder
from dualopt.graph.variable import Variable

Branch = Callable[[], Sequence[Tensor]]

COND = Op("cond")
"""Its inputs are predicates. The block of the first true one runs, or else the last block."""
COND_GRAD = Op("cond_grad", trains=True)
"""Its input is the tape of a `cond`. The block for the branch that ran runs."""


def branch(predicates: Sequence[Tensor | bool], branches: Sequence[Branch]) -> list[Tensor]:
    """Return copies of the results of the first branch whose predicate is true, or of the last."""
    open_predicates, open_branches = list[Tensor](), list[Branch]()
    current, last = mode.get(), branches[-1]
    for predicate in predicates:
        check_predicate(predicate)
    for predicate, function in zip(predicates, branches, strict=False):
        if isinstance(predicate, Tensor) and isinstance(current, Recorder):
            open_predicates.append(predicate)
            open_branches.append(function)
        elif is_true(predicate):
            last = function
            break
    if open_predicates and isinstance(current, Recorder):
        return _record(current, open_predicates, [*open_branches, last])
    since = tick()
    results = last()
    return enclose(results, since, list(map(clone, results)))


def result_specs(predicates: Sequence[Tensor], blocks: Sequence[Block]) -> list[Spec]:
    """Return the forms of the results of a `cond`. A size on which branches differ is free."""
    if len(blocks) != len(predicates) + 1 or blocks[0].arguments:
        raise ValueError("cond has one more block than predicates, and no arguments")
    columns = zip(*(block.results for block in blocks), strict=True)
    return [joined(column, f"the branches' result {at}") for at, column in enumerate(columns)]


def _record(recorder: Recorder, predicates: list[Tensor], branches: list[Branch]) -> list[Tensor]:
    blocks, insides, changes = list[Block](), list[Inside](), list[dict[Tensor, Tensor | None]]()
    for function in branches:
        with recorder.block() as draft:
            since = tick()
            results = draft.results = function()
        blocks.append(draft.block)
        insides.append(Inside.of(results, since))
        changes.append(draft.gradients)
    leaves = list(dict.fromkeys(leaf for change in changes for leaf in change))
    before = dict(zip(leaves, recorder.gradients(leaves), strict=True))
    specs = [*result_specs(predicates, blocks), *map(spec_of, leaves)]
    blocks = _yielding(blocks, [before | change for change in changes], leaves)
    has_gradients = sorted({at for inside in insides for at in inside.results})
    found = recorder.control(COND, predicates, blocks, specs, taped=bool(has_gradients))
    count = len(specs) - len(leaves)
    recorder.put_gradients(zip(leaves, found[count:], strict=False))
    if has_gradients:
        region = _Branches(found[-1], blocks, insides)
        for at in has_gradients:
            region.adopt(at, found[at])
    return list(found[:count])


def _yielding(
    blocks: Sequence[Block], gradients: Sequence[Mapping[Tensor, Tensor | None]], of: list[Tensor]
) -> list[Block]:
    """Return the blocks with more results: each one's gradient of these tensors, if it has one."""
    none = {x: no_gradient(x) for x in of if any(found.get(x) is None for found in gradients)}
    return [
        block.yielding(none[x] if (g := found.get(x)) is None else g for x in of)
        for block, found in zip(blocks, gradients, strict=True)
    ]


class _Branches(Recorded):
    def __init__(self, tape: Variable, blocks: list[Block], insides: list[Inside]) -> None:
        super().__init__(insides)
        self._tape, self._blocks = tape, blocks

    def shares(self, seeds: Mapping[int, Tensor], current: Mode) -> Shares:
        recorder = self.recorder(current)
        blocks, found = list[Block](), list[dict[Tensor, Tensor]]()
        for forward, inside in zip(self._blocks, self.insides, strict=True):
            with recorder.block(forward=forward) as draft:
                found.append(self.gradients(inside, seeds, forward))
            blocks.append(draft.block)
        sources = list(dict.fromkeys(x for gradients in found for x in gradients))
        blocks, specs = _yielding(blocks, found, sources), list(map(spec_of, sources))
        return zip(sources, recorder.control(COND_GRAD, [self._tape], blocks, specs), strict=True)
