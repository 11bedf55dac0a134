"""dualopt.torch on a real GPU, with `--device gpu`: streams, graphs, the allocator and moves."""

import copy
import gc

import pytest
import torch

import dualopt.torch as ours


def ones(*shape, device="cuda"):
    p = torch.nn.Parameter(torch.zeros(shape, device=device))
    p.grad = torch.ones_like(p)
    return p


def trained(kind, *, graphed, scaled=False, **options):
    torch.manual_seed(0)
    model, x = torch.nn.Linear(96, 96).cuda(), torch.randn(8, 96, device="cuda")
    rate, scaler = torch.tensor(0.01, device="cuda"), torch.amp.GradScaler(enabled=scaled)
    opt = kind(model.parameters(), lr=rate, **options)

    def step():
        opt.zero_grad()
        scaler.scale(model(x).square().mean()).backward()
        scaler.step(opt)
        scaler.update()

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(), step()
    torch.cuda.current_stream().wait_stream(side)
    if graphed:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        gradients = [p.grad for p in model.parameters()]  # noqa: F841 - the graph's, kept alive
    for at in range(6):
        rate.mul_(0.8)
        graph.replay() if graphed and at != 3 else step()
    return list(model.parameters()), opt.state_dict()["state"]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ours.SGD, {"momentum": 0.9}),
        (ours.AdamW, {"capturable": True, "scaled": True}),
        (ours.AdamW8bit, {"capturable": True, "max_grad_norm": 0.1}),
        (ours.PagedAdamW8bit, {"capturable": True, "max_grad_norm": 0.1}),
    ],
)
def test_replays_follow_a_tensor_rate_and_mix_with_eager_steps(kind, options):
    ends = [trained(kind, graphed=graphed, **options) for graphed in (True, False)]
    torch.testing.assert_close(*ends, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    ("options", "steps", "cause"),
    [
        ({}, 1, "capturable=True"),
        ({"capturable": True}, 0, "Run one step first"),
        ({"capturable": True, "lr": torch.tensor(0.1)}, 1, "on the GPU"),
    ],
)
def test_a_step_that_cannot_be_captured_says_why(options, steps, cause):
    opt = ours.AdamW([ones(4)], **options)
    for _ in range(steps):
        opt.step()
    with pytest.raises(RuntimeError, match=cause), torch.cuda.graph(torch.cuda.CUDAGraph()):
        opt.step()


def test_a_step_follows_a_side_stream_though_the_first_parameter_is_on_the_cpu():
    frozen, w = torch.nn.Parameter(torch.zeros(4), requires_grad=False), ones(1024)
    opt = ours.SGD([frozen, w], lr=1.0)
    opt.step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        w.grad.fill_(2.0)
        opt.step()
    torch.cuda.synchronize()
    assert w.tolist() == [-3.0] * 1024


def test_one_clip_spans_the_cpu_and_the_gpu():
    params = [ones(9, device="cpu"), ones(16)]
    ours.SGD(params, lr=1.0, max_grad_norm=1.0).step()
    torch.testing.assert_close(torch.cat([p.cpu() for p in params]), torch.full((25,), -0.2))


def test_a_scaled_step_never_waits():
    w, scaler = ones(1024), torch.amp.GradScaler()
    opt = ours.AdamW([w])
    try:
        for mode in ("default", "error"):
            scaler.scale(w.sum()).backward()
            torch.cuda.set_sync_debug_mode(mode)
            scaler.step(opt)
            scaler.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert opt.state[w]["step"] == 2


def test_the_state_fits_in_memory_that_torch_has_cached():
    w = ones(1 << 14, 1 << 14)
    torch.empty(torch.cuda.mem_get_info()[0] - (1 << 30), dtype=torch.uint8, device="cuda")
    before = torch.cuda.memory_allocated()
    (opt := ours.AdamW([w])).step()
    assert torch.cuda.memory_allocated() - before >= 2 * w.nbytes and opt.state[w]["step"] == 1
    del opt, w
    torch.cuda.empty_cache()


