"""bitsandbytes' paged state is offloaded state, and on the CPU that changes nothing."""

import pytest

import dualopt
from dualopt import optimizer
from tests.bits import assert_same_bits
from tests.dualopt.optimizer.runs import Stepper, everything, parameters, values

SHAPES = [(4096,)]


def test_paging_sets_offload_and_refuses_its_opposite():
    paged = optimizer.PagedAdamW8bit(parameters()), optimizer.Adam8bit(parameters(), is_paged=True)
    assert [opt.param_groups[0]["offload"] for opt in paged] == [True, True]
    assert not optimizer.AdamW8bit(parameters()).param_groups[0]["offload"]
    with pytest.raises(ValueError, match="offload=False"):
        optimizer.PagedAdamW8bit(parameters(), offload=False)


def test_offload_changes_nothing_on_the_cpu():
    dualopt.set_device("cpu")
    ends = []
    for kind in (optimizer.PagedAdamW8bit, optimizer.AdamW8bit):
        opt = kind(params := parameters(SHAPES), name="the same")
        Stepper(opt, params)("eager", values(SHAPES))
        ends.append((everything(opt), opt.explain()))
    assert_same_bits(ends[0][0], ends[1][0])
    assert ends[0][1] == ends[1][1]
