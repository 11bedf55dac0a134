"""Offloaded state takes no memory of the device, and changes no bit."""

import copy
import gc
import pickle

import cupy
import numpy as np
import pytest

import dualopt as do
from dualopt import jit, nn, optimizer
from dualopt.kernels.places import device_at
from dualopt.optimizer.base import custody_of
from dualopt.optimizer.state.store import is_offloaded
from tests.bits import assert_same_bits
from tests.cuda.emulator import machine
from tests.dualopt.optimizer.runs import Stepper, everything, parameters, values
from tests.graph.test_segments import STEADY

SHAPES = [(33, 256), (9001,), (5,), (0, 3)]
LARGE = 33 * 256 + 9001
SMALL = {"optim_bits": {"moment1": 4, "moment2": 8}, "master_bits": 24}
WIDE = {"multi_precision": True}


@pytest.fixture(autouse=True)
def _on_the_gpu(emulated_cupy):
    do.set_device("gpu:1")
    gc.collect()


def adamw(params, **options):
    return optimizer.AdamW(0.01, parameters=params, **options)


def stepped(opt, modes=("eager",)):
    params = [p for group in opt.param_groups for p in group["params"]]
    step = Stepper(opt, params)
    for seed, mode in enumerate(modes):
        step(mode, values([p.shape for p in params], params[0].dtype.name, seed))
    return opt


def made(shapes=SHAPES, **options):
    return adamw(parameters(shapes, "bfloat16"), **options)


def in_host_memory(opt):
    """Return the names of each parameter's offloaded arrays."""
    engine = custody_of(opt).engine
    states = map(engine.store.of, engine.groups.members)
    return [{name for name, tensor in state.items() if is_offloaded(tensor)} for state in states]


def pinned_bytes():
    gc.collect()
    return sum(memory.size for memory in machine.PinnedMemory.living)


@pytest.mark.parametrize(
    ("options", "bytes_each"),
    [(WIDE | {"ema_decay": 0.9, "grad_clip": nn.ClipGradByGlobalNorm(1.0)}, 16), (SMALL, 2.5)],
)
def test_both_modes_keep_their_bits_and_pin_no_more_than_the_state(options, bytes_each):
    before, modes = pinned_bytes(), ("eager", "static", "eager")
    opt = stepped(made(offload=True, **options), modes)
    assert pinned_bytes() - before == pytest.approx(bytes_each * LARGE, abs=1)
    assert_same_bits(everything(opt), everything(stepped(made(**options), modes)))


def test_matrix_state_is_offloaded_but_not_what_every_element_of_a_row_reads():
    tall, square = parameters([(1100, 2), (32, 32)])
    groups = [{"params": [tall]}, {"params": [square], "rule": optimizer.SOAP}]
    opt = optimizer.Adafactor(0.01, parameters=groups, offload=True)
    engine = custody_of(opt).engine
    states = [engine.first_state(member) for member in engine.groups.members.values()]
    large = [{name for name, t in state.items() if t.size >= 1024} for state in states]
    assert large[0] and len(large[1]) > 2 and in_host_memory(opt) == [set(), large[1]]


def test_a_group_chooses_and_explain_says_where_its_state_lies():
    first, second = parameters(SHAPES[:2], "bfloat16")
    opt = stepped(adamw([{"params": [first], "offload": True}, {"params": [second]}], **WIDE))
    assert in_host_memory(opt) == [{"master", "moment1", "moment2"}, set()]
    assert "state master: float32, 33.79 kB, of which 33.79 kB in host memory" in opt.explain()
    assert "offload: 101.4 kB of state in pinned host memory, 108 kB on the device" in opt.explain()


def test_the_device_holds_none_of_the_state_after_a_step():
    held, _ = {}, device_at(None).fault  # a word that the device's first step would make
    for offload in (False, True):
        opt = made(offload=offload, **WIDE)
        with machine.device_bytes() as taken:
            stepped(opt)
            gc.collect()
        held[offload] = taken["held"]
    assert held[False] - held[True] == 12 * LARGE and held[True] < LARGE


