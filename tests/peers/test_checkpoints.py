"""Paddle's and PyTorch's own files are recognised, and the advice converts them."""

import textwrap

import numpy as np
import paddle
import pytest
import safetensors.torch
import torch

import dualopt
from dualopt import nn


def converted(path, what):
    """Run the code in the error's message, and load the file that it makes."""
    with pytest.raises(ValueError, match=what) as caught:
        dualopt.load(path)
    exec(textwrap.dedent(str(caught.value).partition("\n")[2]), {})
    return dualopt.load(f"{path}.safetensors")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("protocol", [2, 4])
def test_a_paddle_file_converts_as_advised(protocol, dtype, tmp_path):
    theirs, ours = paddle.nn.Linear(3, 2), nn.Linear(3, 2)
    theirs.to(dtype=dtype)
    paddle.save(theirs.state_dict(), str(tmp_path / "model"), protocol=protocol)
    ours.set_state_dict(converted(tmp_path / "model", "Paddle"))
    np.testing.assert_array_equal(ours.weight.numpy(), theirs.weight.astype("float32").numpy())


@pytest.mark.parametrize("zipped", [True, False])
def test_a_torch_file_converts_as_advised(zipped, tmp_path):
    weight = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3)
    state = {"weight": weight, "tied": weight, "turned": weight.t()}
    torch.save(state, tmp_path / "model", _use_new_zipfile_serialization=zipped)
    loaded = converted(tmp_path / "model", "PyTorch")
    assert {k: t.tolist() for k, t in loaded.items()} == {k: t.tolist() for k, t in state.items()}


def test_torch_reads_our_files(tmp_path):
    dualopt.save({"model": {"w": dualopt.to_tensor([1.5], "bfloat16")}, "n": 1}, tmp_path / "file")
    ((name, tensor),) = safetensors.torch.load_file(tmp_path / "file").items()
    assert (name, tensor.dtype, tensor.tolist()) == ("model/w", torch.bfloat16, [1.5])
