"""Trained policies: pure functions from observations to greedy actions, and pytrees of their parameters."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl_value.backend.control_flow import select
from jaxrl_value.backend.trees import PyTree, is_key
from jaxrl_value.errors import InputError
from jaxrl_value.parts import archive, observations
from jaxrl_value.parts.exploration import greedy_action
from jaxrl_value.parts.node import Node
from jaxrl_value.parts.spaces import Discrete, Spaces, as_array, is_traced
from jaxrl_value.parts.transition import Carry, Spec

HAS_MEMORY = (
    "This policy has memory, so one observation does not tell its action or its values. Play it step by step: "
    "action, carry = policy.step(carry, obs, reward), with carry=None at the start of each episode."
)


class Policy(Node, eq=False):
    """Takes its environment's own observations, one or a batch, and gives that environment's own greedy actions.

    A subclass defines `q_values`. One with memory defines `initial_hidden` and `recur` instead.

    Args:
        spaces: The environment's `spec.spaces`. Without them, observations and actions are as agents know them.

    Example:
        >>> env, agent = jv.make_env("FrozenLake-v1"), jv.QLearning()
        >>> policy = agent.policy(agent.init(jax.random.key(0), env.spec))
        >>> int(policy(3)), policy.q_values([3, 4]).shape
        (0, (2, 4))
    """

    spaces: Spaces | None = struct.field(pytree_node=False, default=None, kw_only=True)

    def q_values(self, obs: PyTree) -> jax.Array:
        """Action values [..., actions], in units of reward. Those of illegal actions mean nothing."""
        raise InputError(HAS_MEMORY) if self.has_memory else NotImplementedError

    def __call__(self, obs: PyTree, mask: Any = None) -> Any:
        """The greedy action, in NumPy outside a trace. `mask` is True for the legal actions, or just True for all.

        A trace cannot raise an error, so there an impossible observation gives an action below the first.
        """
        return self._choose(self.q_values(obs), *self.read(obs), mask)[0]

    def step(
        self, carry: Carry | None, obs: PyTree, reward: Any = None, mask: Any = None, first: Any = False
    ) -> tuple[Any, Carry | None]:
        """The greedy action and the next carry. This is how a policy with memory plays, and it works for any other.

        Args:
            carry: None at an episode's start, and then what the last call gave.
            obs: One observation or a batch.
            reward: What the last action paid. It is needed if the memory has `last_reward`.
            mask: As for a call.
            first: In a batch, True where a new episode has begun.
        """
        if not self.has_memory:
            return self(obs, mask), None
        encoded, possible = self.read(obs)
        if carry is not None and reward is None and self.needs_reward:
            raise InputError("This policy's memory takes the last reward. Pass it: policy.step(carry, obs, reward).")
        blank = self.initial_carry(*self.batch_shape(encoded))
        assert blank is not None
        if carry is not None:
            if not isinstance(carry, Carry) or carry.last_action.shape != blank.last_action.shape:
                raise InputError("carry must be None, or what policy.step last gave for a batch of the same shape.")
            if np.shape(reward) not in ((), blank.last_reward.shape):
                raise InputError(
                    f"reward must have the batch's shape, {blank.last_reward.shape}, not {np.shape(reward)}."
                )
            carry = carry._replace(last_reward=blank.last_reward + jnp.float32(0 if reward is None else reward))
        q, hidden = _recur(self, blank, carry, encoded, as_array(first))
        action, number = self._choose(q, encoded, possible, mask)
        return action, Carry(hidden, number, blank.last_reward)

    def _choose(self, q: jax.Array, encoded: PyTree, possible: Any, mask: Any) -> tuple[Any, jax.Array]:
        """The environment's own action, and its number."""
        actions = self.spaces.action if self.spaces else Discrete.of(q.shape[-1])
        if mask is None and self.spaces:
            mask = self.spaces.mask_in(encoded)
        joined = bool(self.spaces and self.spaces.joined_masks)
        mask = None if mask is None or mask is True else actions.mask(mask, q.shape[:-1], joined)
        action = actions.value(as_array(number := _greedy(q, mask)))
        if isinstance(possible, jax.core.Tracer):
            action = jax.tree.map(lambda x: jnp.where(possible.T, x.T, min(actions.starts) - 1).T, action)
        return jax.tree.map(lambda x: x[()], action), number

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy to a file, for `jv.load_policy`."""
        if is_traced(self):
            raise InputError("A policy cannot be saved under a trace. Return it from your function first.")
        stored, file = storable(self), Path(path).expanduser()
        if self.is_batch:
            raise InputError("This holds the policies of several runs. Take one: jax.tree.map(lambda x: x[0], policy).")
        if file.is_dir():
            raise InputError(f"{file} is a folder. Name a file, such as {file / 'policy.npz'}.")
        file.parent.mkdir(parents=True, exist_ok=True)
        archive.write_file(file, stored)

    def read(self, obs: PyTree) -> tuple[PyTree, Any]:
        """Own observations as agents get them, and for each whether it is possible."""
        return (obs, np.True_) if self.spaces is None else observations.read(obs, self.spaces)

    def check_suits(self, spec: Spec) -> None:
        """Raise InputError if this environment's observations or actions are not those that the policy knows."""
        refuse_differences(self._differences(spec))

    def _differences(self, spec: Spec) -> Iterator[tuple[str, Any, Any]]:
        if self.spaces:
            yield from self.spaces.differences(spec.spaces)

    def values(self, encoded: PyTree) -> jax.Array:
        """The action values of observations as agents get them."""
        return self.q_values(encoded)

    def initial_hidden(self) -> PyTree:
        """One episode's hidden state at its start; None without memory."""
        return None

    def recur(self, carry: Carry | None, encoded: PyTree) -> tuple[jax.Array, PyTree]:
        """The action values and the next hidden state, for a batch of observations as agents get them."""
        return self.values(encoded), None

    def initial_carry(self, *batch: int) -> Carry | None:
        """What None stands for in `step`, for a loop whose carry must keep its shapes."""
        if not self.has_memory:
            return None
        hidden = jax.tree.map(lambda x: jnp.broadcast_to(x, batch + jnp.shape(x)), self.initial_hidden())
        return Carry(hidden, jnp.full(batch, -1, jnp.int32), jnp.zeros(batch, jnp.float32))

    def act(self, carry: Carry | None, encoded: PyTree, mask: jax.Array | None) -> tuple[jax.Array, Carry | None]:
        """`step` in the agents' terms. The caller puts the reward into the carry."""
        q, hidden = self.recur(carry, encoded)
        action = greedy_action(q, mask)
        return action, carry and carry._replace(hidden=hidden, last_action=action)

    def batch_shape(self, encoded: PyTree) -> tuple[int, ...]:
        """The axes in front of one observation's own. Without knowing those, there is taken to be one."""
        is_index = self.spaces and self.spaces.paths == ((),) and self.spaces.num_states
        return np.shape(encoded) if is_index else np.shape(jax.tree.leaves(encoded)[0])[:1]

    @property
    def has_memory(self) -> bool:
        return type(self).initial_hidden is not Policy.initial_hidden

    @property
    def needs_reward(self) -> bool:
        return False

    @property
    def is_batch(self) -> bool:
        """Whether this is known to hold the policies of several runs."""
        return False

    def without_torso(self) -> "Policy":
        return self


