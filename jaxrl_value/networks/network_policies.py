"""The policies of deep agents."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl_value.backend.control_flow import select, unless_idle
from jaxrl_value.backend.trees import PyTree, flat
from jaxrl_value.errors import InputError
from jaxrl_value.networks.heads import QNetwork
from jaxrl_value.networks.policies import HAS_MEMORY, LearnedPolicy
from jaxrl_value.networks.scaling import Moments
from jaxrl_value.parts import archive, observations
from jaxrl_value.parts.spaces import as_array, paths_of
from jaxrl_value.parts.transition import Batch, Carry, Spec
from jaxrl_value.parts.values import Value


class NetworkPolicy(LearnedPolicy, eq=False):
    """A network with its weights and scales. Agents act and learn through one too."""

    params: PyTree
    value: Value
    unit: jax.Array  # the reward that one unit of the network's output stands for
    inputs: Moments | None
    network: QNetwork = struct.field(pytree_node=False)
    shapes: tuple[tuple[int, ...], ...] = struct.field(pytree_node=False)  # of one observation's arrays
    dtypes: tuple[str, ...] = struct.field(pytree_node=False)
    normalize_returns: bool | None = struct.field(pytree_node=False, default=None)  # None in format 1

    @property
    def is_batch(self) -> bool:
        return np.ndim(self.unit) > 0

    def read(self, obs: PyTree) -> tuple[PyTree, Any]:
        is_list, possible = isinstance(obs, list) or (isinstance(obs, tuple) and len(obs) > 1), np.True_
        if self.spaces:
            obs, possible = observations.read(obs, self.spaces, self.shapes)
        elif is_list and len(self.shapes) == 1:
            obs = as_array(obs)
        leaves, structure = jax.tree.flatten(obs)
        self.batch_shape(obs)
        parts = zip(map(as_array, leaves), self.dtypes, paths_of(obs), strict=True)
        return jax.tree.unflatten(structure, [observations.exactly(*part) for part in parts]), possible

    def _differences(self, spec: Spec) -> Iterator[tuple[str, Any, Any]]:
        yield from super()._differences(spec)
        for what, own, met in (
            ("number of actions is", self.network.num_actions, spec.num_actions),
            ("shape of observations is", self.shapes, tuple(x.shape for x in spec.leaves)),
            ("number of states is", self.network.num_states, spec.num_states),
        ):
            if own != met:
                yield what, own, met

    def batch_shape(self, encoded: PyTree) -> tuple[int, ...]:
        given = [np.shape(x) for x in jax.tree.leaves(encoded)]
        batch = given[0][: len(given[0]) - len(self.shapes[0])]
        if given != [batch + shape for shape in self.shapes]:
            raise InputError(f"This policy takes observations of shape {list(self.shapes)}, not {given}.")
        return batch

    def values(self, encoded: PyTree) -> jax.Array:
        if self.has_memory:
            raise InputError(HAS_MEMORY)
        return self.recur(None, encoded)[0].reshape(*self.batch_shape(encoded), self.network.num_actions)

    def recur(self, carry: Carry | None, encoded: PyTree) -> tuple[jax.Array, PyTree]:
        features, hidden = self.features(carry, encoded)
        return self.action_values(features) * self.unit, hidden

    @property
    def has_memory(self) -> bool:
        return self.network.memory is not None

    @property
    def needs_reward(self) -> bool:
        return self.network.memory is not None and self.network.memory.last_reward

    def initial_hidden(self) -> PyTree:
        if archive.has_foreign(self.network.memory):
            raise InputError(archive.NEEDS_CODE.format("memory"))
        return self.network.first_carry(()).hidden if self.has_memory else None

    def without_torso(self) -> "NetworkPolicy":
        return self.replace(network=self.network.clone(torso=None))

    # The stages of the network. Their values are in its own units.

    def standardized(self, obs: PyTree) -> PyTree:
        """With all leading axes as one."""
        leaves, structure = jax.tree.flatten(obs)
        rows = [jnp.asarray(x, d).reshape(-1, *s) for x, s, d in zip(leaves, self.shapes, self.dtypes, strict=True)]
        return jax.tree.unflatten(structure, rows if self.inputs is None else self.inputs.standardize(rows))

    def encode(self, obs: PyTree) -> jax.Array:
        return self._apply("encode", self.standardized(obs))

    def features(self, carry: Carry | None, obs: PyTree) -> tuple[jax.Array, PyTree]:
        """What the head reads at one step, and the hidden state after it."""
        if carry is None:
            return self.encode(obs), None
        steps = Carry(carry.hidden, carry.last_action[None], carry.last_reward[None])
        return jax.tree.map(lambda x: x[0], self._unroll(steps, obs))

    def batch_features(self, batch: Batch) -> tuple[jax.Array, Any]:
        """Those of `batch.obs` and, if it has them, of `batch.next_obs`."""
        if not self.has_memory:
            return self.encode(batch.obs), None if batch.next_obs is None else self.encode(batch.next_obs)
        if (steps := batch.sequences) is None:
            raise InputError(
                "A network with memory learns from sequences, which a batch of single steps does not hold."
            )
        fixed, hidden = jax.lax.stop_gradient(self), steps.carry.hidden
        if steps.burn_in is not None:
            obs, carry = jax.lax.stop_gradient(steps.burn_in)
            hidden = jax.tree.map(lambda x: x[-1], fixed._unroll(carry, obs)[1])
        features, hiddens = self._unroll(steps.carry._replace(hidden=hidden), steps.obs)
        if steps.last is None or steps.cut is None or steps.successor is None:
            return flat(features), None
        (obs, action, reward), cut = steps.successor, steps.cut
        following, before = jax.lax.stop_gradient((features[1:], jax.tree.map(lambda x: x[:-1], hiddens)))

        def with_successors(following: jax.Array) -> jax.Array:
            """At a time limit, the episode's own state goes on into its true successor."""
            carried_on = fixed.features(flat(Carry(before, action, reward)), obs)[0]
            return select(cut, carried_on.reshape(following.shape), following)

        following = unless_idle(cut.any(), with_successors, following)
        return flat(features[: len(steps.last)]), flat(following[steps.last, np.arange(cut.shape[1])])

    def trained(self, features: Any) -> Any:
        """The part of the features that gradients change."""
        return features

    def predict(self, features: jax.Array, noise: jax.Array | None, fractions: jax.Array | None) -> jax.Array:
        """[batch, actions, K]"""
        size = self.network.num_states or sum(map(math.prod, self.shapes))
        return self._apply("predict", features, size, noise, fractions)

    def action_values(self, features: jax.Array, noise: jax.Array | None = None) -> jax.Array:
        """[batch, actions]"""
        return self.value.mean(self.predict(features, noise, self.value.fractions(None)))

    def _unroll(self, carry: Carry, obs: PyTree) -> tuple[jax.Array, PyTree]:
        features = self.encode(obs).reshape(*carry.last_action.shape, -1)
        return self._apply("remember", features, carry._replace(last_reward=carry.last_reward / self.unit))

    def _apply(self, stage: str, *arguments: Any) -> Any:
        return self.network.apply(self.params, *arguments, method=stage)


class EnsemblePolicy(NetworkPolicy, eq=False):
    """Members that are each a trained network plus a fixed random one. Its action values are their mean.

    `params` and `prior` have an axis for the members. The stages of the network are those of one member.
    """

    prior: PyTree = None
    prior_scale: Any = 0.0

    def members(self, function: Callable[["EnsemblePolicy"], PyTree]) -> PyTree:
        """`function` of each member."""
        return jax.vmap(lambda params, prior: function(self.replace(params=params, prior=prior)))(
            self.params, self.prior
        )

    def recur(self, carry: Carry | None, encoded: PyTree) -> tuple[jax.Array, None]:
        return self.members(lambda member: NetworkPolicy.recur(member, carry, encoded)[0]).mean(0), None

    def encode(self, obs: PyTree) -> Any:
        return super().encode(obs), NetworkPolicy.encode(self.replace(params=self.prior), obs)

    def trained(self, features: Any) -> Any:
        return features[0]

    def predict(self, features: Any, noise: jax.Array | None, fractions: jax.Array | None) -> jax.Array:
        prior = NetworkPolicy.predict(self.replace(params=self.prior), features[1], None, fractions)
        return super().predict(features[0], noise, fractions) + self.prior_scale * prior
