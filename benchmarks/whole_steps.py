"""A whole AdamW training step in each library: from NumPy arrays to the loss as a Python number."""

import sys
from collections.abc import Callable
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

import dualopt
from dualopt import jit, nn, optimizer

Step = Callable[[], float]

PERCEPTRONS = {"small": ((64, 128, 128, 10), 32), "wide": ((784, 1024, 1024, 10), 256)}
TOKENS = np.random.default_rng(0).integers(50257, size=(4, 128))
RATE, DECAY = 1e-4, 0.01


def perceptron_data(model: str) -> tuple[list[Any], Any, Any]:
    """Return the first weights, a batch and its labels."""
    (sizes, rows), rng = PERCEPTRONS[model], np.random.default_rng(0)
    weights = [rng.standard_normal(s, "float32") / s[0] ** 0.5 for s in pairwise(sizes)]
    return weights, rng.standard_normal((rows, sizes[0]), "float32"), rng.integers(10, size=rows)


def dualopt_perceptron(weights: list[Any]) -> nn.Layer:
    """Return our network with these weights."""
    linear = [nn.Linear(*w.shape, nn.initializer.Assign(w)) for w in weights]
    return nn.Sequential(*[part for layer in linear for part in (layer, nn.ReLU())][:-1])


def torch_perceptron(weights: list[Any]) -> Any:
    """Return torch's network with these weights."""
    torch = import_module("torch")
    linear = [torch.nn.Linear(*w.shape) for w in weights]
    for layer, w in zip(linear, weights, strict=True):
        layer.load_state_dict({"weight": torch.tensor(w.T), "bias": torch.zeros(w.shape[1])})
    return torch.nn.Sequential(
        *[part for layer in linear for part in (layer, torch.nn.ReLU())][:-1]
    )


def _ours(model: str, capture: Callable[[Any], Any]) -> Step:
    if model == "distilgpt2":
        network = import_module("gpt2").pretrained().eval()
        loss_of, batch = network.loss, [TOKENS]
    else:
        weights, *batch = perceptron_data(model)
        network = dualopt_perceptron(weights)

        def loss_of(x: Any, y: Any) -> Any:
            return nn.functional.cross_entropy(network(x), y)

    opt = optimizer.AdamW(RATE, parameters=network.parameters(), weight_decay=DECAY)

    @capture
    def step(*tensors: Any) -> Any:
        loss = loss_of(*tensors)
        loss.backward()
        opt.step()
        opt.clear_grad()
        return loss

    return lambda: step(*batch).item()


def _torch(model: str) -> Step:
    torch = import_module("torch")
    if model == "distilgpt2":
        network = import_module("transformers").GPT2LMHeadModel.from_pretrained(
            import_module("gpt2").MODEL, use_cache=False
        )
        batch = [TOKENS]

        def loss_of(tokens: Any) -> Any:
            return network(tokens, labels=tokens).loss
    else:
        weights, *batch = perceptron_data(model)
        network = torch_perceptron(weights)

        def loss_of(x: Any, y: Any) -> Any:  # type: ignore[misc]
            return torch.nn.functional.cross_entropy(network(x), y)

    opt = torch.optim.AdamW(network.parameters(), RATE, weight_decay=DECAY, fused=True)

    def step() -> float:
        loss = loss_of(*map(torch.from_numpy, batch))
        loss.backward()
        opt.step()
        opt.zero_grad()
        return float(loss.item())

    return step


def _jax(model: str) -> Step:
    jax, optax = import_module("jax"), import_module("optax")
    weights, x, y = perceptron_data(model)
    opt = optax.adamw(RATE, weight_decay=DECAY)
    first = [(jax.numpy.array(w), jax.numpy.zeros(w.shape[1])) for w in weights]
    carried, y = [first, opt.init(first)], y.astype("int32")

    def loss_of(params: Any, x: Any, y: Any) -> Any:
        for w, b in params[:-1]:
            x = jax.nn.relu(x @ w + b)
        logits = x @ params[-1][0] + params[-1][1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def update(params: Any, state: Any, x: Any, y: Any) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(params, x, y)
        changes, state = opt.update(gradients, state, params)
        return loss, optax.apply_updates(params, changes), state

    compiled = jax.jit(update, donate_argnums=(0, 1))

    def step() -> float:
        loss, *carried[:] = compiled(*carried, x, y)
        return float(loss)

    return step


def prepare(library: str, model: str) -> Callable[[], Step]:
    """Import what a library needs, and return the function that builds its step."""
    if model == "distilgpt2":
        root, path = Path(__file__).parents[1], list(sys.path)
        # transformers would take the repository's `kernels` for Hugging Face's package of the name.
        sys.path[:] = [str(root / "examples"), *(p for p in path if Path(p).resolve() != root)]
        import_module("gpt2")
        if library == "torch":
            import_module("transformers.models.gpt2.modeling_gpt2")
            import_module("transformers").logging.disable_progress_bar()
        sys.path[:] = path
    for module in {"torch": ["torch._dynamo"], "jax.jit": ["optax"]}.get(library, []):
        import_module(module)
    return {
        "static": lambda: _ours(model, jit.to_static),
        "eager": lambda: _ours(model, lambda f: lambda *xs: f(*map(dualopt.to_tensor, xs))),
        "torch": lambda: _torch(model),
        "jax.jit": lambda: _jax(model),
    }[library]
