"""L-BFGS. It evaluates the loss as often as it needs, so it has no rule and runs only eagerly."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

from dualopt.eager.arguments import checked
from dualopt.eager.autocast import casting, policy
from dualopt.eager.capturing import refuse_in_capture, watcher
from dualopt.eager.dispatch import EAGER, mode
from dualopt.eager.tensor import Tensor
from dualopt.eager.tracking import tracked
from dualopt.optimizer.base import Clip, Decay, Optimizer, Parameters, _Borrowed
from dualopt.optimizer.curvature import Curvature, Move, dot
from dualopt.optimizer.definition import Definition
from dualopt.optimizer.groups import Groups, listed_groups
from dualopt.optimizer.line_search import Trial, strong_wolfe
from dualopt.optimizer.lr.source import Rate, RateSource
from dualopt.optimizer.objective import Objective, form_of, sizes_of, trainable
from dualopt.options import count, rate, refuse

_COUNTS, _SCHEDULER = ("func_evals", "n_iter"), "LR_Scheduler"


def _largest(vector: Tensor) -> float:
    return float(abs(vector).max()) if vector.size else 0.0


def _check_group(options: Mapping[str, Any]) -> None:
    if others := [name for name in options if name not in ("params", "weight_decay")]:
        raise ValueError(
            f"LBFGS moves all its parameters as one vector, so a group can set only its "
            f"weight_decay, got {others[0]!r}"
        )


@checked
class LBFGS(Optimizer):
    """Limited-memory BFGS, for a smooth loss over the whole data. It runs only in eager mode.

    Each iteration moves by `-step * H @ g`. `H` estimates the inverse Hessian from the last
    `history_size` moves and changes of the gradient, which take two copies of the parameters each.
    `step` is the rate, or what the line search finds from there. The very first is divided by
    `max(1, sum(abs(g)))`.

    Args:
        max_iter: The most iterations in one call of `step`.
        max_eval: After this many calls of the closure no iteration begins. By default
            `max_iter * 5 // 4`.
        tolerance_grad: `step` ends once no element of the gradient is larger.
        tolerance_change: `step` ends once an iteration changes the loss, or all elements, by less.
        line_search_fn: "strong_wolfe", or None for steps of a fixed size.
        weight_decay: Its penalty is added to the loss, and its slope to the gradient. It is the
            only option that a group can set.
        grad_clip: Not supported, since a clipped gradient gives a wrong curvature.

    >>> w = dualopt.Parameter([0.0, 0.0])
    >>> opt = optimizer.LBFGS(parameters=[w], line_search_fn="strong_wolfe")
    >>> def closure():
    ...     loss = (w[0] - 1) ** 2 + 10 * (w[1] + 2) ** 2
    ...     loss.backward()
    ...     return loss
    >>> opt.step(closure).item(), [round(x, 3) for x in w.tolist()]
    (41.0, [1.0, -2.0])
    """

    def __init__(
        self,
        learning_rate: Rate = 1.0,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
        parameters: Parameters = None,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
    ) -> None:
        refuse_in_capture("making an optimizer", "Make it outside.")
        refuse("grad_clip", grad_clip, "LBFGS would take a wrong curvature from clipped gradients")
        if line_search_fn not in (None, "strong_wolfe"):
            raise ValueError(
                f"line_search_fn must be 'strong_wolfe' or None, got {line_search_fn!r}"
            )
        if parameters is None:
            raise ValueError("LBFGS needs parameters, as in parameters=model.parameters()")
        self.max_iter, self.line_search_fn = count("max_iter", max_iter), line_search_fn
        self.max_eval = self.max_iter * 5 // 4 if max_eval is None else count("max_eval", max_eval)
        self.tolerance_grad = rate("tolerance_grad", tolerance_grad)
        self.tolerance_change = rate("tolerance_change", tolerance_change)
        self.history_size = count("history_size", history_size)
        self._rate = RateSource(learning_rate)
        definition = Definition.of(self, _Borrowed(self), name)
        self._groups = Groups(definition, {"weight_decay": weight_decay})
        for group in listed_groups(parameters):
            self.add_param_group(group)
        self._counts, self._curvature = dict.fromkeys(_COUNTS, 0), Curvature()

    @property
    def learning_rate(self) -> float:
        """The rate. Setting it does `set_lr`."""
        return self.get_lr()

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self.set_lr(value)

    def _refuse_engine(*_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "LBFGS is stepped only by step(closure). It has no update rule, which minimize, "
            "apply_gradients, a GradScaler, ranks, a Module, a group's 'rule' and reports all need."
        )

    # Whatever is built on the fused step comes through one of these.
    _custody = _scalings = property(_refuse_engine)
    _for_group = classmethod(_refuse_engine)
    _early = _refuse_engine  # `minimize` and `backward` begin with this
    get_function = _refuse_engine

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add parameters. As after freezing some, the next step starts a new history."""
        if isinstance(param_group, Mapping):
            _check_group(param_group)
        self._groups.add(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Do up to `max_iter` iterations, and return what the closure's first call returned.

        After an error, or Ctrl-C, the parameters and the state are those of the last iteration.

        Args:
            closure: Computes the loss, calls `backward()` and returns the loss, with the same data
                and no dropout. Gradients are cleared before each call. It may use `to_static`.
        """
        if mode.get() is not EAGER or watcher.get() is not None:
            raise RuntimeError(
                "LBFGS.step cannot be recorded in a program or under to_static: the losses decide "
                "how often it calls the closure. Call it in eager mode. The closure may itself be "
                "a to_static function."
            )
        if not callable(closure):
            raise TypeError(
                "LBFGS.step needs a closure that computes the loss, calls backward() and returns "
                f"the loss, got {closure!r:.80}"
            )
        for group in self._groups.groups:
            _check_group(group.own_options)
        users_casts = policy.get()

        def call() -> Any:
            with tracked(True), casting(users_casts):
                self._counts["func_evals"] += 1
                return closure()

        with tracked(False), casting(None):
            return self._descend(Objective(self._groups, call))

    def _descend(self, objective: Objective) -> Any:
        if self._curvature.form != objective.form:
            self._curvature = Curvature(objective.form)
        budget = self._counts["func_evals"] + self.max_eval
        result, loss, gradient = objective()
        if not math.isfinite(loss) or not math.isfinite(largest := _largest(gradient)):
            raise FloatingPointError(
                f"LBFGS cannot start where the loss or its gradient is not finite. The loss is "
                f"{loss}. An earlier step of a fixed size may have gone too far."
            )
        for done in range(1, self.max_iter + 1):
            if largest <= self.tolerance_grad:
                break
            move, trial = self._iterate(objective, loss, gradient, is_last=done == self.max_iter)
            if (
                trial is None
                or move.step * _largest(move.direction) <= self.tolerance_change
                or abs(trial.loss - loss) < self.tolerance_change
                or self._counts["func_evals"] >= budget
            ):
                break
            loss, gradient, largest = trial.loss, trial.gradient, _largest(trial.gradient)
        return result

    def _iterate(
        self, objective: Objective, loss: float, gradient: Tensor, *, is_last: bool
    ) -> tuple[Move, Trial | None]:
        """Move once. Return the move, and the trial at its end if another move may follow."""
        curvature = self._curvature.at(gradient, self.history_size)
        direction, step = curvature.direction(gradient), self.get_lr()
        if curvature.last is None:
            step *= 1 / max(1.0, float(abs(gradient).sum()))
        start, origin = (
            Trial(0.0, loss, float(dot(gradient, direction)), gradient),
            objective.point(),
        )
        if not start.is_finite:
            raise FloatingPointError(
                f"the slope along LBFGS's direction overflows {gradient.dtype.name}. "
                "Scale the loss down, or use float64 parameters."
            )

        def evaluate(at: float) -> Trial:
            objective.move_to(origin + direction * at)
            _, found, slopes = objective()
            return Trial(at, found, float(dot(slopes, direction)), slopes)

        trial = None
        try:
            if start.slope > -self.tolerance_change:
                step = 0.0
            elif self.line_search_fn is not None:
                trial = strong_wolfe(evaluate, start, step, _largest(direction))
                step = trial.step
            elif not is_last and not (trial := evaluate(step)).is_finite:
                raise FloatingPointError(
                    f"a step of LBFGS led to a loss of {trial.loss}, or to a gradient that is not "
                    "finite, and was undone. Pass line_search_fn='strong_wolfe', or a lower rate."
                )
            objective.move_to(origin + direction * step if step else origin)
            move = Move(loss, gradient, direction, step)
            self._curvature = replace(curvature, last=move)
        except BaseException:
            objective.move_to(origin)
            raise
        self._counts["n_iter"] += 1
        return move, trial

    def state_dict(self) -> dict[str, Any]:
        """Return the counts and the history, under Paddle's names in "state", and the schedule."""
        history, sizes = self._curvature.saved(), sizes_of(trainable(self._groups))
        if history and sizes and history["sizes"] != dict(sizes):
            history = {}  # it is of other parameters, so the next step would drop it too
        taken = {"optimizer": "LBFGS", "state": self._counts | history}
        if self._rate.scheduler is not None:
            taken[_SCHEDULER] = self._rate.scheduler.state_dict()
        return taken

    @checked
    def set_state_dict(
        self, state_dict: Mapping[str, Any], *, strict: bool = True
    ) -> tuple[list[str], list[str]]:
        """Load a copy of what `state_dict` returned. All is checked before anything changes.

        Args:
            strict: If False, a scheduler's state may be missing or unused. The history spans all
                parameters, so it must fit either way.
        """
        refuse_in_capture("set_state_dict()", "Call it outside.")
        state = state_dict.get("state") if isinstance(state_dict, Mapping) else None
        if not isinstance(state, Mapping):
            raise ValueError("this is not an optimizer's state dict: it has no 'state'")
        if (kind := state_dict.get("optimizer")) != "LBFGS":
            raise ValueError(
                f"this state dict was saved by {kind!r}, but this optimizer is 'LBFGS'"
            )
        scheduler = self._rate.scheduler
        used = ["optimizer", "state", *([] if scheduler is None else [_SCHEDULER])]
        missing = [key for key in used if key not in state_dict]
        unused = [key for key in state_dict if key not in used]
        if strict and (missing or unused):
            raise ValueError(
                f"the state dict does not fit the optimizer: missing keys {missing}, unexpected "
                f"keys {unused}. Pass strict=False to load the keys that match."
            )
        counts = {name: count(name, state.get(name), 0) for name in _COUNTS}
        history = {name: value for name, value in state.items() if name not in _COUNTS}
        curvature = Curvature.loaded(history, form_of(trainable(self._groups)))
        if scheduler is not None and not missing:
            scheduler.set_state_dict(state_dict[_SCHEDULER])  # the last thing that can fail
        self._counts, self._curvature = counts, curvature
        return missing, unused
