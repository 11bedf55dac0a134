"""Layers' computations as functions, with no parameters of their own."""

from dualopt.eager.ops.normalizing import log_softmax, softmax
from dualopt.eager.ops.pointwise import gelu, relu, sigmoid, tanh
from dualopt.nn.activations import elu, leaky_relu, relu6, silu, softplus
from dualopt.nn.attention import scaled_dot_product_attention
from dualopt.nn.batch_norm import batch_norm
from dualopt.nn.class_losses import cross_entropy, nll_loss
from dualopt.nn.convolution import conv1d, conv2d
from dualopt.nn.dropout import dropout
from dualopt.nn.elementwise_losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    kl_div,
    l1_loss,
    mse_loss,
    smooth_l1_loss,
    square_error_cost,
)
from dualopt.nn.embedding import embedding
from dualopt.nn.group_norm import group_norm
from dualopt.nn.labels import one_hot
from dualopt.nn.layer_norm import layer_norm, rms_norm
from dualopt.nn.linear import linear
from dualopt.nn.padding import pad
from dualopt.nn.pooling import adaptive_avg_pool2d, avg_pool2d, max_pool2d
from dualopt.nn.unit_norm import normalize

__all__ = [
    "adaptive_avg_pool2d",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "gelu",
    "group_norm",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "max_pool2d",
    "mse_loss",
    "nll_loss",
    "normalize",
    "one_hot",
    "pad",
    "relu",
    "relu6",
    "rms_norm",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "smooth_l1_loss",
    "softmax",
    "softplus",
    "square_error_cost",
    "tanh",
]
