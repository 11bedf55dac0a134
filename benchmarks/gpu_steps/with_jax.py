"""The steps in JAX and Optax, each as one `jax.jit` function that donates its state.

JAX keeps its default precision, in which float32 products on a GPU use TF32.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import numpy as np
import optax
from jax import numpy as jnp

from benchmarks.gpu_steps.models import (
    CLASSES,
    DECAY,
    RATE,
    ConvNet,
    Model,
    Perceptron,
    Training,
    Transformer,
)

_HALF = jnp.bfloat16
_Network = tuple[Any, Callable[[Any, Any], Any]]
"""The first parameters, and the function from parameters and inputs to logits."""

_rng = np.random.default_rng(0)


def _weights(*shape: int) -> tuple[Any, Any]:
    weight = _rng.standard_normal(shape, "float32") / float(np.prod(shape[:-1])) ** 0.5
    return weight, np.zeros(shape[-1], "float32")


def _scales(width: int) -> tuple[Any, Any]:
    return np.ones(width, "float32"), np.zeros(width, "float32")


def _linear(layer: Any, x: Any, dtype: Any = _HALF) -> Any:
    return x.astype(dtype) @ layer[0].astype(dtype) + layer[1].astype(dtype)


def _normalized(layer: Any, x: Any, axes: Any = -1) -> Any:
    return jax.nn.standardize(x.astype(jnp.float32), axes) * layer[0] + layer[1]


def _perceptron(model: Perceptron) -> _Network:
    def forward(layers: Any, x: Any) -> Any:
        for layer in layers[:-1]:
            x = jax.nn.relu(_linear(layer, x, jnp.float32))
        return _linear(layers[-1], x, jnp.float32)

    return [_weights(*sizes) for sizes in pairwise(model.sizes)], forward


def _transformer(model: Transformer, place: str) -> _Network:
    width, kernel = model.width, "cudnn" if place == "gpu" else "xla"
    attend = partial(jax.nn.dot_product_attention, is_causal=True, implementation=kernel)

    def forward(params: Any, x: Any) -> Any:
        tokens, positions, blocks, last = params
        x = tokens[x] + positions
        for first, second, project, merge, widen, narrow in blocks:
            packed = _linear(project, _normalized(first, x))
            heads = jnp.split(packed.reshape(*x.shape[:2], 3 * model.heads, -1), 3, axis=2)
            x = x + _linear(merge, attend(*heads).reshape(x.shape))
            x = x + _linear(narrow, jax.nn.gelu(_linear(widen, _normalized(second, x))))
        return _normalized(last, x).astype(_HALF) @ tokens.astype(_HALF).T

    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    blocks = [
        [_scales(width), _scales(width), *(_weights(*shape) for shape in shapes)]
        for _ in range(model.layers)
    ]
    tables = [_weights(rows, width)[0] for rows in (model.vocabulary, model.length)]
    return [*tables, blocks, _scales(width)], forward


def _convnet(model: ConvNet) -> _Network:
    """It keeps no running statistics."""
    convolve = partial(jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))

    def forward(params: Any, x: Any) -> Any:
        x = x.transpose(0, 2, 3, 1).astype(_HALF)
        for stage in params[:-1]:
            for (weight, bias), scales in stage:
                x = convolve(x, weight.astype(_HALF), (1, 1), "SAME") + bias.astype(_HALF)
                x = jax.nn.relu(_normalized(scales, x, (0, 1, 2))).astype(_HALF)
            rows, side, _, channels = x.shape
            x = x.reshape(rows, side // 2, 2, side // 2, 2, channels).max((2, 4))
        return _linear(params[-1], x.mean((1, 2)))

    stages = [
        [(_weights(3, 3, inputs, width), _scales(width)) for inputs in (before, width)]
        for before, width in pairwise(model.channels)
    ]
    return [*stages, _weights(model.channels[-1], CLASSES)], forward


def training(model: Model, place: str, how: str) -> Training:
    """Return the training. `how` is "jit"."""
    device, opt = jax.devices(place)[0], optax.adamw(RATE, weight_decay=DECAY)
    if isinstance(model, Transformer):
        first, forward = _transformer(model, place)
    else:
        first, forward = _perceptron(model) if isinstance(model, Perceptron) else _convnet(model)
    params, batch = jax.device_put((first, model.batch()), device)
    carried = [params, jax.device_put(opt.init(params), device)]

    def loss_of(params: Any, x: Any, y: Any) -> Any:
        logits = forward(params, x).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    @partial(jax.jit, donate_argnums=(0, 1))
    def update(params: Any, state: Any, x: Any, y: Any) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(params, x, y)
        changes, state = opt.update(gradients, state, params)
        return loss, optax.apply_updates(params, changes), state

    def step() -> Any:
        loss, *carried[:] = update(*carried, *batch)
        return loss

    return Training(step, lambda: device.memory_stats()["peak_bytes_in_use"])
