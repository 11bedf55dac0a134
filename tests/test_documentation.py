"""Every example in a docstring, in the README and under docs/ runs.

Those that need torch run with the peers' tests, through the functions here.
"""

import doctest
import importlib
import os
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


def docstrings_with_examples(*, with_torch):
    names = ["dualopt", *(m.name for m in pkgutil.walk_packages(dualopt.__path__, "dualopt."))]
    chosen = [name for name in names if name.startswith("dualopt.torch") == with_torch]
    modules = map(importlib.import_module, chosen)
    found = (test for module in modules for test in doctest.DocTestFinder().find(module, globs={}))
    return [test for test in found if test.examples]


def python_of(page):
    """A page's Python blocks as one script, in which each line keeps its number."""
    text, script = page.read_text(encoding="utf-8"), ""
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    return script


def pages_with_examples(*, with_torch):
    imports_torch = re.compile(r"^\s*(import|from) .*\btorch\b", re.MULTILINE)
    pages = filter(python_of, (*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))))
    return [page for page in pages if bool(imports_torch.search(python_of(page))) == with_torch]


def docstring_failures(docstring):
    docstring.globs.update(PRESET)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    runner.run(docstring, out=report.append)
    return "".join(report)


def run_page(page, folder):
    script = folder / f"{page.stem}_page.py"
    script.write_text(python_of(page), encoding="utf-8")
    command = [sys.executable, "-W", "error", script]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=False
    )


DOCSTRINGS = docstrings_with_examples(with_torch=False)
PAGES = pages_with_examples(with_torch=False)


def test_the_search_reaches_the_readme_and_the_linked_layers():
    assert ROOT / "README.md" in PAGES
    assert "dualopt.eager.tensor.Tensor" in {test.name for test in DOCSTRINGS}


@pytest.mark.parametrize("docstring", DOCSTRINGS, ids=lambda test: test.name)
def test_a_docstring_example_prints_what_it_shows(docstring, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not docstring_failures(docstring)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_blocks_of_a_page_run_in_order(page, tmp_path):
    done = run_page(page, tmp_path)
    assert done.returncode == 0, done.stderr
