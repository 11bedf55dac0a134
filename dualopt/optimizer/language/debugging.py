"""What a user calls to see inside a rule. `step/interpreter.py` does the work."""

from dualopt.kernels.settings import Scope, Setting
from dualopt.optimizer.language.context import context

interpreting = Setting("whether rules run at each step", False)


def interpreted() -> Scope:
    """Return the context in which a rule runs at each step, for each parameter, on real values.

    They print as numbers, and `float(x)`, `x.numpy()`, NumPy's functions and `if` work on them.
    The step leaves the same bits as without it. If the rule raises an error, gives a negative
    value to a `nonnegative` accumulator, or computes anything other than its kernel does, the step
    changes nothing.
    """
    return Scope((interpreting, True))


def parameter_name() -> str | None:
    """Return the `state_dict()` key of the parameter whose real values the rule now has.

    It is None while the rule is traced for a kernel. So code under `if parameter_name():` runs
    only inside `interpreted()`, and can stay in the rule.
    """
    probe = context().probe
    return None if probe is None else probe.name
