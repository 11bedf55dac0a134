"""A test that takes `device` runs on each kind of processor that this machine can stand in for."""

import pytest

from tests.kernels.harness import DEVICES


@pytest.fixture(params=DEVICES)
def device(request):
    return DEVICES[request.param]
