"""Runs that are saved midway, for each rule and each way to store state, and every schedule."""

from functools import partial

import dualopt
from dualopt import amp, nn, optimizer
from dualopt.optimizer import lr
from tests.release.values import digest, joined, numbers

BEFORE, AFTER = range(5), range(5, 9)
RATE = 0.0625
EIGHT_BIT = {"optim_bits": 8, "min_8bit_size": 100}


def _rule(kind, **options):
    return lambda parameters, rate: kind(rate, parameters=parameters, **options)


def _grouped(parameters, schedule):
    groups = [{"params": parameters[:1], "learning_rate": 0.5}, {"params": parameters[1:]}]
    return optimizer.AdamW(schedule, parameters=groups, grad_clip=nn.ClipGradByGlobalNorm(1.0))


_adamw = partial(_rule, optimizer.AdamW)
_PLAIN = ["Adadelta", "Adagrad", "Adam", "Adamax", "Lamb", "Lion", "Momentum", "NAdam", "RAdam"]

# A name says what else its run has: a dtype for the weights, a schedule or a scaler.
RUNS = {
    **{name: _rule(getattr(optimizer, name)) for name in [*_PLAIN, "Rprop"]},
    "SGD-schedule": _rule(optimizer.SGD),
    "ASGD": _rule(optimizer.ASGD, batch_num=3),
    "MomentumSGD": _rule(optimizer.MomentumSGD, momentum=0.75, nesterov=True),
    "RMSProp": _rule(optimizer.RMSProp, momentum=0.5, centered=True),
    "amsgrad-float64": _adamw(amsgrad=True),
    "groups-schedule": _grouped,
    "masters-bfloat16": _adamw(multi_precision=True),
    "masters-scaler-float16": _adamw(multi_precision=True),
    "stochastic-bfloat16": _adamw(stochastic_rounding=True),
    "accumulation": _adamw(accumulate_steps=3),
    "percentile": _rule(optimizer.Momentum, percentile_clipping=2),
    "8bit": partial(optimizer.AdamW8bit, min_8bit_size=100),
    "8bit-history": _rule(optimizer.ASGD, batch_num=3, **EIGHT_BIT),
    "8bit-masters-bfloat16": _adamw(multi_precision=True, **EIGHT_BIT),
}


class Run:
    def __init__(self, name):
        dtypes = (part for part in name.split("-") if "float" in part)
        self.dtype = next(dtypes, "float32")
        width = 100 if "8bit" in name else 4  # a whole block of 256 values, and a short one
        self.model = nn.Linear(3, width).to(dtype=self.dtype)
        self.model.weight.set_value(numbers((3, width)).astype(self.model.weight.dtype))
        self.schedule = lr.LinearWarmup(lr.CosineAnnealingDecay(RATE, 12), 2, 0.0, RATE)
        rate = self.schedule if "schedule" in name else RATE
        self.opt = RUNS[name](self.model.parameters(), rate)
        self.scaler = amp.GradScaler("scaler" in name, 64.0, incr_every_n_steps=3)

    def train(self, steps):
        """Step on given gradients, so that no change to an op shows here."""
        for step in steps:
            terms = (
                (p.astype("float32") * dualopt.to_tensor(numbers(p.shape, 1 + step))).sum()
                for p in self.model.parameters()
            )
            self.scaler.minimize(self.opt, self.scaler.scale(sum(terms)))
            self.opt.clear_grad()
            self.schedule.step()
        return self

    def weights(self):
        return joined(self.model.parameters())

    def state(self):
        parts = {name: getattr(self, name).state_dict() for name in ("model", "opt", "scaler")}
        return parts | {"random": dualopt.get_rng_state()}

    def restore(self, state):
        self.model.set_state_dict(state["model"])
        self.opt.set_state_dict(state["opt"])
        self.scaler.load_state_dict(state["scaler"])
        dualopt.set_rng_state(state["random"])
        return self


SCHEDULES = {
    "CosineAnnealingDecay": (0.5, 8, 0.1),
    "CosineAnnealingWarmRestarts": (0.5, 3, 2),
    "CyclicLR": (0.1, 0.5, 2, 4, "triangular2"),
    "ExponentialDecay": (0.5, 0.9),
    "InverseTimeDecay": (0.5, 0.1),
    "LambdaDecay": (0.5, lambda t: 1 / (t + 1)),
    "LinearLR": (0.5, 8),
    "LinearWarmup": (0.5, 7, 0.1, 0.5),
    "MultiStepDecay": (0.5, [2, 7]),
    "MultiplicativeDecay": (0.5, lambda t: t / (t + 1)),
    "NaturalExpDecay": (0.5, 0.1),
    "NoamDecay": (16, 4),
    "OneCycleLR": (0.5, 24),
    "PiecewiseDecay": ([2, 7], [0.5, 0.2, 0.3]),
    "PolynomialDecay": (0.5, 8),
    "ReduceOnPlateau": (0.5, "min", 0.5, 2),
    "StepDecay": (0.5, 3),
}


def schedule(name):
    return getattr(lr, name)(*SCHEDULES[name])


def rates(schedule, steps):
    found = []
    for step in steps:
        schedule.step(*([1.0 + step] if isinstance(schedule, lr.ReduceOnPlateau) else []))
        found.append(schedule())
    return found


def write(folder):
    results, states = {}, {}
    for name in RUNS:
        dualopt.seed(7)
        dualopt.save(Run(name).train(BEFORE).state(), path := folder / f"{name}.safetensors")
        results[f"{name} digest"] = digest(saved := dualopt.load(path))
        results[name] = Run(name).restore(saved).train(AFTER).weights()
    for name in SCHEDULES:
        rates(own := schedule(name), BEFORE)
        states[name] = own.state_dict()
        results[name] = rates(own, AFTER)
    dualopt.save(states, folder / "schedules.safetensors")
    return results
