"""Muon: momentum whose matrices are orthogonalized, with NorMuon as an option."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Self

from dualopt.eager.arguments import checked
from dualopt.eager.tensor import Tensor
from dualopt.optimizer import rules
from dualopt.optimizer.algorithms.adam import AdamW
from dualopt.optimizer.algorithms.newton_schulz import Table
from dualopt.optimizer.algorithms.orthogonal import Iteration, Matrices, normuon, orthogonalized
from dualopt.optimizer.base import Clip, Optimizer, Parameters
from dualopt.optimizer.declarations import Accumulator
from dualopt.optimizer.lr.source import Rate
from dualopt.optimizer.roles import Named, sort_parameters
from dualopt.optimizer.rules import Fields, Updated, Value, matrix, maximum, norm, require
from dualopt.options import Choice, Number, each, one_of, rate, real

_QUINTIC = (3.4445, -4.775, 2.0315)


def _coefficients(name: str, value: Any) -> tuple[Any, ...]:
    """Return `(a, b, c)`, or a tuple of those."""

    def triple(name: str, row: Any) -> tuple[float, ...]:
        if len(numbers := each(name, row, real)) != 3:
            raise ValueError(f"{name} must be three numbers (a, b, c), got {row!r}")
        return tuple(numbers)

    rows = list(value) if isinstance(value, Iterable) else value
    if isinstance(rows, list) and rows and isinstance(rows[0], Iterable):
        return tuple(triple(f"{name}[{at}]", row) for at, row in enumerate(rows))
    return triple(name, rows)


def table_of(coefficients: tuple[Any, ...], steps: int) -> Table:
    """Return one row of coefficients for each iteration."""
    if not isinstance(coefficients[0], tuple):
        return (coefficients,) * steps
    if len(coefficients) != steps:
        raise ValueError(
            f"ns_coefficients has {len(coefficients)} rows, and ns_steps is {steps}: "
            "give one row for each step"
        )
    return coefficients


def _adjustment(name: str, value: Any) -> str | None:
    return None if value is None else one_of(name, value, "original", "match_rms_adamw")


def _precision(name: str, value: Any) -> str | None:
    return None if value is None else one_of(name, value, "float16", "bfloat16", "float32")


def _neurons(rows: int, columns: int) -> tuple[int, int]:
    return rules.fan_out(), 1


def _stacked_neurons(rows: int, columns: int) -> tuple[int, int]:
    return math.prod(rules.shape()[:-2]) * rules.shape()[rules.output_axis()], 1


def _matrices(stacked: bool, heads: int) -> Matrices:
    """Return how the parameter that is being traced divides into matrices."""
    require(rules.ndim() >= 2, "a matrix")
    if stacked or rules.ndim() == 2:
        *stack, _, _ = shape = rules.shape()
        axis = rules.output_axis()
        outputs, inputs = shape[axis], shape[-3 - axis]
    else:
        stack, axis, outputs, inputs = [], -2, rules.fan_out(), rules.fan_in()
    require(outputs % heads == 0, f"outputs that num_heads={heads} divides")
    return Matrices(math.prod(stack), heads, outputs // heads, inputs, axis)


def check_adamw(adamw: Mapping[str, Any] | None, rate_key: str) -> None:
    """Raise if `for_model`'s `adamw` has a key that the mix sets itself."""
    if taken := {"params", "rule", rate_key} & set(adamw or ()):
        raise ValueError(
            f"adamw cannot set {min(taken)!r}. To set AdamW's learning rate, pass adamw_ratio."
        )


def role_ratios(
    adjust_lr_fn: str | None, adamw: float | None, embedding: float | None, head: float | None
) -> dict[str, float]:
    """Return the rate of each role that gets AdamW over Muon's, from `for_model`'s arguments."""
    usual = 1.0 if adjust_lr_fn == "match_rms_adamw" else 0.05
    usual = usual if adamw is None else rate("adamw_ratio", adamw)
    given = {"embedding": embedding, "head": head, "other": None}
    return {role: usual if x is None else rate(f"{role}_ratio", x) for role, x in given.items()}


