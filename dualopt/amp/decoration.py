"""Turning models and their optimizers to half precision with float32 masters."""

from typing import Any

from dualopt.amp.casts import half_dtype
from dualopt.eager.arguments import checked
from dualopt.eager.ops.transfer import convert
from dualopt.kernels.dtypes import FLOAT32, DTypeLike
from dualopt.nn import Layer
from dualopt.optimizer.base import Optimizer, custody_of
from dualopt.options import refuse


def _all_of(given: Any, kinds: tuple[type, ...], what: str) -> list[Any]:
    items = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, kinds):
            raise TypeError(f"{what} must be a {kinds[0].__name__} or a list of them, got {item!r}")
    return items


@checked
def decorate(
    models: Any,
    optimizers: Any = None,
    level: str = "O1",
    dtype: DTypeLike = "float16",
    master_weight: bool | None = None,
    save_dtype: DTypeLike | None = None,
    master_grad: bool = False,
    excluded_layers: Any = None,
) -> Any:
    """At level "O2", convert the models' float32 parameters in place, and turn masters on.

    "O1" keeps float32 parameters, so it changes nothing. Call it before recording a program.

    Args:
        master_weight: False leaves the optimizers without masters.
        excluded_layers: Layers, or classes of layers, whose parameters stay float32, as those
            of normalization layers always do.

    Returns:
        `models`, or `(models, optimizers)` if optimizers were given.

    >>> model = dualopt.amp.decorate(nn.Linear(2, 2), level="O2")
    >>> model.weight.dtype.name
    'float16'
    """
    if level not in ("O1", "O2"):
        raise ValueError(f"level must be 'O1' or 'O2', got {level!r}")
    refuse("save_dtype", save_dtype is not None, "cast the state dict, or save the masters")
    refuse("master_grad", master_grad, "a step widens gradients itself, as does accumulate_steps")
    half = half_dtype(dtype)
    layers = [
        layer for model in _all_of(models, (Layer,), "models") for layer in model.sublayers(True)
    ]
    opts = _all_of(optimizers, (Optimizer,), "optimizers")
    excluded = _all_of(excluded_layers, (Layer, type), "excluded_layers")
    if level == "O2":
        classes = tuple(item for item in excluded if isinstance(item, type))
        spared = [x for x in layers if x._keeps_float32 or isinstance(x, classes) or x in excluded]
        kept = {p for layer in spared for p in layer.parameters()}
        for p in (p for layer in layers for p in layer.parameters(include_sublayers=False)):
            if p not in kept and p.dtype == FLOAT32:
                convert(p, None, half)
        for opt in opts:
            custody_of(opt).engine.groups.set_default("multi_precision", master_weight is not False)
    return models if optimizers is None else (models, optimizers)
