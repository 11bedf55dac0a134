"""The API reference is current. It covers `dualopt.torch`, so it needs torch."""

import runpy
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_the_page_is_what_the_docstrings_give():
    generated = "\n\n".join(runpy.run_path(str(DOCS / "api.py"))["paragraphs"]()) + "\n"
    assert (DOCS / "api.md").read_text(encoding="utf-8") == generated, "run `make docs`"
    for heading in ("### `AdamW(learning_rate=", "#### `Module.fit(", "## dualopt.torch"):
        assert heading in generated
