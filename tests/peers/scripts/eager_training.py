"""An ordinary eager Paddle script: a classifier with groups, a clip and a changing rate."""

import numpy as np
import paddle

rng = np.random.default_rng(0)
features = rng.standard_normal((256, 20)).astype("float32")
labels = features[:, :5].argmax(axis=1).astype("int64").reshape(-1, 1)


def drawn(*shape):
    values = (0.2 * rng.standard_normal(shape)).astype("float32")
    return paddle.ParamAttr(initializer=paddle.nn.initializer.Assign(values))


class Classifier(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = paddle.nn.Sequential(
            paddle.nn.Linear(20, 32, weight_attr=drawn(20, 32)), paddle.nn.Tanh()
        )
        self.head = paddle.nn.Linear(32, 5, weight_attr=drawn(32, 5))

    def forward(self, x):
        return self.head(paddle.nn.functional.relu(self.body(x)))


paddle.seed(0)
paddle.set_device("cpu")
model = Classifier()
criterion = paddle.nn.CrossEntropyLoss()
opt = paddle.optimizer.AdamW(
    learning_rate=0.03,
    parameters=[
        {"params": model.body.parameters()},
        {"params": model.head.parameters(), "learning_rate": 0.5, "weight_decay": 0.1},
    ],
    grad_clip=paddle.nn.ClipGradByNorm(0.3),
)

model.train()
for epoch in range(6):
    opt.set_lr(0.03 * 0.8**epoch)
    for start in range(0, 256, 48):
        x = paddle.to_tensor(features[start : start + 48])
        loss = criterion(model(x), paddle.to_tensor(labels[start : start + 48]))
        loss.backward()
        opt.step()
        opt.clear_grad()
        print("loss", loss.item())

model.eval()
with paddle.no_grad():
    print("loss", float(criterion(model(paddle.to_tensor(features)), paddle.to_tensor(labels))))
