"""A Paddle training script gives the same losses with only its import changed.

The scripts keep clear of two deliberate differences: Paddle takes a global norm group by group,
and lets a group's rate replace that of a `ParamAttr`.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

SCRIPTS = Path(__file__).parent / "scripts"


def losses_of(source):
    printed = subprocess.check_output([sys.executable, "-c", source], text=True)
    return [float(line.split()[1]) for line in printed.splitlines() if line.startswith("loss ")]


@pytest.mark.parametrize("name", ["eager_training.py", "static_training.py"])
def test_a_script_trains_alike_with_only_its_import_changed(name):
    source = (SCRIPTS / name).read_text()
    assert source.count("import paddle\n") == 1
    ours = losses_of(source.replace("import paddle\n", "import dualopt as paddle\n"))
    theirs = losses_of(source)
    assert theirs[-1] < theirs[0] / 2
    np.testing.assert_allclose(ours, theirs, rtol=2e-5)
