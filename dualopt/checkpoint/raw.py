"""What `load` gives in the place of a tensor whose dtype it does not know."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

from dualopt.kernels.device import HostArray


@dataclass(frozen=True, eq=False)
class RawTensor:
    """A tensor's bytes, undecoded. Using it as an array raises an error that names it.

    Attributes:
        code: The file's name for the dtype, such as "F4".
        data: The bytes, as a flat uint8 array.
    """

    name: str
    code: str
    shape: tuple[int, ...]
    data: HostArray = field(repr=False)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            f"the tensor {self.name!r} has the dtype {self.code!r}, which dualopt cannot decode. "
            "Decode the bytes in its `data` yourself, or take it out of the state dict."
        )
