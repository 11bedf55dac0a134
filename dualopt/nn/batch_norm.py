"""Batch normalization, with running statistics."""

from typing import ClassVar

from dualopt.eager.arguments import checked
from dualopt.eager.autocast import without_casts
from dualopt.eager.dispatch import EAGER, apply_all, in_mode, mode
from dualopt.eager.ops.arithmetic import where
from dualopt.eager.ops.batch_norm import BATCH_MOMENTS, BATCH_NORM
from dualopt.eager.ops.creation import cast, clone, full
from dualopt.eager.ops.layout import reshape_to
from dualopt.eager.ops.operands import as_float, as_tensor
from dualopt.eager.ops.training import keep_statistic, when_training
from dualopt.eager.parameter import Parameter
from dualopt.eager.shapes import differ, is_known
from dualopt.eager.tensor import Scalar, Tensor
from dualopt.eager.tracking import is_grad_enabled, no_grad
from dualopt.kernels.dtypes import DTypeLike, compute_dtype
from dualopt.nn.activations import activation_named
from dualopt.nn.initializer import Constant
from dualopt.nn.layer import Layer
from dualopt.nn.parameters import AttrLike
from dualopt.nn.windows import FORMATS
from dualopt.options import fraction, one_of, positive, refuse

_FORMATS = ("NC", *FORMATS)


@checked
def batch_norm(
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    use_global_stats: bool | None = None,
    name: str | None = None,
) -> Tensor:
    """Return `(x - mean) / sqrt(variance + epsilon) * weight + bias` for each channel.

    While training it uses the batch's mean and biased variance, and moves each running statistic
    to `momentum * running + (1 - momentum) * batch`. Otherwise it uses the running ones.

    Args:
        data_format: Says whether the channels are axis 1 or the last axis.
        use_global_stats: If not None, whether to use the running statistics, training or not.
    """
    given, momentum = as_float(x), fraction("momentum", momentum)
    axis = 1 if one_of("data_format", data_format, *_FORMATS)[1] == "C" else given.ndim - 1
    if given.ndim < 2:
        raise ValueError(
            f"batch_norm needs axes for the batch and the channels, got {given._shape}"
        )
    channels = running_mean.size
    for tensor in (running_mean, running_var, weight, bias):
        if differ(given._shape[axis], channels) or not (
            tensor is None or tensor._shape == (channels,)
        ):
            raise ValueError(
                f"batch_norm: shape {given._shape} in {data_format} has {given._shape[axis]} "
                f"channels, but a statistic, weight or bias has shape {getattr(tensor, 'shape', 0)}"
            )
    if not is_known(given._shape[axis]):  # the reshape fails in a run with other channels
        given = reshape_to(given, (*given._shape[:axis], channels, *given._shape[axis + 1 :]))
    wide, epsilon = compute_dtype(given._dtype), fraction("epsilon", epsilon)
    learns = training if use_global_stats is None else not use_global_stats

    def learned(statistic: Tensor, running: Tensor) -> Tensor:
        with no_grad():
            moved = running * momentum + statistic * (1 - momentum)
            if not is_known(*given._shape):
                keep_statistic(where(as_tensor(given.size, given) > 0, moved, running), running)
            elif given.size:
                keep_statistic(moved, running)
        return (
            when_training(statistic, cast(running, wide)) if use_global_stats is None else statistic
        )

    def kept(running: Tensor) -> Tensor:
        # A training pass may move the statistic before this pass's gradient reads it.
        return (
            clone(running) if running._dtype == wide and is_grad_enabled() else cast(running, wide)
        )

    def operand(vector: Tensor | None, absent: float) -> Tensor:
        return Scalar(wide.type(absent)) if vector is None else cast(vector, wide)

    with without_casts():
        buffers = running_mean, running_var
        if learns:
            mean, variance = map(learned, apply_all(BATCH_MOMENTS, given, axis=axis), buffers)
        else:
            mean, variance = map(kept, buffers)
        vectors = mean, variance, operand(weight, 1), operand(bias, -0.0)
        return apply_all(BATCH_NORM, given, *vectors, axis=axis, epsilon=epsilon, batch=learns)[0]


