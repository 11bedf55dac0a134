"""The description of a tensor that does not exist yet."""

from collections.abc import Sequence

from dualopt.eager.arguments import checked
from dualopt.eager.shapes import as_shape
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import DTypeLike, as_dtype


class InputSpec:
    """A shape, in which None or -1 is a free size, and a dtype.

    >>> static.InputSpec([None, 3], "float16")
    InputSpec(shape=(-1, 3), dtype=float16, name=None)
    """

    @checked
    def __init__(
        self, shape: Sequence[int | None], dtype: DTypeLike = "float32", name: str | None = None
    ) -> None:
        self.shape = as_shape([-1 if size is None else size for size in shape], lowest=-1)
        self.dtype = as_dtype(dtype)
        self.name = name

    @classmethod
    @checked
    def from_tensor(cls, tensor: Tensor, name: str | None = None) -> "InputSpec":
        """Return the description of a tensor."""
        return cls(tensor.shape, tensor.dtype, name)

    def __repr__(self) -> str:
        return f"InputSpec(shape={self.shape}, dtype={self.dtype}, name={self.name!r})"
