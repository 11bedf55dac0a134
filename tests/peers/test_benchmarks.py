"""The benchmark gives every library the same job, and prints its tables."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from benchmarks import averaging, drop_in, low_bit, optimizers, sharded, whole_steps, with_dualopt
from benchmarks.workloads import SIZES, Workload
from dualopt import optimizer

TINY = Workload("tiny")


def test_the_largest_size_is_gpt2():
    assert (len(SIZES["gpt2"]), Workload("gpt2").count) == (148, 124_439_808)


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("peer", ["torch", "optax"])
def test_a_peer_ends_on_the_same_parameters(peer, mixed):
    workload = Workload("tiny", mixed)
    updates = [
        with_dualopt.Update(workload),
        import_module(f"benchmarks.with_{peer}").Update(workload),
    ]
    for update in updates * 10:
        update.move_gradients()
        update.step()
    ours, theirs = (np.concatenate(update.values(), axis=None) for update in updates)
    np.testing.assert_allclose(ours, theirs, rtol=2.0**-7 if mixed else 0, atol=1e-6)


def test_every_rule_is_measured():
    kinds = [getattr(optimizer, name) for name in optimizer.__all__]
    shipped = {k for k in kinds if isinstance(k, type) and issubclass(k, optimizer.Optimizer)}
    with_rules = {kind for kind in shipped if "rule" in vars(kind)} - {optimizer.Optimizer}
    with_rules.remove(optimizer.Muon)  # it has a table of its own
    # On the benchmark's constant gradients, rounding decides SOAP's update: no peer does its job.
    with_rules.remove(optimizer.SOAP)
    assert {getattr(optimizer, name) for name in optimizers.CASES} == with_rules


@pytest.mark.parametrize("name", optimizers.CASES)
def test_each_of_torchs_forms_does_the_job_of_our_optimizer(name):
    start, gradients = (list(draw()) for draw in (TINY.parameters, TINY.gradients))
    pair = optimizers.Pair(name, start, gradients)
    forms = [step for form, step in pair.steps.items() if form != "dualopt"]
    for step in forms * 8:
        pair.steps["dualopt"]()
        step()
    for first, ours, theirs in zip(start, pair.ours, pair.theirs, strict=True):
        moved = theirs.numpy() - first
        assert moved.any()
        # Where epsilon stands differs in RMSProp and Adamax, which shows on the least gradients.
        assert np.linalg.norm(ours.numpy() - theirs.numpy()) < 2e-3 * np.linalg.norm(moved)


@pytest.mark.parametrize(
    ("times", "cells"),
    [
        ({"foreach": 8.0, "loop": 9.0}, ["8", "foreach", "4.00×", "9", "4.50×"]),
        ({"fused": 1.0}, ["1", "fused", "0.50×", "", ""]),
    ],
)
def test_a_row_compares_with_each_of_torchs_forms(times, cells):
    row = optimizers.row("gpt2", "NAdam", {"dualopt": 2.0, **times})
    assert (len(row), row[3:]) == (optimizers.HEADER.count("|") + 1, cells)


def test_both_libraries_end_on_the_same_average():
    pair = averaging.Pair(TINY)
    for _ in range(10):
        pair.opt.step()
        pair.torch_step()
    with pair.opt.averaged():
        for ours, theirs in zip(pair.ours, pair.averaged.module, strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs.detach(), rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "tolerance", "state"), [("eight-bit", 0.1, (1, 1.7)), ("adapter", 1e-4, (4, 4.01))]
)
def test_a_drop_in_class_and_its_peer_do_the_same_job(name, tolerance, state):
    table = drop_in.CONTESTS[name]
    updates = [drop_in.Update(make, TINY) for make in (table.ours, table.theirs)]
    for update in updates * 10:
        before = update.parameters[0].grad.data_ptr()
        update.move_gradients()
        assert update.parameters[0].grad.data_ptr() != before
        update.step()
    start = np.concatenate(list(TINY.parameters()), axis=None)
    ours, theirs = (
        np.concatenate([p.detach().numpy() for p in u.parameters], axis=None) for u in updates
    )
    assert np.linalg.norm(ours - theirs) < tolerance * np.linalg.norm(theirs - start)
    for update in updates:  # the three small tensors keep 32-bit state in both libraries
        assert state[0] <= update.bytes_per_value() < state[1]


def test_the_fsdp2_table_has_a_row_for_a_size():
    printed = report("--tables", "fsdp2")
    assert f"| {sharded.HEADER} |\n{'|---' * 4}|\n| tiny |" in printed


def test_the_low_bit_table_times_each_format_beside_32_bits():
    rows = list(low_bit.table(["tiny"], 1).rows)
    assert [row[1] for row in rows] == list(low_bit.FORMATS)
    assert rows[0][-1] == "1.00×"


def report(*options):
    command = [sys.executable, "-m", "benchmarks", "--sizes", "tiny", "--rounds", "1", *options]
    return subprocess.check_output(command, cwd=Path(__file__).parents[2], encoding="utf-8")


def test_a_report_of_some_tables_has_only_those_and_draws_their_bars(tmp_path):
    printed = report("--tables", "step", "training", "--chart", tmp_path / "chart.svg")
    assert f"| {Workload('tiny')} | fresh |" in printed and "| 4 tensors, 9,610 values |" in printed
    assert "torch DDP" not in printed
    chart = (tmp_path / "chart.svg").read_text()
    assert "4 small tensors" in chart and "start-up" not in chart


@pytest.mark.huge
def test_the_report_has_a_row_for_each_measurement_and_draws_the_chart(tmp_path):
    printed = report("--models", "small", "--chart", tmp_path / "chart.svg")
    for workload in (Workload("tiny"), Workload("tiny", mixed=True)):
        assert f"| {workload} | kept |" in printed
        assert f"| {workload} | fresh |" in printed
    assert "| 4 tensors, 9,610 values |" in printed
    for name in optimizers.CASES:
        assert f"| tiny | {name} |" in printed
    for table in drop_in.CONTESTS.values():
        assert f"| {table.header} |\n{'|---' * 6}|\n| tiny |" in printed
    assert "memory" in printed
    assert printed.count("| MLP 64-128-128-10, batch 32 |") == 4 and "| 10,000 |" in printed
    assert "| torch DDP |" in printed and "| AdamW | 28 |" in printed
    chart = (tmp_path / "chart.svg").read_text()
    assert all(label in chart for label in ("4 small tensors", "small MLP", "start-up"))


@pytest.mark.parametrize("library", ["static", "eager", "jax.jit"])
def test_a_whole_step_has_torchs_losses(library):
    ours, theirs = (whole_steps.prepare(name, "small")() for name in (library, "torch"))
    losses = np.array([(ours(), theirs()) for _ in range(20)])
    np.testing.assert_allclose(*losses.T, rtol=1e-4)
    assert losses[-1, 0] < 0.95 * losses[0, 0]
