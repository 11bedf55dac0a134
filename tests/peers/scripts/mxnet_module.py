"""Train with MXNet's own Module, in its own environment: `mxnet_module.py GIVEN FOUND LOAD...`."""

import sys

import numpy as np

np.bool = bool  # MXNet 1.9 still imports this alias

import mxnet as mx  # noqa: E402

given, loads = dict(np.load(sys.argv[1])), [int(load) for load in sys.argv[3:]]
x, y = given.pop("x"), given.pop("y")
hidden = mx.sym.tanh(mx.sym.FullyConnected(mx.sym.Variable("data"), num_hidden=70, name="0"))
network = mx.sym.SoftmaxOutput(
    mx.sym.FullyConnected(hidden, num_hidden=5, name="2"), name="softmax"
)
module = mx.mod.Module(
    network, context=[mx.cpu(k) for k in range(len(loads))], work_load_list=loads
)
weights = {name.replace(".", "_"): mx.nd.array(array.T) for name, array in given.items()}
options = {"learning_rate": 0.1, "momentum": 0.9}
module.fit(
    mx.io.NDArrayIter(x[:48], y[:48], 12), arg_params=weights, optimizer_params=options, num_epoch=5
)

found = {name: module.get_params()[0][name.replace(".", "_")].asnumpy().T for name in given}
found["padded"] = module.predict(mx.io.NDArrayIter(x, y, 12)).asnumpy()
metrics = ["acc", "ce", mx.metric.TopKAccuracy(2)]
found.update(module.score(mx.io.NDArrayIter(x[:48], y[:48], 12), metrics))
np.savez(sys.argv[2], **found)
