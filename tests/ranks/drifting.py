"""Two ranks that come to differ in one way after another. Rank 0 prints what became of each."""

import json

import numpy as np

import dualopt
from dualopt import amp, nn, optimizer
from dualopt.distributed import distributed_optimizer, get_rank


def outcome(change, shard):
    dualopt.seed(0)
    net = nn.Linear(40, 40)
    opt = distributed_optimizer(optimizer.Adam(0.01, parameters=net.parameters()), shard)
    scaler, first = amp.GradScaler(init_loss_scaling=4.0), opt.state_dict()
    try:
        for step in range(20):
            if step == 2 and get_rank() == 1:
                change(net=net, opt=opt, scaler=scaler, first=first)
            scaler.minimize(opt, scaler.scale(net(dualopt.ones([1, 40])).mean()))
            opt.clear_grad()
    except RuntimeError as error:
        return step, str(error)
    return None


def nudge(net, **_):
    weight = net.weight.numpy()
    at = -1, weight[-1].argmax()  # under this seed, no later update rounds its bit away
    weight[at] = np.nextafter(weight[at], np.float32(9))
    net.weight.set_value(weight)


def hidden_overflow(shard):
    """One rank overflows, and its clip makes the gradient finite again."""
    w, scaler = dualopt.Parameter([1.0]), amp.GradScaler(init_loss_scaling=4.0)
    opt = distributed_optimizer(optimizer.SGD(0.25, [w]), shard)
    for slope in (np.inf if get_rank() == 1 else 1.0, 1.0):
        scaler.scale((w * slope).sum()).backward()
        scaler.unscale_(opt)
        w.grad = w.grad.clip(-1, 1)
        scaler.step(opt)
        scaler.update()
        opt.clear_grad()
    return w.item(), scaler.get_scale()


def frozen_and_converted(shard):
    """All ranks convert a frozen layer alike, which is no drift."""
    w, frozen = dualopt.Parameter([1.0]), nn.Linear(40, 40)
    for parameter in frozen.parameters():
        parameter.stop_gradient = True
    opt = distributed_optimizer(optimizer.SGD(0.25, [w, *frozen.parameters()]), shard)
    frozen.to(dtype="bfloat16")
    opt.minimize(w.sum())
    return w.item()


CHANGES = {
    "same weights": lambda net, **_: net.set_state_dict(net.state_dict()),
    "rate": lambda opt, **_: opt.set_lr(0.02),
    "beta": lambda opt, **_: opt.param_groups[0].update(beta1=0.5),
    "multiplier": lambda net, **_: net.bias.optimize_attr.update(learning_rate=2),
    "frozen": lambda net, **_: setattr(net.bias, "stop_gradient", True),
    "loss scale": lambda scaler, **_: scaler.set_init_loss_scaling(8),
    "weights": lambda net, **_: net.set_state_dict(nn.Linear(40, 40).state_dict()),
    "one bit": nudge,
    "state": lambda opt, first, **_: opt.set_state_dict(first),
}

if __name__ == "__main__":
    found = [
        {name: outcome(change, shard) for name, change in CHANGES.items()}
        | {"hidden overflow": hidden_overflow(shard), "converted": frozen_and_converted(shard)}
        for shard in (False, True)
    ]
    if get_rank() == 0:
        print(json.dumps(found))
