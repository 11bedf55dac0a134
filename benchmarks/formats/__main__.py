"""Measure each format of masters and state beside its peers, and print Markdown tables."""

import argparse

from benchmarks.formats import drift, finetune, footprint
from benchmarks.formats.models import PRETRAINED
from benchmarks.tables import show

TABLES = {
    "bytes": lambda: footprint.table("gpt2"),
    "drift": drift.table,
    "finetune": lambda: finetune.table(PRETRAINED),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.formats", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    for name in parser.parse_args().tables:
        show(TABLES[name]())
