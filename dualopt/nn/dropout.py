"""Dropout, whose mask is drawn anew in each run of a program."""

from collections.abc import Sequence

from dualopt.eager.arguments import checked
from dualopt.eager.autocast import without_casts
from dualopt.eager.ops.arithmetic import where
from dualopt.eager.ops.operands import as_float
from dualopt.eager.ops.random import survivors
from dualopt.eager.ops.training import when_training
from dualopt.eager.shapes import as_axes
from dualopt.eager.tensor import Tensor
from dualopt.nn.layer import Layer
from dualopt.options import fraction, one_of, refuse


def _check(p: float, inplace: bool, mode: str) -> None:
    fraction("p", p)
    refuse("inplace", inplace, "gradients do not flow through a write in place")
    one_of("mode", mode, "upscale_in_train", "downscale_in_infer")


@checked
def dropout(
    x: Tensor,
    p: float = 0.5,
    axis: int | Sequence[int] | None = None,
    training: bool = True,
    inplace: bool = False,
    mode: str = "upscale_in_train",
    name: str | None = None,
) -> Tensor:
    """While training, set each element to 0 with probability `p`.

    Args:
        axis: The axes along which the mask varies; by default, all.
        mode: "upscale_in_train" divides what is kept by `1 - p`. "downscale_in_infer" instead
            multiplies by `1 - p` when not training.

    >>> set(nn.functional.dropout(dualopt.ones([99]), 0.75).tolist()) == {0.0, 4.0}
    True
    """
    _check(p, inplace, mode)
    x, upscale = as_float(x), mode == "upscale_in_train"
    axes = as_axes(axis, x.ndim)
    if p == 0:
        return x
    with without_casts():
        evaluated = x if upscale else x * (1 - p)
        if not training:
            return evaluated
        kept = survivors(tuple(d if at in axes else 1 for at, d in enumerate(x._shape)), p, x)
        return when_training(
            where(kept, x * (1 / (1 - p)) if upscale and p < 1 else x, 0), evaluated
        )


class Dropout(Layer):
    """`functional.dropout` as a layer, which drops while `training` is set.

    >>> nn.Dropout().eval()(dualopt.ones([2])).tolist()
    [1.0, 1.0]
    """

    @checked
    def __init__(
        self,
        p: float = 0.5,
        inplace: bool = False,
        axis: int | Sequence[int] | None = None,
        mode: str = "upscale_in_train",
        name: str | None = None,
    ) -> None:
        super().__init__()
        _check(p, inplace, mode)
        self.p, self.axis, self.mode = p, axis, mode

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.axis, self.training, mode=self.mode)

    def extra_repr(self) -> str:
        return f"p={self.p}, axis={self.axis}, mode={self.mode!r}"
