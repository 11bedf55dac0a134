"""Load SmolLM2 into dualopt's layers, check it against transformers, fine-tune it, and sample.

Run it as `python examples/train_llama.py`. With `python -m`, the repository's `kernels` folder
would shadow Hugging Face's package of that name.
"""

import argparse
import time
from typing import Any

import transformers
from command_line import chosen_text, make_folder, run
from llama import MODEL, Llama, pretrained
from texts import InputError, split_blocks
from tuning import tune, tuning_parser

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
        drawn, count = generate(dualopt.to_tensor([prompt]), *settings)
        tokens = drawn[0].tolist()[: count.item()]
        rate = len(tokens) / (time.perf_counter() - began)
        note = ", with compiling" if number == 1 else ""
        print(f"\nsample {number}: {len(tokens)} tokens, {rate:.1f} a second{note}")
        print(tokenizer.decode(prompt + tokens, skip_special_tokens=True))


def finetune(options: argparse.Namespace) -> None:
    """Compare, train, save the weights and sample."""
    text = chosen_text(options)
    dualopt.seed(options.seed)
    try:
        model = pretrained(options.model)
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load {options.model}: {error}") from None
    blocks, held_out = split_blocks(tokenizer(text, verbose=False).input_ids, options.block_size)
    if not (prompt := tokenizer(options.prompt).input_ids):
        raise InputError("--prompt must have at least one token")
    make_folder(options.out)

    tune(model, options.model, blocks, held_out, options)
    show_samples(model, tokenizer, prompt, options)


def main() -> None:
    """Read the command line, and fine-tune."""
    parser = tuning_parser(__doc__, "out/train_llama")
    add = parser.add_argument
    add("--model", default=MODEL, help=f"a name on the hub, or a folder (default: {MODEL})")
    add("--prompt", default='The "while" statement', help="the text that each sample continues")
    add("--samples", type=int, default=3, help="default: 3")
    add("--new-tokens", type=int, default=64, help="the most in a sample (default: 64)")
    add("--top-k", type=int, default=50, help="tokens to draw from; 1 is greedy (default: 50)")
    add("--temperature", type=float, default=0.8, help="default: 0.8")
    add("--seed", type=int, default=0, help="of the samples (default: 0)")
    run(finetune, parser, "samples", "new_tokens", "top_k", "temperature")


if __name__ == "__main__":
    main()
