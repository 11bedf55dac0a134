"""No argument is read as something else: names, flags, sizes, integers and raw bits."""

import inspect

import numpy as np
import pytest

import dualopt
from dualopt import nn, static
from tests.bits import assert_same_bits
from tests.dualopt.nn.checks import recorded


def public_callables(module):
    """Yield each function, method and constructor below a module, with its public name."""
    for name in module.__all__:
        path, item = f"{module.__name__}.{name}", getattr(module, name)
        if inspect.ismodule(item):
            yield from public_callables(item)
        elif inspect.isclass(item):
            for key, member in inspect.getmembers(item):
                function = getattr(member, "__func__", member)
                if inspect.isfunction(function) and (key == "__init__" or key[0] != "_"):
                    yield f"{path}.{key}", function
        elif inspect.isfunction(item):
            yield path, item


def parameters_that(wanted):
    # BucketingModule hands its calls on to Module's, which come later and stand for both.
    once = {inspect.unwrap(f): (path, f) for path, f in public_callables(dualopt)}
    for path, function in once.values():
        listed = list(inspect.signature(function).parameters.values())
        yield from ((path, function, listed, p) for p in listed if wanted(p))


def unrefused(wanted, value, message):
    """Return the parameters that let a value through, by keyword or by position, and a count."""
    found, missed = list(parameters_that(wanted)), []
    for path, function, listed, parameter in found:
        calls = [((), {parameter.name: value})]
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            calls.append(((*[None] * listed.index(parameter), value), {}))
        for args, kwargs in calls:
            with pytest.raises(Exception) as caught:
                function(*args, **kwargs)
            if message.format(parameter.name) not in str(caught.value):
                missed.append(f"{path}({parameter.name})")
    return sorted(set(missed)), len(found)


def test_every_public_name_refuses_what_is_no_string():
    missed, count = unrefused(
        lambda p: p.name == "name" and p.default is not p.empty, 3, "got 3 as its `{}`"
    )
    assert missed == [] and count > 130


def test_every_public_flag_refuses_a_string():
    missed, count = unrefused(
        lambda p: p.annotation in (bool, bool | None, "bool", "bool | None"),
        "False",
        "{} must be True or False, got 'False'",
    )
    assert missed == [] and count > 100


def test_a_string_or_none_is_still_a_positional_name():
    x = dualopt.to_tensor([[1.5, 2.5]])
    for name in ("mine", None):
        assert x.reshape([2], name).shape == x.reshape(2, name).shape == [2]
        assert x.round(name).tolist() == [[2, 2]]
        assert dualopt.ones(2, "int32", name).tolist() == [1, 1]
        assert nn.ReLU(name)(x).tolist() == x.tolist()


@pytest.mark.parametrize("flag", [True, 1, np.True_, False, 0, None])
def test_a_flag_takes_what_plainly_is_one(flag):
    assert dualopt.ones([2]).sum(keepdim=flag).ndim == bool(flag)


def test_sizes_may_come_one_by_one():
    x = dualopt.arange(24).reshape(4, 6)
    assert_same_bits(x.reshape(-1, np.int64(3)), np.arange(24).reshape(8, 3))
    assert dualopt.reshape(x, 2, 3, 4, name="mine").shape == [2, 3, 4]
    assert dualopt.ones([1]).expand(4, 6).shape == [4, 6]
    for make in (dualopt.ones, dualopt.zeros, dualopt.rand, dualopt.randn):
        made = make(2, 3, dtype="float64")
        assert (made.shape, made.dtype) == ([2, 3], "float64")
    assert dualopt.ones(2, np.int32).dtype == "int32"
    (got,) = recorded(lambda x: [x.reshape(x.shape[0], 2, -1)], x.numpy())
    assert got.shape == (4, 2, 3)
    with pytest.raises(TypeError, match="got 3 as its `name`"):
        x.reshape([-1], 3)


