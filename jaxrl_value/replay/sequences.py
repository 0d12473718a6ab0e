"""Sequences for a network with memory, read from the ring's own steps. They overlap freely, and none is stored."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.backend.fusion import look_up
from jaxrl_value.backend.trees import PyTree, flat
from jaxrl_value.parts import returns
from jaxrl_value.parts.transition import Batch, Carry, Sequences
from jaxrl_value.replay.ring import Ring, Windows

MEMORY = "memory"  # the extra that holds the actor's carry before a step, and the step's reward as it was paid


def as_sequences(ring: Ring, windows: Windows, burn_in: int, n_step: int, gamma: Any) -> Batch:
    """Each window is `burn_in` steps, those that are learned from, and the `n_step` − 1 that their targets need."""
    (rows, env), length = windows.cells, ring.n_step - burn_in - n_step + 1
    (stored, paid), others = ring.extras[MEMORY], {name: x for name, x in ring.extras.items() if name != MEMORY}
    hidden = jax.tree.map(lambda x: look_up(x, (rows[0], env)), stored.hidden)
    last_action, last_reward, paid, extras = jax.tree.map(
        lambda x: look_up(x, (rows, env)), (*stored[1:], paid, others)
    )
    steps, cut, inputs = windows.steps, windows.cut, (last_action, last_reward)
    obs, mask = ring.frames.read(steps.frame, steps.age, env)
    warm_up = (_rows(obs, slice(burn_in)), Carry(hidden, *_rows(inputs, slice(burn_in)))) if burn_in else None
    steps, cut, obs, mask, inputs, paid, extras = _rows(
        (steps, cut, obs, mask, inputs, paid, extras), slice(burn_in, None)
    )

    def after(rows: Any) -> tuple[PyTree, jax.Array | None]:
        return ring.frames.read(steps.frame[rows] + 1, steps.age[rows] + 1, env)

    ahead = np.arange(n_step, dtype=np.int32)[:, None] + np.arange(length, dtype=np.int32)
    reward, discount, last = returns.n_step(steps.reward[ahead], steps.terminated[ahead], cut[ahead], gamma)
    last += ahead[0][:, None]
    # One more row holds the last step's successor.
    final = after(slice(-1, None))[0], steps.action[-1:], paid[-1:]
    longer, *inputs = jax.tree.map(lambda x, end: jnp.concatenate([x, end]), (obs, *inputs), final)
    successor = after(slice(None))[0], steps.action, paid
    sequences = Sequences(longer, Carry(hidden, *inputs), warm_up, last, cut & ~steps.terminated, successor)
    obs, action, mask, extras = _rows((obs, steps.action, mask, extras), slice(length))
    next_obs, next_mask = after((last, np.arange(len(env))))
    weight = jnp.broadcast_to(windows.weight, reward.shape)
    fields = flat((obs, action, reward, discount, next_obs, mask, next_mask, weight))
    return Batch(*fields, index=windows.index, extras=flat(extras) or None, sequences=sequences)  # type: ignore[misc]


def _rows(tree: PyTree, rows: slice) -> PyTree:
    return jax.tree.map(lambda x: x[rows], tree)
