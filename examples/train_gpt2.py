"""Load distilgpt2 into dualopt's layers, check it against transformers, and fine-tune it.

Run it as `python examples/train_gpt2.py`. With `python -m`, the repository's `kernels` folder
would shadow Hugging Face's package of that name.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from gpt2 import GPT2, MODEL, pretrained
from numpy.typing import NDArray
from texts import InputError, parse_options, read_text, sample_text, split_blocks
from tqdm import trange

import dualopt
from dualopt import Tensor, jit, nn, optimizer

TOLERANCE = 1e-3


def distance_from_transformers(model: GPT2, tokens: NDArray[Any]) -> float:
    """Return the largest difference between the two libraries' logits."""
    import torch  # noqa: PLC0415 - training needs none

    theirs = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    with torch.no_grad(), dualopt.no_grad():
        expected = theirs(torch.tensor(tokens)).logits.numpy()
        return float(abs(model.eval()(dualopt.to_tensor(tokens)).numpy() - expected).max())


def train(model: GPT2, blocks: NDArray[Any], options: argparse.Namespace) -> None:
    """Take the steps, each of which is one run of one captured program."""
    schedule = optimizer.lr.CosineAnnealingDecay(options.lr, options.steps, options.lr / 10)
    clip = nn.ClipGradByGlobalNorm(1.0)
    opt = optimizer.AdamW(schedule, parameters=model.named_parameters(), grad_clip=clip)

    @jit.to_static
    def step(tokens: Tensor) -> Tensor:
        loss = model.train().loss(tokens)
        loss.backward()
        opt.step()
        opt.clear_grad()
        schedule.step()
        return loss

    rng = np.random.default_rng(0)
    for _ in (bar := trange(options.steps, desc="fine-tuning", unit="step")):
        loss = step(blocks[rng.integers(len(blocks), size=options.batch_size)])
        bar.set_postfix(loss=f"{loss:.3f}")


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
        distance = distance_from_transformers(model, held_out[:2])
        print(f"largest difference from the logits of transformers: {distance:.1e}")
        if not distance < TOLERANCE:
            raise SystemExit(f"error: that is above {TOLERANCE}")

    @dualopt.no_grad()
    def held_out_loss() -> float:
        losses = [model.eval().loss(dualopt.to_tensor(block[None])).item() for block in held_out]
        return float(np.mean(losses))

    before = held_out_loss()
    train(model, blocks, options)
    print(f"held-out loss: pretrained {before:.4f}, fine-tuned {held_out_loss():.4f}")
    dualopt.save(model.state_dict(), path := options.out / "model.safetensors")
    print(f"weights: {path}")


def main() -> None:
    """Read the command line, and fine-tune."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="a text file (default: Python's help topics)")
    add("--encoding", default="utf-8", help="of a file without a byte-order mark (default: utf-8)")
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
