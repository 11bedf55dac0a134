"""The slots through which a step's kernels find their memory, each declared once.

`tracing` reads them in the kernels, and `plan` gives each its address.
"""

from dualopt.kernels.dtypes import BOOL, FLOAT32, FLOAT64, INT64
from dualopt.kernels.ir.access import load
from dualopt.kernels.ir.nodes import Level, Slot
from dualopt.kernels.ir.trace import Value

# Their dtype is the parameter's, so only the names are fixed.
PARAMETER, GRADIENT = "parameter", "gradient"

# The run-time numbers. `GROUP` and `MULTIPLIERS` have an item for each of `Definition.numbers`.
RATE = Slot("rate", FLOAT64)
STILL_SCALED = Slot("still scaled", FLOAT64)
GROUP = Slot("group", FLOAT64)
MULTIPLIERS = Slot("multipliers", FLOAT64)

# What is measured of each gradient. All tensors' sums of squares stand side by side.
SQUARES = Slot("squares", FLOAT64)
SHRUNK_SQUARES = Slot("shrunk squares", FLOAT64)
GLOBAL_NORM = Slot("global norm", FLOAT64)
# A global clip's own sums of squares, where others add theirs.
TOTAL, SHRUNK_TOTAL = Slot("total", FLOAT64), Slot("shrunk total", FLOAT64)
LAST_NORM = Slot("last norm", FLOAT64)
PERCENTILE_LIMIT = Slot("percentile limit", FLOAT64)

# The gate's own state, which `gate.GateState` describes, and its verdict on this call.
CALLS = Slot("calls", INT64)
DROPPED = Slot("dropped", BOOL)
UNSCALE_OVERFLOWED = Slot("unscale overflowed", BOOL)
UPDATES = Slot("updates", BOOL)
CLOSED = Slot("closed", BOOL)

# Not 0 while a range check's error is on its way to the host. A step then does nothing.
FAULT = Slot("fault", INT64)

# A loss scaler's, which `gate.LossScale` describes.
SCALE = Slot("scale", FLOAT32)
OVERFLOWED = Slot("overflowed", BOOL)
SKIPPED = Slot("skipped", BOOL)

# Another library's loss scale, and its flag that a gradient overflowed. Each step gives them anew.
OUTSIDE_SCALE = Slot("outside scale", FLOAT32)
OUTSIDE_OVERFLOW = Slot("outside overflow", FLOAT32)

# For a kernel that goes by rows: how many elements a row of the whole tensor has.
WHOLE_ROW_SIZE = Slot("whole row size", INT64)


def state_slot(name: str) -> str:
    """Return the name of the slot of an array of state. No slot above begins like it."""
    return f"state {name}"


def report_slot(number: int) -> Slot:
    """Return the slot of one of a rule's reports."""
    return Slot(f"report {number}", FLOAT64)


def cell(slot: Slot, at: int = 0) -> Value:
    """Return a number that is the same for the whole tensor."""
    return load(slot, Level.TENSOR, at)
