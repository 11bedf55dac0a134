"""Branches, on flat lists of tensors: run at once, or recorded with a block for each."""

from collections.abc import Callable, Mapping, Sequence

from dualopt.eager import paths
from dualopt.eager.dispatch import Mode, mode
from dualopt.eager.op import Op
from dualopt.eager.ops.creation import clone
from dualopt.eager.regions import Inside, Shares, enclose
from dualopt.eager.shapes import Spec
from dualopt.eager.sparse import Held, held
from dualopt.eager.tensor import Tensor, tick
from dualopt.graph.control.forms import check_predicate, is_true, joined
from dualopt.graph.control.gradients import Passage
from dualopt.graph.control.recorded import Recorded
from dualopt.graph.drafts import Draft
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
    drafts, insides = list[Draft](), list[Inside]()
    for function in branches:
        with recorder.block() as draft:
            since = tick()
            draft.results = function()
        drafts.append(draft)
        insides.append(Inside.of(draft.results, since))
    specs = result_specs(predicates, [draft.block for draft in drafts])
    before = recorder.held_gradients({leaf: None for draft in drafts for leaf in draft.gradients})
    left = [before | draft.gradients for draft in drafts]
    passage = Passage.of(left)
    blocks = [d.block.yielding(passage.packed(own)) for d, own in zip(drafts, left, strict=True)]
    differentiable = sorted({at for inside in insides for at in inside.results})
    all_specs = [*specs, *passage.specs]
    results = recorder.control(COND, predicates, blocks, all_specs, taped=bool(differentiable))
    recorder.put_gradients(passage.unpacked(results[len(specs) :]), left, since=tick())
    paths.join([draft.state for draft in drafts])
    if differentiable:
        region = _Branches(results[-1], blocks, insides)
        for at in differentiable:
            region.adopt(at, results[at])
    return list(results[: len(specs)])


class _Branches(Recorded):
    def __init__(self, tape: Variable, blocks: list[Block], insides: list[Inside]) -> None:
        super().__init__(insides)
        self._tape, self._blocks = tape, blocks

    def shares(self, seeds: Mapping[int, Tensor], current: Mode) -> Shares:
        recorder = self.recorder(current)
        blocks, found = list[Block](), list[dict[Tensor, Held]]()
        for forward, inside in zip(self._blocks, self.insides, strict=True):
            with recorder.block(forward=forward) as draft:
                gradients = self.gradients(inside, seeds, forward)
                found.append({tensor: held(g) for tensor, g in gradients.items()})
            blocks.append(draft.block)
        passage = Passage.of(found)
        blocks = [b.yielding(passage.packed(own)) for b, own in zip(blocks, found, strict=True)]
        results = recorder.control(COND_GRAD, [self._tape], blocks, passage.specs)
        return passage.unpacked(results).items()
