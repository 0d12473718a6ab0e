"""The replay slot: a fixed-size ring of [time, env] arrays, and the ways to draw from it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl_value.backend.control_flow import in_place
from jaxrl_value.backend.fusion import look_up, settled, stored
from jaxrl_value.backend.random import below, uniform
from jaxrl_value.backend.tables import put_row
from jaxrl_value.backend.trees import PyTree
from jaxrl_value.errors import InputError, check_count, check_number
from jaxrl_value.parts import returns
from jaxrl_value.parts.node import static
from jaxrl_value.parts.precision import kept_like
from jaxrl_value.parts.registry import register
from jaxrl_value.parts.schedules import Component, Linear, Progress, Scheduled, check_schedule, value_at
from jaxrl_value.parts.transition import Batch, Spec, Transition
from jaxrl_value.replay import sum_tree
from jaxrl_value.replay.frames import Frames


class Steps(NamedTuple):
    """What the ring holds of each step besides its frames."""

    action: jax.Array
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    frame: jax.Array
    age: jax.Array

    def packed(self) -> jax.Array:
        """As four words on the last axis, so that one write stores a step and one look-up reads it."""
        action, frame, age, terminated, truncated = (
            jnp.asarray(x, jnp.int32) for x in (self.action, self.frame, self.age, self.terminated, self.truncated)
        )
        reward = jnp.asarray(self.reward, jnp.float32).view(jnp.int32)
        return jnp.stack([action, reward, frame, 4 * age + 2 * truncated + terminated], -1)

    @classmethod
    def unpacked(cls, words: jax.Array) -> "Steps":
        action, reward, frame, rest = jnp.unstack(words, axis=-1)
        return cls(action, reward.view(jnp.float32), rest & 1 != 0, rest & 2 != 0, frame, rest >> 2)


class Priorities(NamedTuple):
    tree: sum_tree.Tree  # of priority^α
    top: jax.Array  # the highest priority given so far


class Ring(struct.PyTreeNode):
    """A replay buffer's contents."""

    words: jax.Array  # [rows, envs, 4]: packed steps
    frames: Frames
    cursor: jax.Array  # the row to write next
    filled: jax.Array  # rows
    priorities: Priorities | None
    extras: PyTree  # [rows, envs, ...]
    n_step: int = struct.field(pytree_node=False)  # the steps in a window

    @property
    def shape(self) -> tuple[int, ...]:
        """(rows, envs)"""
        return self.words.shape[-3:-1]

    @property
    def size(self) -> jax.Array:
        """The number of transitions held."""
        return self.filled * self.shape[1]

    @property
    def ready(self) -> jax.Array:
        """Whether there is a whole window to sample."""
        return self.filled >= self.n_step


class Windows(NamedTuple):
    """Drawn windows of `ring.n_step` consecutive steps, [time, batch]."""

    steps: Steps
    cut: jax.Array  # at a time limit, or wherever the next step does not start from this one's successor
    cells: tuple[jax.Array, jax.Array]  # rows [time, batch] and envs [batch]
    weight: jax.Array
    index: jax.Array  # type: ignore[assignment]


