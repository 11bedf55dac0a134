"""What products ask of cuBLASLt, seen through its stand-in."""

import contextlib
import gc
import inspect
import re
import sys
import threading
from enum import IntEnum

import numpy as np
import pytest

import dualopt
from dualopt import jit, nn
from dualopt.kernels.calls import Joinable, parts
from dualopt.kernels.cuda import cublas, products
from dualopt.kernels.cuda.cublas import load_cublaslt
from dualopt.kernels.places import device_at
from tests.bits import assert_same_bits
from tests.cuda.emulator import cublas as stand_in
from tests.cuda.emulator import machine
from tests.eager.test_products import LAYOUTS, SHAPES, assert_is_product, check_layouts, maker


@pytest.fixture(autouse=True)
def _on_the_gpu(emulated_cupy, _current_device):
    dualopt.set_device("gpu:1")


@pytest.fixture
def forms(monkeypatch):
    """The form of each launch."""
    seen, launch = [], cublas.Matmul.launch
    monkeypatch.setattr(
        cublas.Matmul, "launch", lambda self, *args: (seen.append(self._form), launch(self, *args))
    )
    return seen


def test_a_linear_map_of_a_stack_is_one_launch_in_its_own_precision(forms):
    make = maker("bfloat16")
    x, weight, bias = make((2, 3, 8)), make((8, 16)), make((16,))
    with machine.counting() as counts:
        nn.functional.linear(x, weight, bias)
    assert counts == {"launches": 1, "allocations": 1}
    ((dtype, batch, left, _, biased, _),) = forms
    assert (dtype, batch, left.rows, biased) == (dualopt.bfloat16, 1, 6, True)


@pytest.mark.parametrize("shapes", SHAPES[::2], ids=str)
def test_capture_moves_operands_but_keeps_the_form_that_chooses_the_algorithm(shapes, forms):
    make = maker("float32")
    for layout in LAYOUTS.values():
        x, y = (layout(make, shape) for shape in shapes)
        forms.clear()
        x @ y, jit.to_static(lambda x, y: x @ y)(x, y)
        assert len(forms) == 2 and forms[0] == forms[1]


def test_odd_sides_are_padded_in_panels_of_bounded_size(forms, monkeypatch):
    limits = {"_PADDING_WORK": 1, "_PADDING_SIDE": 8, "_PADDED_TO": 8, "_PANEL_BYTES": 2048}
    for name, value in limits.items():
        monkeypatch.setattr(products, name, value)
    device, make, taken = device_at(None), maker("bfloat16"), []
    scratch = device.scratch

    def poisoned(shape, dtype):
        taken.append(array := scratch(shape, dtype))
        array.view("uint8").fill(0xFF)  # NaNs
        return array

    monkeypatch.setattr(device, "scratch", poisoned)
    x, table, bias, slopes = make((72, 8)), make((57, 8)), make((57,)), make((72, 57))
    for left, right, shift in ((x, table.T, bias), (slopes, table, None), (slopes.T, x, None)):
        forms.clear(), taken.clear()
        assert_is_product(nn.functional.linear(left, right, shift), left, right, shift)
        assert len(forms) > 3
        assert all(side % 8 == 0 for f in forms for side in (f.x.leading, f.y.leading, f.y.columns))
        assert sum(array.nbytes for array in taken) < 0.6 * slopes.size * 2
    stack, other = make((3, 9, 11)), make((3, 11, 13))
    assert_is_product(stack @ other, stack, other)


def test_a_vocabulary_of_50257_reaches_cublaslt_as_one_of_50304(monkeypatch):
    device, seen = device_at(None), []
    monkeypatch.setattr(device, "scratch", lambda *form: seen.append(untouched(*form)) or seen[-1])

    def untouched(shape, dtype=dualopt.bfloat16):
        return device.xp.zeros(shape, dtype)  # its pages cost nothing until they are written

    with device.active():
        x, table, logits = map(untouched, [(8192, 768), (50257, 768), (8192, 50257)])
        for operands in ((logits, x, table.T), (x, logits, table), (table, logits.T, x)):
            seen.clear()
            calls = list(parts(device.product(*operands)))
            assert all(isinstance(call, Joinable) for call in calls)
            panels = [call.args[0]._form for call in calls if call.path == "cuBLASLt"]
            assert len(panels) == 4
            assert all(
                f.x.leading % 64 == f.y.leading % 64 == f.y.columns % 64 == 0 for f in panels
            )
            assert sum(array.nbytes for array in seen) < 300e6


