"""A test that takes `device` runs on each processor that the host can stand in for, and a GPU."""

import pytest

from dualopt.kernels.places import device_at
from tests.kernels.harness import DEVICES


@pytest.fixture
def device(request):
    return DEVICES.get(request.param) or device_at("gpu")
