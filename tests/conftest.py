"""Every test starts in eager mode, from one seed, with the process's defaults, on its device."""

import signal
import tempfile
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

import dualopt
from dualopt.kernels.cuda.library import GpuUnavailableError, count_gpus
from dualopt.kernels.places import device_at
from tests import matrix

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
    parser.addoption(
        "--full-matrix",
        action="store_true",
        help="run every combination of a test's arguments, where by default they take turns",
    )


@cache
def _why_no_gpu():
    try:
        count_gpus()
    except GpuUnavailableError as error:
        return str(error)
    return None


def pytest_configure(config):
    # A background job starts with SIGINT ignored, and the tests of interrupts would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if config.getoption("device") == "gpu" and _why_no_gpu():
        raise pytest.UsageError(f"--device gpu: {_why_no_gpu()}")
    if not hasattr(config, "workerinput"):
        _use_a_new_kernel_cache(config)


def _use_a_new_kernel_cache(config):
    """Workers and subprocesses inherit the folder, so a run compiles each kernel once."""
    folder, patch = tempfile.TemporaryDirectory(prefix="dualopt-tests-"), pytest.MonkeyPatch()
    patch.setenv("DUALOPT_CACHE_DIR", folder.name)
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)


def _devices(test, hosts):
    """Return the devices that a test runs on, of which `hosts` are the CPU's."""
    chosen = test.config.getoption("device")
    if chosen is None and not test.get_closest_marker("host_only") and not _why_no_gpu():
        return [*hosts, "gpu"]
    return hosts if chosen in (None, "cpu") else [chosen]


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    if any(suite in test.path.parents for suite in _DEVICE_SUITES):
        metafunc.parametrize("_current_device", _devices(test, ["cpu"]), indirect=True)
    elif test.path.parent.name == "kernels" and "device" in metafunc.fixturenames:
        from tests.kernels.harness import DEVICES

        metafunc.parametrize("device", _devices(test, list(DEVICES)), indirect=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    device = config.getoption("device")
    unfit = {"gpu": {"host_only"}, "emulated": {"host_only", "not_emulated"}}.get(device, set())
    chosen = [item for item in items if unfit.isdisjoint(m.name for m in item.iter_markers())]
    if not config.getoption("full_matrix"):
        chosen = matrix.thinned(chosen, emulated=device == "emulated")
    config.hook.pytest_deselected(items=list(set(items) - set(chosen)))
    items[:] = chosen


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
    device = device_at(None)
    yield
    dualopt.set_device("cpu")
    device.wait()  # a GPU's late error belongs to this test, not to the next


@pytest.fixture(autouse=True)
def _defaults():
    threads = dualopt.get_num_threads()
    dualopt.seed(0)
    yield
    dualopt.disable_static()
    dualopt.set_default_dtype("float32")
    dualopt.set_num_threads(threads)
