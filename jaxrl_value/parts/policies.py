"""Trained policies: pure functions from observations to greedy actions, and pytrees of their parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl_value.errors import InputError
from jaxrl_value.parts import observations
from jaxrl_value.parts.exploration import greedy_action
from jaxrl_value.parts.heads import QNetwork
from jaxrl_value.parts.node import Node
from jaxrl_value.parts.scaling import Moments
from jaxrl_value.parts.spaces import Discrete, Spaces, as_array, paths_of
from jaxrl_value.parts.transition import PyTree
from jaxrl_value.parts.values import Value


class Policy(Node, eq=False):
    """Takes its environment's own observations, one or a batch, and gives that environment's own greedy actions."""

    spaces: Spaces | None = struct.field(pytree_node=False, default=None, kw_only=True)

    def q_values(self, obs: PyTree) -> jax.Array:
        """Action values [..., actions], in units of reward. Those of illegal actions mean nothing."""
        raise NotImplementedError

    def __call__(self, obs: PyTree, mask: Any = None) -> Any:
        """The greedy action, in NumPy outside a trace. `mask` is True for the legal actions, or just True for all.

        A trace cannot raise an error, so there an impossible observation gives an action below the first.
        """
        q, (encoded, possible) = self.q_values(obs), self.read(obs)
        actions = self.spaces.action if self.spaces else Discrete.of(q.shape[-1])
        if mask is None and self.spaces:
            mask = self.spaces.mask_in(encoded)
        mask = None if mask is None or mask is True else actions.mask(mask, q.shape[:-1])
        action = actions.value(as_array(_greedy(q, mask)))
        if isinstance(possible, jax.core.Tracer):
            action = jax.tree.map(lambda x: jnp.where(possible.T, x.T, min(actions.starts) - 1).T, action)
        return jax.tree.map(lambda x: x[()], action)

    def read(self, obs: PyTree) -> tuple[PyTree, Any]:
        """Own observations as agents get them, and for each whether it is possible."""
        return (obs, np.True_) if self.spaces is None else observations.read(obs, self.spaces)

    def values(self, encoded: PyTree) -> jax.Array:
        """The action values of observations as agents get them."""
        return self.q_values(encoded)


class LearnedPolicy(Policy, eq=False):
    """The policy of an agent, which knows observations only in their encoded form."""

    def q_values(self, obs: PyTree) -> jax.Array:
        return _values(self, *self.read(obs))


class TablePolicy(LearnedPolicy, eq=False):
    table: jax.Array  # [states, actions]

    def read(self, obs: PyTree) -> tuple[PyTree, Any]:
        states, actions = self.table.shape[-2:]
        return observations.read(obs, self.spaces or Spaces(((),), (Discrete.of(states),), Discrete.of(actions)))

    def values(self, encoded: PyTree) -> jax.Array:
        return jnp.asarray(self.table)[self.spaces.index(encoded) if self.spaces else encoded]


class NetworkPolicy(LearnedPolicy, eq=False):
    params: PyTree
    value: Value
    unit: jax.Array  # the reward that one unit of the network's output stands for
    inputs: Moments | None
    network: QNetwork = struct.field(pytree_node=False)
    shapes: tuple[tuple[int, ...], ...] = struct.field(pytree_node=False)  # of one observation's arrays
    dtypes: tuple[str, ...] = struct.field(pytree_node=False)

    def read(self, obs: PyTree) -> tuple[PyTree, Any]:
        is_list = isinstance(obs, list) or (isinstance(obs, tuple) and len(obs) > 1)
        obs, possible = super().read(as_array(obs) if is_list and not self.spaces and len(self.shapes) == 1 else obs)
        leaves, structure = jax.tree.flatten(obs)
        self._batch(leaves)
        parts = zip(map(as_array, leaves), self.dtypes, paths_of(obs), strict=True)
        return jax.tree.unflatten(structure, [observations.exactly(*part) for part in parts]), possible

    def values(self, encoded: PyTree) -> jax.Array:
        leaves, structure = jax.tree.flatten(encoded)
        batch = self._batch(leaves)
        rows = [jnp.asarray(x, d).reshape(-1, *s) for x, s, d in zip(leaves, self.shapes, self.dtypes, strict=True)]
        obs = jax.tree.unflatten(structure, rows if self.inputs is None else self.inputs.standardize(rows))
        prediction = self.network.apply(self.params, obs, None, self.value.levels(None))
        return (self.value.mean(prediction) * self.unit).reshape(*batch, self.network.num_actions)  # type: ignore[arg-type]

    def _batch(self, leaves: list[Any]) -> tuple[int, ...]:
        given = [np.shape(x) for x in leaves]
        batch = given[0][: len(given[0]) - len(self.shapes[0])]
        if given != [batch + shape for shape in self.shapes]:
            raise InputError(f"This policy takes observations of shape {list(self.shapes)}, not {given}.")
        return batch


@jax.jit
def _values(policy: Policy, encoded: PyTree, possible: jax.Array) -> jax.Array:
    return jnp.where(possible[..., None], policy.values(encoded), jnp.nan)


_greedy = jax.jit(greedy_action)
