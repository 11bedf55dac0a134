"""Train a recurrent network on pieces of different lengths, and carry its state between them.

Streams of random symbols are cut into pieces, and the network must say which symbol came three
steps ago. At the start of a piece, only the carried state can know.
"""

import sys
from collections.abc import Iterator

import numpy as np

import dualopt
from dualopt import Tensor, io, metric, module, nn

SYMBOLS, DELAY, WIDTH, STREAMS, LENGTHS = 8, 3, 48, 32, (4, 7, 12)


class Echo(nn.Layer):
    """Returns scores for each step, and its last state. Each length is a program of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.read, self.mix = nn.Embedding(SYMBOLS, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.score = nn.Linear(WIDTH, SYMBOLS)

    def forward(self, symbols: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        states = []
        for step in self.read(symbols):
            state = (step + self.mix(state)).tanh()
            states.append(state)
        return self.score(dualopt.stack(states)), state


def loss(outputs: list[Tensor], labels: Tensor) -> Tensor:
    """Return the cross-entropy of the scores."""
    return nn.functional.cross_entropy(outputs[0], labels)


def described(name: str, length: int) -> list[io.DataDesc]:
    """Time runs along the first axis, so the replicas split the second."""
    return [io.DataDesc(name, (length, STREAMS), "int64", layout="TN")]


def pieces(count: int, seed: int) -> Iterator[io.DataBatch]:
    """Yield the streams, piece after piece."""
    rng = np.random.default_rng(seed)
    symbols = np.zeros((DELAY, STREAMS), "int64")
    for length in rng.choice(LENGTHS, count).tolist():
        symbols = np.vstack([symbols[-DELAY:], rng.integers(SYMBOLS, size=(length, STREAMS))])
        yield io.DataBatch(
            [symbols[DELAY:]],
            [symbols[:-DELAY]],
            bucket_key=length,
            provide_data=described("symbols", length),
            provide_label=described("echo", length),
        )


def accuracy(model: module.BucketingModule, *, carry: bool) -> float:
    """Return the accuracy on new streams."""
    right = metric.Accuracy()
    model.set_states(value=0)
    for batch in pieces(100, seed=1):
        model.forward(batch, is_train=False)
        model.update_metric(right, batch.label)
        if carry:
            model.set_states(model.get_outputs()[1:])
    return right.get()[1]


def main() -> int:
    """Train and report. Fail unless the network has learned."""
    dualopt.seed(0)
    network, longest = Echo(), max(LENGTHS)
    model = module.BucketingModule(
        lambda length: (network, ["symbols"], ["echo"]),
        default_bucket_key=longest,
        context=["cpu:0", "cpu:1"],
        loss=loss,
        state_names=["state"],
    )
    model.bind(
        [*described("symbols", longest), ("state", (STREAMS, WIDTH))], described("echo", longest)
    )
    model.init_params()
    model.init_optimizer(optimizer="adam", optimizer_params={"learning_rate": 0.01})
    for batch in pieces(300, seed=0):
        model.forward_backward(batch)
        model.update()
        model.set_states(model.get_outputs()[1:])

    carried, forgotten = accuracy(model, carry=True), accuracy(model, carry=False)
    print(f"{carried:.1%} right with the state carried, {forgotten:.1%} without")
    return 0 if carried > 0.98 else 1


if __name__ == "__main__":
    sys.exit(main())
