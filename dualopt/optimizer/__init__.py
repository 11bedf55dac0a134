"""Optimizers: each is one short rule, run as a fused kernel in either mode."""

from dualopt.optimizer import lr, rules
from dualopt.optimizer.adagrad import Adagrad
from dualopt.optimizer.adam import Adam, AdamW
from dualopt.optimizer.asgd import ASGD
from dualopt.optimizer.declarations import Accumulator, Choice, Number
from dualopt.optimizer.optimizer import Optimizer
from dualopt.optimizer.sgd import SGD, Momentum

__all__ = [
    "ASGD",
    "SGD",
    "Accumulator",
    "Adagrad",
    "Adam",
    "AdamW",
    "Choice",
    "Momentum",
    "Number",
    "Optimizer",
    "lr",
    "rules",
]
