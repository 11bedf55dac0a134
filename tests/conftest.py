"""Every test starts in eager mode, from one seed, with the process's defaults."""

import pytest
from hypothesis import settings

import dualopt

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _defaults():
    threads = dualopt.get_num_threads()
    dualopt.seed(0)
    yield
    dualopt.disable_static()
    dualopt.set_default_dtype("float32")
    dualopt.set_num_threads(threads)
