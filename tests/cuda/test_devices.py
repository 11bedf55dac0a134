"""Choosing a device, and moving tensors, layers, optimizers and programs between devices."""

import copy
import pickle

import numpy as np
import pytest

import dualopt as do
from dualopt import nn, optimizer, static
from dualopt.kernels.cuda.library import GpuUnavailableError
from tests.bits import assert_same_bits
from tests.dualopt.optimizer.catalog import both_modes, every_optimizer
from tests.dualopt.optimizer.runs import everything, run, values

pytestmark = pytest.mark.usefixtures("emulated_cupy")


@pytest.mark.parametrize(
    ("name", "index"), [("gpu", 0), ("cuda", 0), ("gpu:1", 1), ("cuda:1", 1), (do.CUDAPlace(1), 1)]
)
def test_new_tensors_are_made_on_the_chosen_gpu(name, index):
    assert do.set_device(name) == do.CUDAPlace(index) and do.get_device() == f"gpu:{index}"
    for tensor in (do.ones([2]) * 2, do.randn([2]), nn.Linear(2, 2).weight):
        assert tensor.place == do.CUDAPlace(index) and tensor._data.device.id == index


def test_a_gpu_that_is_not_there_is_refused_and_changes_nothing():
    with pytest.raises(GpuUnavailableError, match="no gpu:2: the last one is gpu:1"):
        do.set_device("gpu:2")
    assert do.get_device() == "cpu"


@pytest.mark.parametrize(("one", "other"), [("cpu", "gpu:0"), ("gpu:0", "gpu:1")])
def test_mixing_devices_names_both(one, other):
    x, y = do.ones([2]).to(one), do.ones([2]).to(other)
    for mix in (do.add, do.matmul, lambda x, y: do.concat([x, y])):
        with pytest.raises(ValueError, match=f"{one} and on {other}"):
            mix(x, y)


def test_gradients_flow_back_through_moves():
    x = do.to_tensor([1.0, 2.0], stop_gradient=False)
    moved = (x.to("gpu") * 3).to("cuda:1", "float64")
    assert moved.to("gpu:1") is moved and moved.place == do.CUDAPlace(1)
    (moved * moved).sum().backward()
    assert x.grad.place == do.CPUPlace() and x.grad.tolist() == [18, 36]


def test_a_layer_moves_with_its_gradients():
    layer = nn.Linear(2, 3)
    weight, before = layer.weight, layer.weight.numpy()
    layer(do.ones([4, 2])).sum().backward()
    layer.to("gpu:1")
    assert layer.weight is weight and weight.place == weight.grad.place == do.CUDAPlace(1)
    assert_same_bits(weight.numpy(), before)
    layer(do.ones([4, 2]).to("gpu:1")).sum().backward()
    assert weight.grad.tolist() == [[8] * 3] * 2


def test_copies_stay_on_their_gpu():
    x = do.to_tensor([1.0, 2.0], place="gpu:1")
    for twin in (copy.deepcopy(x), pickle.loads(pickle.dumps(x)), do.from_dlpack(x._data)):
        assert twin.place == do.CUDAPlace(1) and (twin + x).tolist() == [2, 4]
        assert twin._data.device.id == 1


@every_optimizer
def test_state_follows_its_parameters(case):
    def train(places):
        do.seed(0)
        layer = nn.Linear(3, 2)
        opt = case.make(layer.parameters())
        for seed, place in enumerate(places):
            layer.to(place)
            for p, g in zip(layer.parameters(), values([(3, 2), (2,)], seed=seed), strict=True):
                p.grad = do.to_tensor(g, place=place)
            opt.step()
        for state in opt.state_dict()["state"].values():
            assert all(tensor.place == layer.weight.place for tensor in state.values())
        return list(everything(opt)["state"].values()), everything(opt)["parameters"]

    assert_same_bits(train(["cpu", "gpu:0", "cpu", "gpu:0", "gpu:1"]), train(["cpu"] * 5))


@both_modes
@every_optimizer
def test_the_second_gpu_gives_the_bits_of_the_cpu(case, mode):
    expected = run(case, "bfloat16-masters-global", [mode] * 2)
    do.set_device("gpu:1")
    assert_same_bits(run(case, "bfloat16-masters-global", [mode] * 2), expected)


@pytest.mark.parametrize("source", [None, "cpu", "gpu:0", "gpu:1"])
def test_feeds_go_to_the_device_and_fetches_come_back(source):
    main, executor = static.Program(), static.Executor(do.CUDAPlace(1))
    with static.program_guard(main):
        doubled = static.data("x", [None]) * 2
    x = np.array([1.0, 2.0])
    feed = {"x": x if source is None else do.to_tensor(x, "float64", source)}
    (array,) = executor.run(main, feed, [doubled])
    (tensor,) = executor.run(main, feed, [doubled], return_numpy=False)
    assert type(array) is np.ndarray and array.tolist() == tensor.tolist() == [2, 4]
    assert tensor.place == do.CUDAPlace(1)


def test_a_startup_program_puts_parameters_on_the_executors_gpu():
    def train(place):
        do.seed(0)
        main, startup, executor = static.Program(), static.Program(), static.Executor(place)
        with static.program_guard(main, startup):
            layer = nn.Linear(2, 1)
            loss = (layer(static.data("x", [None, 2])) - 1).square().mean()
            optimizer.Adam(0.1).minimize(loss)
        executor.run(startup)
        assert layer.weight.place == place
        return [executor.run(main, {"x": [[1.0, 2.0]]}, [loss]) for _ in range(3)]

    assert_same_bits(train(do.CUDAPlace(1)), train(do.CPUPlace()))


def test_a_variable_cannot_be_moved():
    with static.program_guard(static.Program()), pytest.raises(RuntimeError, match="Executor's"):
        static.data("x", [None]).to("gpu")


def test_a_matrix_function_makes_its_constants_on_the_parameters_device():
    class Shifted(do.optimizer.Optimizer):
        def rule(self, p, g, state, hyper):
            return p - do.optimizer.rules.matrix(lambda g: g + do.eye(2), g), {}

    w = do.Parameter(do.zeros([2, 2]).to("gpu:1"))
    Shifted(1.0, [w]).minimize(w.sum())
    assert w.tolist() == [[-2, -1], [-1, -2]]
