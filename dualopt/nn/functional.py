"""Layers' computations as functions, with no parameters of their own."""

from dualopt.eager.ops.normalizing import log_softmax, softmax
from dualopt.eager.ops.pointwise import gelu, relu, sigmoid, silu, tanh
from dualopt.nn.activations import elu, leaky_relu, relu6, softplus
from dualopt.nn.attention import scaled_dot_product_attention
from dualopt.nn.batch_norm import batch_norm
from dualopt.nn.convolution import conv2d
from dualopt.nn.dropout import dropout
from dualopt.nn.embedding import embedding
from dualopt.nn.labels import one_hot
from dualopt.nn.layer_norm import layer_norm, rms_norm
from dualopt.nn.linear import linear
from dualopt.nn.losses import cross_entropy, mse_loss
from dualopt.nn.pooling import adaptive_avg_pool2d, avg_pool2d, max_pool2d

__all__ = [
    "adaptive_avg_pool2d",
    "avg_pool2d",
    "batch_norm",
    "conv2d",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "gelu",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "max_pool2d",
    "mse_loss",
    "one_hot",
    "relu",
    "relu6",
    "rms_norm",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]
