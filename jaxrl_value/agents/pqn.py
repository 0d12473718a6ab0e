"""PQN (Gallici et al. 2025): many envs, LayerNorm and Q(λ) targets, with no replay and no target network."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl_value.agents.additions import Learner
from jaxrl_value.agents.base import Info
from jaxrl_value.agents.deep import DeepAgent, DeepState
from jaxrl_value.backend.control_flow import at_most_once, refresh
from jaxrl_value.backend.random import fold_in, shuffled, split
from jaxrl_value.backend.tables import put_row, take_rows
from jaxrl_value.backend.trees import PyTree, flat, size_in_bytes
from jaxrl_value.errors import InputError, check_count, check_number
from jaxrl_value.networks.torsos import MLP
from jaxrl_value.parts.exploration import best_value
from jaxrl_value.parts.node import fields_of, static
from jaxrl_value.parts.precision import kept_like
from jaxrl_value.parts.registry import register
from jaxrl_value.parts.returns import discount, q_lambda
from jaxrl_value.parts.schedules import Scheduled
from jaxrl_value.parts.transition import Batch, Carry, Sequences, Spec, Transition
from jaxrl_value.parts.values import Scalar, Target, Value
from jaxrl_value.replay.sequences import MEMORY


class Rollout(NamedTuple):
    """The steps since the last update, [time, envs]. Values are in the network's units."""

    obs: PyTree
    action: jax.Array
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    value: jax.Array  # of `obs`, which within an episode is also the successor of the step before
    final_value: jax.Array  # of the successor, at a time limit and at the rollout's end
    extras: PyTree
    rest: tuple[PyTree, Any, Any]  # next_obs, mask and next_mask, if a user's code might read them


def _successors(steps: Rollout) -> tuple[jax.Array, jax.Array]:
    """Each true successor's value, and where the trace is cut."""
    cut = steps.truncated.at[-1].set(True)
    return jnp.where(cut, steps.final_value, jnp.roll(steps.value, -1, 0)), cut


class PQNState(DeepState):
    rollout: Rollout
    row: jax.Array


