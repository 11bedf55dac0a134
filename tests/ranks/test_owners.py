"""Which rank gets a tensor of a rule with shapes. Deciding that needs no exchange."""

from types import SimpleNamespace

import pytest

import dualopt
from dualopt import optimizer
from dualopt.optimizer.base import custody_of
from dualopt.optimizer.rules import mean
from dualopt.optimizer.state.placement import Placement


def zeros(*shapes):
    return [dualopt.Parameter(dualopt.zeros(shape)) for shape in shapes]


def on_ranks(opt, size):
    return custody_of(opt).engine.sibling(Placement(ranks=SimpleNamespace(rank=0, size=size)))


def owners(engine):
    return [engine.owner(member) for member in engine.groups.members.values()]


def test_work_is_even_and_a_later_group_moves_no_tensor():
    opt = optimizer.Muon(0.1, parameters=zeros(*[(4, 4), (4, 12), (16, 4)] * 3))
    assert owners(on_ranks(opt, 3)) == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    opt.add_param_group({"params": zeros((8, 8), (8, 32), (8, 8), (8, 8))})
    opt.add_param_group({"params": zeros((8, 8)), "rule": optimizer.AdamW})
    assert owners(on_ranks(opt, 3)) == [0, 0, 0, 1, 1, 1, 2, 2, 2, 1, 0, 2, 1, None]


def test_state_that_is_cut_into_blocks_is_never_taken_for_a_whole_tensors():
    class Centred(optimizer.Optimizer):
        hyperparameters = {"by_rows": optimizer.Number(0.0, optional=True)}

        def rule(self, p, g, state, hyper):
            return p - g + mean(g, axis=None if hyper.by_rows is None else -1), {}

    engine = on_ranks(opt := Centred(0.1, zeros((2, 300))), 2)
    assert owners(engine) == [None]
    opt.param_groups[0]["by_rows"] = 1.0
    with pytest.raises(ValueError, match="now needs whole tensors, but '0' was sharded by blocks"):
        engine.target(*engine.groups.members.values())
