"""Muon beside `torch.optim.Muon`, its benchmark, and the sorting of a torch model's parameters."""

import numpy as np
import pytest
import torch

from benchmarks import muon as benchmark
from dualopt.optimizer.roles import sort_parameters
from tests.dualopt.optimizer.runs import parameters, values
from tests.dualopt.optimizer.test_muon import RATE, muon, stepped

SHAPES = [(24, 64), (64, 24), (32, 32)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.8, "adjust_lr_fn": "match_rms_adamw"},
        {"ns_coefficients": (2.0, -1.5, 0.5), "ns_steps": 3, "weight_decay": 0.0, "eps": 5.0},
    ],
)
def test_muon_follows_torch_to_the_rounding_of_its_bfloat16(options):
    params, gradients = parameters(SHAPES), [values(SHAPES, seed=seed) for seed in range(25)]
    starts = [p.numpy() for p in params]
    theirs = [torch.nn.Parameter(torch.tensor(start.T.copy())) for start in starts]
    oracle = torch.optim.Muon(theirs, RATE, **options)
    for given in gradients:
        for p, g in zip(theirs, given, strict=True):
            p.grad = torch.tensor(g.T.copy())
        oracle.step()
    opt = muon(params, **{"epsilon" if k == "eps" else k: v for k, v in options.items()})
    for start, ours, p in zip(starts, stepped(opt, *gradients), theirs, strict=True):
        expected = p.detach().numpy().T
        assert np.linalg.norm(ours - expected) < 1e-2 * np.linalg.norm(expected - start)


def test_a_torch_model_is_sorted_like_one_of_ours():
    layers = {
        "words": torch.nn.Embedding(11, 4),
        "conv": torch.nn.Conv1d(4, 4, 3, bias=False),
        "attention": torch.nn.MultiheadAttention(4, 2, bias=False),
        "norm": torch.nn.LayerNorm([2, 4], bias=False),
        "out": torch.nn.Linear(4, 11, bias=False),
    }
    model = torch.nn.ModuleDict(layers)

    def roles(**arguments):
        return [(p.role, list(dict(p.named))) for p in sort_parameters(model, **arguments)]

    hidden = ["conv.weight", "attention.in_proj_weight", "attention.out_proj.weight"]
    usual = [("hidden", hidden), ("embedding", ["words.weight"]), ("other", ["norm.weight"])]
    assert roles() == [*usual[:2], ("head", ["out.weight"]), usual[2]]
    model.out.weight = model.words.weight
    assert roles() == roles(head=model.out) == usual


def test_the_benchmark_gives_torch_the_transposed_matrices():
    start, gradients = (benchmark.draw(SHAPES[:2], seed) for seed in range(2))
    steps = (
        benchmark.ours(start, gradients, {"plain": {}})["plain"],
        benchmark.torchs(start, gradients, "cpu"),
    )
    for step in steps:
        step()
    ours, theirs = (step.__self__.param_groups[0]["params"] for step in steps)
    for first, a, b in zip(start, ours, theirs, strict=True):
        expected = b.detach().numpy().T
        assert np.linalg.norm(a.numpy() - expected) < 0.03 * np.linalg.norm(expected - first)


def test_the_benchmark_has_gpt2s_hidden_matrices_and_a_row_for_each_form():
    hidden = benchmark.hidden(["tiny", "gpt2"])
    assert (len(hidden), sum(map(np.prod, hidden))) == (48, 84_934_656)
    table = benchmark.cpu_table(1, SHAPES[:2])
    assert [(row[0], len(row)) for row in table.rows] == [("plain", 4), ("Gram", 4)]
    assert list(benchmark.rows({"a": 2, "b": 10}, "b")) == [["a", "2", "10", "5.00×"]]
    assert list(benchmark.rows({"a": 2}, "b")) == [["a", "2", "absent", ""]]