@register
class UniformReplay(Component):
    """Keeps the last transitions and draws them evenly.

    Args:
        capacity: How many, rounded up to whole steps of all envs.

    Example:
        >>> replay, spec = jv.UniformReplay(100), jv.Spec.of(0.0, num_actions=2)
        >>> ring = replay.add(replay.init(spec, num_envs=4), spec.blank(4))
        >>> int(ring.size)
        4
    """

    capacity: int = static(100_000)

    def rows(self, num_envs: int) -> int:
        return -(-self.capacity // num_envs)

    def check(self, num_envs: int, n_step: int) -> None:
        check_count("replay.capacity", self.capacity, high=2**28)
        if self.capacity < num_envs * n_step:
            raise InputError(
                f"replay.capacity ({self.capacity:,}) must hold n_step ({n_step}) steps of each of num_envs "
                f"({num_envs:,}). Raise it to at least {num_envs * n_step:,}."
            )

    def init(self, spec: Spec, num_envs: int = 1, n_step: int = 1) -> Ring:
        """An empty ring, from which windows of `n_step` steps will be drawn."""
        self.check(num_envs, n_step)
        rows = self.rows(num_envs)
        words = jnp.zeros((rows, num_envs, 4), jnp.int32)
        extras = spec.blank(rows, num_envs).extras if spec.extras else None
        return Ring(words, Frames.init(spec, rows, num_envs), jnp.int32(0), jnp.int32(0), None, extras, n_step)

    def add(self, ring: Ring, step: Transition) -> Ring:
        """Store one step of every env, over the oldest if the ring is full."""
        rows, num_envs = ring.shape
        if jnp.shape(step.action) != (num_envs,):
            raise ValueError(f"This ring takes one step of {num_envs} envs; got actions {jnp.shape(step.action)}.")
        if (kept := sorted(ring.extras or ())) != sorted(step.extras or ()):
            raise InputError(
                f"This ring keeps the extras {kept}, not {sorted(step.extras or ())}. Declare them in Spec.of."
            )
        extras = kept_like(step.extras or None, jax.tree.map(lambda x: x[0], ring.extras), "An extra")
        frames, at, age = ring.frames.add(step)
        row = Steps(step.action, step.reward, step.terminated, step.truncated, at, age)
        words, extras = put_row((ring.words, ring.extras), (row.packed(), extras), ring.cursor)
        filled = jnp.minimum(ring.filled + 1, rows)
        return ring.replace(words=words, extras=extras, frames=frames, cursor=(ring.cursor + 1) % rows, filled=filled)

    def sample(
        self, ring: Ring, key: jax.Array, batch_size: int, gamma: float = 1.0, progress: Progress | None = None
    ) -> Batch:
        """Draw windows from a ring that is `ready`. `progress` is for schedules, which start without it."""
        window, cut, (rows, env), weight, index = self.windows(ring, key, batch_size, progress or Progress())
        reward, discount, last = returns.n_step(window.reward, window.terminated, cut, gamma)
        later = jnp.stack([jnp.zeros_like(last), last + 1])
        both = ring.frames.read(window.frame[0] + later, window.age[0] + later, env)
        (obs, mask), (next_obs, next_mask) = (settled(jax.tree.map(lambda x, i=i: x[i], both)) for i in range(2))
        extras = jax.tree.map(lambda x: look_up(x, (rows[0], env)), ring.extras)
        return Batch(obs, window.action[0], reward, discount, next_obs, mask, next_mask, weight, index, extras)

    def windows(self, ring: Ring, key: jax.Array, batch_size: int, progress: Progress) -> Windows:
        """What `sample` folds."""
        index, weight = self._draw(ring, key, batch_size, progress)
        index = stored(index)
        rows, num_envs = ring.shape
        env, ahead = index % num_envs, np.arange(ring.n_step, dtype=np.int32)[:, None]
        cells = (index // num_envs + ahead) % rows, env
        steps = Steps.unpacked(look_up(ring.words, cells))
        joined = ring.frames.follows(steps.frame[:-1], steps.frame[1:])
        cut = steps.truncated | ~jnp.concatenate([joined, jnp.ones((1, batch_size), bool)])
        return Windows(steps, cut, cells, weight * ring.frames.holds(steps.frame[0], env), index)

    def reprioritize(self, ring: Ring, index: jax.Array, priority: jax.Array) -> Ring:
        """Give the windows at `index` new priorities. A uniform ring has none."""
        return ring

    def _draw(self, ring: Ring, key: jax.Array, batch_size: int, progress: Progress) -> tuple[jax.Array, jax.Array]:
        rows, num_envs = ring.shape
        oldest = (ring.cursor - ring.filled) * num_envs
        starts = jnp.maximum(ring.filled - ring.n_step + 1, 1) * num_envs
        return (oldest + below(key, (batch_size,), starts)) % (rows * num_envs), jnp.ones(batch_size, jnp.float32)


@register
class PrioritizedReplay(UniformReplay):
    """Draws in proportion to priority^α, with weights probability^−β (Schaul et al. 2016).

    Weights are scaled so that the largest of a batch is 1. A new window gets the highest priority given so far.

    Args:
        alpha: α. At 0 the draws are even.
        beta: β, a number or a schedule. At 1 the weights undo the uneven draws.

    Example:
        >>> agent = jv.DQN(replay=jv.PrioritizedReplay(50_000, alpha=0.5))
    """

    alpha: float = 0.6
    beta: Scheduled = Linear(0.4, 1.0)

    def check(self, num_envs: int, n_step: int) -> None:
        super().check(num_envs, n_step)
        check_number("replay.alpha", self.alpha, 0, 1)
        check_schedule("replay.beta", self.beta, 1)

    def init(self, spec: Spec, num_envs: int = 1, n_step: int = 1) -> Ring:
        ring = super().init(spec, num_envs, n_step)
        return ring.replace(priorities=Priorities(sum_tree.init(math.prod(ring.shape)), jnp.float32(0)))

    def add(self, ring: Ring, step: Transition) -> Ring:
        ring = super().add(ring, step)
        assert ring.priorities is not None
        tree, top = ring.priorities
        rows, num_envs = ring.shape
        # The row just written leaves the draw until its window is whole; the row whose window it completes joins.
        back = np.unique(np.array([1, ring.n_step], np.int32))[:, None]
        index = (ring.cursor - back) % rows * num_envs + np.arange(num_envs, dtype=np.int32)
        weight = jnp.where((back == ring.n_step) & ring.ready, jnp.where(top > 0, top, 1.0) ** self.alpha, 0)
        tree = sum_tree.put(tree, index.ravel(), jnp.broadcast_to(weight, index.shape).ravel())
        return ring.replace(priorities=Priorities(tree, top))

    def reprioritize(self, ring: Ring, index: jax.Array, priority: jax.Array) -> Ring:
        assert ring.priorities is not None
        tree, top = ring.priorities
        priority = jnp.maximum(jnp.abs(priority), 1e-6).astype(jnp.float32)
        weight = jnp.exp(self.alpha * jnp.log(priority))

        def write(tree: sum_tree.Tree, active: jax.Array | bool) -> sum_tree.Tree:
            return sum_tree.put(
                tree, index, weight if active is True else jnp.where(active, weight, sum_tree.get(tree, index))
            )

        return ring.replace(priorities=Priorities(in_place(write, tree), jnp.maximum(top, priority.max())))

    def _draw(self, ring: Ring, key: jax.Array, batch_size: int, progress: Progress) -> tuple[jax.Array, jax.Array]:
        assert ring.priorities is not None
        strata = (uniform(key, (batch_size,)) + np.arange(batch_size, dtype=np.float32)) / batch_size
        index, chance = sum_tree.find(ring.priorities.tree, strata)
        log_chance = jnp.log(chance)
        return index, jnp.exp(value_at(self.beta, progress) * (log_chance.min() - log_chance))
