"""The project installs whole, under one name, and needs only its base dependencies."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ("kernels", "eager", "graph")

NEW_PACKAGES = """
import contextlib, io, sys
from importlib.metadata import packages_distributions
sys.modules["cupy"] = None  # where it is installed, the check uses it to look for GPUs
before = set(sys.modules)
import dualopt.__main__
with contextlib.redirect_stdout(io.StringIO()):
    dualopt.__main__.main(["check"])
loaded = {name.partition(".")[0] for name in set(sys.modules) - before}
print(*sorted(loaded & set(packages_distributions()) - {"dualopt"}))
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the working tree, so that no build writes into the checkout or reads its litter."""
    copy = tmp_path_factory.mktemp("source")
    for name in ("dualopt", *LAYERS):
        litter = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=litter)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """The wheel as a release makes it: from the source distribution."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture
def git_url(source):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    # Under a hook, git's variables would point these commands at the checkout.
    environment = {name: text for name, text in os.environ.items() if not name.startswith("GIT_")}
    environment["GIT_CONFIG_GLOBAL"] = os.devnull
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Snapshot"]):
        run("git", *arguments, cwd=source, env=environment)
    return f"git+{source.as_uri()}"


def test_the_wheel_holds_every_source_file_under_the_one_name(wheel):
    own = [path for path in (ROOT / "dualopt").rglob("*.py") if path.resolve() == path]
    expected = {"dualopt/py.typed", *(path.relative_to(ROOT).as_posix() for path in own)}
    for layer in LAYERS:
        files = [p for p in (ROOT / layer).rglob("*") if p.suffix in (".py", ".cu", ".cuh")]
        expected |= {f"dualopt/{p.relative_to(ROOT).as_posix()}" for p in files}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_check_passes_when_installed_outside_the_checkout(origin, request, tmp_path):
    site, requirement = tmp_path / "site", request.getfixturevalue(origin)
    environment = {name: text for name, text in os.environ.items() if not name.startswith("GIT_")}
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", site)
    run(sys.executable, "-m", "pip", "install", *options, requirement, env=environment)
    # -S keeps out the import hook of an editable install, which would supply any missing file.
    libraries = [path for path in sys.path if path.endswith("-packages")]
    environment["PYTHONPATH"] = os.pathsep.join([str(site), *libraries])
    printed = run(sys.executable, "-S", "-m", "dualopt", "check", cwd=tmp_path, env=environment)
    assert f"in {site / 'dualopt'}" in printed
    assert "OK: both modes" in printed


def test_importing_and_checking_load_no_optional_package():
    loaded = run(sys.executable, "-c", NEW_PACKAGES, cwd=ROOT).split()
    assert loaded == ["llvmlite", "ml_dtypes", "numpy"]
