"""Short programs as the release's users wrote them. Each returns the values that it computed."""

import numpy as np

import dualopt as do
from dualopt import amp, distributed, io, jit, metric, module, nn, optimizer, regularizer, static
from dualopt.nn import functional as F
from dualopt.optimizer import Accumulator, Number, rules
from tests.release.values import joined, numbers

X = numbers((12, 4))
Y = (X[:, 0] > 0).astype("int64") + (X[:, 1] > 0)


def _filled(model):
    for seed, parameter in enumerate(model.parameters()):
        parameter.set_value(0.5 * numbers(parameter.shape, 1 + seed))
    return model


def _perceptron():
    return _filled(nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)))


def _trained(model, opt, wrap=lambda step: step, x=X):
    @wrap
    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        opt.step()
        opt.clear_grad()
        return loss

    losses = [step(do.to_tensor(x), do.to_tensor(Y)).item() for _ in range(3)]
    return [losses, *model.state_dict().values()]


def eagerly_and_then_as_a_program():
    model = _perceptron()
    opt = optimizer.AdamW(0.05, 0.8, 0.99, 1e-6, model.parameters(), 0.1)
    results = [joined(_trained(model, opt))]
    with static.program_guard(main := static.Program()):
        x, y = static.data("x", [None, 4], "float32"), static.data("y", [None], "int64")
        opt.minimize(loss := F.cross_entropy(model(x), y))
    for rows in (12, 5):
        results += static.Executor().run(main, {"x": X[:rows], "y": Y[:rows]}, [loss])
    return [*results, *model.parameters()]


def static_mode_with_a_startup_program():
    do.enable_static()
    with static.program_guard(main := static.Program(), startup := static.Program()):
        start = do.ParamAttr(initializer=nn.initializer.Constant(0.25))
        out = static.nn.fc(static.data("x", [None, 4]), 2, weight_attr=start, activation="tanh")
        optimizer.Momentum(0.1, 0.9).minimize(loss := (out - 0.5).square().mean())
    (executor := static.Executor(do.CPUPlace())).run(startup)
    losses = [executor.run(main, feed={"x": X}, fetch_list=[loss]) for _ in range(3)]
    do.disable_static()
    return losses


def a_captured_step_with_groups_a_clip_and_decay():
    model = _perceptron()
    groups = [{"params": model[0].parameters(), "learning_rate": 0.5}]
    groups += [{"params": model[2].parameters(), "weight_decay": regularizer.L1Decay(0.1)}]
    opt = optimizer.Momentum(0.1, 0.9, groups, True, 0.01, nn.ClipGradByGlobalNorm(0.5))
    return _trained(model, opt, jit.to_static)


def a_convolutional_network():
    convolution = nn.Conv2D(1, 2, 3, 1, 1, bias_attr=False)
    layers = [nn.BatchNorm2D(2), nn.GELU(), nn.MaxPool2D(2), nn.Flatten(), nn.Linear(8, 3)]
    model = _filled(nn.Sequential(convolution, *layers))
    return _trained(model, optimizer.SGD(0.1, model.parameters()), x=numbers((12, 1, 4, 4)))


def a_transformer():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6, 0.0), 1, nn.LayerNorm(4))
    model = _filled(nn.Sequential(nn.Embedding(3, 4), encoder, nn.Flatten(), nn.Linear(8, 3)))
    tokens = np.stack([Y, Y[::-1]], 1)
    return _trained(model, optimizer.SGD(0.1, model.parameters()), x=tokens)


def a_rule_of_ones_own():
    class Yogi(optimizer.Optimizer):
        hyperparameters = {"beta": Number(0.9, at_least=0, below=1)}
        accumulators = {"v": Accumulator(nonnegative=True)}

        def rule(self, p, g, state, hyper):
            v = state.v - (1 - hyper.beta) * rules.sign(state.v - g * g) * (g * g)
            return p - hyper.lr * g / (rules.sqrt(v) + 1e-3), {"v": v}

    model = _perceptron()
    return _trained(model, Yogi(0.01, model.parameters(), 0.01, beta=0.8, maximize=True))


def masters_and_a_scaler():
    model = nn.Linear(4, 1, nn.initializer.Constant(0.5))
    model, opt = amp.decorate(model, optimizer.SGD(0.25, model.parameters()), "O2", "float16")
    scaler, scales = amp.GradScaler(True, 2.0**16, 2.0, 0.25, 2), []
    for _ in range(4):  # the first overflows
        with amp.auto_cast(level="O2"):
            out = model(do.ones([1, 4]))
        scaler.scale(out.astype("float32").sum()).backward()
        scaler.step(opt)
        scaler.update()
        opt.clear_grad()
        scales.append(scaler.get_scale())
    return [scales, *model.parameters()]


def a_module_with_two_replicas():
    model = module.Module(_perceptron(), nn.CrossEntropyLoss(), context=["cpu:0", "cpu:1"])
    batches = io.NDArrayIter(X, Y, 5)
    model.fit(batches, optimizer="sgd", optimizer_params={"learning_rate": 0.25}, num_epoch=2)
    scores = [value for _, value in model.score(batches, ["acc", "ce"])]
    return [scores, model.predict(batches), *model.network.parameters()]


def a_store_and_one_rank():
    store, weight = do.kvstore.create("local"), do.zeros([4])
    store.init("w", weight)
    store.set_optimizer(optimizer.Adagrad(0.5))
    store.pushpull("w", [do.to_tensor(X[0]), do.to_tensor(X[1])], out=weight)
    model = _perceptron()
    opt = distributed.distributed_optimizer(optimizer.Adam(0.05, parameters=model.parameters()))
    return [weight, *_trained(model, opt)]


def functions_of_tensors():
    x = do.to_tensor(X, "float32", "cpu", False)
    (do.matmul(x, x, True, False).tril().logsumexp(0).sum() + x[1:, ::2].std()).backward()
    return [
        x.grad,
        x.clip(-1, 1).scale(2.0, 1.0, False).mean(0, True),
        do.gather(x, do.to_tensor([2, 0]), 1).argmax(1),
        do.linspace(0, 1, 5),
        metric.accuracy(x[:, :3], do.to_tensor(Y), 2),
    ]


def names_given_by_position():
    x = do.to_tensor(3 * X)
    return [
        do.reshape(x, [-1, 3], "name")[1],
        x.reshape([6, 8], "name")[1],
        do.transpose(x, [1, 0], "name")[1],
        x.transpose([1, 0], "name")[1],
        do.expand(x[0], [2, 4], "name"),
        x[0].expand([2, 4], "name"),
        do.round(x, "name"),
        x.round("name"),
        do.sum(x, 0, "float64", True, "name"),
        do.zeros([2], "int32", "name"),
        do.ones([2], "int32", "name"),
        do.rand([2], "float32", "name") < 1,
        do.randn([2], "float32", "name").isfinite(),
    ]


CALLS = {
    name: value
    for name, value in list(globals().items())
    if getattr(value, "__module__", None) == __name__ and not name.startswith("_")
}


def write(folder):
    return {name: joined(call()) for name, call in CALLS.items()}
