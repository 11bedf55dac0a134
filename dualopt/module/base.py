"""What every kind of module does with the basic calls: files, scoring, predicting and fitting."""

import logging
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from dualopt.checkpoint.files import as_file_path, load_onto
from dualopt.eager.arguments import checked
from dualopt.eager.tensor import Tensor
from dualopt.io import DataBatch
from dualopt.kernels.cpu.device import CPU
from dualopt.kvstore.store import KVStore
from dualopt.metric.running import EvalMetric, create
from dualopt.module import resuming
from dualopt.module.epoch import pass_over, said, steps
from dualopt.module.inputs import shapes_in
from dualopt.module.monitor import Monitor
from dualopt.module.resuming import Prefix, checkpoint_path
from dualopt.module.samples import joined
from dualopt.module.updater import Updater
from dualopt.nn.initializer import Initializer
from dualopt.nn.layer import Layer
from dualopt.optimizer.base import Optimizer, custody_of
from dualopt.optimizer.lr import ReduceOnPlateau
from dualopt.options import count as counted
from dualopt.parallel.files import save_once

Callbacks: TypeAlias = Callable[..., object] | Sequence[Callable[..., object]] | None

_log = logging.getLogger("dualopt")


class BatchEndParam(NamedTuple):
    """What a callback gets after a batch. `locals` has the module as "self", and "data_batch"."""

    epoch: int
    nbatch: int
    eval_metric: EvalMetric
    locals: Mapping[str, Any]


def _as_one(callbacks: Callbacks) -> Callable[..., None]:
    listed: Any = [callbacks] if callable(callbacks) else callbacks or []
    if not isinstance(listed, list | tuple) or not all(map(callable, listed)):
        raise TypeError(f"a callback must be a function or a list of them, got {callbacks!r}")

    def call(*args: Any) -> None:
        for callback in listed:
            callback(*args)

    return call


