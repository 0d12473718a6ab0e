"""Trained policies: pure functions from observations to greedy actions, and pytrees of their parameters."""

import json
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl_value.backend.trees import PyTree, is_key
from jaxrl_value.errors import InputError
from jaxrl_value.networks.heads import QNetwork
from jaxrl_value.networks.scaling import Moments
from jaxrl_value.parts import archive, observations
from jaxrl_value.parts.exploration import greedy_action
from jaxrl_value.parts.node import Node
from jaxrl_value.parts.spaces import Discrete, Spaces, as_array, is_traced, paths_of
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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy to a file, for `jv.load_policy`."""
        if is_traced(self):
            raise InputError("A policy cannot be saved under a trace. Return it from your function first.")
        stored, file = storable(self), Path(path).expanduser()
        if isinstance(stored, TablePolicy | NetworkPolicy) and stored.is_batch:
            raise InputError("This holds the policies of several runs. Take one: jax.tree.map(lambda x: x[0], policy).")
        if file.is_dir():
            raise InputError(f"{file} is a folder. Name a file, such as {file / 'policy.npz'}.")
        file.parent.mkdir(parents=True, exist_ok=True)
        archive.write_file(file, stored)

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

    @property
    def is_batch(self) -> bool:
        return np.ndim(self.table) > 2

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
    normalize_returns: bool | None = struct.field(pytree_node=False, default=None)  # None in format 1

    @property
    def is_batch(self) -> bool:
        return np.ndim(self.unit) > 0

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
        prediction = self.network.apply(self.params, obs, None, self.value.fractions(None))
        return (self.value.mean(prediction) * self.unit).reshape(*batch, self.network.num_actions)  # type: ignore[arg-type]

    def _batch(self, leaves: list[Any]) -> tuple[int, ...]:
        given = [np.shape(x) for x in leaves]
        batch = given[0][: len(given[0]) - len(self.shapes[0])]
        if given != [batch + shape for shape in self.shapes]:
            raise InputError(f"This policy takes observations of shape {list(self.shapes)}, not {given}.")
        return batch


class OwnPolicy(Policy, eq=False):
    """The arrays of a policy that is partly a user's own, as a file holds them. Its agent can rebuild it."""

    arrays: tuple[Any, ...]
    paths: tuple[str, ...] = struct.field(pytree_node=False)
    kind: str = struct.field(pytree_node=False)

    @classmethod
    def of(cls, policy: Policy) -> "OwnPolicy":
        own = policy.value if type(policy) is NetworkPolicy else policy
        arrays = tuple(np.asarray(jax.random.key_data(x) if is_key(x) else x) for x in jax.tree.leaves(policy))
        return cls(arrays, _paths(policy), "network" if archive.is_listed(own) else type(own).__name__)

    def q_values(self, obs: PyTree) -> jax.Array:
        raise InputError(archive.NEEDS_CODE.format(self.kind))

    def rebuilt(self, like: Policy) -> Policy:
        """`like`, with these arrays. They may have an axis for the runs in front."""
        leaves, structure = jax.tree.flatten(like)
        if _paths(like) == self.paths:
            pairs = zip(self.arrays, leaves, strict=True)
            arrays = [jax.random.wrap_key_data(x, dtype=to.dtype) if is_key(to) else x for x, to in pairs]
            if all(np.shape(x)[np.ndim(x) - to.ndim :] == to.shape for x, to in zip(arrays, leaves, strict=True)):
                return jax.tree.unflatten(structure, arrays)
        raise InputError(f"This agent's policy has other arrays than the stored {self.kind}.")


def storable(policy: Policy) -> Policy:
    """`policy` if a file gives it back as it is, a user's network aside, and else its arrays."""
    plain = policy.replace(network=policy.network.clone(torso=None)) if type(policy) is NetworkPolicy else policy
    arrays: list[np.ndarray] = []
    again = archive.decode(json.loads(json.dumps(archive.encode(plain, arrays))), arrays)
    if type(again) is type(plain) and len({jax.tree.structure(again), jax.tree.structure(plain)}) == 1:
        return policy
    return OwnPolicy.of(policy)


def _paths(tree: PyTree) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree))


@jax.jit
def _values(policy: Policy, encoded: PyTree, possible: jax.Array) -> jax.Array:
    return jnp.where(possible[..., None], policy.values(encoded), jnp.nan)


_greedy = jax.jit(greedy_action)