def test_two_separate_axes_are_swapped_and_more_are_refused():
    array = np.arange(24).reshape(2, 3, 4)
    for axes in [(0, 2), (-1, -2), (1, 1)]:
        assert_same_bits(dualopt.to_tensor(array).transpose(*axes), array.swapaxes(*axes))
    with pytest.raises(TypeError, match="a list of all axes, or two axes to swap"):
        dualopt.to_tensor(array).transpose(2, 0, 1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("decimals", [-2, 0, 1, 3])
def test_round_keeps_decimals_as_numpy_does_in_both_modes(decimals, dtype):
    x = np.append(np.random.default_rng(0).normal(0, 300, 50), [0.25, -0.75, 250]).astype(dtype)
    assert_same_bits(dualopt.to_tensor(x).round(decimals), x.round(decimals))
    assert_same_bits(recorded(lambda x: [x.round(decimals)], x), [x.round(decimals)])


def test_round_neither_overflows_nor_passes_a_gradient():
    x = dualopt.to_tensor([3e38, -np.inf, 1.25, 0.0], stop_gradient=False)
    for decimals in (2, 50, 308):
        assert_same_bits(x.round(decimals), x)
    x.round(2).sum().backward()
    assert x.grad.tolist() == [0] * 4
    assert dualopt.to_tensor([1000.5], "float16").round(2).tolist() == [1000.5]
    assert dualopt.to_tensor([15]).round(1).tolist() == [15]
    with pytest.raises(TypeError, match="needs floats"):
        dualopt.to_tensor([15]).round(-1)


def test_a_saved_program_keeps_decimals_masks_and_range_checks(tmp_path):
    def compute(x):
        rows = x.reshape(1, -1, 1, 1)
        hidden = dualopt.zeros([1], "bool")
        attended = nn.functional.scaled_dot_product_attention(rows, rows, rows, hidden)
        return [x.round(2), dualopt.to_tensor(x, "int8"), attended]

    with static.program_guard(main := static.Program()):
        fetches = compute(x := static.data("x", [None]))
    static.save_inference_model(tmp_path / "m", x, fetches, run := static.Executor(), program=main)
    program, _, fetches = static.load_inference_model(tmp_path / "m", run)
    given = np.array([1.234, -5.678], "float32")
    assert_same_bits(run.run(program, {"x": given}, fetches), compute(dualopt.to_tensor(given)))
    with pytest.raises(ValueError, match="does not fit int8"):
        run.run(program, {"x": given * 100}, fetches)


# Each puts a number into int8, and may write the tensor that it is given.
NARROWINGS = {
    "full": lambda t, n: dualopt.full([2], n, "int8"),
    "full of a float": lambda t, n: dualopt.full([2], float(n), "int8"),
    "full_like": lambda t, n: dualopt.full_like(t, n),
    "fill_": lambda t, n: t.fill_(n),
    "to_tensor": lambda t, n: dualopt.to_tensor([0, n], "int8"),
    "to_tensor of floats": lambda t, n: dualopt.to_tensor(np.array([0.0, n]), "int8"),
    "to_tensor of a tensor": lambda t, n: dualopt.to_tensor(dualopt.to_tensor([0, n]), "int8"),
    "arange": lambda t, n: dualopt.arange(0, 2 * n, n, "int8"),
    "linspace": lambda t, n: dualopt.linspace(0, n, 2, "int8"),
    "set_value": lambda t, n: t.set_value(np.array([1, n])) or t,
    "set_value of a tensor": lambda t, n: t.set_value(dualopt.to_tensor([1, n])) or t,
    "assign": lambda t, n: dualopt.assign([1, n], t),
    "assign of a tensor": lambda t, n: dualopt.assign(dualopt.to_tensor([1, n]), t),
    "setitem": lambda t, n: t.__setitem__(1, n) or t,
    "setitem by a list": lambda t, n: t.__setitem__([1], dualopt.to_tensor([n])) or t,
    "add_": lambda t, n: t.add_(dualopt.to_tensor([0, n])),
    "operand": lambda t, n: t + n,
    "NumPy operand": lambda t, n: t + np.int64(n),
    "where": lambda t, n: dualopt.where(t != 0, t, n),
    "scale": lambda t, n: (t + 1).scale(float(n)),
    "initializer": lambda t, n: nn.initializer.Constant(n)(t) or t,
}


@pytest.mark.parametrize("name", NARROWINGS)
def test_an_integer_dtype_takes_its_extremes_and_nothing_beyond(name):
    for fits, beyond in [(127, 128), (-128, -129)]:
        assert NARROWINGS[name](dualopt.zeros([2], "int8"), fits).tolist()[-1] == fits
        with pytest.raises(ValueError, match=rf"{beyond}(\.0)? does not fit int8"):
            NARROWINGS[name](target := dualopt.zeros([2], "int8"), beyond)
            target.numpy()  # a GPU raises when the host next waits
        assert target.tolist() == [0, 0]


@pytest.mark.parametrize(
    "call",
    [
        lambda: dualopt.to_tensor([np.nan], "int32"),
        lambda: dualopt.to_tensor([2.0**63], "int64"),
        lambda: dualopt.full([1], 2**63, "int64"),
        lambda: dualopt.full([1], np.inf, "int64"),
        lambda: dualopt.randperm(129, "int8"),
        lambda: dualopt.ones([129]).argmax(dtype="int8"),
        lambda: recorded(lambda x: [dualopt.full([1], x.shape[0], "int8")], np.ones(128)),
    ],
)
def test_infinities_positions_and_sizes_must_fit_too(call):
    with pytest.raises(ValueError, match="does not fit int"):
        call()


@pytest.mark.parametrize(
    "write",
    [
        lambda w, bits: w.set_value(bits),
        lambda w, bits: dualopt.assign(bits, w),
        lambda w, bits: w.__setitem__(..., bits),
        lambda w, bits: nn.initializer.Assign(bits)(w),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_raw_bfloat16_bits_do_not_become_weights(write, dtype):
    weight, bits = dualopt.zeros([1], dtype), np.array([16192], "uint16")
    with pytest.raises(TypeError, match="raw bits of bfloat16"):
        write(weight, bits)
    assert weight.tolist() == [0]
    write(weight, bits.view(dualopt.bfloat16))
    assert weight.tolist() == [0.75]
    assert dualopt.assign(bits, dualopt.zeros([1], "int64")).tolist() == [16192]
