"""Layers, losses, initializers and gradient clips, the same in both modes."""

from dualopt.nn import functional, initializer
from dualopt.nn.activations import (
    ELU,
    GELU,
    LeakyReLU,
    LogSoftmax,
    ReLU,
    ReLU6,
    Sigmoid,
    Silu,
    Softmax,
    Softplus,
    Tanh,
)
from dualopt.nn.clip import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue
from dualopt.nn.containers import LayerList, Sequential
from dualopt.nn.layer import Layer
from dualopt.nn.linear import Flatten, Identity, Linear
from dualopt.nn.losses import CrossEntropyLoss, MSELoss

__all__ = [
    "ELU",
    "GELU",
    "ClipGradByGlobalNorm",
    "ClipGradByNorm",
    "ClipGradByValue",
    "CrossEntropyLoss",
    "Flatten",
    "Identity",
    "Layer",
    "LayerList",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MSELoss",
    "ReLU",
    "ReLU6",
    "Sequential",
    "Sigmoid",
    "Silu",
    "Softmax",
    "Softplus",
    "Tanh",
    "functional",
    "initializer",
]
