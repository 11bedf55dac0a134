"""`fit`: its callbacks, schedule, progress bar and resuming."""

import io
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest

import dualopt
from dualopt import amp, nn, optimizer
from dualopt.io import NDArrayIter
from dualopt.module import Module, Monitor
from tests.bits import assert_same_bits
from tests.dualopt.parallel.setups import batches, contexts, everything, network

(ROWS,) = batches([22])


def fitted(epochs, last="pad", seed=0, **options):
    module = Module(network(noisy=True, seed=seed), nn.CrossEntropyLoss(), context=contexts(2))
    opt = optimizer.Adam(optimizer.lr.ExponentialDecay(0.01, 0.9))
    data = NDArrayIter(ROWS.data, ROWS.label, 8, shuffle=True, last_batch_handle=last)
    module.fit(data, optimizer=opt, num_epoch=epochs, **options)
    return module


def test_callbacks_come_in_order_and_the_log_has_the_metrics(caplog):
    calls = []

    def noting(kind):
        return lambda param: calls.append((kind, param.epoch, param.nbatch))

    with caplog.at_level(logging.INFO, "dualopt"):
        fitted(
            2,
            begin_epoch=1,
            eval_data=[ROWS],
            validation_metric="ce",
            batch_end_callback=[noting("batch")],
            epoch_end_callback=lambda epoch, net, args, aux: calls.append(
                (epoch, len(args), len(aux))
            ),
            eval_batch_end_callback=noting("eval batch"),
            eval_end_callback=noting("eval"),
            monitor=Monitor(5, lambda tensor: tensor.max(), "output"),
        )
    batch_calls = [("batch", 1, number) for number in range(3)]
    assert calls == [*batch_calls, (1, 6, 2), ("eval batch", 1, 0), ("eval", 1, 1)]
    for line, part in zip(caplog.messages, ["output = ", "accuracy", "cross-entropy"], strict=True):
        assert part in line


@pytest.mark.parametrize(("every", "steps"), [("step", 6), ("epoch", 2), (None, 0)])
def test_the_scheduler_steps_as_asked(every, steps):
    assert fitted(2, schedule_every=every).optimizer.get_lr() == pytest.approx(0.01 * 0.9**steps)


@pytest.mark.parametrize("terminal", [True, False])
def test_a_progress_bar_shows_only_on_a_terminal(terminal, monkeypatch):
    class Screen(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setattr("sys.stderr", screen := Screen())
    fitted(1)
    shown = screen.getvalue()
    assert ("3/3" in shown and "accuracy" in shown) if terminal else not shown


@pytest.mark.parametrize("last", ["pad", "roll_over"])
def test_a_resumed_fit_has_the_unbroken_ones_bits(last, tmp_path):
    def run(epochs, seed=0, **options):
        scaler = amp.GradScaler(incr_every_n_steps=2)
        module = fitted(epochs, last, seed, scaler=scaler, **options)
        return everything(module.network, module.optimizer), scaler.get_scale()

    prefix, epochs = tmp_path / "a [run]", []
    run(3, checkpoint=prefix)
    (tmp_path / "a [run]-0003.fit").unlink()  # as if killed during the last save
    resumed = run(
        4, 7, checkpoint=prefix, epoch_end_callback=lambda epoch, *_: epochs.append(epoch)
    )
    assert epochs == [2, 3]
    assert_same_bits(resumed, run(4))
    with pytest.raises(ValueError, match="saved with a scaler, unlike this run"):
        fitted(5, checkpoint=prefix)
    dualopt.save([], tmp_path / "a [run]-0005.fit")
    with pytest.raises(ValueError, match="not written by fit"):
        fitted(5, checkpoint=prefix)


def test_fit_refuses_what_it_would_get_wrong():
    module = Module(network(), nn.CrossEntropyLoss(), context=contexts(1))
    with pytest.raises(TypeError, match="num_epoch"):
        module.fit([ROWS])
    with pytest.raises(TypeError, match="only once"):
        module.fit(iter([ROWS]), num_epoch=2)
    with pytest.raises(ValueError, match="ReduceOnPlateau"):
        module.fit([ROWS], optimizer=optimizer.SGD(optimizer.lr.ReduceOnPlateau(0.1)), num_epoch=1)


def test_a_checkpoint_of_format_version_1_resumes(tmp_path):
    """The sample holds one step of Momentum on `mean((w * x) ** 2)`, from `w = 1` and `x = 1`."""
    shutil.copytree(
        Path(__file__).parents[2] / "release/version1/fit", tmp_path, dirs_exist_ok=True
    )
    net = nn.Linear(1, 1, bias_attr=False)
    module = Module(net, nn.MSELoss(), context=contexts(2))
    data = NDArrayIter(np.ones((3, 1)), np.zeros((3, 1)), 2, last_batch_handle="roll_over")
    options = {
        "optimizer": "momentum",
        "optimizer_params": {"learning_rate": 0.25, "momentum": 0.5},
    }
    module.fit(data, None, "mse", num_epoch=2, checkpoint=tmp_path / "run", **options)
    assert net.weight.item() == -0.25  # 0.5, then 0 and this: the left-over row makes two batches
