"""Any mix of steps, modes, rates, groups, saves and loads follows a plain NumPy model."""

import copy
import tempfile
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import dualopt
from tests.dualopt.optimizer.catalog import CASES, RATE
from tests.dualopt.optimizer.runs import Stepper, values

SHAPES = st.sampled_from([(), (0,), (3,), (2, 130)])
FACTORS = st.sampled_from([1.0, 0.5, 0.0])


class Run(RuleBasedStateMachine):
    """`model` has each parameter's value, count, state and multiplier of the rate."""

    @initialize(case=st.sampled_from(CASES), shape=SHAPES)
    def start(self, case, shape):
        self.case, self.folder, self.draws = case, tempfile.TemporaryDirectory(), 0
        self.model, self.rate, self.saved = [self.modelled(shape, 1.0)], RATE, None
        self.shared = defaultdict(float)
        self.build()

    def drawn(self, shape):
        self.draws += 1
        return values([shape], "float64", self.draws)[0]

    def modelled(self, shape, factor):
        return SimpleNamespace(p=self.drawn(shape), t=0, s=defaultdict(float), factor=factor)

    def group(self, modelled, value):
        return {"params": [dualopt.Parameter(value)], "learning_rate": modelled.factor}

    def build(self, blank=False):
        groups = [self.group(m, np.zeros_like(m.p) if blank else m.p) for m in self.model]
        self.opt = self.case.make(groups, self.rate)
        self.stepper = Stepper(self.opt, [group["params"][0] for group in groups])

    @rule(mode=st.sampled_from(["eager", "static"]), data=st.data())
    def step(self, mode, data):
        given = data.draw(st.sets(st.sampled_from(range(len(self.model))), min_size=1))
        gradients = [
            self.drawn(m.p.shape) if at in given else None for at, m in enumerate(self.model)
        ]
        self.stepper(mode, gradients)
        runs = [self.model[at] for at in sorted(given)]
        rates = [self.rate * m.factor for m in runs]
        self.case.advance(runs, [gradients[at] for at in sorted(given)], rates, self.shared)

    @rule(factor=FACTORS)
    def set_rate(self, factor):
        self.rate = RATE * factor
        self.opt.set_lr(self.rate)

    @rule(factor=FACTORS, data=st.data())
    def set_a_groups_rate(self, factor, data):
        at = data.draw(st.sampled_from(range(len(self.model))))
        self.model[at].factor = self.opt.param_groups[at]["learning_rate"] = factor

    @precondition(lambda self: len(self.model) < 4)
    @rule(shape=SHAPES, factor=FACTORS)
    def add_a_group(self, shape, factor):
        self.model.append(new := self.modelled(shape, factor))
        self.opt.add_param_group(group := self.group(new, new.p))
        self.stepper.params.extend(group["params"])

    @rule()
    def save(self):
        dualopt.save([self.stepper.params, self.opt.state_dict()], Path(self.folder.name, "run"))
        self.saved, self.saved_shared = copy.deepcopy((self.model, self.shared))

    @precondition(lambda self: self.saved)
    @rule(anew=st.booleans())
    def load(self, anew):
        """Into new objects, or into those whose programs are already recorded."""
        for saved, current in zip(self.saved, self.model, strict=False):
            vars(current).update(copy.deepcopy(vars(saved)), factor=current.factor)
        self.shared = self.saved_shared.copy()
        if anew:
            del self.model[len(self.saved) :]
            self.build(blank=True)
        weights, state = dualopt.load(Path(self.folder.name, "run"))
        missing, _ = self.opt.set_state_dict(state, strict=len(weights) == len(self.model))
        assert missing == list(map(str, range(len(weights), len(self.model))))
        for parameter, weight in zip(self.stepper.params, weights, strict=False):
            parameter.set_value(weight)

    @invariant()
    def follows_the_model(self):
        states = self.opt.state_dict()["state"].values()
        for parameter, state, m in zip(self.stepper.params, states, self.model, strict=True):
            np.testing.assert_allclose(parameter.numpy(), m.p, rtol=0, atol=1e-11)
            assert int(state.get("step", 0)) == m.t

    def teardown(self):
        if hasattr(self, "folder"):
            self.folder.cleanup()


TestRun = Run.TestCase
TestRun.settings = settings(max_examples=60, stateful_step_count=30)
