"""A query that may see no key attends to nothing."""

import numpy as np
import pytest

import dualopt
from dualopt import amp, nn
from tests.bits import assert_same_bits
from tests.dualopt.nn.checks import assert_gradient_matches_differences, assert_modes_agree

attend = nn.functional.scaled_dot_product_attention

X = np.random.default_rng(0).normal(size=(2, 4, 2, 3))
# The first sequence is padded on the left, and the second is all padding.
VISIBLE = np.array([[False, True, True, True], [False] * 4]).reshape(2, 1, 1, 4)
MASKS = {"bool": VISIBLE, "int": VISIBLE.astype("int64"), "added": np.where(VISIBLE, 0, -np.inf)}


def formula(x, causal):
    allowed = VISIBLE & (np.tri(4, dtype=bool) if causal else True)
    raised = np.exp(np.einsum("bqhd,bkhd->bhqk", x, x) / np.sqrt(3)) * allowed
    weights = raised / np.maximum(raised.sum(-1, keepdims=True), 1e-300)
    return np.einsum("bhqk,bkhd->bqhd", weights, x)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", MASKS)
def test_a_hidden_row_gives_zeros_and_right_gradients(mask, causal):
    def function(x):
        return attend(x, x, x, dualopt.to_tensor(MASKS[mask]), is_causal=causal)

    got = function(dualopt.to_tensor(X)).numpy()
    np.testing.assert_allclose(got, formula(X, causal), rtol=1e-12, atol=1e-14)
    assert not got[1].any() and got[0, 0].any() != causal
    assert_gradient_matches_differences(function, X)
    assert_modes_agree(lambda x: function(x.reshape(X.shape)), X)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("padding", [-np.inf, -1e9, -65504, np.finfo("float32").min])
def test_no_amount_of_padding_lets_a_causal_row_see_the_future(padding, dtype):
    mask = dualopt.to_tensor(np.where(VISIBLE, 0, padding), "float32")
    x, other = dualopt.to_tensor(X, dtype, stop_gradient=False), X.copy()
    other[:, 1:] += 100
    first = [
        attend(x, x, v, mask, is_causal=True)[:, 0] for v in (x, dualopt.to_tensor(other, dtype))
    ]
    assert first[0].tolist() == first[1].tolist()
    first[0].sum().backward()
    assert dualopt.isfinite(x.grad).all()


@pytest.mark.parametrize("mask", MASKS)
def test_the_layer_gives_a_hidden_row_no_weights_and_its_bias(mask):
    layer = nn.MultiHeadAttention(6, 2, need_weights=True)
    layer.out_proj.bias.set_value(np.arange(6.0))
    x = dualopt.to_tensor(X.reshape(2, 4, 6), "float32", stop_gradient=False)
    out, weights = layer(x, attn_mask=dualopt.to_tensor(MASKS[mask]))
    out.sum().backward()
    assert out[1].tolist() == [list(range(6))] * 4
    assert not weights[1].any() and not x.grad[1].any()
    assert all(dualopt.isfinite(p.grad).all() for p in layer.parameters())


@pytest.mark.parametrize("white", [None, ["softmax"]])
def test_a_mask_that_hides_nothing_changes_no_bit_under_auto_cast(white):
    layer, x = nn.MultiHeadAttention(6, 2, need_weights=True), dualopt.randn([2, 4, 6])
    with amp.auto_cast(custom_white_list=white):
        assert_same_bits(layer(x, attn_mask=dualopt.ones([4, 4], "bool")), layer(x))
