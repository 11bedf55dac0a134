"""The rules that torch.optim lacks, in `torch._foreach` ops, in place wherever they can be."""

import math

import torch

Tensors = list[torch.Tensor]


def _zeros(parameters: Tensors) -> Tensors:
    return [torch.zeros_like(p) for p in parameters]


class Lion:
    """Lion, with a kept buffer for the direction."""

    def __init__(self, parameters: Tensors, lr: float, weight_decay: float) -> None:
        self.p, self.lr, self.weight_decay = parameters, lr, weight_decay
        self.m, self.direction = _zeros(parameters), _zeros(parameters)

    def step(self) -> None:
        """Update the parameters."""
        g = [p.grad for p in self.p]
        torch._foreach_copy_(self.direction, self.m)
        torch._foreach_lerp_(self.direction, g, 1 - 0.9)
        torch._foreach_sign_(self.direction)
        torch._foreach_mul_(self.p, 1 - self.lr * self.weight_decay)
        torch._foreach_add_(self.p, self.direction, alpha=-self.lr)
        torch._foreach_lerp_(self.m, g, 1 - 0.99)


class Lamb:
    """Lamb, with a kept buffer for the direction."""

    def __init__(self, parameters: Tensors, lr: float, weight_decay: float) -> None:
        self.p, self.lr, self.weight_decay, self.t = parameters, lr, weight_decay, 0
        self.m, self.v, self.r = (_zeros(parameters) for _ in range(3))

    def step(self) -> None:
        """Update the parameters."""
        g, r = [p.grad for p in self.p], self.r
        self.t += 1
        c1, root_c2 = 1 - 0.9**self.t, math.sqrt(1 - 0.999**self.t)
        torch._foreach_lerp_(self.m, g, 1 - 0.9)
        torch._foreach_mul_(self.v, 0.999)
        torch._foreach_addcmul_(self.v, g, g, 1 - 0.999)
        # The trust ratio cancels any factor of r, so the bias corrections need no passes.
        torch._foreach_copy_(r, self.v)
        torch._foreach_sqrt_(r)
        torch._foreach_add_(r, 1e-6 * root_c2)
        torch._foreach_reciprocal_(r)
        torch._foreach_mul_(r, self.m)
        torch._foreach_add_(r, self.p, alpha=self.weight_decay * c1 / root_c2)
        of_p, of_r = (torch.stack(torch._foreach_norm(x)) for x in (self.p, r))
        ratios = torch.where((of_p > 0) & (of_r > 0), of_p / of_r, root_c2 / c1)
        torch._foreach_addcmul_(self.p, r, ratios.unbind(), -self.lr)


class AverageGradient:
    """The stochastic average gradient, which dualopt and Paddle call ASGD."""

    def __init__(self, parameters: Tensors, lr: float, batch_num: int) -> None:
        self.p, self.lr, self.t = parameters, lr, 0
        self.d, self.history = _zeros(parameters), [_zeros(parameters) for _ in range(batch_num)]

    def step(self) -> None:
        """Update the parameters."""
        g, y = [p.grad for p in self.p], self.history[self.t % len(self.history)]
        self.t += 1
        torch._foreach_sub_(self.d, y)
        torch._foreach_add_(self.d, g)
        torch._foreach_copy_(y, g)
        torch._foreach_add_(self.p, self.d, alpha=-self.lr / min(self.t, len(self.history)))
