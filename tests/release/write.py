"""Write a release's samples into a new folder, with a Python that has torch and mpi4py.

git worktree add ../release COMMIT
cp -r tests/release ../release/tests/
cd ../release && python -m tests.release.write "$OLDPWD/tests/release/COMMIT"
"""

import sys
from pathlib import Path

import numpy as np

from tests.release import calls, checkpoints, fitting, programs, surface, torch_states


def main(root):
    for topic in (surface, calls, checkpoints, programs, fitting, torch_states):
        (folder := Path(root, topic.__name__.rpartition(".")[2])).mkdir(parents=True)
        if results := topic.write(folder):
            np.savez_compressed(folder / "expected.npz", **results)


if __name__ == "__main__":
    main(*sys.argv[1:])
