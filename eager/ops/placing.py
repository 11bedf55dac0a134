"""The two keywords that the functions which make a new tensor share."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, signature
from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import FLOATS
from dualopt.kernels.places import PlaceLike, device_at, making_on

_KEYWORDS = (
    Parameter("device", Parameter.KEYWORD_ONLY, default=None, annotation=PlaceLike | None),
    Parameter("requires_grad", Parameter.KEYWORD_ONLY, default=False, annotation=bool),
)


def placed(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Do `checked`, and add the keywords `device` and `requires_grad`."""

    @wraps(function)
    def make(
        *args: Any, device: PlaceLike | None = None, requires_grad: bool = False, **kwargs: Any
    ) -> Tensor:
        if device is None:
            made = function(*args, **kwargs)
        else:
            with making_on(target := device_at(device)):
                made = function(*args, **kwargs)
            if made._device is None:
                raise ValueError(
                    f"{function.__name__}() cannot take device={device!r} in a program or a "
                    "to_static function, all of which runs on one device. Leave it out."
                )
            if made._device is not target:  # it was made beside another tensor
                made = Tensor(target.upload(made.numpy()), target)
        if requires_grad:
            if made._dtype not in FLOATS:
                raise TypeError(f"requires_grad=True needs a float dtype, got {made.dtype.name}")
            made.stop_gradient = False
        return made

    own = signature(function)
    vars(make)["__signature__"] = own.replace(parameters=[*own.parameters.values(), *_KEYWORDS])
    return checked(make)
