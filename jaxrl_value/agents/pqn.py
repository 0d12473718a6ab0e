"""PQN (Gallici et al. 2025): many envs, LayerNorm and Q(λ) targets, with no replay and no target network."""

from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.agents.base import Info, static
from jaxrl_value.agents.deep import DeepAgent, DeepState, Learner
from jaxrl_value.backend.control_flow import refresh, when
from jaxrl_value.backend.random import fold_in, shuffled, split
from jaxrl_value.backend.trees import PyTree, size_in_bytes
from jaxrl_value.errors import InputError, check_count, check_number
from jaxrl_value.networks.torsos import MLP
from jaxrl_value.parts.exploration import best_value, one_hot
from jaxrl_value.parts.losses import td_loss
from jaxrl_value.parts.returns import q_lambda
from jaxrl_value.parts.schedules import Schedule
from jaxrl_value.parts.transition import Spec, Transition
from jaxrl_value.parts.values import Scalar, Value, expectation


class Rollout(NamedTuple):
    """The steps since the last update, [time, envs]. Values are in the network's units."""

    obs: PyTree
    action: jax.Array
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    value: jax.Array  # of `obs`, which within an episode is also the successor of the step before
    final_value: jax.Array  # of the successor, at a time limit and at the rollout's end


class PQNState(DeepState):
    rollout: Rollout
    row: jax.Array


class PQN(DeepAgent, kw_only=True):
    """Collects `rollout_steps` steps of every env, then fits their Q(λ) targets.

    Attributes:
        rollout_steps: Steps of each env between updates.
        minibatches: Gradient updates in one pass over a rollout.
        epochs: Passes over each rollout.
        trace_decay: λ. At 0 the target is one-step Q-learning's; at 1 it is the rollout's own return.
    """

    network: nn.Module = static(MLP(layer_norm=True))
    learning_rate: float | Schedule = 5e-4
    total_steps: float = 1_000_000
    num_envs: int = static(128)
    rollout_steps: int = static(32)
    minibatches: int = static(32)
    epochs: int = static(2)
    trace_decay: float = 0.65
    logs: ClassVar[tuple[str, ...]] = "updates", "loss"

    def init(self, key: jax.Array, spec: Spec) -> PQNState:
        shared, shape = self._start(key, spec), (self.rollout_steps, self.num_envs)
        dtypes = np.int32, np.float32, bool, bool, np.float32, np.float32
        rollout = Rollout(spec.zeros(*shape), *(jnp.zeros(shape, dtype) for dtype in dtypes))
        return PQNState(**shared, rollout=rollout, row=jnp.int32(0))

    def update(self, state: PQNState, key: jax.Array, transition: Transition) -> tuple[PQNState, Info]:
        acted, (state, t) = state, self._observe(state, transition)
        full = state.row == self.rollout_steps - 1

        def value_of(obs: PyTree, mask: jax.Array | None) -> jax.Array:
            return best_value(self._predict(acted, acted.learner.params, obs, None)[..., 0], mask)

        value = value_of(t.obs, t.mask)  # compiled together with `act`, this shares its pass through the network
        cut = full | jnp.any(t.truncated)
        final = refresh(cut, lambda _: value_of(t.next_obs, t.next_mask), jnp.zeros_like(value))
        rollout = jax.tree.map(
            lambda old, new: jax.lax.dynamic_update_index_in_dim(old, jnp.asarray(new, old.dtype), state.row, 0),
            state.rollout,
            Rollout(t.obs, t.action, t.reward, t.terminated, t.truncated, value, final),
        )
        state = state.replace(rollout=rollout, row=(state.row + 1) % self.rollout_steps)
        learner, loss = when(full, lambda old: self._fit(state, old[0], key), (state.learner, jnp.float32(jnp.nan)))
        return state.replace(learner=learner), {
            "updates": jnp.float32(full * self.epochs * self.minibatches),
            "loss": loss,
        }

    def targets(self, state: PQNState) -> jax.Array:
        """The Q(λ) targets of a full rollout, [time, envs]."""
        steps = state.rollout
        cut = steps.truncated.at[-1].set(True)
        next_value = jnp.where(cut, steps.final_value, jnp.roll(steps.value, -1, 0))
        return q_lambda(
            steps.reward / self._unit(state), next_value, steps.terminated, cut, self.gamma, self.trace_decay
        )

    def _fit(self, state: PQNState, learner: Learner, key: jax.Array) -> tuple[Learner, jax.Array]:
        shuffle, key = split(key)
        samples = state.rollout.obs, state.rollout.action, self.targets(state)
        samples = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), samples)

        def loss(params: PyTree, noise: jax.Array, obs: PyTree, action: jax.Array, target: jax.Array) -> Any:
            q = expectation(one_hot(action, state.spec.num_actions), self._predict(state, params, obs, noise))[:, 0]
            return 0.5 * td_loss(q, target).mean(), {"q": q}

        def descend(learner: Learner, rows: jax.Array) -> tuple[Learner, jax.Array]:
            batch = jax.tree.map(
                lambda x: x.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False), samples
            )
            noise = fold_in(key, learner.updates)
            return self._descend(state, learner, lambda params: loss(params, noise, *batch))[:2]

        order = jax.vmap(lambda k: shuffled(k, len(samples[1])))(split(shuffle, self.epochs))
        learner, errors = jax.lax.scan(descend, learner, order.reshape(self.epochs * self.minibatches, -1))
        return learner, errors.mean()

    def check(self, spec: Spec) -> None:
        for name in "rollout_steps", "minibatches", "epochs":
            check_count(name, getattr(self, name))
        super().check(spec)
        check_count("epochs × minibatches", self.epochs * self.minibatches, high=2**24)
        check_number("trace_decay", self.trace_decay, 0, 1)
        if self.num_envs * self.rollout_steps % self.minibatches:
            raise InputError(
                f"minibatches ({self.minibatches}) must divide num_envs × rollout_steps "
                f"({self.num_envs} × {self.rollout_steps})."
            )

    def memory(self, state: Any) -> dict[str, int]:
        return super().memory(state) | {"num_envs or rollout_steps": 2 * size_in_bytes(state.rollout)}

    @property
    def cycle(self) -> int:
        return self.rollout_steps

    @property
    def learning_passes(self) -> float:
        return 3 * self.epochs

    @property
    def _value(self) -> Value:
        return Scalar(None)
