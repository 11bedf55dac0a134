"""Learning-rate schedules. An optimizer reads its scheduler at each step, in both modes."""

from dualopt.optimizer.lr.cosine import CosineAnnealingDecay, CosineAnnealingWarmRestarts
from dualopt.optimizer.lr.cycles import CyclicLR, OneCycleLR
from dualopt.optimizer.lr.decays import (
    ExponentialDecay,
    InverseTimeDecay,
    LinearLR,
    NaturalExpDecay,
    PolynomialDecay,
)
from dualopt.optimizer.lr.lambdas import LambdaDecay, MultiplicativeDecay
from dualopt.optimizer.lr.plateau import ReduceOnPlateau
from dualopt.optimizer.lr.scheduler import LRScheduler
from dualopt.optimizer.lr.stairs import MultiStepDecay, PiecewiseDecay, StepDecay
from dualopt.optimizer.lr.warmup import LinearWarmup, NoamDecay

__all__ = [
    "CosineAnnealingDecay",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialDecay",
    "InverseTimeDecay",
    "LRScheduler",
    "LambdaDecay",
    "LinearLR",
    "LinearWarmup",
    "MultiStepDecay",
    "MultiplicativeDecay",
    "NaturalExpDecay",
    "NoamDecay",
    "OneCycleLR",
    "PiecewiseDecay",
    "PolynomialDecay",
    "ReduceOnPlateau",
    "StepDecay",
]
