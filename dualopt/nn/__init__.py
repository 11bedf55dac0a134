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
from dualopt.nn.attention import MultiHeadAttention
from dualopt.nn.batch_norm import BatchNorm, BatchNorm1D, BatchNorm2D
from dualopt.nn.clip import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue
from dualopt.nn.containers import LayerList, Sequential
from dualopt.nn.convolution import Conv2D
from dualopt.nn.dropout import Dropout
from dualopt.nn.embedding import Embedding
from dualopt.nn.layer import Layer
from dualopt.nn.layer_norm import LayerNorm, RMSNorm
from dualopt.nn.linear import Flatten, Identity, Linear
from dualopt.nn.losses import CrossEntropyLoss, MSELoss
from dualopt.nn.pooling import AdaptiveAvgPool2D, AvgPool2D, MaxPool2D
from dualopt.nn.transformer import TransformerEncoder, TransformerEncoderLayer

__all__ = [
    "ELU",
    "GELU",
    "AdaptiveAvgPool2D",
    "AvgPool2D",
    "BatchNorm",
    "BatchNorm1D",
    "BatchNorm2D",
    "ClipGradByGlobalNorm",
    "ClipGradByNorm",
    "ClipGradByValue",
    "Conv2D",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Flatten",
    "Identity",
    "Layer",
    "LayerList",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MSELoss",
    "MaxPool2D",
    "MultiHeadAttention",
    "RMSNorm",
    "ReLU",
    "ReLU6",
    "Sequential",
    "Sigmoid",
    "Silu",
    "Softmax",
    "Softplus",
    "Tanh",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "functional",
    "initializer",
]
