"""The time from a process's start to the end of its first training step."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.tables import Table

_END = "import time; print(time.time())"
SCRIPTS = {
    "dualopt": """
import dualopt
from dualopt import nn
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
opt = dualopt.optimizer.AdamW(parameters=model.parameters())
nn.functional.cross_entropy(model(dualopt.randn([64, 64])), dualopt.randint(0, 10, [64])).backward()
opt.step()
""",
    "torch": """
import torch
from torch import nn
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
opt = torch.optim.AdamW(model.parameters(), fused=True)
nn.functional.cross_entropy(model(torch.randn(64, 64)), torch.randint(0, 10, [64])).backward()
opt.step()
""",
}


def _seconds(script: str, bytecode: Path, kernels: Path) -> float:
    environment = os.environ | {
        "PYTHONPYCACHEPREFIX": str(bytecode),
        "PYTHONDONTWRITEBYTECODE": "",
        "DUALOPT_CACHE_DIR": str(kernels),
    }
    command, began = [sys.executable, "-c", script + _END], time.time()
    return (
        float(subprocess.check_output(command, cwd=Path(__file__).parents[1], env=environment))
        - began
    )


def table(rounds: int) -> Table:
    """Start each library in turns, after one start that leaves its bytecode, as installing does.

    In each turn dualopt starts twice: with an empty kernel cache, and with what that start left.
    """
    scripts = [SCRIPTS[name] for name in ("dualopt", "dualopt", "torch")]
    with tempfile.TemporaryDirectory() as folder:
        turns = [
            [_seconds(s, Path(folder, "bytecode"), Path(folder, str(turn))) for s in scripts]
            for turn in range(rounds + 1)
        ]
    first, ours, theirs = map(statistics.median, zip(*turns[1:], strict=True))
    row = [f"{seconds:.2f}" for seconds in (first, ours, theirs)]
    return Table(
        "From the start to the first step, s",
        "dualopt, first process | dualopt, later ones | torch | vs torch",
        [[*row, f"{theirs / ours:.2f}×"]],
    )
