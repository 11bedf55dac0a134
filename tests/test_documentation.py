"""Every example in a docstring, in the README and under docs/ runs."""

import doctest
import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dualopt
from dualopt import nn, optimizer, static

ROOT = Path(__file__).parents[1]
PRESET = {"dualopt": dualopt, "nn": nn, "optimizer": optimizer, "static": static, "np": np}


def docstrings_with_examples():
    names = ["dualopt", *(m.name for m in pkgutil.walk_packages(dualopt.__path__, "dualopt."))]
    modules = map(importlib.import_module, names)
    found = (test for module in modules for test in doctest.DocTestFinder().find(module, globs={}))
    return [test for test in found if test.examples]


def python_of(page):
    """A page's Python blocks as one script, in which each line keeps its number."""
    text, script = page.read_text(encoding="utf-8"), ""
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    return script


DOCSTRINGS = docstrings_with_examples()
PAGES = [
    page for page in (*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))) if python_of(page)
]


def test_the_search_reaches_the_readme_and_the_linked_layers():
    assert ROOT / "README.md" in PAGES
    assert "dualopt.eager.tensor.Tensor" in {test.name for test in DOCSTRINGS}


@pytest.mark.parametrize("docstring", DOCSTRINGS, ids=lambda test: test.name)
def test_a_docstring_example_prints_what_it_shows(docstring, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    docstring.globs.update(PRESET)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    assert not runner.run(docstring, out=report.append).failed, "".join(report)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(python_of(page), encoding="utf-8")
    command = [sys.executable, "-W", "error", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
