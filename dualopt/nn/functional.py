"""Layers' computations as functions, with no parameters of their own."""

from dualopt.eager.ops.normalizing import log_softmax, softmax
from dualopt.eager.ops.pointwise import gelu, relu, sigmoid, silu, tanh
from dualopt.nn.activations import elu, leaky_relu, relu6, softplus
from dualopt.nn.labels import one_hot
from dualopt.nn.linear import linear
from dualopt.nn.losses import cross_entropy, mse_loss

__all__ = [
    "cross_entropy",
    "elu",
    "gelu",
    "leaky_relu",
    "linear",
    "log_softmax",
    "mse_loss",
    "one_hot",
    "relu",
    "relu6",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]
