"""Trained policies: pure functions from observations to greedy actions, and pytrees of their parameters."""

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl_value.errors import InputError
from jaxrl_value.parts.exploration import greedy_action
from jaxrl_value.parts.heads import QNetwork
from jaxrl_value.parts.node import Node
from jaxrl_value.parts.scaling import Moments
from jaxrl_value.parts.transition import PyTree
from jaxrl_value.parts.values import Value


class Policy(Node, eq=False):
    """Call it with one observation or a batch, and with the legal-action mask if the environment has one."""

    def q_values(self, obs: PyTree) -> jax.Array:
        """Action values [..., actions], in units of reward."""
        raise NotImplementedError

    def __call__(self, obs: PyTree, mask: jax.Array | None = None) -> jax.Array:
        return greedy_action(self.q_values(obs), None if mask is None else jnp.asarray(mask, bool))


class TablePolicy(Policy, eq=False):
    table: jax.Array  # [states, actions]

    def q_values(self, obs: PyTree) -> jax.Array:
        obs = jnp.asarray(obs)
        if not jnp.issubdtype(obs.dtype, jnp.integer):
            raise InputError("A table takes state indices. For a binned environment, pass env.index(obs).")
        return jnp.asarray(self.table).at[obs].get(mode="fill")  # NaN for a state that does not exist


class NetworkPolicy(Policy, eq=False):
    params: PyTree
    value: Value
    unit: jax.Array  # the reward that one unit of the network's output stands for
    inputs: Moments | None
    network: QNetwork = struct.field(pytree_node=False)
    shapes: tuple[tuple[int, ...], ...] = struct.field(pytree_node=False)  # of one observation's arrays
    dtypes: tuple[str, ...] = struct.field(pytree_node=False)

    def q_values(self, obs: PyTree) -> jax.Array:
        leaves, structure = jax.tree.flatten(jnp.asarray(obs) if len(self.shapes) == 1 and _is_list(obs) else obs)
        given = [jnp.shape(x) for x in leaves]
        batch = given[0][: len(given[0]) - len(self.shapes[0])]
        if given != [batch + shape for shape in self.shapes]:
            raise InputError(f"This policy takes observations of shape {list(self.shapes)}, not {given}.")
        rows = [jnp.asarray(x, d).reshape(-1, *s) for x, s, d in zip(leaves, self.shapes, self.dtypes, strict=True)]
        obs = jax.tree.unflatten(structure, rows if self.inputs is None else self.inputs.standardize(rows))
        prediction = self.network.apply(self.params, obs, None, self.value.levels(None))
        return (self.value.mean(prediction) * self.unit).reshape(*batch, self.network.num_actions)  # type: ignore[arg-type]


def _is_list(obs: PyTree) -> bool:
    return isinstance(obs, list) or (isinstance(obs, tuple) and len(obs) > 1)
