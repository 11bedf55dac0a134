"""A run with every kind of state. As a script, it resumes each saved run in a folder."""

import sys
from pathlib import Path

import dualopt
from dualopt import nn, static
from tests.dualopt.optimizer.catalog import CASES
from tests.dualopt.optimizer.runs import Halving, values

SAVED_AT, STEPS = 5, 12


class Run:
    def __init__(self, case, seed):
        dualopt.seed(seed)
        self.model = nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 2))
        self.model.to(dtype="float16")
        self.schedule = Halving(0.03)
        self.opt = case.make(
            self.model.parameters(), self.schedule, multi_precision=True, accumulate_steps=2
        )
        # The scale grows until float16 overflows, which it does after the save.
        self.scaler = dualopt.amp.GradScaler(True, 2.0**6, 2.0**20, 2.0**-20, 7)

    def _step(self, x):
        loss = (self.model(x).astype("float32") - dualopt.randn([8, 2])).square().mean()
        self.scaler.minimize(self.opt, self.scaler.scale(loss))
        self.opt.clear_grad()

    def train(self, mode, steps):
        program, executor = static.Program(), static.Executor()
        if mode == "static":
            with static.program_guard(program):
                self._step(static.data("x", [8, 6], "float16"))
        for at in steps:
            (x,) = values([(8, 6)], "float16", at)
            if mode == "static":
                executor.run(program, {"x": x})
            else:
                self._step(dualopt.to_tensor(x))
            self.schedule.step()
        return self

    def state(self):
        parts = {name: getattr(self, name).state_dict() for name in ("model", "opt", "scaler")}
        return parts | {"random": dualopt.get_rng_state()}

    def restore(self, state):
        for name in ("model", "opt", "scaler"):
            getattr(self, name).set_state_dict(state[name])
        dualopt.set_rng_state(state["random"])
        return self


if __name__ == "__main__":
    folder, mode, device = sys.argv[1:]
    dualopt.set_device(device)
    for case in reversed(CASES):  # so that other models were built first than when it was saved
        run = Run(case, seed=99).restore(dualopt.load(Path(folder, case.id)))
        dualopt.save(run.train(mode, range(SAVED_AT, STEPS)).state(), Path(folder, "end", case.id))