class _BatchNorm(Layer):
    """Its running statistics are the buffers `_mean` and `_variance`, in its state dict."""

    _keeps_float32 = True
    _formats: ClassVar[tuple[str, ...]] = _FORMATS
    _mean: Tensor
    _variance: Tensor

    @checked
    def __init__(
        self,
        num_features: int,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        weight_attr: AttrLike = None,
        bias_attr: AttrLike = None,
        data_format: str | None = None,
        use_global_stats: bool | None = None,
        name: str | None = None,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(dtype=dtype)
        self.momentum, self.epsilon = fraction("momentum", momentum), fraction("epsilon", epsilon)
        self.data_format = one_of("data_format", data_format or self._formats[0], *self._formats)
        self.use_global_stats = use_global_stats
        shape = [positive("num_features", num_features)]
        self.weight: Parameter | None = self.create_parameter(
            shape, weight_attr, default_initializer=Constant(1.0)
        )
        self.bias: Parameter | None = self.create_parameter(shape, bias_attr, is_bias=True)
        self._add_statistic("_mean", shape, 0.0)
        self._add_statistic("_variance", shape, 1.0)

    def _add_statistic(self, name: str, shape: list[int], first: float) -> None:
        with in_mode(EAGER):
            buffer = full(shape, first, compute_dtype(self._dtype))
        self.register_buffer(name, buffer)
        mode.get().note_parameter(buffer, lambda statistic: statistic.fill_(first))

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in (ranks := sorted(set(map(len, self._formats)))):
            raise ValueError(f"{type(self).__name__} takes {ranks} axes, got shape {input._shape}")
        tensors = (self._mean, self._variance, self.weight, self.bias)
        options = (self.momentum, self.epsilon, self.data_format, self.use_global_stats)
        return batch_norm(input, *tensors, self.training, *options)

    def extra_repr(self) -> str:
        return f"num_features={self._mean.size}, momentum={self.momentum}, epsilon={self.epsilon}"


class BatchNorm1D(_BatchNorm):
    """`functional.batch_norm` for inputs in "NCL", the default, "NLC" or "NC".

    >>> layer = nn.BatchNorm1D(1, momentum=0.5, epsilon=0)
    >>> layer(dualopt.to_tensor([[0.0], [4.0]])).tolist(), layer.state_dict()["_mean"].item()
    ([[-1.0], [1.0]], 1.0)
    """

    _formats = ("NCL", "NLC", "NC")


class BatchNorm2D(_BatchNorm):
    """`functional.batch_norm` for images in "NCHW", the default, or "NHWC"."""

    _formats = ("NCHW", "NHWC")


class BatchNorm(_BatchNorm):
    """`functional.batch_norm` for 2 to 5 axes, with Paddle's older arguments.

    Args:
        act: The name of an activation to apply to the result.
        is_test: Whether it starts in evaluation mode.
        trainable_statistics: Whether evaluation uses the batch's statistics too.
    """

    @checked
    def __init__(
        self,
        num_channels: int,
        act: str | None = None,
        is_test: bool = False,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        param_attr: AttrLike = None,
        bias_attr: AttrLike = None,
        dtype: DTypeLike = "float32",
        data_layout: str = "NCHW",
        in_place: bool = False,
        moving_mean_name: str | None = None,
        moving_variance_name: str | None = None,
        do_model_average_for_mean_and_var: bool = True,
        use_global_stats: bool = False,
        trainable_statistics: bool = False,
    ) -> None:
        refuse("in_place", in_place, "gradients do not flow through a write in place")
        for given in (moving_mean_name, moving_variance_name):
            refuse("a statistic's name", given, "the state dict has '_mean' and '_variance'")
        running = True if use_global_stats else False if trainable_statistics else None
        options = (param_attr, bias_attr, data_layout, running)
        super().__init__(num_channels, momentum, epsilon, *options, dtype=dtype)
        self._activation = None if act is None else activation_named(act)
        self.training = not is_test

    def forward(self, input: Tensor) -> Tensor:
        normalized = super().forward(input)
        return normalized if self._activation is None else self._activation(normalized)
