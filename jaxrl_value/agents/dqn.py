"""DQN (Mnih et al. 2015). Every variant is this one agent with other members in its slots."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxrl_value.agents.base import Info, is_known, static
from jaxrl_value.agents.deep import DeepAgent, DeepState, Learner, check_slot
from jaxrl_value.agents.optimizers import master_weights
from jaxrl_value.backend.control_flow import refresh, repeat
from jaxrl_value.backend.random import fold_in, split
from jaxrl_value.backend.trees import PyTree, size_in_bytes
from jaxrl_value.errors import InputError, check_count, check_number
from jaxrl_value.parts.backups import Backup, Estimates, Greedy
from jaxrl_value.parts.exploration import one_hot
from jaxrl_value.parts.losses import weighted_mean
from jaxrl_value.parts.precision import cast_like, widened
from jaxrl_value.parts.transition import Batch, Spec, Transition
from jaxrl_value.parts.values import Scalar, Target, Value, expectation
from jaxrl_value.replay.ring import Ring, UniformReplay


class DQNState(DeepState):
    target: PyTree  # in float32 at least, or Polyak averaging would vanish in rounding
    ring: Ring
    credit: jax.Array  # the part of a gradient update that is due but not yet whole


class DQN(DeepAgent, kw_only=True):
    """Q-learning with a network, a replay ring and a target network.

    Attributes:
        value: What is predicted: `Scalar`, `Categorical`, `Quantile` or `Implicit`.
        backup: Which next action the target follows: `Greedy`, `Double` or `Munchausen`.
        replay: `UniformReplay` or `PrioritizedReplay`.
        n_step: Real rewards in each target.
        batch_size: Transitions in each gradient update.
        updates_per_step: Gradient updates for each step of all envs; a fraction such as 0.25 works.
        warmup_steps: Environment steps of random actions before learning starts.
        target_period: Gradient updates between moves of the target network.
        target_rate: How far it then moves to the online one: 1 is a copy, less is Polyak averaging.
    """

    value: Value = Scalar()
    backup: Backup = Greedy()
    replay: UniformReplay = UniformReplay()
    n_step: int = static(1)
    batch_size: int = static(32)
    updates_per_step: float = 1.0
    warmup_steps: int = 1_000
    target_period: int = 500
    target_rate: float = 1.0
    logs: ClassVar[tuple[str, ...]] = "updates", "loss", "clipped"
    loop_counts: ClassVar[tuple[str, ...]] = ("updates_per_step",)

    def loss(self, params: PyTree, state: DQNState, key: jax.Array, batch: Batch) -> tuple[jax.Array, Info]:
        """The weighted distance from Q(s,a) to y = r + γⁿ Σₐ′ π(a′|s′) Q⁻(s′,a′)."""
        value, keys = self._fitted(state), split(key, 4)
        target_params = cast_like(state.target, params)
        ahead = self._predict(state, target_params, batch.next_obs, keys[0])
        estimates = Estimates(
            target_next=(
                value.mean(ahead)
                if value.for_choosing() is value
                else self._q_values(state, target_params, batch.next_obs, keys[0])
            ),
            online_next=self._q_values(state, params, batch.next_obs, keys[1]),
            target_now=self._q_values(state, target_params, batch.obs, keys[2]),
        )
        policy, bonus = self.backup(jax.lax.stop_gradient(estimates), batch)
        target = Target(batch.reward / self._unit(state) + bonus, batch.discount, policy, ahead)

        now = self._predict(state, params, batch.obs, keys[3])
        taken = expectation(one_hot(batch.action, state.spec.num_actions), now)
        losses, priority = value.loss(taken, self.value.fractions(keys[3]), target)
        details = {"priority": priority, "q": value.mean(taken), "clipped": jnp.float32(value.clipped(target))}
        return weighted_mean(losses, batch.weight), details

    def init(self, key: jax.Array, spec: Spec) -> DQNState:
        shared = self._start(key, spec)
        ring = self.replay.init(spec, self.num_envs, self.n_step)
        target = jax.tree.map(jnp.copy, widened(shared["learner"].params))
        return DQNState(**shared, target=target, ring=ring, credit=jnp.float32(0))

    def update(self, state: DQNState, key: jax.Array, transition: Transition) -> tuple[DQNState, Info]:
        warm = ~self._warming_up(state)
        state, transition = self._observe(state, transition)
        ring = self.replay.add(state.ring, transition)
        credit = state.credit + jnp.where(warm & ring.ready, jnp.float32(self.updates_per_step), 0)
        due = jnp.floor(credit + 1e-4)  # so that ten tenths make one

        def learn(i: jax.Array, carry: tuple[DQNState, Info]) -> tuple[DQNState, Info]:
            (now, sums), (draw, noise) = carry, split(fold_in(key, i))
            batch = self.replay.sample(now.ring, draw, self.batch_size, self.gamma, self.progress(now))
            learner, loss, details = self._descend(now, now.learner, lambda p: self.loss(p, now, noise, batch))
            sync = learner.updates % jnp.int32(self.target_period) == 0
            target = refresh(sync, lambda stale: self._follow(learner, stale), now.target)
            ring = self.replay.reprioritize(now.ring, batch.index, details["priority"])
            sums = {"loss": sums["loss"] + loss, "clipped": sums["clipped"] + details["clipped"]}
            return now.replace(learner=learner, target=target, ring=ring), sums

        sums = {"loss": jnp.float32(0), "clipped": jnp.float32(0)}
        state, sums = repeat(due, learn, (state.replace(ring=ring), sums), self.updates_per_step)
        info = {"updates": due} | {name: value / due for name, value in sums.items()}
        return state.replace(credit=credit - due), info

    def inherit(self, state: DQNState, inheritance: Any) -> DQNState:
        state = super().inherit(state, inheritance)
        return state.replace(target=jax.tree.map(jnp.copy, widened(state.learner.params)))

    def check(self, spec: Spec) -> None:
        super().check(spec)
        check_slot("value", self.value, Value, "Scalar(), Categorical(), Quantile() or Implicit()")
        check_slot("backup", self.backup, Backup, "Greedy(), Double() or Munchausen()")
        check_slot("replay", self.replay, UniformReplay, "UniformReplay(capacity) or PrioritizedReplay(capacity)")
        check_count("n_step", self.n_step)
        check_count("batch_size", self.batch_size)
        check_number("updates_per_step", self.updates_per_step, 1e-3, 2**24)
        check_number("warmup_steps", self.warmup_steps, 0)
        check_number("target_period", self.target_period, 1, 2**24)
        check_number("target_rate", self.target_rate, 0, 1, above=True)
        self.value.check()
        self.backup.check()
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

    def work(self, state: DeepState) -> int:
        return super().work(state) // self.num_envs * max(self.batch_size, self.num_envs)

    def memory(self, state: Any) -> dict[str, int]:
        batch = 8 * self.batch_size * size_in_bytes(state.spec.leaves)
        return super().memory(state) | {"replay.capacity": size_in_bytes(state.ring), "batch_size": batch}

    @property
    def learning_passes(self) -> float:
        return 4 * self.updates_per_step * self.batch_size / self.num_envs

    @property
    def _value(self) -> Value:
        return self.value

    def _q_values(self, state: DeepState, params: PyTree, obs: PyTree, key: jax.Array) -> jax.Array:
        return DeepAgent._q_values(self.replace(value=self.value.for_choosing()), state, params, obs, key)

    def _warming_up(self, state: DeepState) -> jax.Array:
        return state.clock.steps.value < self.warmup_steps

    def _epsilon(self, state: DeepState) -> jax.Array:
        return jnp.where(self._warming_up(state), 1.0, super()._epsilon(state))

    def _follow(self, learner: Learner, target: PyTree) -> PyTree:
        online = master_weights(learner.optimizer, learner.params)
        return optax.incremental_update(online, target, jnp.float32(self.target_rate))