@pytest.mark.parametrize("fault", ["leading dimension", "batch stride", "order"])
def test_a_planted_fault_in_a_descriptor_is_caught(fault, monkeypatch):
    stack, put = stand_in._stack, stand_in.matmul_desc_set_attribute

    def planted(address, layout, alignment):
        field = {"leading dimension": "ld", "batch stride": "STRIDED_BATCH_OFFSET"}[fault]
        wrong = vars(layout) | {field: getattr(layout, field) - 4}
        return stack(address, type(layout)(**wrong), alignment)

    def ignoring_order(descriptor, attribute, *value):
        return attribute.name == "TRANSA" or put(descriptor, attribute, *value)

    if fault == "order":
        monkeypatch.setattr(stand_in, "matmul_desc_set_attribute", ignoring_order)
    else:
        monkeypatch.setattr(stand_in, "_stack", planted)
    with pytest.raises(AssertionError):
        check_layouts("float32", [((2, 8, 8), (2, 8, 8))])


def test_descriptors_are_bounded_and_outlive_the_cache_in_a_bound_call(monkeypatch):
    monkeypatch.setattr(products, "_MOST_FORMS", 2)
    gc.collect()
    before, make = set(stand_in.living), maker("float32")
    x, y, captured = make((3, 4)), make((4, 5)), jit.to_static(lambda x, y: x @ y)
    expected = captured(x, y)
    for rows in range(4, 12):
        make((rows, 4)) @ y
    assert len(set(stand_in.living) - before) == 3 * 4  # an operation and three layouts for each
    assert_same_bits(captured(x, y), expected)


def test_threads_that_share_a_form_each_get_their_own_bias(monkeypatch):
    matmul, arrived, results = stand_in.matmul, threading.Barrier(2), {}
    x, weight = dualopt.zeros([2, 4]), dualopt.ones([4, 4])
    biases = {value: dualopt.full([4], value) for value in (1.0, 2.0)}
    nn.functional.linear(x, weight, biases[1.0])

    def after_the_other_has_had_its_chance(*args):
        with contextlib.suppress(threading.BrokenBarrierError):
            arrived.wait(0.1)
        matmul(*args)

    def work(value):
        results[value] = nn.functional.linear(x, weight, biases[value]).numpy()

    monkeypatch.setattr(stand_in, "matmul", after_the_other_has_had_its_chance)
    threads = [threading.Thread(target=work, args=(value,)) for value in biases]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert {value: np.unique(out).tolist() for value, out in results.items()} == {1: [1], 2: [2]}


def test_without_nvmath_products_go_through_cupy(monkeypatch, forms):
    monkeypatch.setattr(cublas, "load_cublaslt", load_cublaslt)
    monkeypatch.setitem(sys.modules, "nvmath.bindings.cublasLt", None)
    check_layouts("bfloat16", SHAPES[3:6])
    assert not forms and "cuda13 or cuda12 extra" in device_at(None).products.unavailable


def test_the_stand_in_has_only_what_nvmath_has():
    real = pytest.importorskip("nvmath.bindings.cublasLt")
    functions = [name for name in vars(stand_in) if re.match("matmul|matrix|create|destroy", name)]
    for name in functions:
        listed = re.match(r"\w+\((.*)\)", getattr(real, name).__doc__)[1]
        count = len(listed.split(",")) if listed else 0
        assert len(inspect.signature(getattr(stand_in, name)).parameters) == count, name
    enums = {name: e for name, e in vars(stand_in).items() if type(e) is type(IntEnum)}
    for name, members in enums.items():
        assert all(getattr(real, name)[member.name] == member for member in members)
    assert len(functions) == 13 and len(enums) > 4
    assert real.MatmulHeuristicResult(1).workspace_size == 0
