"""The files of `Module.fit`, and the runs that go on from them."""

import shutil
import tempfile
from pathlib import Path

import dualopt
from dualopt import amp, io, module, nn, optimizer
from tests.release.values import joined, numbers

_X = numbers((22, 4))


def parts():
    # Before a batch normalization a bias's gradient is rounding noise, which Adam would follow.
    first = nn.Linear(4, 5, bias_attr=False)
    network = nn.Sequential(first, nn.BatchNorm1D(5), nn.Tanh(), nn.Linear(5, 2))
    return {"network": network, "loss": nn.CrossEntropyLoss(), "context": ["cpu:0", "cpu:1"]}


def fit(prefix, epochs):
    """Return the weights and statistics after so many epochs, of which the files may hold some."""
    model = module.Module(**parts())
    labels = (_X[:, 0] > 0).astype("int64")
    model.fit(
        io.NDArrayIter(_X, labels, 8, shuffle=True, last_batch_handle="roll_over"),
        optimizer=optimizer.Adam(optimizer.lr.ExponentialDecay(0.05, 0.9)),
        scaler=amp.GradScaler(incr_every_n_steps=3),
        num_epoch=epochs,
        checkpoint=prefix,
    )
    return joined(model.network.state_dict().values())


def write(folder):
    dualopt.seed(7)
    start = fit(folder / "run", 1)
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(folder, copy, dirs_exist_ok=True)
        return {"start": start, "end": fit(Path(copy, "run"), 3)}
