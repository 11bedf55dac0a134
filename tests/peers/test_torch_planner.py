"""`LoadPlanner` loads a folder of any storage format as `load_state_dict` loads its state dict."""

import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import dualopt.torch
from tests.peers.torch_ranks.runs import Run, assert_same_bits

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:.*without masters"
)

EIGHT_BIT = partial(dualopt.torch.AdamW8bit, min_8bit_size=64)
MASTERS = partial(dualopt.torch.AdamW, multi_precision=True)
CONVERSIONS = {
    "32 to 8 bits": (dualopt.torch.AdamW, EIGHT_BIT),
    "8 to 32 bits": (EIGHT_BIT, dualopt.torch.AdamW),
    "8 to 8 bits": (EIGHT_BIT, EIGHT_BIT),
    "torch to 8 bits": (torch.optim.AdamW, EIGHT_BIT),
    "torch to masters and a clip": (torch.optim.AdamW, partial(MASTERS, max_grad_norm=1.0)),
    "torch to noise": (torch.optim.AdamW, partial(dualopt.torch.AdamW, stochastic_rounding=True)),
    "torch's SGD": (
        partial(torch.optim.SGD, momentum=0.5),
        partial(dualopt.torch.SGD, momentum=0.5),
    ),
    "masters to none": (MASTERS, dualopt.torch.AdamW),
}


def run_of(make, layout=torch.contiguous_format):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(9, 5, 3), torch.nn.Linear(256, 2))
    model.to(torch.bfloat16, memory_format=layout)
    return Run(model, make(model.parameters(), lr=0.01))


def through(run, save_or_load, folder, flat, **more):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    model, opt = get_state_dict(run.model, run.opt, options=options)
    save_or_load({"model": model, "opt": opt}, checkpoint_id=folder, **more)
    set_state_dict(
        run.model, run.opt, model_state_dict=model, optim_state_dict=opt, options=options
    )
    return run


def assert_resumes_as_from_the_state_dict(first, make, folder, flat, **more):
    direct = make()
    direct.model.load_state_dict(first.model.state_dict())
    direct.opt.load_state_dict(first.opt.state_dict())
    through(first, dcp.save, folder, flat)
    loaded = through(make(), dcp.load, folder, flat, **more)
    assert_same_bits(loaded.train(range(3, 6)).weights(), direct.train(range(3, 6)).weights())


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_folder_is_converted(name, flat, tmp_path):
    old, new = CONVERSIONS[name]
    first, planner = run_of(old).train(range(3)), dualopt.torch.LoadPlanner()
    assert_resumes_as_from_the_state_dict(
        first, lambda: run_of(new), tmp_path, flat, planner=planner
    )


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_blocks_keep_their_order_in_a_model_of_another_memory_format(order, flat, tmp_path):
    old, new = [torch.channels_last, torch.contiguous_format][::order]
    first = run_of(EIGHT_BIT, old).train(range(3))
    assert_resumes_as_from_the_state_dict(first, lambda: run_of(EIGHT_BIT, new), tmp_path, flat)


@pytest.mark.parametrize("flat", [False, True])
def test_a_folder_of_torchs_class_needs_no_planner(flat, tmp_path):
    first, make = run_of(torch.optim.AdamW).train(range(3)), dualopt.torch.AdamW
    assert_resumes_as_from_the_state_dict(first, lambda: run_of(make), tmp_path, flat)


def test_importing_the_optimizers_does_not_import_torchs_checkpoints():
    script = "import sys, dualopt.torch; sys.exit('torch.distributed.checkpoint' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_codes_that_lost_their_order_are_refused():
    model = torch.nn.Conv2d(256, 4, 3).to(memory_format=torch.channels_last)
    run = Run(model, EIGHT_BIT(model.parameters())).train(range(2))
    saved, live = run.opt.state_dict(), run.opt.state[model.weight]
    saved["state"][0] = {k: v.contiguous() for k, v in live.items() if not k.endswith(".order")}
    with pytest.raises(ValueError, match="do not match.*channels_last"):
        run.opt.load_state_dict(saved)
