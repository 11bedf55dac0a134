"""Optimizers: each is one short rule, run as a fused kernel in either mode."""

from dualopt.optimizer import lr, rules
from dualopt.optimizer.adadelta import Adadelta
from dualopt.optimizer.adagrad import Adagrad
from dualopt.optimizer.adam import Adam, AdamW
from dualopt.optimizer.adamax import Adamax
from dualopt.optimizer.asgd import ASGD
from dualopt.optimizer.declarations import Accumulator, Choice, Number
from dualopt.optimizer.lamb import Lamb
from dualopt.optimizer.lion import Lion
from dualopt.optimizer.nadam import NAdam
from dualopt.optimizer.optimizer import Optimizer
from dualopt.optimizer.presets import Adagrad8bit, Adagrad32bit, Adam8bit, AdamW8bit
from dualopt.optimizer.radam import RAdam
from dualopt.optimizer.rmsprop import RMSProp
from dualopt.optimizer.rprop import Rprop
from dualopt.optimizer.sgd import SGD, Momentum, MomentumSGD

__all__ = [
    "ASGD",
    "SGD",
    "Accumulator",
    "Adadelta",
    "Adagrad",
    "Adagrad8bit",
    "Adagrad32bit",
    "Adam",
    "Adam8bit",
    "AdamW",
    "AdamW8bit",
    "Adamax",
    "Choice",
    "Lamb",
    "Lion",
    "Momentum",
    "MomentumSGD",
    "NAdam",
    "Number",
    "Optimizer",
    "RAdam",
    "RMSProp",
    "Rprop",
    "lr",
    "rules",
]
