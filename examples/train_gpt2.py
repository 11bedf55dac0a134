"""Load distilgpt2 into dualopt's layers, check it against transformers, and fine-tune it.

Run it as `python examples/train_gpt2.py`. With `python -m`, the repository's `kernels` folder
would shadow Hugging Face's package of that name.
"""

import argparse
from pathlib import Path

import transformers
from gpt2 import MODEL, pretrained
from texts import InputError, parse_options, read_text, sample_text, split_blocks
from tuning import compare, mean_loss, train

import dualopt


def finetune(options: argparse.Namespace) -> None:
    """Compare, train, save the weights and print the figures."""
    text = read_text(options.text, options.encoding) if options.text else sample_text()
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids
    blocks, held_out = split_blocks(tokens, options.block_size)
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {options.out}: {error.strerror}") from None
    dualopt.seed(0)
    model = pretrained()
    if options.compare:
        compare(model, MODEL, held_out[:2])
    before = mean_loss(model, held_out)
    train(model, blocks, options)
    print(f"held-out loss: pretrained {before:.4f}, fine-tuned {mean_loss(model, held_out):.4f}")
    dualopt.save(model.state_dict(), path := options.out / "model.safetensors")
    print(f"weights: {path}")


def main() -> None:
    """Read the command line, and fine-tune."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="a text file (default: Python's help topics)")
    add("--encoding", default="utf-8", help="of the text file (default: utf-8)")
    add("--steps", type=int, default=24, help="default: 24")
    add("--batch-size", type=int, default=2, help="blocks in a step (default: 2)")
    add("--block-size", type=int, default=64, help="tokens in a block (default: 64)")
    add("--lr", type=float, default=1e-4, help="the first learning rate (default: 1e-4)")
    add("--out", type=Path, default=Path("out/train_gpt2"), help="default: out/train_gpt2")
    add(
        "--no-compare",
        dest="compare",
        action="store_false",
        help="skip the check, which needs torch",
    )
    options = parse_options(parser, "steps", "batch_size", "lr")
    transformers.logging.disable_progress_bar()
    try:
        finetune(options)
    except InputError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
