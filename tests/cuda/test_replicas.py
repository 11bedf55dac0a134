"""Replicas on different devices, with the store on any of them."""

import pytest

import dualopt
from dualopt import amp, nn, optimizer
from dualopt.module import Module, Monitor
from tests.bits import assert_same_bits
from tests.dualopt.parallel.setups import assert_close, batches, network, train


@pytest.mark.usefixtures("emulated_cupy")
def test_two_gpus_and_the_host_train_as_three_replicas_on_the_host():
    def run(context, kind, on_store):
        module = Module(network("float64", noisy=True), nn.CrossEntropyLoss(), context=context)
        module.bind([("data", (9, 23))], [("label", (9,))], inputs_need_grad=True)
        module.init_params()
        module.install_monitor(monitor := Monitor(1))
        opt, scaler = optimizer.Momentum(0.1, 0.9), amp.GradScaler()
        module.init_optimizer(kind, opt, update_on_kvstore=on_store, scaler=scaler)
        train(module, batches([9, 9], "float64"))
        monitor.tic()
        result = train(module, batches([9], "float64"))["weights"]
        result |= {name: value for _, name, value in monitor.toc() if name.endswith("_grad")}
        return result | {
            "out": module.get_outputs()[0].numpy(),
            "in": module.get_input_grads()[0].numpy(),
        }

    mixed = ["gpu:1", "gpu:0", "cpu:3"]
    results = [run(mixed, kind, on) for kind in ("local", "device") for on in (True, False)]
    assert_close(results[0], run(["cpu"] * 3, "local", True))
    assert_same_bits(results[1:], results[:1] * 3)
    assert dualopt.get_device() == "cpu"
