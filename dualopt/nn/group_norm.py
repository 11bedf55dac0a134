"""Normalization of each sample by the statistics of groups of its channels."""

from dualopt.eager import shapes
from dualopt.eager.arguments import checked
from dualopt.eager.autocast import without_casts
from dualopt.eager.ops.creation import cast
from dualopt.eager.ops.layout import move_axis, reshape_to
from dualopt.eager.ops.normalizing import normalize
from dualopt.eager.ops.operands import as_float
from dualopt.eager.parameter import Parameter
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import DTypeLike, compute_dtype
from dualopt.kernels.places import PlaceLike
from dualopt.nn.initializer import Constant
from dualopt.nn.layer import Layer
from dualopt.nn.parameters import AttrLike
from dualopt.nn.windows import FORMATS
from dualopt.options import fraction, one_of, positive


def _check_groups(groups: int, channels: shapes.Dim) -> None:
    positive("num_groups", groups)
    if shapes.is_known(channels) and channels % groups:
        raise ValueError(f"num_groups, {groups}, must divide the number of channels, {channels}")


def _channels_first(x: Tensor, data_format: str) -> Tensor:
    if x.ndim < 2:
        raise ValueError(f"group_norm needs axes for the batch and channels, got shape {x._shape}")
    return move_axis(x, -1, 1) if one_of("data_format", data_format, *FORMATS)[1] != "C" else x


@checked
def group_norm(
    x: Tensor,
    num_groups: int,
    epsilon: float = 1e-5,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Tensor:
    """Return `(x - mean) / sqrt(variance + epsilon) * weight + bias`, by sample and group.

    Half precision is computed in float32, and the result has the dtype of `x`.

    Args:
        num_groups: The number of equal groups of adjacent channels.
        weight, bias: One value for each channel.
        data_format: Says whether the channels come second, as in "NCHW", or last, as in "NHWC".
            `x` may have any number of spatial axes.

    >>> nn.functional.group_norm(dualopt.to_tensor([[1.0, 3.0, 9.0, 5.0]]), 2, 0).tolist()
    [[-1.0, 1.0, 1.0, -1.0]]
    """
    x = _channels_first(as_float(x), data_format)
    (batch, channels, *spatial), wide = x._shape, compute_dtype(x._dtype)
    _check_groups(num_groups, channels)

    def per_channel(what: str, given: Tensor) -> Tensor:
        if given.ndim != 1 or shapes.differ(given._shape[0], channels):
            raise ValueError(
                f"group_norm: {what} must have one value for each of the {channels} channels, got "
                f"shape {given._shape}"
            )
        return reshape_to(cast(given, wide), (channels, *[1] * len(spatial)))

    grouped = (batch, int(num_groups), shapes.count([channels // int(num_groups), *spatial]))
    with without_casts():
        lines = reshape_to(cast(x, wide), grouped)
        out = normalize(lines, None, None, axes=1, epsilon=fraction("epsilon", epsilon))
        out = reshape_to(out, x._shape)
        out = out if weight is None else out * per_channel("weight", weight)
        out = cast(out if bias is None else out + per_channel("bias", bias), x._dtype)
    return out if data_format[1] == "C" else move_axis(out, 1, -1)


class GroupNorm(Layer):
    """`functional.group_norm`, with a weight of ones and a bias of zeros unless `affine` is False.

    >>> nn.GroupNorm(2, 6)(dualopt.ones([5, 6, 8, 8])).shape
    [5, 6, 8, 8]
    """

    _keeps_float32 = True

    @checked
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        epsilon: float = 1e-5,
        *,
        affine: bool = True,
        device: PlaceLike | None = None,
        dtype: DTypeLike | None = None,
        weight_attr: AttrLike = None,
        bias_attr: AttrLike = None,
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        super().__init__(dtype=dtype)
        self._num_groups, self._num_channels = num_groups, positive("num_channels", num_channels)
        _check_groups(num_groups, self._num_channels)
        self._epsilon = fraction("epsilon", epsilon)
        self._data_format = one_of("data_format", data_format, *FORMATS)
        self.weight: Parameter | None = self.create_parameter(
            [num_channels], affine and weight_attr, None, False, Constant(1.0), device
        )
        self.bias: Parameter | None = self.create_parameter(
            [num_channels], affine and bias_attr, is_bias=True, device=device
        )

    def forward(self, input: Tensor) -> Tensor:
        input = as_float(input)
        axis, wanted = 1 if self._data_format[1] == "C" else -1, self._num_channels
        if input.ndim > 1 and shapes.differ(input._shape[axis], wanted):
            raise ValueError(
                f"GroupNorm needs {wanted} channels on axis {axis}, got shape {input._shape}"
            )
        options = (self._num_groups, self._epsilon, self.weight, self.bias, self._data_format)
        return group_norm(input, *options)

    def extra_repr(self) -> str:
        sizes = f"num_groups={self._num_groups}, num_channels={self._num_channels}"
        return f"{sizes}, epsilon={self._epsilon}"
