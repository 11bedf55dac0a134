"""GPT-2 in dualopt's layers, and the loading of its weights from the Hugging Face hub."""

import json
from dataclasses import dataclass, fields
from pathlib import Path

from huggingface_hub import hf_hub_download

import dualopt
from dualopt import Tensor, nn
from dualopt.nn import functional as F

MODEL = "distilbert/distilgpt2"


@dataclass(frozen=True)
class Config:
    """The model's sizes and dropouts, under their names in the hub's `config.json`."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_head: int
    n_layer: int
    embd_pdrop: float
    attn_pdrop: float
    resid_pdrop: float
    layer_norm_epsilon: float


class Attention(nn.Layer):
    """Causal self-attention, whose queries, keys and values come from one projection."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads, self.dropout = config.n_head, config.attn_pdrop
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd)

    def forward(self, x: Tensor) -> Tensor:
        size = x.shape[-1] // self.heads
        q, k, v = self.c_attn(x).reshape([0, 0, 3 * self.heads, size]).split(3, axis=2)
        attended = F.scaled_dot_product_attention(
            q, k, v, dropout_p=self.dropout, is_causal=True, training=self.training
        )
        return self.c_proj(attended.flatten(2))


class Block(nn.Layer):
    """Attention and a perceptron, each on a normalized input, and each added to that input."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width, epsilon = config.n_embd, config.layer_norm_epsilon
        self.ln_1, self.attn = nn.LayerNorm(width, epsilon), Attention(config)
        self.ln_2 = nn.LayerNorm(width, epsilon)
        self.mlp = nn.Sequential(
            ("c_fc", nn.Linear(width, 4 * width)),
            ("act", nn.GELU(approximate=True)),
            ("c_proj", nn.Linear(4 * width, width)),
        )
        self.drop = nn.Dropout(config.resid_pdrop)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop(self.attn(self.ln_1(x)))
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT2(nn.Layer):
    """From `[batch, length]` tokens to the logits of each one's successor."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.n_positions, config.n_embd)
        self.drop = nn.Dropout(config.embd_pdrop)
        self.h = nn.Sequential(*(Block(config) for _ in range(config.n_layer)))
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.drop(self.wte(tokens) + self.wpe(dualopt.arange(tokens.shape[1])))
        return dualopt.matmul(self.ln_f(self.h(x)), self.wte.weight, transpose_y=True)

    def loss(self, tokens: Tensor) -> Tensor:
        """Return the mean cross-entropy of each token after the first."""
        ignored = dualopt.full_like(tokens[:, :1], -100)
        return F.cross_entropy(self(tokens), dualopt.concat([tokens[:, 1:], ignored], axis=1))


def pretrained(name: str = MODEL) -> GPT2:
    """Return a GPT-2 from the hub."""
    settings = json.loads(Path(hf_hub_download(name, "config.json")).read_text("utf-8"))
    model = GPT2(Config(**{field.name: settings[field.name] for field in fields(Config)}))
    weights = dualopt.load(hf_hub_download(name, "model.safetensors"))
    masks = (".attn.bias", ".attn.masked_bias")  # the file also holds each block's causal mask
    model.set_state_dict(
        {k.removeprefix("transformer."): w for k, w in weights.items() if not k.endswith(masks)}
    )
    return model