@checked
class Muon(Optimizer):
    """Orthogonalized momentum for matrices: `p = p * (1 - lr * weight_decay) - lr * s * NS(x)`.

    Here `m = momentum * m + (1 - momentum) * g`, and `x = momentum * m + (1 - momentum) * g`.
    `NS` divides `x` by `max(norm(x), epsilon)`, and takes its singular values towards 1 by
    Newton-Schulz iterations. A convolution's weight is flattened after its first axis. Vectors
    need another rule: `for_model` gives them AdamW.

    Args:
        nesterov: If False, `x = m`.
        ns_coefficients: `(a, b, c)` of `x = (a + b * R + c * R @ R) @ x`, where `R = x @ x.T`; or
            one such row for each of the `ns_steps` iterations.
        adjust_lr_fn: None or "original" for `s = sqrt(max(1, fan_out / fan_in))`, or
            "match_rms_adamw" for `s = 0.2 * sqrt(max(fan_out, fan_in))`, which suits AdamW's rates.
        gram: Whether an oblong matrix is iterated through `R`. That is faster, and differs only
            by rounding.
        ns_dtype: "float16", "bfloat16" or "float32", for the iterations. By default float16 on a
            GPU, float32 on the CPU, and float64 for a float64 parameter.
        normuon: Whether to divide each output neuron's update by its running root mean square,
            whose momentum is `beta2`, and scale the result back to the norm of `NS(x)`.
        stacked: Whether a parameter of 3 or more axes is a stack of `Linear` weights, such as
            experts, and not a convolution's weight.
        num_heads: Into how many matrices a weight is cut along its outputs.

    >>> w = dualopt.Parameter([[1.0, 0.0], [0.0, 0.5]])
    >>> _ = optimizer.Muon(0.1, parameters=[w], weight_decay=0.0).minimize((w * w).sum())
    >>> [round(w[k, k].item(), 2) for k in range(2)]
    [0.93, 0.39]
    """

    hyperparameters = {
        "momentum": Number(0.95, at_least=0, below=1),
        "weight_decay": Number(0.1, at_least=0),
        "epsilon": Number(1e-7, above=0),
        "beta2": Number(0.95, at_least=0, below=1),
        "nesterov": Choice(True),
        "ns_coefficients": Choice(_QUINTIC, check=_coefficients),
        "ns_steps": Choice(5, at_least=1, at_most=99),
        "adjust_lr_fn": Choice(None, check=_adjustment),
        "gram": Choice(False),
        "ns_dtype": Choice(None, check=_precision),
        "normuon": Choice(False),
        "stacked": Choice(False),
        "num_heads": Choice(1, at_least=1),
    }
    accumulators = {
        "moment": Accumulator(min_bits=8),
        "neuron_moment": Accumulator(shape=_neurons),
        "stacked_neuron_moment": Accumulator(shape=_stacked_neurons),
    }

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        momentum: float | Tensor = 0.95,
        parameters: Parameters = None,
        weight_decay: float | Tensor = 0.1,
        grad_clip: Clip = None,
        name: str | None = None,
        *,
        nesterov: bool = True,
        ns_coefficients: Iterable[Any] = _QUINTIC,
        epsilon: float | Tensor = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        gram: bool = False,
        ns_dtype: str | None = None,
        normuon: bool = False,
        beta2: float | Tensor = 0.95,
        stacked: bool = False,
        num_heads: int = 1,
        **options: Any,
    ) -> None:
        ns_coefficients = _coefficients("ns_coefficients", ns_coefficients)
        options |= {"momentum": momentum, "nesterov": nesterov, "epsilon": epsilon}
        options |= {"ns_coefficients": ns_coefficients, "ns_steps": ns_steps, "gram": gram}
        options |= {"ns_dtype": ns_dtype, "adjust_lr_fn": adjust_lr_fn, "normuon": normuon}
        options |= {"beta2": beta2, "stacked": stacked, "num_heads": num_heads}
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, name, **options)
        table_of(ns_coefficients, ns_steps)

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        cut = _matrices(hyper.stacked, hyper.num_heads)
        if 0 in rules.shape():
            return p, {}
        new = {"moment": hyper.momentum * state.moment + (1 - hyper.momentum) * g}
        x = new["moment"]
        if hyper.nesterov:
            x = hyper.momentum * x + (1 - hyper.momentum) * g
        size = maximum(norm(x), hyper.epsilon)
        table = table_of(hyper.ns_coefficients, hyper.ns_steps)
        how = Iteration(table, hyper.gram, hyper.ns_dtype, rules.on_gpu())
        arguments = x * (1 / size), hyper.epsilon / size, cut, how
        if hyper.normuon:
            is_stack = hyper.stacked and rules.ndim() > 2
            name = "stacked_neuron_moment" if is_stack else "neuron_moment"
            u, new[name] = matrix(normuon, state[name], hyper.beta2, *arguments)
        else:
            u = matrix(orthogonalized, *arguments)
        if hyper.adjust_lr_fn == "match_rms_adamw":
            scale = 0.2 * math.sqrt(max(cut.outputs, cut.inputs))
        else:
            scale = math.sqrt(max(1, cut.outputs / cut.inputs))
        return p * (1 - hyper.lr * hyper.weight_decay) - hyper.lr * scale * u, new

    @classmethod
    def for_model(
        cls,
        model: Any,
        learning_rate: Rate,
        *,
        adamw_ratio: float | None = None,
        embedding_ratio: float | None = None,
        head_ratio: float | None = None,
        adamw: Mapping[str, Any] | None = None,
        head: Named | None = None,
        exclude: Named = (),
        stacked: Named = (),
        num_heads: Mapping[Any, int] | None = None,
        **options: Any,
    ) -> Self:
        """Return the usual mix: Muon on a model's hidden matrices, and AdamW on the rest.

        The groups are, in order and unless empty: Muon's, the embeddings, the head's matrix, and
        the others, which do not decay. To name parameters, give a layer, a parameter, a path such
        as "blocks.*.query", or a list of those.

        Args:
            learning_rate: Muon's rate.
            adamw_ratio: AdamW's rate over Muon's. By default 0.05, or 1 with "match_rms_adamw".
            embedding_ratio, head_ratio: The same for those groups. By default `adamw_ratio`. A
                head that is tied to an embedding counts as that embedding.
            adamw: More options of AdamW's groups, such as `{"beta2": 0.95}`.
            head: The output layer, or `()` for none. By default it is the model's last matrix,
                unless another has that shape, as in a repeated block.
            exclude: Further matrices that get AdamW.
            stacked: Parameters that are stacks of matrices. Of those with 3 or more axes, only
                these and convolutions' weights get Muon.
            num_heads: For weights that are cut along their outputs, `{name: heads}`.
            options: Any other arguments of `Muon`.

        >>> model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 8), nn.Linear(8, 9))
        >>> opt = optimizer.Muon.for_model(model, 0.02, head="2")
        >>> [[p.shape for p in group["params"]] for group in opt.param_groups]
        [[[4, 8]], [[9, 4]], [[8, 9]], [[8], [9]]]
        """
        check_adamw(adamw, "learning_rate")
        adjustment = options.get("adjust_lr_fn")
        ratios = role_ratios(adjustment, adamw_ratio, embedding_ratio, head_ratio)
        by_role = {"hidden": dict[str, Any]()}
        for role, ratio in ratios.items():
            by_role[role] = {"rule": AdamW, "learning_rate": ratio, **(adamw or {})}
        by_role["other"]["weight_decay"] = 0.0
        parts = sort_parameters(model, head, exclude, stacked, num_heads)
        groups = [{"params": part.named, **part.options, **by_role[part.role]} for part in parts]
        return cls(learning_rate, parameters=groups, **options)
