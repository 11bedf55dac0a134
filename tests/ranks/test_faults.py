"""A job whose ranks come apart ends with a reason. Were it to hang, the launcher would time out."""

import pytest

from tests.ranks.launch import launch

START = """
import os, signal, sys
import dualopt
from dualopt import nn, optimizer
from dualopt.distributed import distributed_optimizer, get_rank

odd = get_rank() == 1

def start(width=4, **options):
    global net, opt
    net = nn.Linear(3, width)
    opt = distributed_optimizer(optimizer.Adam(parameters=net.parameters(), **options), True)

def step():
    opt.minimize(net(dualopt.ones([1, 3])).sum())
"""


@pytest.mark.parametrize(
    ("script", "shown"),
    [
        ("start(); step(); odd and 1 / 0; step()", ["ZeroDivisionError", "on rank 1 of 3"]),
        ("odd and 1 / 0; start()", ["ZeroDivisionError", "on rank 1 of 3"]),
        ("start(); odd and os.kill(os.getpid(), signal.SIGKILL); step()", ["signal 9"]),
        ("start(); odd and sys.exit(); step()", ["rank 1 is at its end"]),
        ("start(4 + odd)", ["rank 0 has 'parameter 0': float32[3, 4], but rank 1", "[3, 5]"]),
        ("start(amsgrad=odd)", ["the ranks differ at the optimizer's set-up", "amsgrad"]),
        ("start(); step(); odd and opt.state_dict(); step()", ["rank 1 is at state_dict()"]),
    ],
)
def test_all_ranks_end_and_the_cause_is_shown(script, shown):
    done = launch(3, "-c", f"{START}\n{script}\nprint('went' + ' on')")
    printed = done.stdout + done.stderr
    assert done.returncode != 0
    assert "went on" not in printed and "TIMED OUT" not in printed
    for text in shown:
        assert text in printed


@pytest.mark.parametrize(
    ("setup", "shown"),
    [
        ("sys.modules['mpi4py'] = None", "pip install 'dualopt[dist]'"),
        ("os.environ['MPI4PY_LIBMPI'] = 'missing'", "pip install mpich"),
    ],
)
def test_a_missing_mpi_is_explained(setup, shown):
    done = launch(0, "-c", f"import os, sys, dualopt; {setup}; dualopt.kvstore.create('dist_sync')")
    assert shown in done.stderr.splitlines()[-1]