def test_a_run_moves_to_the_cpu_and_back_and_frees_the_card_meanwhile():
    model = torch.nn.Linear(2048, 2048, bias=False, device="cuda")
    opt = ours.AdamW(model.parameters())

    def step_on(device):
        model.to(device)
        for tensor in (t for entry in opt.state.values() for t in entry.values()):
            tensor.data = tensor.data.to(device)
        gc.collect()
        held = torch.cuda.memory_allocated()
        model.weight.grad = torch.ones_like(model.weight)
        opt.step()
        opt.zero_grad()
        return held

    _, on_the_card, on_the_host, _ = map(step_on, ["cuda", "cuda", "cpu", "cuda"])
    assert on_the_card - on_the_host >= 3 * model.weight.nbytes
    assert opt.state[model.weight]["exp_avg"].mean().item() == pytest.approx(1 - 0.9**4)


def test_a_mix_of_rules_averages_and_measures_as_on_the_cpu():
    def run(device):
        torch.manual_seed(0)
        model = torch.nn.Linear(96, 64).to(device)
        options = {"ns_dtype": "float32", "ema_decay": 0.5, "max_grad_norm": 1.0}
        opt = ours.Muon.for_model(model, 0.02, head=(), **options)
        for _ in range(3):
            for p in model.parameters():
                p.grad = torch.randn(p.shape).to(device)
            opt.step()
        with opt.averaged():
            average = [p.detach().cpu().clone() for p in model.parameters()]
        return average, [p.cpu() for p in model.parameters()], opt.grad_norm().cpu()

    torch.testing.assert_close(run("cuda"), run("cpu"))


def allocated():
    gc.collect()
    return torch.cuda.memory_allocated()


def halves(**options):
    torch.manual_seed(0)
    w = torch.nn.Parameter(torch.randn(1024, 1024, dtype=torch.bfloat16, device="cuda"))
    w.grad = torch.randn_like(w)
    return w, ours.AdamW([w], max_grad_norm=1.0, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"multi_precision": True, "ema_decay": 0.9},
        {"master_bits": 24, "optim_bits": {"exp_avg": 4, "exp_avg_sq": 8}},
    ],
)
def test_offloaded_state_stays_off_the_card_through_a_load_and_a_copy(options):
    (w, opt), (plain_w, plain) = halves(offload=True, **options), halves(**options)
    for _ in range(3):
        plain.step()
    before = allocated()
    opt.step()
    opt.load_state_dict(saved := opt.state_dict())
    opt.step()
    twin = copy.deepcopy(opt, {id(w): w})
    twin.step()
    assert allocated() - before < w.numel()  # the plain one keeps 2.5 bytes a value, or 16
    assert not any(tensor.is_cuda for tensor in saved["state"][0].values())
    found, expected = (w, twin.state[w]), (plain_w, plain.state[plain_w])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_offloaded_state_is_read_and_freed_after_the_steps_that_are_queued():
    w = ones(1 << 20)
    opt = ours.SGD([w], lr=1.0, momentum=1.0, offload=True)
    opt.step()
    torch.cuda._sleep(200_000_000)
    opt.step()
    assert opt.state[w]["momentum_buffer"].unique().tolist() == [2.0]
    torch.cuda._sleep(200_000_000)
    opt.step()
    assert opt.state_dict()["state"][0]["momentum_buffer"].unique().tolist() == [3.0]
    torch.cuda._sleep(200_000_000)
    opt.step()
    del opt
    gc.collect()
    assert w.unique().tolist() == [-10.0]


def test_a_groups_state_moves_when_its_offload_changes():
    w = ones(1 << 20)
    opt, taken, before = ours.SGD([w], lr=1.0, momentum=1.0), [], allocated()
    for offload in (False, True, False):
        opt.param_groups[0]["offload"] = offload
        opt.step()
        taken.append(round((allocated() - before) / w.nbytes))
    assert taken == [1, 0, 1] and w.unique().tolist() == [-6.0]
