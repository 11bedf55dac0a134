"""The tables of formats give every set-up the same job, and our formats keep their lead."""

import pytest
import torch

from benchmarks.formats import drift, finetune, footprint, setups, widened
from benchmarks.tables import show


@pytest.mark.parametrize(
    "sigma", [1, *(pytest.param(sigma, marks=pytest.mark.huge) for sigma in (0, 2.5))]
)
def test_4_bits_end_nearer_to_32_than_the_peers(sigma):
    names = ["dualopt, 4 bits", "torchao, 4 bits", "dualopt, 4 and 8 bits", "bitsandbytes, 8 bits"]
    found = drift.distances({name: drift.MAKERS[name] for name in names}, sigma)
    four, torchao, mixed, bitsandbytes = found.values()
    assert 0 < four <= 0.6 * torchao
    if sigma >= 1:
        assert 0 < mixed <= 0.5 * bitsandbytes


@pytest.mark.huge
@pytest.mark.parametrize(
    ("setup", "least", "most"), [(setups.SMALL, 4.5, 4.6), (setups.SMALLEST, 3, 3.15)]
)
def test_a_small_setup_holds_its_bytes_and_one_gradient_more_at_the_peak(setup, least, most):
    kept, peak, parameters = footprint.measure(setup, "gpt2")
    embedding = 2 * 50257 * 768
    assert least < kept / parameters <= most
    assert 0.95 * embedding < peak - kept < 1.1 * embedding


def test_small_updates_add_up_only_with_a_master_or_stochastic_rounding(monkeypatch):
    monkeypatch.setattr(finetune, "in_new_process", lambda function, *args: function(*args))
    monkeypatch.setattr(finetune, "milliseconds", lambda name: dict.fromkeys(setups.SETUPS, 1.0))
    monkeypatch.setattr(footprint, "measure", lambda setup, name: footprint.Footprint(1, 1, 1))
    # Each step is the rate, so these add up to 5.0 of bfloat16's steps at the weights' 0.02.
    rows = show(finetune.table("tiny", steps=61))
    shares = {row["set-up"]: float(row["share of the loss reduction"].rstrip("%")) for row in rows}
    stuck = {"torch, plain bfloat16", "bitsandbytes, 8 bits", setups.CONTROL}
    expected = {setup: 0 if setup in stuck else 100 for setup in setups.SETUPS}
    assert shares == pytest.approx(expected, abs=3)


def test_a_widened_layer_rounds_the_exact_products_once(monkeypatch):
    monkeypatch.setattr(widened, "TILE", 4)
    torch.manual_seed(0)
    # Sums of these whole numbers are exact in float32, and not in bfloat16.
    x, weight, grad = (
        torch.randint(-99, 99, shape).bfloat16() for shape in [(2, 3, 9), (7, 9), (2, 3, 7)]
    )
    results = []
    for dtype in (torch.float64, torch.bfloat16):
        layer = torch.nn.Linear(9, 7, bias=False)
        layer.weight.data = weight.to(dtype)
        if dtype == torch.bfloat16:
            widened.widen_products(layer)
        y = layer(inputs := x.to(dtype).requires_grad_())
        gradients = torch.autograd.grad(y, [inputs, layer.weight], grad.to(dtype))
        results.append([result.bfloat16() for result in (y, *gradients)])
    torch.testing.assert_close(*results, rtol=0, atol=0)
