"""Load SmolLM2 into dualopt's layers, check it against transformers, fine-tune it, and sample.

Run it as `python examples/train_llama.py`. With `python -m`, the repository's `kernels` folder
would shadow Hugging Face's package of that name.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import transformers
from llama import MODEL, Llama, pretrained
from texts import InputError, parse_options, read_text, sample_text, split_blocks
from tuning import compare, mean_loss, train

import dualopt
from dualopt import jit


def show_samples(
    model: Llama, tokenizer: Any, prompt: list[int], options: argparse.Namespace
) -> None:
    """Print continuations of the prompt, each of which is one run of one captured program."""
    generate = jit.to_static(model.eval().generate)
    top_k = min(options.top_k, model.config.vocab_size)
    settings = options.new_tokens, tokenizer.eos_token_id, top_k, options.temperature
    for number in range(1, options.samples + 1):
        began = time.perf_counter()
        drawn, turns = generate(dualopt.to_tensor([prompt]), *settings)
        tokens = drawn[0].tolist()[: turns.item()]
        rate = len(tokens) / (time.perf_counter() - began)
        note = ", with compiling" if number == 1 else ""
        print(f"\nsample {number}: {len(tokens)} tokens, {rate:.1f} a second{note}")
        print(tokenizer.decode(prompt + tokens, skip_special_tokens=True))


def finetune(options: argparse.Namespace) -> None:
    """Compare, train, save the weights and sample."""
    text = read_text(options.text, options.encoding) if options.text else sample_text()
    dualopt.seed(options.seed)
    try:
        model = pretrained(options.model)
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load {options.model}: {error}") from None
    blocks, held_out = split_blocks(tokenizer(text, verbose=False).input_ids, options.block_size)
    if not (prompt := tokenizer(options.prompt).input_ids):
        raise InputError("--prompt must have at least one token")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {options.out}: {error.strerror}") from None

    if options.compare:
        compare(model, options.model, held_out[:2])
    before = mean_loss(model, held_out)
    train(model, blocks, options)
    print(f"held-out loss: pretrained {before:.4f}, fine-tuned {mean_loss(model, held_out):.4f}")
    dualopt.save(model.state_dict(), path := options.out / "model.safetensors")
    print(f"weights: {path}")
    show_samples(model, tokenizer, prompt, options)


def main() -> None:
    """Read the command line, and fine-tune."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="a text file (default: Python's help topics)")
    add("--encoding", default="utf-8", help="of the text file (default: utf-8)")
    add("--model", default=MODEL, help=f"a name on the hub, or a folder (default: {MODEL})")
    add("--steps", type=int, default=24, help="default: 24")
    add("--batch-size", type=int, default=2, help="blocks in a step (default: 2)")
    add("--block-size", type=int, default=64, help="tokens in a block (default: 64)")
    add("--lr", type=float, default=1e-4, help="the first learning rate (default: 1e-4)")
    add("--out", type=Path, default=Path("out/train_llama"), help="default: out/train_llama")
    add("--no-compare", dest="compare", action="store_false", help="skip the check with torch")
    add("--prompt", default='The "while" statement', help="the text that each sample continues")
    add("--samples", type=int, default=3, help="default: 3")
    add("--new-tokens", type=int, default=64, help="the most in a sample (default: 64)")
    add("--top-k", type=int, default=50, help="tokens to draw from; 1 is greedy (default: 50)")
    add("--temperature", type=float, default=0.8, help="default: 0.8")
    add("--seed", type=int, default=0, help="of the samples (default: 0)")
    positive = ("steps", "batch_size", "lr", "samples", "new_tokens", "top_k", "temperature")
    options = parse_options(parser, *positive)
    transformers.logging.disable_progress_bar()
    try:
        finetune(options)
    except InputError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
