"""The base of every optimizer: all that is written once, around a subclass's rule."""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, ClassVar, Self, TypeAlias

from dualopt.eager import generator, leaves
from dualopt.eager.arguments import checked
from dualopt.eager.capturing import depend_on, refuse_in_capture
from dualopt.eager.tensor import Tensor
from dualopt.graph.program import Program
from dualopt.kernels.caller import users_frame
from dualopt.kernels.settings import Scope
from dualopt.nn.clip import GradientClip
from dualopt.optimizer import averaging, full_precision, pairs, report
from dualopt.optimizer import state_dict as saving
from dualopt.optimizer.declarations import Accumulator
from dualopt.optimizer.definition import Definition
from dualopt.optimizer.functional import Tensors, UpdateFunction
from dualopt.optimizer.groups import GroupRule, Groups, ParamGroup
from dualopt.optimizer.lr import LRScheduler
from dualopt.optimizer.lr.source import Rate, RateSource
from dualopt.optimizer.rules import Fields, Updated, Value
from dualopt.optimizer.step.buckets import BUCKET_BYTES, Handle
from dualopt.optimizer.step.custody import Custody
from dualopt.optimizer.step.engine import Engine
from dualopt.optimizer.step.gate import UNSCALED, Scaling
from dualopt.optimizer.step.in_backward import InBackward, scaler_error
from dualopt.optimizer.step.last_norm import last_norm
from dualopt.optimizer.step.op import Update
from dualopt.options import RATE, Choice, Number, refuse
from dualopt.regularizer import Regularizer

Parameters: TypeAlias = Iterable[Any] | None
Decay: TypeAlias = float | Regularizer | None
Clip: TypeAlias = GradientClip | None


