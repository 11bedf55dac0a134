"""A transformer and a CNN have one set of bits: eagerly, as a program, and under to_static."""

import numpy as np
import pytest

import dualopt as do
from dualopt import amp, jit, nn, optimizer, static
from dualopt.nn import functional as F
from tests.bits import assert_same_bits


class Transformer(nn.Layer):
    spec = static.InputSpec([None, None], "int64")

    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(11, 8, padding_idx=0), nn.Embedding(9, 8)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, 0.2, "gelu"), 2)

    def forward(self, ids):
        length = ids.shape[1]
        mask = do.ones([length, length], "bool").tril() & (ids != 0).unsqueeze([1, 1])
        x = self.encoder(self.tokens(ids) + self.places(do.arange(length)), mask)
        return do.matmul(x.mean(1), self.tokens.weight, transpose_y=True)

    @staticmethod
    def batch(rng, rows):
        return rng.integers(11, size=(rows, 9 - rows))


class Cnn(nn.Sequential):
    spec = static.InputSpec([None, 2, None, 6])

    def __init__(self):
        super().__init__(
            *(nn.Conv2D(2, 4, 3, padding="SAME"), nn.BatchNorm2D(4), nn.ReLU(), nn.MaxPool2D(2)),
            *(nn.Conv2D(4, 6, 2, groups=2), nn.AvgPool2D(2, 1, 1), nn.AdaptiveAvgPool2D([1, 2])),
            *(nn.Flatten(), nn.BatchNorm1D(12), nn.Dropout(0.3), nn.Linear(12, 5)),
        )

    @staticmethod
    def batch(rng, rows):
        return rng.standard_normal((rows, 2, 3 + rows, 6), "float32")


def training_step(kind, half):
    do.seed(3)
    model = kind()
    opt = optimizer.AdamW(0.05, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1))
    scaler = amp.GradScaler(enable=half, init_loss_scaling=2.0**8, incr_every_n_steps=2)

    def step(x, y):
        with amp.auto_cast(enable=half):
            logits = model(x)
        loss = F.cross_entropy(logits, y)
        scaler.minimize(opt, scaler.scale(loss))
        opt.clear_grad()
        return loss, logits

    return model, opt, step


def trained(kind, way, half):
    (model, opt, step), rng = training_step(kind, half), np.random.default_rng(0)
    specs = [kind.spec, static.InputSpec([None], "int64")]

    def train(x, y):
        return step(do.to_tensor(x), do.to_tensor(y))[0]

    def evaluate(x):
        model.eval()
        with amp.auto_cast(enable=half):
            return model(do.to_tensor(x))

    if way == "program":
        with static.program_guard(main := static.Program()):
            loss, logits = step(
                *(static.data(n, s.shape, s.dtype) for n, s in zip("xy", specs, strict=True))
            )
        executor, test = static.Executor(), main.clone(for_test=True)
        train = lambda x, y: executor.run(main, {"x": x, "y": y}, loss)[0]  # noqa: E731
        evaluate = lambda x: executor.run(test, {"x": x}, logits)[0]  # noqa: E731
    elif way == "step":
        train, evaluate = jit.to_static(train, specs), jit.to_static(evaluate)
    elif way == "forward":
        jit.to_static(model, specs[:1])
    losses = []
    for at, rows in enumerate((4, 2, 4, 2, 4, 2, 3, 4, 2)):  # the later ones are joined
        opt.set_lr(0.05 / (1 + at))
        if at == 7:
            do.seed(4)
        losses.append(train(kind.batch(rng, rows), rng.integers(5, size=rows)))
    outputs = [evaluate(kind.batch(rng, rows)) for rows in (1, 5)]
    return (
        losses,
        outputs,
        model.state_dict(),
        opt.state_dict()["state"],
        do.get_rng_state()["draws"],
    )


@pytest.mark.parametrize("half", [False, True], ids=["float32", "auto_cast"])
@pytest.mark.parametrize("kind", [Transformer, Cnn])
def test_each_way_to_train_leaves_the_same_bits(kind, half):
    expected = trained(kind, "eager", half)
    assert np.isfinite([loss.item() for loss in expected[0]]).all()
    for way in ("program", "step", "forward"):
        assert_same_bits(trained(kind, way, half), expected, way)
