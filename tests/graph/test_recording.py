"""Guards, default programs, `data`, printing, and what cannot be done while recording."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dualopt as do
from dualopt import static
from dualopt.graph import recording


def test_a_program_prints_its_feeds_parameters_constants_and_ops():
    w = do.Parameter(do.ones([3, 2]), name="printed.weight")
    with static.program_guard(main := static.Program()):
        hidden = static.data("my input", [None, 3]) @ w
        ((hidden + do.to_tensor([1.0, 2.0])) * 0.5).sum(axis=1)
    assert str(main).splitlines() == [
        "program('my input': float32[None, 3]):",
        "  parameter printed.weight: float32[3, 2]",
        "  tensor $1: float32[2]",
        "  %0: float32[None, 2] = matmul('my input', printed.weight)",
        "  %1: float32[None, 2] = add(%0, $1)",
        "  %2: float32[None, 2] = multiply(%1, 0.5)",
        "  %3: float32[None] = sum(%2, axes=(1,), keepdim=False)",
    ]
    assert repr(main) == "<Program of 4 ops, fed by ['my input']>"


def test_guards_nest_and_end_on_an_error():
    outer, startup, inner = static.Program(), static.Program(), static.Program()
    with pytest.raises(KeyError), static.program_guard(outer, startup):
        with static.program_guard(inner):
            do.ones([1]).exp()
            assert static.default_startup_program() is startup
        assert static.default_main_program() is outer
        do.ones([1])
        raise KeyError
    assert do.in_dynamic_mode()
    assert (len(outer), len(inner)) == (1, 2)


def test_enable_static_records_into_the_default_program(monkeypatch):
    monkeypatch.setattr(
        recording, "_default", recording.Recorder(static.Program(), static.Program())
    )
    main = static.default_main_program()
    do.enable_static()
    with static.program_guard(static.Program()):
        do.ones([1])
    doubled = static.data("x", [None]) * 2
    assert not do.in_dynamic_mode() and len(main) == 1
    assert static.Executor().run(feed={"x": [4.0]}, fetch_list=[doubled])[0].tolist() == [8]
    do.disable_static()
    assert do.ones([1]).tolist() == [1] and len(main) == 1


def test_recording_in_one_thread_leaves_the_others_eager():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with static.program_guard(main := static.Program()):
            assert pool.submit(lambda: do.ones([1]).tolist()).result() == [1]
    assert len(main) == 0


def test_free_sizes_work_in_shapes_and_in_arithmetic():
    with static.program_guard(main := static.Program()):
        x = static.data("x", [-1, 4])
        rows = x.shape[0]
        assert x.shape == [None, 4] == x.reshape([rows, -1]).shape
        fetches = [x.sum() / rows, do.arange(2 * rows), x[: rows // 2, 0], do.ones([12 // rows])]
    for n in (2, 6):
        results = static.Executor().run(main, {"x": np.ones((n, 4))}, fetches)
        assert [r.tolist() for r in results] == [
            4,
            [*range(2 * n)],
            [1] * (n // 2),
            [1] * (12 // n),
        ]


@pytest.mark.parametrize(
    "use", [bool, float, np.asarray, do.Tensor.numpy, lambda v: v.set_value(v)]
)
def test_reading_a_variable_says_why_it_fails_and_what_to_use(use):
    with static.program_guard(static.Program()):
        positive = static.data("x", []) > 0
        with pytest.raises(RuntimeError, match="only while that runs.*where.*fetch_list"):
            use(positive)


@pytest.mark.parametrize("use", [len, list, lambda x: range(x.shape[0]), lambda x: max(x.size, 1)])
def test_branching_on_a_free_size_is_refused(use):
    with static.program_guard(static.Program()), pytest.raises(TypeError, match="declared None"):
        use(static.data("x", [None]))


def test_a_variable_is_refused_outside_its_program(net):
    with pytest.raises(RuntimeError, match="outside its program_guard"):
        net.x * 2
    with static.program_guard(static.Program()), pytest.raises(ValueError, match="another program"):
        net.x * 2


def test_a_stale_result_of_parameters_is_refused_unless_detached(net):
    doubled = net.w * 2
    with static.program_guard(net.main):
        with pytest.raises(ValueError, match="before recording began"):
            net.x * doubled
        assert (net.x * doubled.detach()).shape == [None, 2]


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        (("x", [1]), ValueError, "already has a feed named 'x'"),
        (("", [1]), TypeError, "non-empty string"),
        (("y", [-2]), ValueError, "at least -1"),
        (("y", [1], "text"), TypeError, "dtype must be one of"),
        (("y", [1], "float32", 1), ValueError, "lod_level must be 0"),
    ],
)
def test_data_refuses_a_bad_declaration(net, args, error, message):
    with static.program_guard(net.main), pytest.raises(error, match=message):
        static.data(*args)


def test_data_needs_a_program():
    with pytest.raises(RuntimeError, match="program_guard.*enable_static"):
        static.data("x", [1])


@pytest.mark.parametrize(
    ("op", "error", "message"),
    [
        (lambda x: x + do.ones([2]), ValueError, "do not broadcast"),
        (lambda x: x.split(2)[0], ValueError, "size 3 cannot be cut"),
        (lambda x: x[[3]], IndexError, "index 3 is out of range"),
    ],
)
def test_an_error_in_a_run_names_the_line_that_recorded_the_op(op, error, message):
    with static.program_guard(main := static.Program()):
        result = op(static.data("x", [None]))
    with pytest.raises(error, match=message) as caught:
        static.Executor().run(main, {"x": [1.0, 2.0, 3.0]}, [result])
    assert f"recorded at {__file__}:{op.__code__.co_firstlineno})" in str(caught.value)


def test_the_users_line_is_found_behind_no_grad():
    with static.program_guard(main := static.Program()):
        x = static.data("x", [None])
        largest, line = do.no_grad(do.max)(x), inspect.currentframe().f_lineno
    with pytest.raises(ValueError, match=f"test_recording.py:{line}"):
        static.Executor().run(main, {"x": []}, [largest])


def test_a_picture_has_a_node_for_each_value_and_keeps_names_as_text():
    total = do.zeros([])
    with static.program_guard(main := static.Program()):
        do.assign(static.data('a"\\\n&', []) * 2, total)
    name = r"""'a\"\\\\\\n&amp;'"""
    assert main.to_dot().splitlines() == [
        "digraph program {",
        rf'  n0 [shape=ellipse, label="{name}\nfloat32[]"];',
        r'  n1 [shape=cylinder, label="$0\nfloat32[]"];',
        rf'  n2 [shape=box, label="multiply({name}, 2.0)\n%0: float32[]"];',
        '  n3 [shape=box, label="write($0, %0)"];',
        "  n0 -> n2;",
        "  n1 -> n3;",
        "  n2 -> n3;",
        "  n3 -> n1 [style=dashed];",
        "}",
    ]