class BaseModule(ABC):
    """The calls that `Module` and `BucketingModule` share."""

    network: Layer
    _updater: Updater | None = None

    bind: Callable[..., None]
    init_params: Callable[..., None]
    get_params: Callable[..., tuple[dict[str, Tensor], dict[str, Tensor]]]
    init_optimizer: Callable[..., None]
    forward: Callable[..., None]
    backward: Callable[..., None]
    update: Callable[..., None]
    update_metric: Callable[..., None]
    install_monitor: Callable[..., None]

    @property
    @abstractmethod
    def binded(self) -> bool:
        """Whether `bind` has been called."""

    @property
    @abstractmethod
    def params_initialized(self) -> bool:
        """Whether the weights have been set."""

    @property
    def optimizer_initialized(self) -> bool:
        """Whether the module has an optimizer."""
        return self._updater is not None

    @abstractmethod
    def _real_outputs(self) -> tuple[list[Tensor], list[int]]:
        """Return the last batch's outputs without its padding, and each one's axis of samples."""

    @abstractmethod
    def _forward_without_samples(self) -> None:
        """Take part in a training step that only other ranks have samples for."""

    def _optimizing(self, call: str) -> Updater:
        if self._updater is None:
            raise RuntimeError(f"call init_optimizer before {call}")
        return self._updater

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer, as for setting its rate."""
        return self._optimizing("asking for the optimizer").optimizer

    @checked
    def set_params(
        self,
        arg_params: Mapping[str, Any] | None,
        aux_params: Mapping[str, Any] | None,
        allow_missing: bool = False,
        force_init: bool = True,
        allow_extra: bool = False,
    ) -> None:
        """Copy parameters and buffers into all replicas, all or none. Ranks get rank 0's."""
        self.init_params(None, arg_params, aux_params, allow_missing, force_init, allow_extra)

    def forward_backward(self, data_batch: DataBatch) -> None:
        """Do `forward` for training, and `backward`."""
        self.forward(data_batch, True)
        self.backward()

    def save_params(self, fname: str | os.PathLike[str]) -> None:
        """Write the network's state dict. All ranks call this, and rank 0 writes."""
        self.get_params()
        world = None if self._updater is None else self._updater.world
        save_once(self.network.state_dict(), fname, world)

    def load_params(self, fname: str | os.PathLike[str]) -> None:
        """Load what `save_params` wrote."""
        saved, buffers = (
            load_onto(fname, CPU),
            dict(self.network.named_buffers(remove_duplicate=False)),
        )
        if not isinstance(saved, Mapping):
            raise ValueError(f"{os.fspath(fname)!r} holds no state dict")
        aux = {key: value for key, value in saved.items() if key in buffers}
        self.set_params({key: value for key, value in saved.items() if key not in aux}, aux)

    def save_optimizer_states(self, fname: str | os.PathLike[str]) -> None:
        """Write the optimizer's whole `state_dict()`, alike for any replicas, ranks and store."""
        self._optimizing("save_optimizer_states").save(fname)

    def load_optimizer_states(self, fname: str | os.PathLike[str]) -> None:
        """Load what `save_optimizer_states` wrote."""
        self._optimizing("load_optimizer_states").load(fname)

    @checked
    def save_checkpoint(
        self, prefix: Prefix, epoch: int, save_optimizer_states: bool = False
    ) -> None:
        """Write `{prefix}-{epoch:04d}.params`, and if asked `.states`, for `Module.load`."""
        as_file_path(prefix, "prefix")
        if save_optimizer_states:
            self.save_optimizer_states(checkpoint_path(prefix, epoch, "states"))
        self.save_params(checkpoint_path(prefix, epoch, "params"))

    @checked
    def score(
        self,
        eval_data: Iterable[DataBatch],
        eval_metric: Any,
        num_batch: int | None = None,
        batch_end_callback: Callbacks = None,
        score_end_callback: Callbacks = None,
        reset: bool = True,
        epoch: int = 0,
    ) -> list[tuple[str, float]]:
        """Return each metric's `(name, value)` over this process's samples, padding apart."""
        metric, done = create(eval_metric), 0
        after_batch, after_all = _as_one(batch_end_callback), _as_one(score_end_callback)
        metric.reset()
        for done, batch in enumerate(pass_over(eval_data, reset, num_batch), 1):
            self.forward(batch, False)
            self.update_metric(metric, batch.label)
            after_batch(BatchEndParam(epoch, done - 1, metric, {"self": self, "data_batch": batch}))
        after_all(BatchEndParam(epoch, done, metric, {"self": self}))
        return metric.get_name_value()

    @checked
    def iter_predict(
        self, eval_data: Iterable[DataBatch], num_batch: int | None = None, reset: bool = True
    ) -> Iterator[tuple[list[Tensor], int, DataBatch]]:
        """Yield each batch's outputs without its padding samples, its number, and the batch."""
        for number, batch in enumerate(pass_over(eval_data, reset, num_batch)):
            self.forward(batch, False)
            yield self._real_outputs()[0], number, batch

    @checked
    def predict(
        self,
        eval_data: Any,
        num_batch: int | None = None,
        merge_batches: bool = True,
        reset: bool = True,
        always_output_list: bool = False,
    ) -> Any:
        """Return the outputs for some batches, or for one array, without padding samples.

        One output comes bare, unless `always_output_list`. Without `merge_batches`, the result is a
        list with each batch's list of outputs.
        """
        batches = [DataBatch([eval_data])] if hasattr(eval_data, "dtype") else eval_data
        found, axes = [], list[int]()
        for outputs, _, _ in self.iter_predict(batches, num_batch, reset):
            if outputs:
                found.append(outputs)
                axes = axes or self._real_outputs()[1]
        if not merge_batches:
            return found
        by_output = zip(zip(*found, strict=True), axes, strict=True)
        merged = [
            joined([p if p.ndim else p[None] for p in parts], axis) for parts, axis in by_output
        ]
        return merged[0] if len(merged) == 1 and not always_output_list else merged

    @checked
    def fit(
        self,
        train_data: Any,
        eval_data: Any = None,
        eval_metric: Any = "acc",
        epoch_end_callback: Callbacks = None,
        batch_end_callback: Callbacks = None,
        kvstore: KVStore | str | None = "local",
        optimizer: Optimizer | str = "sgd",
        optimizer_params: Any = None,
        eval_end_callback: Callbacks = None,
        eval_batch_end_callback: Callbacks = None,
        initializer: Initializer | None = None,
        arg_params: Mapping[str, Any] | None = None,
        aux_params: Mapping[str, Any] | None = None,
        allow_missing: bool = False,
        force_rebind: bool = False,
        force_init: bool = False,
        begin_epoch: int = 0,
        num_epoch: int | None = None,
        validation_metric: Any = None,
        monitor: Monitor | None = None,
        *,
        checkpoint: Prefix | None = None,
        schedule_every: str | None = "step",
        **optimizer_options: Any,
    ) -> None:
        """Do whichever of `bind`, `init_params` and `init_optimizer` are still to do, and train.

        A terminal shows a progress bar. Each epoch's metrics go to the logger "dualopt", at INFO.
        A rank whose batches end early takes part in the others' steps with no samples.

        Args:
            train_data: An iterator with `reset()`, or a list of batches.
            epoch_end_callback: Gets `(epoch, network, arg_params, aux_params)`. The other callbacks
                get a `BatchEndParam`. Each may be a list.
            num_epoch: The epoch at which to stop.
            checkpoint: A prefix under which each epoch is saved. If it has one already, training
                resumes from the latest, with the same bits as an uninterrupted run.
            schedule_every: Whether the optimizer's scheduler steps with each "step" or "epoch".
                With None, a callback must step it.
            optimizer_options: The keyword-only arguments of `init_optimizer`.
        """
        first, end = counted("begin_epoch", begin_epoch, 0), counted("num_epoch", num_epoch, 0)
        if schedule_every not in ("step", "epoch", None):
            raise ValueError(
                f"schedule_every must be 'step', 'epoch' or None, got {schedule_every!r}"
            )
        if isinstance(train_data, Iterator) and not hasattr(train_data, "reset"):
            raise TypeError(
                "train_data is an iterator that can be read only once, but fit reads it in each "
                "epoch. Pass a list, or an iterator with a reset() method."
            )
        if checkpoint is not None:
            as_file_path(checkpoint, "checkpoint")
        metric = create(eval_metric)
        validation = metric if validation_metric is None else create(validation_metric)
        after_epoch, after_batch = _as_one(epoch_end_callback), _as_one(batch_end_callback)
        scoring = _as_one(eval_batch_end_callback), _as_one(eval_end_callback)
        if force_rebind or not self.binded:
            self.bind(*_shapes_of(train_data, self), force_rebind=force_rebind)
        if monitor is not None:
            self.install_monitor(monitor)
        self.init_params(initializer, arg_params, aux_params, allow_missing, force_init)
        chosen = (kvstore, optimizer, optimizer_params, optimizer_options) != (
            "local",
            "sgd",
            None,
            {},
        )
        if self._updater is None or (chosen and optimizer is not self._updater.optimizer):
            self.init_optimizer(kvstore, optimizer, optimizer_params, **optimizer_options)
        updater = self._optimizing("fit")
        scheduler = custody_of(updater.optimizer).engine.rate.scheduler
        if isinstance(scheduler, ReduceOnPlateau) and schedule_every is not None:
            raise ValueError(
                "fit cannot step ReduceOnPlateau, which needs a metric. Step it in a callback, "
                "and pass schedule_every=None."
            )
        if checkpoint is not None and (done := resuming.latest(checkpoint, end, updater)) > first:
            first = done
            resuming.restore(checkpoint, done, updater, train_data, self.load_params)

        for epoch in range(first, end):
            began = time.perf_counter()
            metric.reset()
            for number, batch in steps(train_data, f"epoch {epoch}", metric, updater.world):
                self._train_on(batch, metric, monitor)
                if scheduler is not None and schedule_every == "step":
                    scheduler.step()
                if batch is not None:
                    after_batch(
                        BatchEndParam(epoch, number, metric, {"self": self, "data_batch": batch})
                    )
            if scheduler is not None and schedule_every == "epoch":
                scheduler.step()
            _log.info("epoch %d, %.2f s: %s", epoch, time.perf_counter() - began, said(metric))
            after_epoch(epoch, self.network, *self.get_params())
            if eval_data is not None:
                self.score(eval_data, validation, None, *scoring, epoch=epoch)
                _log.info("epoch %d, validation: %s", epoch, said(validation))
            if checkpoint is not None:
                self.save_checkpoint(checkpoint, epoch + 1, True)
                resuming.save(checkpoint, epoch + 1, updater, train_data)
        if hasattr(train_data, "reset"):
            train_data.reset()

    def _train_on(
        self, batch: DataBatch | None, metric: EvalMetric, monitor: Monitor | None
    ) -> None:
        if monitor is not None:
            monitor.tic()
        if batch is None:
            self._forward_without_samples()
        else:
            self.forward(batch, True)
            self.update_metric(metric, batch.label)
        self.backward()
        self.update()
        if monitor is not None:
            monitor.toc_print()


def _shapes_of(data: Any, module: Any) -> tuple[Any, Any]:
    """Return the descriptions that an iterator provides, or else those of a list's first batch."""
    if getattr(data, "provide_data", None):
        return data.provide_data, getattr(data, "provide_label", None)
    if (batch := next(pass_over(data, True), None)) is None:
        raise ValueError("train_data has no batch to take the shapes from: call bind first")
    return shapes_in(batch, module, [])
