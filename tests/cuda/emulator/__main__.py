"""`python -m tests.cuda.emulator MODULE [ARGUMENT...]` runs a module on the emulated GPUs."""

import runpy
import sys

from tests.cuda.emulator.library import emulated

sys.argv.pop(0)
with emulated():
    runpy.run_module(sys.argv[0], run_name="__main__")
