"""Load distilgpt2 into dualopt's layers, check it against transformers, and fine-tune it.

Run it as `python examples/train_gpt2.py`. With `python -m`, the repository's `kernels` folder
would shadow Hugging Face's package of that name.
"""

import argparse

import transformers
from command_line import chosen_text, make_folder, run
from gpt2 import MODEL, pretrained
from texts import split_blocks
from tuning import tune, tuning_parser

import dualopt


def finetune(options: argparse.Namespace) -> None:
    """Compare, train, save the weights and print the figures."""
    text = chosen_text(options)
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids
    blocks, held_out = split_blocks(tokens, options.block_size)
    make_folder(options.out)
    dualopt.seed(0)
    tune(pretrained(), MODEL, blocks, held_out, options)


def main() -> None:
    """Read the command line, and fine-tune."""
    run(finetune, tuning_parser(__doc__, "out/train_gpt2"))


if __name__ == "__main__":
    main()
