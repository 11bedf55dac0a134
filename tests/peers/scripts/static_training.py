"""An ordinary static Paddle script: a regression with momentum, decay and a clip."""

import numpy as np
import paddle

rng = np.random.default_rng(0)
features = rng.standard_normal((256, 12)).astype("float32")
targets = np.tanh(features[:, :1] - features[:, 1:2])


def drawn(*shape):
    values = (0.2 * rng.standard_normal(shape)).astype("float32")
    return paddle.ParamAttr(initializer=paddle.nn.initializer.Assign(values))


paddle.enable_static()
main, startup = paddle.static.Program(), paddle.static.Program()
with paddle.static.program_guard(main, startup):
    x = paddle.static.data(name="x", shape=[None, 12], dtype="float32")
    y = paddle.static.data(name="y", shape=[None, 1], dtype="float32")
    hidden = paddle.tanh(paddle.nn.Linear(12, 24, weight_attr=drawn(12, 24))(x))
    prediction = paddle.nn.Linear(24, 1, weight_attr=drawn(24, 1))(hidden)
    loss = paddle.nn.functional.mse_loss(prediction, y)
    opt = paddle.optimizer.Momentum(
        learning_rate=0.03,
        momentum=0.8,
        weight_decay=paddle.regularizer.L2Decay(0.001),
        grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0),
    )
    opt.minimize(loss)

executor = paddle.static.Executor(paddle.CPUPlace())
executor.run(startup)
for _ in range(6):
    for start in range(0, 256, 48):
        feed = {"x": features[start : start + 48], "y": targets[start : start + 48]}
        (value,) = executor.run(main, feed=feed, fetch_list=[loss])
        print("loss", float(value))
