"""Measures of predictions: `accuracy` as an op, and running metrics for a `Module`."""

from dualopt.metric.ops import accuracy
from dualopt.metric.running import (
    MSE,
    Accuracy,
    CompositeEvalMetric,
    CrossEntropy,
    CustomMetric,
    EvalMetric,
    TopKAccuracy,
    create,
)

__all__ = [
    "MSE",
    "Accuracy",
    "CompositeEvalMetric",
    "CrossEntropy",
    "CustomMetric",
    "EvalMetric",
    "TopKAccuracy",
    "accuracy",
    "create",
]
