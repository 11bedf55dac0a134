"""Checking a language model against transformers, and fine-tuning it under `to_static`."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from command_line import text_parser
from numpy.typing import NDArray
from tqdm import trange

import dualopt
from dualopt import Tensor, jit, nn, optimizer

TOLERANCE = 1e-3


def compare(model: nn.Layer, name: str, tokens: NDArray[Any]) -> None:
    """Print the largest difference between the two libraries' logits, and exit if it is large."""
    import torch  # noqa: PLC0415 - training needs none

    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad(), dualopt.no_grad():
        expected = theirs(torch.tensor(tokens)).logits.numpy()
        distance = abs(model.eval()(dualopt.to_tensor(tokens)).numpy() - expected).max()
    print(f"largest difference from the logits of transformers: {distance:.1e}")
    if not distance < TOLERANCE:
        raise SystemExit(f"error: that is above {TOLERANCE}")


@dualopt.no_grad()
def mean_loss(model: nn.Layer, blocks: NDArray[Any]) -> float:
    """Return the model's loss on some blocks of tokens, in evaluation."""
    losses = [model.eval().loss(dualopt.to_tensor(block[None])).item() for block in blocks]
    return float(np.mean(losses))


def train(model: nn.Layer, blocks: NDArray[Any], options: argparse.Namespace) -> None:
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


def tuning_parser(description: str | None, out: str) -> argparse.ArgumentParser:
    """Return a parser with the options that `tune` reads."""
    add = (parser := text_parser(description)).add_argument
    add("--steps", type=int, default=24, help="default: 24")
    add("--lr", type=float, default=1e-4, help="the first learning rate (default: 1e-4)")
    add("--out", type=Path, default=Path(out), help=f"default: {out}")
    add("--no-compare", dest="compare", action="store_false", help="skip the check with torch")
    return parser


def tune(
    model: nn.Layer,
    name: str,
    blocks: NDArray[Any],
    held_out: NDArray[Any],
    options: argparse.Namespace,
) -> None:
    """Compare a model with its namesake in transformers, train it, and save its weights."""
    if options.compare:
        compare(model, name, held_out[:2])
    before = mean_loss(model, held_out)
    train(model, blocks, options)
    print(f"held-out loss: pretrained {before:.4f}, fine-tuned {mean_loss(model, held_out):.4f}")
    dualopt.save(model.state_dict(), path := options.out / "model.safetensors")
    print(f"weights: {path}")
