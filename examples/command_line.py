"""The options that the scripts which fine-tune on a text file share, and their checks."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import transformers
from texts import InputError, read_text, sample_text

CONTEXT = 1024


def text_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the options for the text and its batches."""
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="a text file (default: Python's help topics)")
    add("--encoding", default="utf-8", help="of the text file (default: utf-8)")
    add("--batch-size", type=int, default=2, help="blocks in a step (default: 2)")
    add("--block-size", type=int, default=64, help="tokens in a block (default: 64)")
    return parser


def chosen_text(options: argparse.Namespace) -> str:
    """Return the text that the command line names, or else the sample."""
    return read_text(options.text, options.encoding) if options.text else sample_text()


def make_folder(folder: Path) -> None:
    """Make the folder for the results. Call it before training, so that a bad path fails early."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from None


def run(
    script: Callable[[argparse.Namespace], None], parser: argparse.ArgumentParser, *positive: str
) -> None:
    """Call `script` with the checked options, and show an `InputError` without a traceback.

    Args:
        positive: The options that must be above 0, beside --steps, --batch-size and --lr.
    """
    options = parser.parse_args()
    for name in ("steps", "batch_size", "lr", *positive):
        if (value := getattr(options, name)) is not None and not 0 < value < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be a number above 0, got {value}")
    if not 2 <= options.block_size <= CONTEXT:
        parser.error(f"--block-size must be from 2 to {CONTEXT}, got {options.block_size}")
    transformers.logging.disable_progress_bar()
    try:
        script(options)
    except InputError as error:
        raise SystemExit(f"error: {error}") from None
