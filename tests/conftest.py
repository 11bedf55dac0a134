"""Every test starts in eager mode, from one seed, with the process's defaults, on its device."""

from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

import dualopt
from dualopt.kernels.cuda.library import GpuUnavailableError, count_gpus

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

_DEVICE_SUITES = [Path(__file__).parent / name for name in ("eager", "graph", "dualopt")]
# On the second GPU, code that forgets to make its device current is refused.
_PLACES = {"cpu": "cpu", "gpu": "gpu:0", "emulated": "gpu:1"}


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "gpu", "emulated"],
        help="where the device suites run; by default on the CPU, and on a GPU if there is one",
    )


@cache
def _why_no_gpu():
    try:
        count_gpus()
    except GpuUnavailableError as error:
        return str(error)
    return None


def pytest_configure(config):
    config.addinivalue_line("markers", "host_only: is about the CPU, and runs on no other device")
    config.addinivalue_line("markers", "not_emulated: is too large for the emulated GPU")
    if config.getoption("device") == "gpu" and _why_no_gpu():
        raise pytest.UsageError(f"--device gpu: {_why_no_gpu()}")


def _skipping(name, reason):
    return pytest.param(name, marks=[pytest.mark.skip(reason=reason)] if reason else [])


def _devices(test, hosts):
    """Return the devices that a test runs on, of which `hosts` are the CPU's."""
    chosen = test.config.getoption("device")
    host_only = test.get_closest_marker("host_only")
    if chosen == "cpu" or (host_only and chosen is None):
        return hosts
    if chosen is None:
        return [*hosts, "gpu"]
    if chosen == "emulated" and test.get_closest_marker("not_emulated"):
        return [_skipping(chosen, "too large for the emulated GPU")]
    return [_skipping(chosen, host_only and "about the CPU only")]


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    if any(suite in test.path.parents for suite in _DEVICE_SUITES):
        metafunc.parametrize("_current_device", _devices(test, ["cpu"]), indirect=True)
    elif test.path.parent.name == "kernels" and "device" in metafunc.fixturenames:
        from tests.kernels.harness import DEVICES

        metafunc.parametrize("device", _devices(test, list(DEVICES)), indirect=True)


def pytest_runtest_setup(item):
    """Skip from here, so that the summary gives the reason once, not once for each test."""
    given = item.callspec.params if hasattr(item, "callspec") else {}
    kernel_device = given.get("device") if item.path.parent.name == "kernels" else None
    if given.get("_current_device", kernel_device) == "gpu" and _why_no_gpu():
        pytest.skip(_why_no_gpu())


@pytest.fixture(scope="session", autouse=True)
def _emulation(pytestconfig):
    if pytestconfig.getoption("device") != "emulated":
        yield
        return
    from tests.cuda.emulator.library import emulated

    with emulated():
        yield


@pytest.fixture
def emulated_cupy():
    """The stand-in for CuPy, behind which "gpu:0" and "gpu:1" are emulated."""
    from tests.cuda.emulator.library import emulated

    with emulated() as stand_in:
        yield stand_in


@pytest.fixture(autouse=True)
def _current_device(request):
    dualopt.set_device(_PLACES[getattr(request, "param", "cpu")])
    yield
    dualopt.set_device("cpu")


@pytest.fixture(autouse=True)
def _defaults():
    threads = dualopt.get_num_threads()
    dualopt.seed(0)
    yield
    dualopt.disable_static()
    dualopt.set_default_dtype("float32")
    dualopt.set_num_threads(threads)
