"""auto_cast and decorate, and whole runs in float16."""

import numpy as np
import pytest
from sklearn.datasets import load_digits

import dualopt
from dualopt import amp, nn, optimizer, static
from tests.bits import assert_same_bits


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "float16 float16 float32 float32"),
        ({"dtype": "bfloat16"}, "bfloat16 bfloat16 float32 float32"),
        ({"level": "O2", "use_promote": False}, "float16 float16 float16 float32"),
        ({"level": "OD"}, "float16 float32 float32 float32"),
        ({"enable": False}, "float32 float32 float32 float32"),
        ({"custom_white_list": ["exp", "elementwise_add"]}, "float16 float16 float16 float16"),
        ({"custom_black_list": ["matmul"]}, "float32 float32 float32 float32"),
    ],
)
def test_each_op_gets_the_dtype_of_its_list_and_gradients_that_of_their_parameter(
    options, expected
):
    layer = nn.Linear(2, 2)
    with amp.auto_cast(**options):
        y = layer(dualopt.ones([1, 2]))
        results = [y, y * 2, y + dualopt.ones([2]), y.exp()]
        results[-1].sum().backward()
    assert " ".join(result.dtype.name for result in results) == expected
    assert layer.weight.grad.dtype == "float32"


RELEASED = """abs add ceil conv2d cos divide embedding erf exp expm1 first_max floor gelu gelu_tanh
labelled_mean layer_norm linear log log1p log_softmax matmul max maximum mean min minimum multiply
neg nll pow relu remainder round sigmoid sign silu sin softmax sqrt subtract sum tanh unfold where
"""


@pytest.mark.parametrize(
    ("option", "dtype"), [("custom_white_list", "float16"), ("custom_black_list", "float32")]
)
def test_the_lists_take_every_released_name_and_steer_the_ops_that_replaced_them(option, dtype):
    functional, main = nn.functional, static.Program()
    with static.program_guard(main), amp.auto_cast(**{option: RELEASED.split()}):
        x = static.data("x", [2, 2, 4, 4], "bfloat16")
        results = [
            functional.conv2d(x, x),
            functional.adaptive_avg_pool2d(x, 2),
            functional.scaled_dot_product_attention(x, x, x),
        ]
    assert [result.dtype.name for result in results] == [dtype] * 3


def test_a_half_precision_product_is_summed_in_float32_and_float64_is_left():
    with amp.auto_cast(dtype="bfloat16"):
        assert (dualopt.ones([1024]) @ dualopt.ones([1024])).item() == 1024
        assert (dualopt.ones([1], "float64") @ dualopt.ones([1], "float64")).dtype == "float64"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: amp.auto_cast(level="O3"), "level"),
        (lambda: amp.auto_cast(dtype="float32"), "float16 or bfloat16"),
        (lambda: amp.auto_cast(custom_white_list=["matmull"]), "matmull"),
        (lambda: amp.auto_cast(True, ["exp"], ["exp"]), "in both custom_white_list and"),
        (lambda: amp.decorate(nn.ReLU(), master_grad=True), "master_grad"),
        (lambda: amp.GradScaler(incr_ratio=1), "incr_ratio"),
    ],
)
def test_a_bad_option_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_decorate_converts_all_but_the_excluded_layers_and_turns_masters_on():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    opt = optimizer.SGD(parameters=model.parameters())
    assert amp.decorate(model, opt, "O2", "bfloat16", excluded_layers=model[1]) == (model, opt)
    assert [p.dtype.name for p in model.parameters()] == ["bfloat16"] * 2 + ["float32"] * 2
    assert "bfloat16, masters" in opt.explain()


def _learn_digits(level, mode):
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = (images[order] / 16).astype("float32"), labels[order]
    dualopt.seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    opt = optimizer.AdamW(0.01, parameters=model.parameters())
    amp.decorate(model, opt, "O2" if level == "O2" else "O1")
    scaler = amp.GradScaler(level != "O0", 2.0**24, incr_every_n_steps=20)

    def step(x, y):
        with amp.auto_cast(level=level):
            loss = nn.functional.cross_entropy(model(x), y)
        scaler.minimize(opt, scaler.scale(loss))
        opt.clear_grad()

    main, executor, skips = static.Program(), static.Executor(), []
    with static.program_guard(main):
        step(static.data("x", [None, 64]), static.data("y", [None], "int64"))
    for start in list(range(0, 1400, 70)) * 12:
        x, y = images[start : start + 70], labels[start : start + 70]
        if mode == "eager":
            step(dualopt.to_tensor(x), dualopt.to_tensor(y))
        else:
            executor.run(main, {"x": x, "y": y})
        skips.append(scaler.last_step_skipped())
    guesses = model(dualopt.to_tensor(images[1400:])).argmax(axis=1).numpy()
    return np.mean(guesses == labels[1400:]), skips, [model.state_dict(), opt.state_dict()]


@pytest.mark.host_only
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_float16_overflows_recovers_and_learns_as_float32_does_in_both_modes(level):
    accuracy, skips, state = eager = _learn_digits(level, "eager")
    assert_same_bits(_learn_digits(level, "static"), eager)
    assert skips[0] and any(skips[40:]) and sum(skips) < 30
    assert int(state[1]["state"]["0"]["step"]) == skips.count(False)
    assert accuracy >= max(0.95, _learn_digits("O0", "static")[0] - 0.01)