class LearnedPolicy(Policy, eq=False):
    """The policy of an agent, which knows observations only in their encoded form."""

    def q_values(self, obs: PyTree) -> jax.Array:
        if self.has_memory:
            raise InputError(HAS_MEMORY)
        return _values(self, *self.read(obs))


class TablePolicy(LearnedPolicy, eq=False):
    table: jax.Array  # [states, actions]

    @property
    def is_batch(self) -> bool:
        return np.ndim(self.table) > 2

    def read(self, obs: PyTree) -> tuple[PyTree, Any]:
        states, actions = self.table.shape[-2:]
        return observations.read(obs, self.spaces or Spaces(((),), (Discrete.of(states),), Discrete.of(actions)))

    def _differences(self, spec: Spec) -> Iterator[tuple[str, Any, Any]]:
        yield from super()._differences(spec)
        if (own := self.table.shape[-2:]) != (met := (spec.spaces.num_states, spec.num_actions)):
            yield "numbers of states and actions are", own, met

    def values(self, encoded: PyTree) -> jax.Array:
        return jnp.asarray(self.table)[self.spaces.index(encoded) if self.spaces else encoded]


class OwnPolicy(Policy, eq=False):
    """The arrays of a policy that is partly a user's own, as a file holds them. Its agent can rebuild it."""

    arrays: tuple[Any, ...]
    paths: tuple[str, ...] = struct.field(pytree_node=False)
    kind: str = struct.field(pytree_node=False)
    template: str = struct.field(pytree_node=False, default="null")  # the policy as JSON, with 0 for each array

    @classmethod
    def of(cls, policy: Policy) -> "OwnPolicy":
        own = getattr(policy, "value", policy) if archive.is_built_in(policy) else policy
        has_keys = any(map(is_key, jax.tree.leaves(policy)))
        template = json.dumps(None if has_keys else archive.encode(jax.tree.map(lambda _: 0, policy)))
        arrays = tuple(np.asarray(jax.random.key_data(x) if is_key(x) else x) for x in jax.tree.leaves(policy))
        return cls(arrays, _paths(policy), "network" if archive.is_listed(own) else type(own).__name__, template)

    def by_registry(self) -> Policy:
        """The policy itself, if its classes have been registered."""
        like = archive.decode(json.loads(self.template))
        if not isinstance(like, Policy) or archive.has_foreign(like) or _paths(like) != self.paths:
            return self
        return jax.tree.unflatten(jax.tree.structure(like), self.arrays)

    def initial_hidden(self) -> PyTree:
        raise InputError(archive.NEEDS_CODE.format(self.kind))

    def q_values(self, obs: PyTree) -> jax.Array:
        raise InputError(archive.NEEDS_CODE.format(self.kind))

    def rebuilt(self, like: Policy) -> Policy:
        """`like`, with these arrays. They may have an axis for the runs in front."""
        leaves, structure = jax.tree.flatten(like)
        stored = json.loads(self.template) or {}
        spaces = archive.decode((stored.get("fields") or (stored.get("holds") or {}).get("dict", {})).get("spaces"))
        if isinstance(spaces, Spaces) and like.spaces:
            refuse_differences(spaces.differences(like.spaces))
        if _paths(like) == self.paths:
            pairs = zip(self.arrays, leaves, strict=True)
            arrays = [jax.random.wrap_key_data(x, dtype=to.dtype) if is_key(to) else x for x, to in pairs]
            if all(np.shape(x)[np.ndim(x) - to.ndim :] == to.shape for x, to in zip(arrays, leaves, strict=True)):
                return jax.tree.unflatten(structure, arrays)
        raise InputError(f"This agent's policy has other arrays than the stored {self.kind}.")


