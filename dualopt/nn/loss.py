"""The losses as layers. Each keeps its options, and is called with the input and the label."""

from dualopt.eager.arguments import checked
from dualopt.eager.tensor import Tensor
from dualopt.nn.class_losses import check_options, check_reduction, cross_entropy, nll_loss
from dualopt.nn.elementwise_losses import (
    KL_REDUCTIONS,
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    kl_div,
    l1_loss,
    mse_loss,
    smooth_l1_loss,
)
from dualopt.nn.layer import Layer
from dualopt.options import one_of, real


class CrossEntropyLoss(Layer):
    """`functional.cross_entropy` as a layer, which is called with the input and the label.

    >>> criterion = nn.CrossEntropyLoss(reduction="none")
    >>> criterion(dualopt.zeros([2, 5]), dualopt.to_tensor([0, 4])).shape
    [2]
    """

    @checked
    def __init__(
        self,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        soft_label: bool = False,
        axis: int = -1,
        use_softmax: bool = True,
        label_smoothing: float = 0.0,
        name: str | None = None,
    ) -> None:
        super().__init__()
        check_options(ignore_index, reduction, soft_label, label_smoothing)
        self.weight, self.ignore_index, self.reduction = weight, ignore_index, reduction
        self.soft_label, self.axis, self.use_softmax = soft_label, axis, use_softmax
        self.label_smoothing = label_smoothing

    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        return cross_entropy(
            input,
            label,
            self.weight,
            self.ignore_index,
            self.reduction,
            self.soft_label,
            self.axis,
            self.use_softmax,
            self.label_smoothing,
        )


class NLLLoss(Layer):
    """`functional.nll_loss` as a layer, which is called with the input and the label.

    >>> nn.NLLLoss(reduction="sum")(-dualopt.ones([2, 5]), dualopt.to_tensor([0, 4])).item()
    2.0
    """

    @checked
    def __init__(
        self,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        name: str | None = None,
    ) -> None:
        super().__init__()
        check_reduction(reduction)
        self.weight, self.ignore_index, self.reduction = weight, ignore_index, reduction

    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        return nll_loss(input, label, self.weight, self.ignore_index, self.reduction)


class MSELoss(Layer):
    """`functional.mse_loss` as a layer, which is called with the input and the label.

    >>> nn.MSELoss("sum")(dualopt.ones([3]), dualopt.zeros([3])).item()
    3.0
    """

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        check_reduction(reduction)
        self.reduction = reduction

    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        return mse_loss(input, label, self.reduction)


class L1Loss(Layer):
    """`functional.l1_loss` as a layer, which is called with the input and the label."""

    @checked
    def __init__(self, reduction: str = "mean", name: str | None = None) -> None:
        super().__init__()
        check_reduction(reduction)
        self.reduction = reduction

    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        return l1_loss(input, label, self.reduction)


class SmoothL1Loss(Layer):
    """`functional.smooth_l1_loss` as a layer, which is called with the input and the label."""

    @checked
    def __init__(
        self,
        reduction: str = "mean",
        delta: float = 1.0,
        is_huber: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__()
        check_reduction(reduction)
        self.reduction, self.is_huber = reduction, is_huber
        self.delta = real("delta", delta, above=0)

    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        return smooth_l1_loss(input, label, self.reduction, self.delta, self.is_huber)


class BCELoss(Layer):
    """`functional.binary_cross_entropy` as a layer, called with the probabilities and the label."""

    @checked
    def __init__(
        self, weight: Tensor | None = None, reduction: str = "mean", name: str | None = None
    ) -> None:
        super().__init__()
        check_reduction(reduction)
        self.weight, self.reduction = weight, reduction

    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        return binary_cross_entropy(input, label, self.weight, self.reduction)


class BCEWithLogitsLoss(Layer):
    """`functional.binary_cross_entropy_with_logits` as a layer, called with logits and the label.

    >>> f"{nn.BCEWithLogitsLoss()(dualopt.zeros([3]), dualopt.ones([3])):.4f}"
    '0.6931'
    """

    @checked
    def __init__(
        self,
        weight: Tensor | None = None,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__()
        check_reduction(reduction)
        self.weight, self.reduction, self.pos_weight = weight, reduction, pos_weight

    def forward(self, logit: Tensor, label: Tensor) -> Tensor:
        options = (self.weight, self.reduction, self.pos_weight)
        return binary_cross_entropy_with_logits(logit, label, *options)


class KLDivLoss(Layer):
    """`functional.kl_div` as a layer, which is called with log-probabilities and the label."""

    @checked
    def __init__(self, reduction: str = "mean", log_target: bool = False) -> None:
        super().__init__()
        self.reduction = one_of("reduction", reduction, *KL_REDUCTIONS)
        self.log_target = log_target

    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        return kl_div(input, label, self.reduction, self.log_target)
