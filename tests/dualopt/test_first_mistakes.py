"""A mistake that a PyTorch user makes at first gets an error that says what to write."""

import pytest

import dualopt
from dualopt import io, nn, optimizer

pytestmark = pytest.mark.host_only


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda w: w[0].sum(dim=0), "'dim'. Pass axis="),
        (lambda w: dualopt.exp(input=w[0]), "Pass x="),
        (lambda w: dualopt.to_tensor([1.0], requires_grad=True), "stop_gradient=False"),
        (lambda w: nn.Linear(2, 2, bias=False), "bias_attr=False"),
        (lambda w: nn.LayerNorm(2, eps=0.1), "Pass epsilon="),
        (lambda w: nn.LSTM(2, 2, batch_first=True), "time_major=False"),
        (lambda w: nn.GRU(2, 2, bidirectional=True), 'bidirect"'),
        (lambda w: io.DataLoader([1], sampler=[0]), "batch_sampler=io.BatchSampler"),
        (lambda w: io.DataLoader(io.TensorDataset), "pass an instance"),
        (lambda w: optimizer.Adam(w, lr=0.1), "'lr': pass learning_rate=.*dualopt.torch"),
        (lambda w: optimizer.Adam(w), "learning_rate must be a number.*as parameters="),
        (lambda w: optimizer.Adam(0.1, w), "beta1 must be a number.*as parameters="),
        (lambda w: optimizer.Adam(parameters=w, betas=(0.9, 0.9)), "beta1= and beta2="),
        (lambda w: optimizer.SGD(0.1, w, max_grad_norm=1), "grad_clip=nn.ClipGradByGlobalNorm"),
        (lambda w: optimizer.SGD(0.1, w, grad_clip=1), "such as nn.ClipGradByGlobalNorm"),
    ],
)
def test_the_error_names_dualopts_spelling(call, advice):
    with pytest.raises(TypeError, match=advice):
        call(nn.Linear(2, 2).parameters())


def test_no_argument_is_advised_that_the_call_lacks():
    with pytest.raises(TypeError, match=r"argument 'dim'$"):
        dualopt.exp(dualopt.ones([1]), dim=0)
    with pytest.raises(TypeError, match="'betas'; the options are"):
        optimizer.SGD(0.1, nn.Linear(2, 2).parameters(), betas=(0.9, 0.9))
