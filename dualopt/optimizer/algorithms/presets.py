"""bitsandbytes' classes: our rules under its signatures, with the bits fixed by the name."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from dualopt.eager.arguments import checked
from dualopt.optimizer.algorithms.adagrad import Adagrad
from dualopt.optimizer.algorithms.adam import Adam, AdamW
from dualopt.optimizer.base import Decay, Optimizer, Parameters
from dualopt.optimizer.lr.source import Rate
from dualopt.options import refuse


def preset_options(
    bits: int,
    optim_bits: int | None,
    args: Any,
    min_8bit_size: int,
    percentile_clipping: int,
    block_wise: bool,
) -> dict[str, Any]:
    """Return the storage options that end each of bitsandbytes' signatures."""
    if optim_bits not in (None, bits):
        raise ValueError(
            f"this class has {bits}-bit state, got optim_bits={optim_bits!r}. For another width, "
            "use a class whose name has no width, such as AdamW."
        )
    refuse("args", args is not None, "pass each option by its name")
    return {
        "optim_bits": bits,
        "min_8bit_size": min_8bit_size,
        "percentile_clipping": percentile_clipping,
        "block_wise": block_wise,
    }


def paging(is_paged: bool, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the option that bitsandbytes' paged state stands for."""
    if is_paged and not options.get("offload", True):
        raise ValueError(
            f"is_paged=True turns offload on, so it conflicts with offload={options['offload']!r}"
        )
    return {"offload": options.get("offload", True)} if is_paged else {}


class _ParametersFirst(Optimizer):
    @classmethod
    def _without_parameters(cls, **options: Any) -> Self:
        return cls(None, 1.0, **options)  # type: ignore[arg-type]


@checked
class Adagrad32bit(_ParametersFirst, Adagrad):
    """`Adagrad` under bitsandbytes' signature."""

    _bits: ClassVar[int] = 32

    def __init__(
        self,
        params: Parameters,
        lr: Rate = 1e-2,
        lr_decay: float = 0,
        weight_decay: Decay = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        optim_bits: int | None = None,
        args: None = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        **options: Any,
    ) -> None:
        options |= preset_options(
            self._bits, optim_bits, args, min_8bit_size, percentile_clipping, block_wise
        )
        options |= {"lr_decay": lr_decay, "initial_accumulator_value": initial_accumulator_value}
        super().__init__(lr, eps, params, weight_decay, **options)


class Adagrad8bit(Adagrad32bit):
    """`Adagrad` with 8-bit state, under bitsandbytes' signature.

    >>> opt = optimizer.Adagrad8bit(nn.Linear(128, 128, bias_attr=False).parameters())
    >>> opt.explain().endswith("(1.03 bytes per value)")
    True
    """

    _bits = 8


@checked
class Adam8bit(_ParametersFirst, Adam):
    """`Adam` with 8-bit state, under bitsandbytes' signature."""

    _bits: ClassVar[int] = 8
    _default_decay: ClassVar[float] = 0.0
    _is_paged: ClassVar[bool] = False

    def __init__(
        self,
        params: Parameters,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: Decay = None,
        amsgrad: bool = False,
        optim_bits: int | None = None,
        args: None = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        is_paged: bool = False,
        **options: Any,
    ) -> None:
        options |= paging(is_paged or self._is_paged, options) | preset_options(
            self._bits, optim_bits, args, min_8bit_size, percentile_clipping, block_wise
        )
        beta1, beta2 = betas
        decay = self._default_decay if weight_decay is None else weight_decay
        super().__init__(lr, beta1, beta2, eps, params, decay, amsgrad=amsgrad, **options)


class AdamW8bit(Adam8bit, AdamW):
    """`AdamW` with 8-bit state, under bitsandbytes' signature. The default decay is 0.01."""

    _default_decay = 0.01


class PagedAdamW8bit(AdamW8bit):
    """`AdamW8bit` with `offload=True`: a GPU's state lies in host memory."""

    _is_paged = True


class AdamW4bit(AdamW8bit):
    """`AdamW` with 4-bit state, under the signature of `AdamW8bit`.

    >>> opt = optimizer.AdamW4bit(nn.Linear(128, 128, bias_attr=False).parameters())
    >>> opt.explain().endswith("(1.05 bytes per value)")
    True
    """

    _bits = 4
