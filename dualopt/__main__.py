"""The command line: `python -m dualopt COMMAND`."""

import argparse
import sys
from collections.abc import Sequence

from dualopt.check import check
from dualopt.checkpoint.listing import listing


def _inspect(file: str) -> bool:
    try:
        text = listing(file)
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return False
    print(text)
    return True


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the process's exit status."""
    parser = argparse.ArgumentParser(prog="python -m dualopt")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    summary = "describe this installation, and fail unless both modes train to the same bits"
    commands.add_parser("check", help=summary, description=summary)
    summary = "list what a checkpoint holds, without reading its tensors"
    inspect = commands.add_parser("inspect", help=summary, description=summary)
    inspect.add_argument("file", metavar="FILE", help="a safetensors file")
    arguments = parser.parse_args(argv)
    succeeded = _inspect(arguments.file) if arguments.command == "inspect" else check()
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
