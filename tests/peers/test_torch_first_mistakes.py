"""Mixing up PyTorch's objects and dualopt's gets an error that says which is which."""

import pytest
import torch

import dualopt
from dualopt.torch import AdamW


def test_a_torch_model_is_sent_to_the_torch_optimizers():
    with pytest.raises(TypeError, match=r"import the optimizer from dualopt\.torch"):
        dualopt.optimizer.AdamW(parameters=torch.nn.Linear(2, 2).parameters())


def test_a_torch_state_dict_is_sent_to_torch_save(tmp_path):
    with pytest.raises(TypeError, match=r"save it with torch\.save"):
        dualopt.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "model")


def test_a_whole_checkpoint_is_not_taken_for_the_optimizers_part():
    opt = AdamW(torch.nn.Linear(2, 2).parameters())
    with pytest.raises(ValueError, match=r"its keys are \['model', 'optimizer'\]"):
        opt.load_state_dict({"model": {}, "optimizer": opt.state_dict()})
