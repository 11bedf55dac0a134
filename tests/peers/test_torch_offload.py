"""What of offload shows without a GPU. `test_torch_on_gpu.py` has the rest."""

import copy

import pytest
import torch

import dualopt.torch as ours
from benchmarks import gpu_formats
from dualopt.kernels.dtypes import BFLOAT16
from dualopt.optimizer.state.store import allocator
from dualopt.torch.memory import StateMemory, device_of


def test_paging_sets_offload_and_refuses_its_opposite():
    params = [torch.nn.Parameter(torch.zeros(2))]
    paged = [kind(params, is_paged=True) for kind in (ours.AdamW32bit, ours.Lion8bit)]
    assert all(opt.param_groups[0]["offload"] for opt in (*paged, ours.PagedAdamW8bit(params)))
    with pytest.raises(ValueError, match="offload=False"):
        ours.PagedAdamW8bit(params, offload=False)


def test_on_the_cpu_a_paged_run_resumes_and_copies_to_the_bits_of_a_plain_one():
    def run(kind):
        torch.manual_seed(0)
        opt = kind([torch.nn.Parameter(torch.randn(64, 64))])
        for _ in range(2):
            opt.param_groups[0]["params"][0].grad = torch.randn(64, 64)
            opt.step()
            opt.load_state_dict(opt.state_dict())
            opt = copy.deepcopy(opt)
        return opt.param_groups[0]["params"], opt.state_dict()["state"]

    torch.testing.assert_close(run(ours.PagedAdamW8bit), run(ours.AdamW8bit), rtol=0, atol=0)


def test_torch_sees_offloaded_bytes_in_the_states_dtype_and_shape():
    place = torch.device("cpu")
    with (memory := StateMemory(place)).in_use():
        array = allocator.get()(device_of(place), (3, 4), BFLOAT16, True)
    array[1, 2] = 1.5
    ((_, tensor),) = memory._made.values()
    assert (tensor.dtype, tensor.shape) == (torch.bfloat16, (3, 4))
    assert tensor[1, 2] == tensor.sum() == 1.5


@pytest.mark.parametrize("name", gpu_formats.FORMATS)
def test_the_benchmark_steps_each_of_our_formats(name):
    w = torch.zeros(4096, dtype=torch.bfloat16, requires_grad=True)
    entry = gpu_formats.FORMATS[name][0]
    gpu_formats.stepper(entry, [w], [torch.ones_like(w)], backward="offload" in entry.options)()
    torch.testing.assert_close(w, torch.full_like(w, -1e-3))
