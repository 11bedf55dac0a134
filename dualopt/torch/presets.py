"""bitsandbytes' classes as torch optimizers, with the bits fixed by the name."""

from typing import Any, ClassVar

from dualopt.optimizer.algorithms.presets import paging, preset_options
from dualopt.torch.standard import Adagrad, Adam, Betas, Lion


def _storage(bits: int, optim_bits: int | None, *others: Any) -> dict[str, Any]:
    """bitsandbytes' 8-bit classes default to `optim_bits=32`, and keep 8 bits all the same."""
    return preset_options(bits, None if optim_bits == 32 else optim_bits, *others)


class Adagrad32bit(Adagrad):
    """`Adagrad` under bitsandbytes' signature."""

    _bits: ClassVar[int] = 32

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        optim_bits: int | None = None,
        args: None = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        **options: Any,
    ) -> None:
        options |= _storage(
            self._bits, optim_bits, args, min_8bit_size, percentile_clipping, block_wise
        )
        super().__init__(
            params, lr, lr_decay, weight_decay, initial_accumulator_value, eps, **options
        )


class Adagrad8bit(Adagrad32bit):
    """`Adagrad` with 8-bit state, under bitsandbytes' signature."""

    _bits = 8


class Adam8bit(Adam):
    """`Adam` with 8-bit state, under bitsandbytes' signature."""

    _bits: ClassVar[int] = 8
    _decoupled: ClassVar[bool] = False
    _is_paged: ClassVar[bool] = False

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        amsgrad: bool = False,
        optim_bits: int | None = None,
        args: None = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        is_paged: bool = False,
        **options: Any,
    ) -> None:
        options |= paging(is_paged or self._is_paged, options) | _storage(
            self._bits, optim_bits, args, min_8bit_size, percentile_clipping, block_wise
        )
        decay = (0.01 if self._decoupled else 0.0) if weight_decay is None else weight_decay
        super().__init__(
            params,
            lr,
            betas,
            eps,
            decay,
            amsgrad,
            decoupled_weight_decay=self._decoupled,
            **options,
        )


class AdamW8bit(Adam8bit):
    """`AdamW` with 8-bit state, under bitsandbytes' signature. The default decay is 0.01."""

    _decoupled = True
    _fixed = ("decoupled_weight_decay",)


class AdamW4bit(AdamW8bit):
    """`AdamW` with 4-bit state, under the signature of `AdamW8bit`."""

    _bits = 4


class PagedAdamW8bit(AdamW8bit):
    """`AdamW8bit` with `offload=True`: a GPU's state lies in host memory."""

    _is_paged = True


class Adam32bit(Adam8bit):
    """`Adam` under bitsandbytes' signature."""

    _bits = 32


class AdamW32bit(AdamW8bit):
    """`AdamW` under bitsandbytes' signature. The default decay is 0.01."""

    _bits = 32


class Lion8bit(Lion):
    """`Lion` with 8-bit state, under bitsandbytes' signature."""

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 0,
        args: None = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **options: Any,
    ) -> None:
        percentile = options.pop("percentile_clipping", 100)
        storage = (args, min_8bit_size, percentile, options.pop("block_wise", True))
        options |= paging(is_paged, options) | _storage(
            8, options.pop("optim_bits", None), *storage
        )
        super().__init__(params, lr, betas, weight_decay, **options)
