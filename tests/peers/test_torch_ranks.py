"""`dualopt.torch` in real jobs on gloo. One job for each number of ranks runs the scenarios."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_scenario_holds_on_every_rank(ranks, tmp_path, pytestconfig):
    command = [sys.executable, "-m", "tests.peers.torch_ranks", str(ranks), tmp_path]
    command += ["."] if pytestconfig.getoption("--full-matrix") else []
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], check=False)
    reports = [(tmp_path / f"{rank}.jsonl").read_text().splitlines() for rank in range(ranks)]
    failures = [
        f"{name} on rank {rank}: {failure}"
        for rank, lines in enumerate(reports)
        for name, failure in map(json.loads, lines)
        if failure
    ]
    assert not failures, "\n".join(failures)
    assert ended.returncode == 0 and all(reports), [lines[-1:] for lines in reports]
