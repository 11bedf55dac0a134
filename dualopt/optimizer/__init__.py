"""Optimizers: each is one short rule, run as a fused kernel in either mode."""

from dualopt.optimizer import lr, rules
from dualopt.optimizer.algorithms.adadelta import Adadelta
from dualopt.optimizer.algorithms.adafactor import Adafactor
from dualopt.optimizer.algorithms.adagrad import Adagrad
from dualopt.optimizer.algorithms.adam import Adam, AdamW
from dualopt.optimizer.algorithms.adamax import Adamax
from dualopt.optimizer.algorithms.ademamix import AdEMAMix
from dualopt.optimizer.algorithms.asgd import ASGD
from dualopt.optimizer.algorithms.lamb import Lamb
from dualopt.optimizer.algorithms.lion import Lion
from dualopt.optimizer.algorithms.muon import Muon
from dualopt.optimizer.algorithms.nadam import NAdam
from dualopt.optimizer.algorithms.presets import (
    Adagrad8bit,
    Adagrad32bit,
    Adam8bit,
    AdamW4bit,
    AdamW8bit,
    PagedAdamW8bit,
)
from dualopt.optimizer.algorithms.prodigy import Prodigy
from dualopt.optimizer.algorithms.radam import RAdam
from dualopt.optimizer.algorithms.rmsprop import RMSProp
from dualopt.optimizer.algorithms.rprop import Rprop
from dualopt.optimizer.algorithms.schedule_free import ScheduleFreeAdamW
from dualopt.optimizer.algorithms.sgd import SGD, Momentum, MomentumSGD
from dualopt.optimizer.algorithms.soap import SOAP
from dualopt.optimizer.base import Optimizer
from dualopt.optimizer.declarations import Accumulator
from dualopt.optimizer.lbfgs import LBFGS
from dualopt.options import Choice, Number

__all__ = [
    "ASGD",
    "LBFGS",
    "SGD",
    "SOAP",
    "Accumulator",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adagrad8bit",
    "Adagrad32bit",
    "Adam",
    "Adam8bit",
    "AdamW",
    "AdamW4bit",
    "AdamW8bit",
    "Adamax",
    "Choice",
    "Lamb",
    "Lion",
    "Momentum",
    "MomentumSGD",
    "Muon",
    "NAdam",
    "Number",
    "Optimizer",
    "PagedAdamW8bit",
    "Prodigy",
    "RAdam",
    "RMSProp",
    "Rprop",
    "ScheduleFreeAdamW",
    "lr",
    "rules",
]