@pytest.mark.parametrize("saved_as", [WIDE, SMALL])
def test_a_load_converts_any_format_without_room_on_the_device(saved_as, tmp_path):
    do.save(stepped(made(offload=True, **saved_as)).state_dict(), tmp_path / "state")
    saved = do.load(tmp_path / "state", return_numpy=True)
    opt, plain = made(offload=True, **SMALL), made(**SMALL)
    with machine.device_bytes() as taken:
        opt.set_state_dict(saved)
    assert taken["peak"] < LARGE / 4 and len(in_host_memory(opt)[0]) == 3
    plain.set_state_dict(saved)
    assert_same_bits(everything(stepped(opt)), everything(stepped(plain)))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_of_the_optimizer_and_of_its_state_dict_stay_off_the_device(clone):
    opt = stepped(made(offload=True, **WIDE))
    with machine.device_bytes() as taken, device_at(None).active():
        twin, _ = clone((opt, opt.state_dict()))
    assert taken["peak"] < 5 * LARGE  # the parameters and their gradients
    assert in_host_memory(twin) == in_host_memory(opt)
    assert_same_bits(everything(stepped(twin)), everything(stepped(opt)))


def test_state_follows_its_parameter_to_the_cpu_and_back():
    def run(**options):
        layer, before = nn.Linear(64, 64, bias_attr=False), pinned_bytes()
        layer.weight.set_value(np.ones([64, 64], "float32"))
        opt, pinned = adamw(layer.parameters(), **options), []
        for place in ("gpu:1", "cpu", "gpu:1"):
            layer.to(place)
            opt.minimize((layer.weight * layer.weight).sum())
            pinned.append(pinned_bytes() - before)
        return everything(opt), pinned

    (found, pinned), (expected, _) = run(offload=True), run()
    assert pinned == [8 * 64 * 64, 0, 8 * 64 * 64]
    assert_same_bits(found, expected)


def test_a_steady_step_is_one_graph_and_follows_a_load():
    def run(**options):
        (w,) = parameters([(4096,)])
        opt = adamw([w], **options)

        @jit.to_static
        def step():
            opt.minimize((w * w).sum())
            opt.clear_grad()

        for _ in range(2):
            for _ in range(STEADY):
                with machine.counting() as counts:
                    step()
            assert counts == {"graphs": 1}
            opt.set_state_dict(opt.state_dict())
        return everything(opt)

    assert_same_bits(run(offload=True), run())


def test_the_host_waits_for_queued_steps_before_it_reads_or_frees():
    def run(**options):
        (w,) = parameters([(4096,)])
        opt = adamw([w], **options)
        opt.minimize(w.sum())
        with machine.held(), machine.counting() as counts:
            opt.step()
            state = opt.state_dict()["state"]["0"]["moment1"].numpy()
            opt.step()
            del opt
            gc.collect()
        return state, w.numpy(), counts["early frees"]

    before = pinned_bytes()
    assert_same_bits(run(offload=True), run())
    assert pinned_bytes() == before


def test_memory_that_is_dropped_during_a_capture_is_freed_after_it(emulated_cupy):
    before, device = pinned_bytes(), device_at(None)
    arrays = [device.offloaded_zeros((4096,), np.dtype("uint8")) for _ in range(2)]
    with emulated_cupy.cuda.Stream() as stream:
        stream.begin_capture(None)
        arrays.pop()
        stream.end_capture()
    assert pinned_bytes() - before == 8192
    arrays.pop()
    assert pinned_bytes() == before


def test_a_load_that_cannot_pin_says_so_and_changes_nothing(emulated_cupy, monkeypatch):
    def refuse(size):
        raise cupy.cuda.runtime.CUDARuntimeError(2)

    opt = stepped(made(offload=True, **WIDE))
    expected, saved = everything(opt), stepped(made(**WIDE), ["eager"] * 2).state_dict()
    monkeypatch.setattr(emulated_cupy.cuda, "PinnedMemory", refuse)
    with pytest.raises(MemoryError, match="offload could not pin 33,792 more bytes"):
        opt.set_state_dict(saved)
    assert_same_bits(everything(opt), expected)


def test_the_pure_function_returns_offloaded_state_and_is_not_recorded():
    def run(**options):
        opt = adamw(None, **WIDE, **options).init(params := parameters(SHAPES, "bfloat16"))
        function, states = opt.get_function(), [opt.state]
        for seed in range(2):
            params, state = function(params, values(SHAPES, "bfloat16", seed), states[-1])
            states.append(state)
        return function, params, states

    function, params, states = run(offload=True)
    assert [sum(map(is_offloaded, state)) for state in states] == [6, 6, 6]
    ends = ([t.numpy() for own in (p, *s) for t in own] for p, s in [(params, states), run()[1:]])
    assert_same_bits(*ends)
    with pytest.raises(RuntimeError, match="recorded with offload=True"):
        jit.to_static(lambda: function(params, params, states[0]))()
