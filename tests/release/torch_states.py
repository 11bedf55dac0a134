"""Runs of `dualopt.torch` that are saved midway, by `torch.save` and as distributed checkpoints."""

import warnings
from contextlib import chdir

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import dualopt.torch
from tests.release.values import joined, numbers

BEFORE, AFTER = range(5), range(5, 9)
EIGHT_BIT = {"min_8bit_size": 100}
_PLAIN = ["Adadelta", "Adagrad", "Adam", "Adamax", "Lamb", "Lion", "NAdam", "RAdam"]

# A name starts with the class, and says what else its run has: bfloat16, or channels-last weights.
RUNS = {
    **{name: {} for name in _PLAIN},
    "SGD": {"momentum": 0.75},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "AdamW": {"amsgrad": True, "max_grad_norm": 1.0},
    "AdamW-masters-bfloat16": {"multi_precision": True},
    "AdamW-stochastic-bfloat16": {"stochastic_rounding": True},
    "Adagrad32bit-percentile": {"percentile_clipping": 2},
    "Adagrad8bit": EIGHT_BIT,
    "Adam8bit": EIGHT_BIT,
    "AdamW8bit": EIGHT_BIT,
    "AdamW8bit-channels_last": EIGHT_BIT,
    "AdamW8bit-masters-bfloat16": {"multi_precision": True, **EIGHT_BIT},
}
DISTRIBUTED = ["AdamW", "AdamW8bit", "AdamW8bit-channels_last"]


class Run:
    def __init__(self, name):
        kind, *traits = name.split("-")
        torch.manual_seed(7)
        # With 8 bits, a whole block of 256 values and a short one.
        self.model = torch.nn.Conv2d(*((4, 8, 3) if "8bit" in kind else (2, 2, 2)))
        if "bfloat16" in traits:
            self.model.bfloat16()
        if "channels_last" in traits:
            self.model.to(memory_format=torch.channels_last)
        self.opt = getattr(dualopt.torch, kind)(self.model.parameters(), lr=0.0625, **RUNS[name])

    def train(self, steps):
        for step in steps:
            for p in self.model.parameters():
                p.grad = torch.empty_like(p).copy_(torch.from_numpy(numbers(p.shape, 1 + step)))
            self.opt.step()
            self.opt.zero_grad()
        return self

    def weights(self):
        return joined(p.detach().double() for p in self.model.parameters())

    def state(self):
        return {"model": self.model.state_dict(), "opt": self.opt.state_dict()}

    def restore(self, state):
        self.model.load_state_dict(state["model"])
        self.opt.load_state_dict(state["opt"])
        return self

    def through(self, save_or_load, folder, **options):
        """Save to, or load from, a distributed checkpoint, as torch's recipe does."""
        model, opt = get_state_dict(self.model, self.opt)
        state = {"model": model, "opt": opt}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            save_or_load(state, checkpoint_id=folder, **options)
        set_state_dict(self.model, self.opt, model_state_dict=model, optim_state_dict=opt)
        return self


def write(folder):
    results = {}
    for name in RUNS:
        torch.save((run := Run(name).train(BEFORE)).state(), path := folder / f"{name}.pt")
        if name in DISTRIBUTED:
            with chdir(folder):  # the checkpoint notes its own path
                run.through(dcp.save, name)
        results[name] = (
            Run(name).restore(torch.load(path, weights_only=True)).train(AFTER).weights()
        )
    return results
