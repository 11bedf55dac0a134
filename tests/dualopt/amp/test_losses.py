"""Under `auto_cast`, a loss is that of its input in float32."""

import pytest

import dualopt
from dualopt import amp, nn
from tests.bits import assert_same_bits

LOSSES = {
    "cross-entropy": lambda x: nn.CrossEntropyLoss()(x, [0, 1, 2]),
    "each sample's": lambda x: nn.CrossEntropyLoss(reduction="none")(x, [0, 1, 2]),
    "weighted": lambda x: nn.CrossEntropyLoss([1.0, 2, 3, 4], label_smoothing=0.1)(x, [0, 1, 2]),
    "soft": lambda x: nn.CrossEntropyLoss(soft_label=True)(x, dualopt.full([3, 4], 0.25)),
    "squared": lambda x: nn.functional.mse_loss(input=x, label=x * 512, reduction="sum"),
}


@pytest.mark.parametrize("options", [{}, {"level": "O2", "use_promote": False}])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_float32_whatever_its_input(name, dtype, options):
    x = dualopt.randn([3, 4]).astype(dtype)
    with amp.auto_cast(dtype=dtype, **options):
        loss = LOSSES[name](x)
    assert loss.dtype == "float32"
    assert_same_bits(loss, LOSSES[name](x.astype("float32")))
    with amp.auto_cast(False):
        assert LOSSES[name](x).dtype == dtype
