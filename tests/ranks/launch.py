"""Starting real MPI jobs on this machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def launch(ranks, *arguments, folder=ROOT):
    """Run Python on so many ranks of one thread each. With 0, run it without a launcher."""
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    launcher = [shutil.which("mpiexec", path=search), "-n", str(ranks)] if ranks else []
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    environment = {**os.environ, **threads, "PYTHONPATH": str(ROOT), "MPIEXEC_TIMEOUT": "300"}
    command = [*launcher, sys.executable, "-W", "error", *map(str, arguments)]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=False
    )


def output_of(ranks, *arguments, folder=ROOT):
    done = launch(ranks, *arguments, folder=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
