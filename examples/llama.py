"""A Llama-style model in dualopt's layers, its sampling loop, and the loading of its weights."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download

import dualopt
from dualopt import Tensor, nn, static
from dualopt.nn import functional as F

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Config:
    """The model's sizes, under their names in the hub's `config.json`."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    rope_theta: float
    tie_word_embeddings: bool


class Cache(NamedTuple):
    """One layer's keys and values, as `[batch, slots, heads, size]`. A slot is a position."""

    keys: Tensor
    values: Tensor


class Positions(NamedTuple):
    """Where some tokens stand in their sequence, and the angles by which that turns a head."""

    numbers: Tensor
    cos: Tensor
    sin: Tensor

    def rotate(self, x: Tensor) -> Tensor:
        """Turn each pair of features, so that a query times a key depends on their distance."""
        a, b = x.chunk(2, axis=-1)
        return dualopt.concat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], axis=-1)


def linear(inputs: int, outputs: int) -> nn.Linear:
    """Return a projection. None has a bias."""
    return nn.Linear(inputs, outputs, bias_attr=False)


class Attention(nn.Layer):
    """Causal self-attention, in which a group of query heads shares a head of keys and values."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.head_dim = config.hidden_size, config.head_dim
        self.q_proj = linear(width, config.num_attention_heads * config.head_dim)
        self.k_proj = linear(width, config.num_key_value_heads * config.head_dim)
        self.v_proj = linear(width, config.num_key_value_heads * config.head_dim)
        self.o_proj = linear(config.num_attention_heads * config.head_dim, width)

    def forward(self, x: Tensor, positions: Positions, cache: Cache | None) -> Tensor:
        heads = [0, 0, -1, self.head_dim]
        q = positions.rotate(self.q_proj(x).reshape(heads))
        k = positions.rotate(self.k_proj(x).reshape(heads))
        v = self.v_proj(x).reshape(heads)
        if cache is None:
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            cache.keys[:, positions.numbers] = k
            cache.values[:, positions.numbers] = v
            visible = dualopt.arange(cache.keys.shape[1]) <= positions.numbers[:, None]
            attended = F.scaled_dot_product_attention(q, cache.keys, cache.values, visible)
        return self.o_proj(attended.flatten(2))


class SwiGLU(nn.Layer):
    """A perceptron whose hidden features are gated by others."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate_proj = linear(config.hidden_size, config.intermediate_size)
        self.up_proj = linear(config.hidden_size, config.intermediate_size)
        self.down_proj = linear(config.intermediate_size, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Layer):
    """Attention and a perceptron, each on a normalized input, and each added to that input."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = SwiGLU(config)

    def forward(self, x: Tensor, positions: Positions, cache: Cache | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), positions, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Layer):
    """From `[batch, length]` tokens to the logits of each one's successor."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.layers = nn.LayerList([Block(config) for _ in range(config.num_hidden_layers)])
        self.norm = nn.RMSNorm(width, config.rms_norm_eps)
        self.lm_head = None if config.tie_word_embeddings else linear(width, config.vocab_size)
        exponents = dualopt.arange(0, config.head_dim, 2, "float32") / config.head_dim
        self.register_buffer("frequencies", 1 / config.rope_theta**exponents, persistable=False)

    def forward(
        self, tokens: Tensor, start: Tensor | int = 0, caches: list[Cache] | None = None
    ) -> Tensor:
        """With `caches`, the tokens follow the `start` that those hold, and are added to them."""
        numbers = start + dualopt.arange(tokens.shape[1])
        angles = numbers.astype("float32")[:, None, None] * self.frequencies
        positions = Positions(numbers, angles.cos(), angles.sin())
        x = self.embed_tokens(tokens)
        for at, block in enumerate(self.layers):
            x = block(x, positions, caches[at] if caches else None)
        if self.lm_head is None:
            return dualopt.matmul(self.norm(x), self.embed_tokens.weight, transpose_y=True)
        return self.lm_head(self.norm(x))

    def loss(self, tokens: Tensor) -> Tensor:
        """Return the mean cross-entropy of each token after the first."""
        return F.cross_entropy(self(tokens[:, :-1]), tokens[:, 1:])

    def new_caches(self, batch: int, slots: int) -> list[Cache]:
        """Return an empty cache for each layer."""
        shape = [batch, slots, self.config.num_key_value_heads, self.config.head_dim]
        return [Cache(dualopt.zeros(shape), dualopt.zeros(shape)) for _ in self.layers]

    @dualopt.no_grad()
    def generate(
        self, prompt: Tensor, most: int, end: int, top_k: int = 50, temperature: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Continue each row of `prompt`, until all have drawn `end`, or `most` tokens.

        Under `to_static` this is one program. No shape changes between its iterations, so
        the body is planned once.

        Returns:
            The new tokens as `[batch, most]`, filled up with `end`, and how many were drawn.
        """
        batch, length = prompt.shape
        caches = self.new_caches(batch, length + most)
        self(prompt, 0, caches)

        def unfinished(count, last, ended, drawn, caches):
            return (count < most) & ~ended.all()

        def draw_one(count, last, ended, drawn, caches):
            logits = self(last, length - 1 + count, caches)[:, 0]
            token = dualopt.where(ended, end, sample(logits, top_k, temperature))
            drawn = dualopt.where(dualopt.arange(most) == count, token, drawn)
            return count + 1, token, token == end, drawn, caches

        ended = dualopt.zeros([batch, 1], "bool")
        drawn = dualopt.full([batch, most], end, "int64")
        count, _, _, drawn, _ = static.nn.while_loop(
            unfinished, draw_one, [0, prompt[:, -1:], ended, drawn, caches]
        )
        return drawn, count


def sample(logits: Tensor, top_k: int, temperature: float) -> Tensor:
    """Draw one of each row's `top_k` likeliest tokens, as `[batch, 1]`."""
    best, tokens = logits.topk(top_k)
    return tokens.take_along_axis(dualopt.multinomial(F.softmax(best / temperature)), axis=1)


def read_config(path: Path) -> Config:
    """Return the sizes in a `config.json`. Raise a ValueError if its model is of another kind."""
    settings = json.loads(path.read_text("utf-8"))
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    kind = settings.get("model_type"), settings.get("hidden_act"), rope_type
    if kind != ("llama", "silu", "default"):
        raise ValueError(f"only a llama with silu and default rotary positions fits, got {kind}")
    defaults = {
        "num_key_value_heads": settings["num_attention_heads"],
        "head_dim": settings["hidden_size"] // settings["num_attention_heads"],
        "rope_theta": rope.get("rope_theta", 10000.0),
        "tie_word_embeddings": False,
    }
    return Config(**{field.name: (defaults | settings)[field.name] for field in fields(Config)})


def pretrained(name: str = MODEL) -> Llama:
    """Return a model from the hub or from a folder, in float32."""
    files = ["config.json", "model*.safetensors*"]
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))
    model = Llama(read_config(folder / "config.json"))
    projections = ("_proj.weight", "lm_head.weight")  # torch keeps them as [outputs, inputs]
    model.set_state_dict(
        {
            key.removeprefix("model."): weight.T if key.endswith(projections) else weight
            for key, weight in dualopt.load(folder).items()
        }
    )
    return model