def refuse_differences(differences: Iterator[tuple[str, Any, Any]]) -> None:
    for what, own, met in differences:
        raise InputError(f"The policy was trained in another environment. The policy's {what} {own}, but here {met}.")


def storable(policy: Policy) -> Policy:
    """`policy` if a file gives it back as it is, a user's network aside, and else its arrays."""
    plain = policy.without_torso() if archive.is_built_in(policy) else policy
    arrays: list[np.ndarray] = []
    again = archive.decode(json.loads(json.dumps(archive.encode(plain, arrays))), arrays, {})
    if type(again) is type(plain) and len({jax.tree.structure(again), jax.tree.structure(plain)}) == 1:
        return policy
    return OwnPolicy.of(policy)


def _paths(tree: PyTree) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree))


@jax.jit
def _recur(policy: Policy, blank: Carry, carry: Carry | None, encoded: PyTree, first: jax.Array) -> Any:
    batch = blank.last_action.shape
    carry = blank if carry is None else select(jnp.broadcast_to(first, batch).astype(bool), blank, carry)
    flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(batch) :]), (carry, encoded))
    return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), policy.recur(*flat))


@jax.jit
def _values(policy: Policy, encoded: PyTree, possible: jax.Array) -> jax.Array:
    return jnp.where(possible[..., None], policy.values(encoded), jnp.nan)


_greedy = jax.jit(greedy_action)
