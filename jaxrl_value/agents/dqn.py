"""DQN (Mnih et al. 2015). Every variant is this one agent with other members in its slots."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxrl_value.agents.base import Info, check_slot, is_known
from jaxrl_value.agents.deep import DeepAgent, DeepState
from jaxrl_value.agents.optimizers import master_weights
from jaxrl_value.backend.control_flow import refresh, repeat
from jaxrl_value.backend.random import fold_in, split
from jaxrl_value.backend.trees import PyTree, size_in_bytes
from jaxrl_value.errors import InputError, check_count, check_number
from jaxrl_value.parts.backups import Backup, Estimates, Greedy
from jaxrl_value.parts.node import fields_of, static
from jaxrl_value.parts.precision import cast_like, widened
from jaxrl_value.parts.registry import register
from jaxrl_value.parts.transition import Batch, Spec, Transition
from jaxrl_value.parts.values import Target
from jaxrl_value.replay.ring import Ring, UniformReplay
from jaxrl_value.replay.sequences import as_sequences


class DQNState(DeepState):
    target: PyTree  # in float32 at least, or Polyak averaging would vanish in rounding
    ring: Ring
    credit: jax.Array  # the part of a gradient update that is due but not yet whole


@register
class DQN(DeepAgent, kw_only=True):
    """Q-learning with a network, a replay ring and a target network. With a `memory` it replays sequences.

    Args:
        backup: Which next action the target follows: `Greedy`, `Double`, `Munchausen` or your own.
        replay: `UniformReplay` or `PrioritizedReplay`.
        n_step: Real rewards in each target.
        batch_size: Transitions in each gradient update; with a memory, sequences.
        updates_per_step: Gradient updates for each step of all envs; a fraction such as 0.25 works.
        warmup_steps: Environment steps of random actions before learning starts.
        target_period: Gradient updates between moves of the target network.
        target_rate: How far it then moves to the online one: 1 is a copy, less is Polyak averaging.
        sequence_length: With a memory, the steps in a replayed sequence, its burn-in included.
        burn_in: How many of those only warm the stored state up.
        priority_mix: η: a sequence's priority is η times its largest error plus 1 − η times their mean.

    Example:
        >>> agent = jv.DQN(backup=jv.Double(), n_step=3, replay=jv.PrioritizedReplay(50_000))
        >>> agent.replace(gamma=0.9).gamma
        0.9
    """

    backup: Backup = Greedy()
    replay: UniformReplay = UniformReplay()
    n_step: int = static(1)
    batch_size: int = static(32)
    updates_per_step: float = 1.0
    warmup_steps: int = 1_000
    target_period: int = 500
    target_rate: float = 1.0
    sequence_length: int = static(16)
    burn_in: int = static(0)
    priority_mix: float = 0.9
    loop_counts: ClassVar[tuple[str, ...]] = ("updates_per_step",)

    def target(self, state: DQNState, key: jax.Array, batch: Batch, next_q: jax.Array) -> Target:
        """y = r + γⁿ Σₐ′ π(a′|s′) Q⁻(s′,a′)."""
        weights = cast_like(state.target["params"], state.learner.params["params"])
        lagging, keys = self.q_function(state, {"params": weights}), split(key, 4)
        features, next_features = lagging.batch_features(batch)
        prediction = lagging.predict(next_features, keys[0], fractions := self.value.fractions(keys[0]))
        target_next = (
            lagging.value.mean(prediction) if fractions is None else lagging.action_values(next_features, keys[0])
        )
        estimates = Estimates(target_next, jax.lax.stop_gradient(next_q), lagging.action_values(features, keys[2]))
        policy, bonus = self.backup(estimates, batch)
        return Target(batch.reward / lagging.unit + bonus, batch.discount, policy, prediction)

    def update(self, state: DQNState, key: jax.Array, transition: Transition) -> tuple[DQNState, Info]:
        warm = ~self._warming_up(state)
        state, transition = self._observe(state, key, transition)
        ring = self.replay.add(state.ring, transition)
        credit = state.credit + jnp.where(warm & ring.ready, jnp.float32(self.updates_per_step), 0)
        due = jnp.floor(credit + 1e-4)  # so that ten tenths make one
        state = state.replace(ring=ring, credit=credit - due)
        state, sums = repeat(due, lambda i, now: self._replay(now, fold_in(key, i)), state, self.updates_per_step)
        return state, {"updates": due} | {name: total / due for name, total in sums.items()}

    def sample(self, state: DQNState, key: jax.Array) -> Batch:
        """A batch from the ring."""
        if not self.memory:
            return self.replay.sample(state.ring, key, self.batch_size, self.gamma, self.progress(state))
        windows = self.replay.windows(state.ring, key, self.batch_size, self.progress(state))
        return as_sequences(state.ring, windows, self.burn_in, self.n_step, self.gamma)

    def _replay(self, state: DQNState, key: jax.Array) -> tuple[DQNState, Info]:
        draw, noise = split(key)
        batch = self.sample(state, draw)
        state, metrics, priority = self._gradient_step(state, noise, batch)
        if self.memory:
            errors = priority.reshape(-1, self.batch_size)
            priority = self.priority_mix * errors.max(0) + (1 - self.priority_mix) * errors.mean(0)
        return state.replace(ring=self.replay.reprioritize(state.ring, batch.index, priority)), metrics

    def _gradient_step(self, state: DQNState, key: jax.Array, batch: Batch) -> tuple[DQNState, Info, jax.Array]:
        state, metrics, priority = super()._gradient_step(state, key, batch)
        online = {"params": master_weights(state.learner.optimizer, state.learner.params)["params"]}

        def update_target(target: PyTree) -> PyTree:
            return optax.incremental_update(online, target, jnp.float32(self.target_rate))

        is_due = state.learner.updates % jnp.int32(self.target_period) == 0
        return state.replace(target=refresh(is_due, update_target, state.target)), metrics, priority

    def init(self, key: jax.Array, spec: Spec) -> DQNState:
        shared = self._start(key, spec)
        ring = self.replay.init(self._stored_spec(shared), self.num_envs, self.window)
        return DQNState(**fields_of(shared), target=_first_target(shared), ring=ring, credit=jnp.float32(0))

    def inherit(self, state: DQNState, inheritance: Any) -> DQNState:
        state = super().inherit(state, inheritance)
        return state.replace(target=_first_target(state))

    def check(self, spec: Spec) -> None:
        super().check(spec)
        check_slot("backup", self.backup, Backup, "Greedy(), Double() or Munchausen()")
        check_slot("replay", self.replay, UniformReplay, "UniformReplay(capacity) or PrioritizedReplay(capacity)")
        for name, low in ("n_step", 1), ("batch_size", 1), ("sequence_length", 1), ("burn_in", 0):
            check_count(name, getattr(self, name), low)
        check_number("updates_per_step", self.updates_per_step, 1e-3, 2**24)
        check_number("warmup_steps", self.warmup_steps, 0)
        check_number("target_period", self.target_period, 1, 2**24)
        check_number("target_rate", self.target_rate, 0, 1, above=True)
        check_number("priority_mix", self.priority_mix, 0, 1)
        self.backup.check()
        if self.memory:
            self._check_sequences()
        self.replay.check(self.num_envs, self.n_step)
        if is_known(self.target_period) and self.target_period % 1:
            raise InputError(f"target_period counts gradient updates, so it cannot be {self.target_period}.")
        if self.batch_size > self.replay.capacity:
            raise InputError(f"batch_size ({self.batch_size:,}) exceeds replay.capacity ({self.replay.capacity:,}).")
        if is_known(self.warmup_steps, self.total_steps) and self.warmup_steps >= self.total_steps:
            raise InputError(
                f"warmup_steps ({self.warmup_steps:,}) must be below total_steps ({self.total_steps:,.0f}), "
                "or nothing is learned."
            )

    def _check_sequences(self) -> None:
        if self.burn_in >= self.sequence_length:
            raise InputError(
                f"burn_in ({self.burn_in}) is part of sequence_length ({self.sequence_length}), and leaves no step to "
                "learn from. Lower it, or lengthen the sequence."
            )
        check_count("replay.capacity", self.replay.capacity, high=2**28)
        for name, steps in ("replay.capacity", self.replay.capacity), ("total_steps", self.total_steps):
            if is_known(steps) and steps < self.num_envs * self.window:
                raise InputError(
                    f"{name} ({steps:,.0f}) must hold a whole sequence of each of num_envs ({self.num_envs:,}): "
                    f"sequence_length ({self.sequence_length}, with burn_in {self.burn_in}) and {self.n_step - 1} more "
                    f"steps for n_step. Raise it to at least {self.num_envs * self.window:,}."
                )

    @property
    def window(self) -> int:
        """The consecutive steps that one sample reads."""
        return self.n_step + (self.sequence_length - 1 if self.memory else 0)

    @property
    def _batch_steps(self) -> int:
        return self.batch_size * (self.window if self.memory else 1)

    def work(self, state: DeepState) -> int:
        return super().work(state) // self.num_envs * max(self._batch_steps, self.num_envs)

    def footprint(self, state: Any) -> dict[str, int]:
        batch = 8 * self._batch_steps * size_in_bytes(state.spec.leaves)
        return super().footprint(state) | {"replay.capacity": size_in_bytes(state.ring), "batch_size": batch}

    @property
    def learning_passes(self) -> float:
        return 4 * self.updates_per_step * self._batch_steps / self.num_envs

    def present_epsilon(self, state: DeepState) -> jax.Array:
        return jnp.where(self._warming_up(state), 1.0, super().present_epsilon(state))

    def _warming_up(self, state: DeepState) -> jax.Array:
        return state.clock.steps.value < self.warmup_steps


def _first_target(state: DeepState) -> PyTree:
    return jax.tree.map(jnp.copy, widened({"params": state.learner.params["params"]}))
