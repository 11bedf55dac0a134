"""PyTorch's form of Adam for sparse gradients."""

from dualopt.optimizer.algorithms.adam import BETAS_AND_EPSILON, MOMENTS, moments
from dualopt.optimizer.base import Optimizer
from dualopt.optimizer.rules import Fields, Updated, Value, sqrt


class TorchSparseAdam(Optimizer):
    """`p -= lr * sqrt(c2) / c1 * m / (sqrt(v) + epsilon)`, in the terms of `Adam`."""

    hyperparameters = BETAS_AND_EPSILON
    accumulators = MOMENTS

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        new = moments(g, state, hyper)
        rate = hyper.lr * sqrt(1 - hyper.beta2**hyper.step) / (1 - hyper.beta1**hyper.step)
        return p - rate * new["moment1"] / (sqrt(new["moment2"]) + hyper.epsilon), new
