"""Bootstrapped DQN with randomized priors (Osband et al. 2016, 2018)."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_value.agents.additions import Outputs
from jaxrl_value.agents.base import key_for, unfit
from jaxrl_value.agents.deep import DeepState
from jaxrl_value.agents.dqn import DQN, DQNState
from jaxrl_value.backend.random import below, split, uniform
from jaxrl_value.backend.trees import PyTree
from jaxrl_value.errors import InputError, check_count, check_number
from jaxrl_value.networks.network_policies import EnsemblePolicy
from jaxrl_value.parts.node import fields_of, static
from jaxrl_value.parts.registry import register
from jaxrl_value.parts.schedules import Scheduled
from jaxrl_value.parts.transition import Batch, Spec, Transition

_MASK = "bootstrap_mask"


class BootstrappedState(DQNState):
    prior: PyTree


@register
class BootstrappedDQN(DQN, kw_only=True):
    """An ensemble of DQNs, each a trained network plus a fixed random one. Each episode follows one member.

    The members share a replay ring and its batches. The greedy policy takes their mean.

    Args:
        members: How many.
        prior_scale: What the random network's output is multiplied by. It should be about as large as a return
            that is worth looking for, or a few times that.
        mask_probability: The chance that a member learns from a given transition.

    Example:
        >>> agent = jv.BootstrappedDQN(members=10, prior_scale=3.0)
    """

    epsilon: Scheduled = 0.0
    members: int = static(10)
    prior_scale: float = 3.0
    mask_probability: float = 0.5

    def _objective(self, params: PyTree, state: Any, key: jax.Array, batch: Batch) -> tuple[jax.Array, Outputs]:
        """The mean of DQN's own over the members, each with its own target and its share of the data."""

        def member(own: PyTree, target: PyTree, prior: PyTree, key: jax.Array, share: jax.Array) -> Any:
            alone = state.replace(target=target, prior=prior)
            return DQN._objective(
                self, params | {"params": own}, alone, key, batch._replace(weight=batch.weight * share)
            )

        shares = (batch.extras or {}).get(_MASK, jnp.ones((len(batch.action), self.members), bool))
        each = jax.vmap(member)(params["params"], state.target, state.prior, split(key, self.members), shares.T)
        return jax.tree.map(lambda x: x.mean(0), each)

    def _acting_values(self, state: Any, obs: PyTree, noise: jax.Array) -> jax.Array:
        q = self._acting(state).members(lambda member: member.action_values(member.encode(obs), noise))  # type: ignore[attr-defined]
        return q[state.carry["member"], jnp.arange(q.shape[1])]

    def initial_carry(self, key: jax.Array, spec: Spec) -> dict[str, PyTree]:
        return super().initial_carry(key, spec) | {"member": self._drawn(key)}

    def next_carry(self, state: Any, key: jax.Array, transition: Transition) -> dict[str, PyTree]:
        member = jnp.where(transition.done, self._drawn(key), state.carry["member"])
        return super().next_carry(state, key, transition) | {"member": member}

    def _drawn(self, key: jax.Array) -> jax.Array:
        return below(key_for("member", key), (self.num_envs,), self.members)

    def _observe(self, state: Any, key: jax.Array, transition: Transition) -> tuple[Any, Transition]:
        mask = uniform(key_for(_MASK, key), (self.num_envs, self.members)) < self.mask_probability
        return super()._observe(state, key, transition._replace(extras=(transition.extras or {}) | {_MASK: mask}))

    def q_function(self, state: Any, params: PyTree) -> EnsemblePolicy:
        return EnsemblePolicy(
            **fields_of(super().q_function(state, params)), prior=state.prior, prior_scale=jnp.float32(self.prior_scale)
        )

    def _unit(self, state: DeepState) -> jax.Array:
        """Small returns are not scaled up, since the priors stand for rewards that have not been seen yet."""
        return jnp.maximum(super()._unit(state), 1)

    def init(self, key: jax.Array, spec: Spec) -> BootstrappedState:
        return BootstrappedState(
            **fields_of(super().init(key, spec)), prior=self._new_weights(key_for("prior", key), spec)
        )

    def _new_weights(self, key: jax.Array, spec: Spec) -> PyTree:
        return jax.lax.map(lambda key: DQN._new_weights(self, key, spec), split(key, self.members))

    def inheritance(self, policy: Any, spec: Spec) -> tuple[Any, ...]:
        shared = super().inheritance(policy, spec)
        if not jnp.isclose(policy.prior_scale, self.prior_scale):
            raise unfit(f"its prior_scale is {policy.prior_scale:g}, and this agent's is {self.prior_scale:g}")
        return *shared, policy.prior

    def inherit(self, state: DQNState, inheritance: Any) -> DQNState:
        return super().inherit(state, inheritance).replace(prior=inheritance[-1])

    def check(self, spec: Spec) -> None:
        super().check(spec)
        check_count("members", self.members, high=2**12)
        check_number("prior_scale", self.prior_scale, 0)
        check_number("mask_probability", self.mask_probability, 0, 1, above=True)
        if self.memory:
            raise InputError("An ensemble cannot have a memory. Give the environment frame_stack, or use r2d2.")

    def footprint(self, state: DeepState) -> dict[str, int]:
        sizes = super().footprint(state)
        return sizes | {"batch_size": self.members * sizes["batch_size"]}
