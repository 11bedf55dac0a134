"""Layers, losses, initializers and gradient clips, the same in both modes."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from dualopt import scope as _scope
from dualopt.nn import functional, initializer, utils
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
from dualopt.nn.cells import GRUCell, LSTMCell, RNNCellBase, SimpleRNNCell
from dualopt.nn.clip import ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue
from dualopt.nn.containers import LayerList, ParameterList, Sequential
from dualopt.nn.convolution import Conv1D, Conv2D
from dualopt.nn.dropout import Dropout
from dualopt.nn.embedding import Embedding
from dualopt.nn.group_norm import GroupNorm
from dualopt.nn.layer import Layer
from dualopt.nn.layer_norm import LayerNorm, RMSNorm
from dualopt.nn.linear import Flatten, Identity, Linear
from dualopt.nn.loss import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    KLDivLoss,
    L1Loss,
    MSELoss,
    NLLLoss,
    SmoothL1Loss,
)
from dualopt.nn.padding import Pad1D, Pad2D
from dualopt.nn.pooling import AdaptiveAvgPool2D, AvgPool2D, MaxPool2D
from dualopt.nn.recurrent import GRU, LSTM, SimpleRNN
from dualopt.nn.transformer import TransformerEncoder, TransformerEncoderLayer
from dualopt.nn.unrolling import RNN, BiRNN

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise _scope.no_attribute(__name__, name)


__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "AdaptiveAvgPool2D",
    "AvgPool2D",
    "BCELoss",
    "BCEWithLogitsLoss",
    "BatchNorm",
    "BatchNorm1D",
    "BatchNorm2D",
    "BiRNN",
    "ClipGradByGlobalNorm",
    "ClipGradByNorm",
    "ClipGradByValue",
    "Conv1D",
    "Conv2D",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Flatten",
    "GRUCell",
    "GroupNorm",
    "Identity",
    "KLDivLoss",
    "L1Loss",
    "LSTMCell",
    "Layer",
    "LayerList",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MSELoss",
    "MaxPool2D",
    "MultiHeadAttention",
    "NLLLoss",
    "Pad1D",
    "Pad2D",
    "ParameterList",
    "RMSNorm",
    "RNNCellBase",
    "ReLU",
    "ReLU6",
    "Sequential",
    "Sigmoid",
    "Silu",
    "SimpleRNN",
    "SimpleRNNCell",
    "SmoothL1Loss",
    "Softmax",
    "Softplus",
    "Tanh",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "functional",
    "initializer",
    "utils",
]
