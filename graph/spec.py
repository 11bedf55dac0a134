"""The description of a tensor that does not exist yet."""

from collections.abc import Sequence
from typing import Any

import numpy as np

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

    @classmethod
    @checked
    def from_numpy(cls, ndarray: np.ndarray[Any, Any], name: str | None = None) -> "InputSpec":
        """Return the description of an array."""
        if not isinstance(ndarray, np.ndarray):
            raise TypeError(f"ndarray must be a NumPy array, got {type(ndarray).__name__}")
        return cls(ndarray.shape, ndarray.dtype, name)

    def batch(self, batch_size: int | Sequence[int] | None) -> "InputSpec":
        """Put an axis of this size in front of the shape, in place, and return the description."""
        sizes = as_shape(-1 if batch_size is None else batch_size, lowest=-1)
        if len(sizes) != 1:
            raise ValueError(f"batch_size must be one size, got {batch_size!r}")
        self.shape = (*sizes, *self.shape)
        return self

    def unbatch(self) -> "InputSpec":
        """Take the first axis off the shape, in place, and return the description."""
        if not self.shape:
            raise ValueError(f"{self!r} has no axis to take off")
        self.shape = self.shape[1:]
        return self

    def __repr__(self) -> str:
        return f"InputSpec(shape={self.shape}, dtype={self.dtype}, name={self.name!r})"
