"""Reading a text file to train on, and cutting its tokens into blocks."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_HELD_OUT = 8  # blocks


class InputError(Exception):
    """Something that the user gave cannot be used. The message says what to change."""


def read_text(path: Path, encoding: str = "utf-8") -> str:
    """Return a file's text, with Unix line ends."""
    advice = "Name its encoding, as in --encoding cp1252 or --encoding utf-16"
    try:
        text = path.read_text(encoding=encoding).removeprefix("\ufeff")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except LookupError:
        raise InputError(f"{encoding!r} is not a text encoding that Python knows") from None
    except UnicodeError as error:
        raise InputError(f"{path} is not {encoding} ({error}). {advice}") from None
    if "\0" in text:
        raise InputError(f"{path} has NUL characters, so it is not {encoding} text. {advice}-le")
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text


def sample_text() -> str:
    """Return a text that every installation has: Python's help topics."""
    return "\n".join(dict.fromkeys(topics.values()))


def split_blocks(tokens: list[int], size: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return blocks to train on, and held-out ones from the end: a tenth, or `MOST_HELD_OUT`."""
    count = len(tokens) // size
    if count < 2:
        raise InputError(
            f"the text is too short: it has {len(tokens)} tokens, and one block to train on and "
            f"one to hold out take {2 * size}. Give more text, or a smaller --block-size"
        )
    blocks = np.array(tokens[: count * size], np.int64).reshape(count, size)
    held = min(max(count // 10, 1), MOST_HELD_OUT)
    return blocks[:-held], blocks[-held:]
