"""The bfloat16 models that are trained. Each has `loss(step)`, the loss on that step's batch."""

import sys

import numpy as np
import torch

from benchmarks.formats.widened import widen_products
from benchmarks.workloads import SIZES
from examples.texts import sample_text

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, HELD_OUT = 64, 32  # in a block, and blocks


class Shapes(torch.nn.Module):
    """Parameters of one size's shapes, under a loss that keeps no activations."""

    def __init__(self, size: str) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(
            torch.full(shape, 0.02, dtype=torch.bfloat16) for shape in SIZES[size]
        )

    def loss(self, step: int) -> torch.Tensor:
        return sum(p.sum() for p in self.weights)

    def held_out_loss(self) -> float:
        return sum(p.detach().sum(dtype=torch.float64).item() for p in self.weights)


class Language(torch.nn.Module):
    """A pretrained language model on shuffled blocks of Python's help topics, one for each step."""

    def __init__(self) -> None:
        super().__init__()
        sys.modules["kernels"] = None  # transformers would take our folder for another package
        from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: PLC0415

        self.model = AutoModelForCausalLM.from_pretrained(
            PRETRAINED, dtype=torch.bfloat16, use_kernels=False
        )
        widen_products(self.model)
        # Some topics quote others, and a held-out paragraph must not be trained on.
        text = "\n\n".join(dict.fromkeys(sample_text().split("\n\n")))
        tokens = AutoTokenizer.from_pretrained(PRETRAINED)(text, verbose=False).input_ids
        blocks = np.reshape(tokens[: len(tokens) // TOKENS * TOKENS], (-1, TOKENS))
        shuffled = torch.tensor(np.random.default_rng(0).permutation(blocks))
        self.training_blocks, self.held_out = shuffled[:-HELD_OUT], shuffled[-HELD_OUT:]

    def forward(self, blocks: torch.Tensor) -> torch.Tensor:
        return self.model(blocks, labels=blocks, use_cache=False).loss

    def loss(self, step: int) -> torch.Tensor:
        return self(self.training_blocks[step % len(self.training_blocks), None])

    @torch.no_grad()
    def held_out_loss(self) -> float:
        return float(np.mean([self(blocks).item() for blocks in self.held_out.split(4)]))


Model = Shapes | Language


def build(name: str) -> Model:
    """Return the pretrained model, or the shapes of a size."""
    return Language() if name == PRETRAINED else Shapes(name)
