"""A small network trains and scores as under MXNet 1.9.1's Module."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from dualopt import metric, nn
from dualopt.io import NDArrayIter
from dualopt.module import Module
from tests.dualopt.parallel.setups import arrays, assert_close, batches, contexts, network

PYTHON = Path(__file__).parents[2] / ".venv-mxnet/bin/python"  # `make test-peers` builds it


@pytest.mark.parametrize("loads", [[1], [1, 1], [2, 1]])
def test_weights_predictions_and_metrics_match(loads, tmp_path):
    ((x,), (y,)), net = ((batch := batches([53])[0]).data, batch.label), network()
    files = tmp_path / "given.npz", tmp_path / "found.npz"
    np.savez(files[0], x=x, y=y, **arrays(net.state_dict()))
    script = Path(__file__).parent / "scripts/mxnet_module.py"
    subprocess.run([PYTHON, "-I", script, *files, *map(str, loads)], check=True)

    module = Module(net, nn.CrossEntropyLoss(), context=contexts(len(loads)), work_load_list=loads)
    whole, options = NDArrayIter(x[:48], y[:48], 12), {"learning_rate": 0.1, "momentum": 0.9}
    module.fit(whole, optimizer="momentum", optimizer_params=options, num_epoch=5)
    ours = arrays(module.get_params()[0])
    ours["padded"] = nn.functional.softmax(module.predict(NDArrayIter(x, y, 12))).numpy()
    ours.update(module.score(whole, ["acc", "ce", metric.TopKAccuracy(2)]))
    assert_close(ours, dict(np.load(files[1])), 2e-6)
