"""The command line: `python -m dualopt COMMAND`."""

import argparse
import sys
from collections.abc import Sequence

from dualopt.check import check


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the process's exit status."""
    parser = argparse.ArgumentParser(prog="python -m dualopt")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    summary = "describe this installation, and fail unless both modes train to the same bits"
    commands.add_parser("check", help=summary, description=summary).set_defaults(run=check)
    return 0 if parser.parse_args(argv).run() else 1


if __name__ == "__main__":
    sys.exit(main())