@checked
class Optimizer:
    """An optimizer is its hyperparameters, its accumulators and one pure function, `rule`.

    A step clips each gradient, adds the decay, applies the rule and stores the result, in one
    fused kernel. It leaves `p.grad` as it was, and skips parameters that are frozen or have none.
    `copy.deepcopy((model, opt))` and `pickle` give a pair that goes on alone, to the same bits.

    Args:
        learning_rate: A number, a one-element tensor that is read at each step, or a scheduler.
        parameters: Parameters, `(name, parameter)` pairs, or groups: dicts with "params" and any
            options, of which "learning_rate" multiplies the optimizer's, and "rule" is another
            optimizer's class, whose own arguments the group then takes. With None, `minimize`
            takes every trainable parameter that its loss depends on.
        weight_decay: A number or `L2Decay` adds `wd * p` to the gradient; `L1Decay` adds
            `wd * sign(p)`. A parameter's own regularizer wins.
        grad_clip: One of `nn.ClipGradByValue`, `ClipGradByNorm` and `ClipGradByGlobalNorm`. For
            a function of your own, call `apply_gradients(clip(opt.backward(loss)))`.
        name: What reports and programs call this optimizer.
        accumulate_steps: With k, a step only adds the gradients up, in float32, and every k-th
            updates by their mean. A missing gradient counts as zero, unless all k were missing.
        options: The subclass's hyperparameters, and these, which a group can set too.
            `multi_precision=True` keeps a float32 master of each half-precision parameter;
            `stochastic_rounding=True` instead rounds bfloat16 parameters without bias.
            `master_bits=32` or 24 keeps only the bits that a bfloat16 parameter lacks.
            `optim_bits` is 32, 16, 8 or 4, or a dict of those by accumulator, for tensors of at
            least `min_8bit_size` values. `offload=True` keeps a GPU's state in host memory.
            `percentile_clipping=k` scales a gradient down to the k-th
            percentile of its last 100 norms. `maximize=True` climbs the loss.
            `ema_decay=d` keeps a moving average of the weights, for `averaged()`. `cautious=True`
            moves only those elements whose update has their gradient's sign, and
            `cautious_decay=True` decays only those that their update moves towards zero.
            `lazy_mode=True` updates only the rows that a sparse gradient has, and their state.

    >>> class SignDescent(optimizer.Optimizer):
    ...     def rule(self, p, g, state, hyper):
    ...         return p - hyper.lr * optimizer.rules.sign(g), {}
    >>> w = dualopt.Parameter([1.0, -1.0])
    >>> _ = SignDescent(0.25, [w]).minimize((w * w).sum())
    >>> w.tolist()
    [0.75, -0.75]
    """

    hyperparameters: ClassVar[Mapping[str, Number | Choice]] = {}
    accumulators: ClassVar[Mapping[str, Accumulator]] = {}
    _in_backward: InBackward | None = None

    def __init__(
        self,
        learning_rate: Rate,
        parameters: Parameters = None,
        weight_decay: Decay | Tensor = None,
        grad_clip: Clip = None,
        name: str | None = None,
        *,
        accumulate_steps: int = 1,
        **options: Any,
    ) -> None:
        refuse_in_capture("making an optimizer", "Make it outside.")
        definition = Definition.of(self, _Borrowed(self), name, accumulate_steps)
        if weight_decay is not None:
            options["weight_decay"] = weight_decay
        options["grad_clip"] = grad_clip
        self._groups = Groups(definition, options, adopts=parameters is None)
        if parameters is not None:
            self._groups.add_all(parameters)
        self._rate = RateSource(learning_rate)
        seed = generator.current().seed
        self._custody = Custody(Engine(definition, self._groups, self._rate, seed))
        self._scalings = _Scalings()
        self._function: UpdateFunction | None = None
        self.state: Tensors | None = None
        """The first state for `get_function`, set by `init`. `step` has a state of its own."""

    @classmethod
    def _without_parameters(cls, **options: Any) -> Self:
        return cls(1.0, **options)

    @classmethod
    def _for_group(cls, options: Mapping[str, Any]) -> GroupRule:
        """Return this class as one group's rule. Only its constructor knows its defaults."""
        made = cls._without_parameters(**options)
        definition = replace(made._custody.engine.definition, methods=made)
        return GroupRule(cls, definition, made._groups.defaults)

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        """Return an element's new value, and a dict of its accumulators that change.

        It is called once, on traced values, to build the kernel. `state` has the accumulators.
        `hyper` has the hyperparameters, `lr`, and `step`, which counts this parameter's updates
        from 1.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define rule(self, p, g, state, hyper)"
        )

    def evaluation_weights(self, p: Value, state: Fields, hyper: Fields) -> Value | None:
        """Return the weights that `averaged()` swaps in, where those differ from the parameter."""
        return None

    def multipliers(self, parameter: Tensor) -> Mapping[str, float]:
        """Return by what "lr", or any `Number`, is multiplied for one parameter."""
        return {}

    def step(self) -> None:
        """Update each parameter that has a gradient, or record that update in the program."""
        if not self._groups.groups:
            raise RuntimeError(
                "this optimizer has no parameters: pass parameters=model.parameters(), or call "
                "minimize(loss), which takes those that the loss depends on"
            )
        parameters = self._groups.parameters
        found = leaves.gradients(parameters)
        gradients = [gradient for gradient in found if gradient is not None]
        if len(gradients) < len(found):
            parameters = [
                p for p, gradient in zip(parameters, found, strict=True) if gradient is not None
            ]
        self._apply(parameters, gradients)

    def _apply(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        depend_on(self._groups, "layout_changes")
        if (early := self._early()) is not None:
            early.finish(parameters, gradients)
        elif gradients or self._custody.claim is not None:  # other ranks wait for this one
            Update(self._custody, parameters, self, self._scalings.current()).apply(gradients)

    def step_in_backward(self, bucket_bytes: int = BUCKET_BYTES) -> Handle:
        """From now on, update each parameter during `backward()`, and free its gradient there.

        The result has the bits of an ordinary step. Go on calling `step()` after each `backward()`.
        Code between the two finds no gradients. An error during `backward()` leaves some parameters
        updated. A program keeps the kind of step that it was recorded with.

        Args:
            bucket_bytes: Complete gradients wait until they have this size, to share a launch.

        Returns:
            A handle, whose `remove()`, or the end of whose `with` block, turns this off.

        >>> w = dualopt.Parameter([1.0])
        >>> opt = optimizer.SGD(0.25, [w])
        >>> with opt.step_in_backward():
        ...     (w * w).sum().backward()
        ...     opt.step()
        >>> w.item(), w.grad
        (0.5, None)
        """
        refuse_in_capture("step_in_backward()", "Call it outside.")
        self._in_backward = InBackward(self, self._custody, bucket_bytes)
        return Handle(lambda: vars(self).pop("_in_backward").turn_off())

    def _early(self) -> InBackward | None:
        """Return what steps during `backward()`, if that is on."""
        depend_on(self, "_in_backward")
        if self._in_backward is not None and self._scalings.current().loss_scale is not None:
            raise scaler_error()
        return self._in_backward

    def minimize(
        self,
        loss: Tensor,
        startup_program: Program | None = None,
        parameters: Iterable[Tensor | str] | None = None,
        no_grad_set: Iterable[Tensor | str] | None = None,
    ) -> tuple[list[Any], list[tuple[Tensor, Tensor]]]:
        """Run the backward pass from `loss`, unless it has run already, and step.

        Args:
            startup_program: Needs no ops from an optimizer: a startup program resets the state of
                the parameters that it initializes.
            parameters: Update only these, given as parameters or names.
            no_grad_set: Do not update these.

        Returns:
            An empty list, where Paddle has its ops, and the `(parameter, gradient)` pairs.
        """
        listed, left_out = (None if x is None else list(x) for x in (parameters, no_grad_set))
        if (early := self._early()) is not None and (listed is not None or left_out):
            raise ValueError(
                "under step_in_backward(), minimize takes neither parameters nor no_grad_set: the "
                "backward pass updates all that it reaches. Set stop_gradient=True on the others."
            )
        found = pairs.of_loss(
            self._groups, self.add_param_group, "minimize", loss, listed, left_out
        )
        own = pairs.in_order(self._groups, found)
        others_update = self._custody.claim is not None or (early and early.has_updated)
        if not (others_update or own):
            warnings.warn(
                "minimize updates nothing: the loss depends on no trainable parameter of this "
                "optimizer",
                stacklevel=users_frame()[1],
            )
        # Others' gradients go along, so that a recorded update serves a group that is added later.
        self._apply(list(found), list(found.values()))
        return [], own

    def backward(
        self,
        loss: Tensor,
        startup_program: Program | None = None,
        parameters: Iterable[Tensor | str] | None = None,
        no_grad_set: Iterable[Tensor | str] | None = None,
        callbacks: None = None,
    ) -> list[tuple[Tensor, Tensor]]:
        """Do the first half of `minimize`, and return the `(parameter, gradient)` pairs.

        The arguments are those of `minimize`. `callbacks` is not supported.
        """
        refuse("callbacks", callbacks, "change the pairs that backward returns, or use a hook")
        if self._early() is not None:
            raise ValueError(
                "under step_in_backward(), backward has no gradients to return, since each is "
                "applied and freed as soon as it exists. Call minimize(loss)."
            )
        listed, left_out = (None if x is None else list(x) for x in (parameters, no_grad_set))
        found = pairs.of_loss(
            self._groups, self.add_param_group, "backward", loss, listed, left_out
        )
        return pairs.in_order(self._groups, found)

    def apply_gradients(self, params_grads: Iterable[tuple[Tensor, Tensor | None]]) -> list[Any]:
        """Do the second half of `minimize`: one step by these gradients, in place of `p.grad`.

        The optimizer's clip and decay apply. A parameter that is not listed, or whose gradient is
        None, is skipped. The result is an empty list, where Paddle has its ops.

        >>> w = dualopt.Parameter([1.0])
        >>> opt = optimizer.SGD(0.25, [w])
        >>> _ = opt.apply_gradients([(p, g / 2) for p, g in opt.backward((w * w).sum())])
        >>> w.item()
        0.75
        """
        found = pairs.given(self._groups, self.add_param_group, params_grads)
        self._apply(list(found), list(found.values()))
        return []

    @checked
    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Take the gradients away. `set_to_zero` decides whether `p.grad` reads as zeros or None.

        Either way, a parameter that gets no new gradient is skipped by the next step.
        """
        depend_on(self._groups, "layout_changes")
        leaves.clear_gradients(self._groups.parameters, set_to_zero)

    @checked
    def clear_gradients(self, set_to_zero: bool = True) -> None:
        """Do `clear_grad`, under its older name."""
        self.clear_grad(set_to_zero)

    @checked
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Do `clear_grad(set_to_zero=not set_to_none)`."""
        self.clear_grad(not set_to_none)

    @property
    def param_groups(self) -> tuple[ParamGroup, ...]:
        """The groups, as dicts. Setting a number in one acts from the next step, in both modes."""
        return self._groups.as_tuple

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add parameters with options of their own. They follow the rate, and start at step 1."""
        with self._custody.engine.lock:
            self._groups.add(param_group)
        if (claim := self._custody.claim) is not None and claim.wrapper is not None:
            claim.wrapper.admit()

    def get_lr(self) -> float:
        """Return the rate of the next step, before any group's or parameter's multiplier."""
        refuse_in_capture("get_lr()", "Call it outside.")
        return float(self._rate.current())

    def set_lr(self, value: float | Tensor) -> None:
        """Set the rate, for programs that are already recorded too."""
        refuse_in_capture("set_lr()", "Call it outside, or step a scheduler inside.")
        if self._rate.scheduler is not None:
            raise RuntimeError("a scheduler sets this optimizer's rate; use set_lr_scheduler")
        self._rate.set(RATE.checked("learning_rate", value))

    def set_lr_scheduler(self, scheduler: LRScheduler) -> None:
        """Take the rate from a scheduler from now on."""
        refuse_in_capture("set_lr_scheduler()", "Call it outside.")
        if not isinstance(scheduler, LRScheduler):
            raise TypeError(f"scheduler must be an LRScheduler, got {scheduler!r}")
        self._rate.set(scheduler)

    def state_dict(self) -> dict[str, Any]:
        """Return the state of each parameter and of the scheduler. The tensors are not copies.

        Offloaded state comes as copies on the host. So does sharded state, which is gathered, so
        all ranks must call this.
        """
        return saving.take(self._custody.engine)

    @checked
    def set_state_dict(
        self, state_dict: Mapping[str, Any], *, strict: bool = True
    ) -> tuple[list[str], list[str]]:
        """Load a copy of what `state_dict` returned. All is checked before anything changes.

        Args:
            strict: If False, load what fits instead of raising.

        Returns:
            The keys that were not loaded, and the saved keys that were not used.
        """
        refuse_in_capture("set_state_dict()", "Call it outside.")
        return saving.restore(self._custody.engine, state_dict, strict=strict)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Do `set_state_dict`."""
        self.set_state_dict(state_dict)

    def init(self, params: Any) -> Self:
        """Prepare `get_function` for these tensors or `InputSpec`s, set `state`, and return self.

        The state is a flat tuple: the int64 `num_steps`, each accumulator for all parameters, then
        the masters. The function keeps the options as they are now, but follows the rate.

        >>> opt = optimizer.MomentumSGD(0.5, 0.9).init([static.InputSpec([1])])
        >>> params, state = opt.get_function()([[1.0]], [[4.0]], opt.state)
        >>> params[0].item(), [tensor.item() for tensor in state]
        (-1.0, [1, 4.0])
        """
        self._function = UpdateFunction.like(params, self._custody.engine, self)
        self.state = self._function.initial_state
        return self

    def get_function(self) -> UpdateFunction:
        """Return the pure function `(params, grads, state) -> (new_params, new_state)`."""
        if self._function is None:
            raise RuntimeError("call init(params) before get_function()")
        return self._function

    def averaged(self) -> AbstractContextManager[None]:
        """Return the block in which the parameters hold the weights to evaluate with.

        Those are the average that `ema_decay` keeps, or else the rule's `evaluation_weights`. The
        block keeps a copy of the parameters, and restores every bit. A step inside it is an error.
        With sharded state, all ranks must enter it.

        >>> w = dualopt.Parameter([1.0])
        >>> opt = optimizer.SGD(0.25, [w], ema_decay=0.5)
        >>> for _ in range(2):
        ...     _ = opt.minimize(w.sum())
        ...     opt.clear_grad()
        >>> with opt.averaged():
        ...     print(w.item())
        0.625
        >>> w.item()
        0.5
        """
        return averaging.averaged(self._custody)

    def master_weights(self) -> dict[str, Tensor]:
        """Return a copy of each parameter in full precision, by its key, for export.

        Half precision without a master is widened. With sharded state, all ranks must call this.
        """
        refuse_in_capture("master_weights()", "Call it outside.")
        return full_precision.take(self._custody.engine)

    def set_master_weights(self, weights: Mapping[str, Any]) -> None:
        """Give parameters these values, by their keys, and keep the low bits in their masters.

        >>> w = dualopt.Parameter(dualopt.zeros([1], "bfloat16"))
        >>> opt = optimizer.SGD(0.1, [("w", w)], master_bits=32)
        >>> opt.set_master_weights({"w": [1 + 2**-20]})
        >>> w.item(), opt.master_weights()["w"].item() - 1 == 2**-20
        (1.0, True)
        """
        refuse_in_capture("set_master_weights()", "Call it outside.")
        self._custody.refuse_elsewhere("set_master_weights()")
        full_precision.give(self._custody.engine, weights)

    def grad_norm(self) -> Tensor:
        """Return the last update's global norm, unscaled and before any clip, without waiting.

        It is a float64 tensor on the device: the norm that the optimizer's `ClipGradByGlobalNorm`
        used, or else that of all gradients, if another clip or a loss scaler had them measured.
        `ClipGradByGlobalNorm(math.inf)` only measures. In a program, this records the reading.
        """
        return last_norm(self._custody)

    def reported(self) -> dict[str, dict[str, Tensor]]:
        """Return what the rule gave to `report` in each parameter's last update.

        The result is `{name: {parameter's key: number}}`. The numbers are float64 tensors on the
        device, and NaN for a parameter without an update since a load or a change of parameters.
        """
        refuse_in_capture("reported()", "Call it outside.")
        return self._custody.engine.reported()

    def explain(self) -> str:
        """Return a report of a step's launches, its bytes per element, and the state's size."""
        return report.explain(self._custody.engine)

    def kernel_sources(self, target: str = "llvm") -> dict[str, str]:
        """Return `{name: text}` for each kernel of a step, in "llvm" or "cuda", on any machine."""
        return report.kernel_sources(self._custody.engine, target)

    def __copy__(self) -> Self:
        raise TypeError(
            "a shallow copy of an optimizer would share its state. "
            "Use copy.deepcopy((model, optimizer))."
        )


class _Borrowed:
    """An optimizer's methods without a hold on it, so that no cycle keeps its state alive."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer: Callable[[], Any] = weakref.ref(optimizer)

    def rule(self, *arguments: Any) -> Any:
        return self._optimizer().rule(*arguments)

    def evaluation_weights(self, *arguments: Any) -> Any:
        return self._optimizer().evaluation_weights(*arguments)

    def multipliers(self, parameter: Tensor) -> Any:
        return self._optimizer().multipliers(parameter)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Borrowed, (self._optimizer(),)


class _Scalings:
    """The scaling under which each thread is now stepping one optimizer."""

    def __init__(self) -> None:
        self._by_thread: dict[int, Scaling] = {}

    def get(self) -> Scaling | None:
        return self._by_thread.get(threading.get_ident())

    def set(self, scaling: Scaling | None) -> None:
        if scaling is None:
            self._by_thread.pop(threading.get_ident(), None)
        else:
            self._by_thread[threading.get_ident()] = scaling

    def current(self) -> Scaling:
        """Return this thread's, or else another's: an overridden `step` may use a worker."""
        if not self._by_thread:
            return UNSCALED
        return self.get() or next(iter(self._by_thread.copy().values()), UNSCALED)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Scalings, ()


def custody_of(optimizer: Optimizer) -> Custody:
    """Return an optimizer's engine and the claim on it, for the packages that drive it."""
    return optimizer._custody


def under_scale(optimizer: Optimizer, scaling: Scaling) -> Scope:
    """Return the scope in which an optimizer's updates get `scaling` as their argument.

    Users override `step` and `minimize`, so those two cannot take it themselves.
    """
    return Scope((optimizer._scalings, scaling))
