"""The workloads in Optax, under `jit` and with donated buffers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from benchmarks.workloads import LEARNING_RATE, MAX_NORM, WEIGHT_DECAY, Workload

Arrays = list[jax.Array]


class Update:
    """Parameters with given gradients, and their optimizer."""

    def __init__(self, workload: Workload) -> None:
        dtype = jnp.bfloat16 if workload.mixed else jnp.float32
        device = jax.devices(workload.device)[0]
        rule = getattr(optax, workload.optimizer.lower())(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
        if workload.mixed:
            rule = optax.chain(optax.clip_by_global_norm(MAX_NORM), rule)

        def update(carried: tuple[Arrays, Arrays, Any], gradients: Arrays) -> Any:
            masters, rounded, state = carried
            changes, state = rule.update([g.astype(jnp.float32) for g in gradients], state, masters)
            masters = optax.apply_updates(masters, changes)
            return masters, [m.astype(dtype) for m in masters] if rounded else [], state

        start = [jnp.array(p.astype(dtype), device=device) for p in workload.parameters()]
        masters = [p.astype(jnp.float32) for p in start]
        self.carried = (masters, start if workload.mixed else [], rule.init(masters))
        self.gradients = [jnp.array(g.astype(dtype), device=device) for g in workload.gradients()]
        # The rounded copy is only written: without `keep_unused` its buffers are not reused.
        self._update = jax.jit(update, donate_argnums=0, keep_unused=True)

    def step(self) -> None:
        """Update, and wait for the result. One program makes all outputs, so one wait serves."""
        self.carried = self._update(self.carried, self.gradients)
        self.carried[0][-1].block_until_ready()

    def move_gradients(self) -> None:
        """Give each gradient a new buffer."""
        self.gradients = jax.block_until_ready([g.copy() for g in self.gradients])

    def values(self) -> list[NDArray[np.float32]]:
        """Return the parameters."""
        return [np.array(p).astype(np.float32) for p in self.carried[1] or self.carried[0]]
