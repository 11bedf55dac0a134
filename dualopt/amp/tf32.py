"""The switch that trades the precision of float32 products on a GPU for the tensor cores' speed."""

from dualopt.eager.arguments import checked
from dualopt.eager.capturing import refuse_in_capture
from dualopt.eager.tensor import Revision
from dualopt.kernels.cuda.tf32 import switch_tf32, uses_tf32


@checked
def set_tf32(enabled: bool) -> None:
    """Let a GPU round the float32 operands of products and convolutions to TF32, or forbid it.

    TF32 keeps 11 of float32's 24 significant bits, and sums stay float32. It is off at first, and
    changes nothing on the CPU or before Ampere. The switch holds for all threads and for all that
    runs from now on, even a program or a `to_static` function that was recorded earlier.

    >>> dualopt.amp.set_tf32(True)
    >>> dualopt.amp.get_tf32()
    True
    >>> dualopt.amp.set_tf32(False)
    """
    refuse_in_capture("set_tf32", "Call it outside: the function follows the switch.")
    switch_tf32(bool(enabled))
    Revision.number += 1


def get_tf32() -> bool:
    """Return whether `set_tf32` has allowed TF32."""
    refuse_in_capture("get_tf32", "Call it outside, and pass the value as an argument.")
    return uses_tf32()