@register
class PQN(DeepAgent, kw_only=True):
    """Collects `rollout_steps` steps of every env, then fits their Q(λ) targets.

    With a `memory`, a minibatch is the whole rollouts of some envs, and gradients flow through them.

    Args:
        rollout_steps: Steps of each env between updates.
        minibatches: Gradient updates in one pass over a rollout.
        epochs: Passes over each rollout.
        trace_decay: λ. At 0 the target is one-step Q-learning's; at 1 it is the rollout's own return.

    Example:
        >>> agent = jv.PQN(num_envs=64, rollout_steps=16, minibatches=4)
    """

    network: nn.Module = static(MLP(layer_norm=True))
    value: Value = Scalar(None)
    learning_rate: Scheduled = 5e-4
    total_steps: float = 1_000_000
    num_envs: int = static(128)
    rollout_steps: int = static(32)
    minibatches: int = static(32)
    epochs: int = static(2)
    trace_decay: float = 0.65

    def targets(self, state: PQNState) -> jax.Array:
        """The Q(λ) targets of a full rollout, [time, envs]."""
        steps, (next_value, cut) = state.rollout, _successors(state.rollout)
        return q_lambda(
            steps.reward / self._unit(state), next_value, steps.terminated, cut, self.gamma, self.trace_decay
        )

    def target(self, state: PQNState, key: jax.Array, batch: Batch, next_q: Any) -> Target:
        """r + γv. A rollout's batches bring the v of their Q(λ) `targets`; for any other it is maxₐ Q(s′,a)."""
        next_value = best_value(next_q, batch.next_mask) if batch.next_value is None else batch.next_value
        return Target.known(batch.reward / self._unit(state) + batch.discount * next_value, self.value)

    def update(self, state: PQNState, key: jax.Array, transition: Transition) -> tuple[PQNState, Info]:
        acted, (state, t) = state, self._observe(state, key, transition)
        network, full = self._acting(acted), state.row == self.rollout_steps - 1
        carried_on = self._carried_on(acted, transition) if self.memory else None

        def value_of(carry: Carry | None, obs: PyTree, mask: jax.Array | None) -> jax.Array:
            return best_value(network.action_values(network.features(carry, obs)[0]), mask)

        value = value_of(acted.carry[MEMORY], t.obs, t.mask)  # compiled together with `act`, this shares its pass
        final = refresh(
            full | jnp.any(t.truncated), lambda _: value_of(carried_on, t.next_obs, t.next_mask), jnp.zeros_like(value)
        )
        t = t._replace(extras=kept_like(t.extras, take_rows(state.rollout.extras, jnp.int32(0)), "An extra"))
        rollout = put_row(state.rollout, self._row(t, value, final), state.row)
        state = state.replace(rollout=rollout, row=(state.row + 1) % self.rollout_steps)
        learner, means = at_most_once(
            full, lambda learner: self._fit(state.replace(learner=learner), key), state.learner
        )
        info = {name: jnp.where(full, mean, jnp.nan) for name, mean in means.items()}
        return state.replace(learner=learner), info | {"updates": jnp.float32(full * self.epochs * self.minibatches)}

    def _fit(self, state: PQNState, key: jax.Array) -> tuple[Learner, Info]:
        shuffle, key = split(key)
        (value, cut), later = _successors(state.rollout), jnp.roll(self.targets(state), -1, 0)
        samples = state.rollout, jnp.where(cut, value, (1 - self.trace_decay) * value + self.trace_decay * later)
        samples, axis = (samples, 1) if self.memory else (flat(samples), 0)

        def step(learner: Learner, rows: jax.Array) -> tuple[Learner, Info]:
            batch = self._batch(*take_rows(samples, rows, axis))
            after, metrics, _ = self._gradient_step(
                state.replace(learner=learner), fold_in(key, learner.updates), batch
            )
            return after.learner, metrics

        order = jax.vmap(lambda k: shuffled(k, samples[1].shape[axis]))(split(shuffle, self.epochs))
        learner, metrics = jax.lax.scan(step, state.learner, order.reshape(self.epochs * self.minibatches, -1))
        return learner, jax.tree.map(jnp.mean, metrics)

    def _batch(self, steps: Rollout, next_value: jax.Array) -> Batch:
        sequences = None
        if self.memory:
            carry, others = steps.extras[MEMORY][0], {name: x for name, x in steps.extras.items() if name != MEMORY}
            sequences = Sequences(steps.obs, carry._replace(hidden=jax.tree.map(lambda x: x[0], carry.hidden)))
            steps, next_value = flat((steps._replace(extras=others or None), next_value))
        halves, weight = (
            jnp.full_like(next_value, 0.5),
            discount(steps.terminated, self.gamma),
        )  # half the squared error
        return Batch(
            steps.obs,
            steps.action,
            steps.reward,
            weight,
            *steps.rest,
            halves,
            None,
            steps.extras,
            next_value,
            sequences,
        )

    def _row(self, t: Transition, value: jax.Array, final_value: jax.Array) -> Rollout:
        rest = (t.next_obs, t.mask, t.next_mask) if self.additions or type(self) is not PQN else (None, None, None)
        return Rollout(t.obs, t.action, t.reward, t.terminated, t.truncated, value, final_value, t.extras, rest)

    def init(self, key: jax.Array, spec: Spec) -> PQNState:
        shared = self._start(key, spec)
        blank = self._stored_spec(shared).blank(self.rollout_steps, self.num_envs)
        rollout = jax.tree.map(jnp.copy, self._row(blank, blank.reward, blank.reward))
        return PQNState(**fields_of(shared), rollout=rollout, row=jnp.int32(0))

    def check(self, spec: Spec) -> None:
        for name in "rollout_steps", "minibatches", "epochs":
            check_count(name, getattr(self, name))
        super().check(spec)
        check_count("epochs × minibatches", self.epochs * self.minibatches, high=2**24)
        check_number("trace_decay", self.trace_decay, 0, 1)
        if self.memory and self.num_envs % self.minibatches:
            raise InputError(
                f"With a memory, a minibatch holds whole rollouts, so minibatches ({self.minibatches}) must divide "
                f"num_envs ({self.num_envs})."
            )
        if self.num_envs * self.rollout_steps % self.minibatches:
            raise InputError(
                f"minibatches ({self.minibatches}) must divide num_envs × rollout_steps "
                f"({self.num_envs} × {self.rollout_steps})."
            )

    def footprint(self, state: Any) -> dict[str, int]:
        return super().footprint(state) | {"num_envs or rollout_steps": 2 * size_in_bytes(state.rollout)}

    @property
    def cycle(self) -> int:
        return self.rollout_steps

    @property
    def learning_passes(self) -> float:
        return 3 * self.epochs
