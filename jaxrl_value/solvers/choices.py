"""Where the numbers of each state's actions lie: in the rows of an [S, A] array, or one state after another.

Within the solvers, a policy holds each state's position among its own choices.
"""

import functools
import operator
from typing import NamedTuple

import numpy as np

from jaxrl_value.mdp.outcomes import UNROLL, Array


class Even(NamedTuple):
    """Every state has a place for every action. The methods take NumPy or JAX arrays."""

    def spread(self, values: Array) -> Array:
        """A value of each state, for each of its choices."""
        return values[:, None]

    def best(self, q: Array) -> Array:
        """The largest entry of each state."""
        if q.shape[1] > UNROLL:
            return q.max(1)
        return functools.reduce(q.__array_namespace__().maximum, (q[:, action] for action in range(q.shape[1])))

    def count(self, mask: Array) -> Array:
        """The true entries of each state."""
        if mask.shape[1] > UNROLL:
            return mask.sum(1)
        return functools.reduce(operator.add, (mask[:, action].astype(np.int8) for action in range(mask.shape[1])))

    def top(self, q: Array) -> tuple[Array, Array]:
        """The largest entry of each state, and the first position that has it."""
        xp, actions = q.__array_namespace__(), q.shape[1]
        if xp is np and (actions > 6 or q.size < 4096):
            policy = q.argmax(1)
            return self.pick(q, policy), policy
        top = self.best(q)
        if actions > UNROLL:  # JAX cannot lower a float64 argmax inside a float32 program
            return top, xp.where(q < top[:, None], actions, xp.arange(actions, dtype=np.int32)).min(1)
        behind, policy = True, xp.zeros(len(q), np.int8)
        for action in range(actions - 1):
            behind = behind & (q[:, action] != top)
            policy = policy + behind
        return top, policy.astype(np.int32)

    def rows(self, table: Array, policy: Array) -> Array:
        """Where the choices of `policy` lie in the flattened `table`."""
        return policy.__array_namespace__().arange(0, table.size, table.shape[1], dtype=np.int32) + policy

    def pick(self, table: Array, policy: Array) -> Array:
        """The entries of the choices of `policy`."""
        flat = table.ravel() if isinstance(policy, np.ndarray) else policy.__array_namespace__().ravel(table)
        return flat.take(self.rows(table, policy), mode="clip")

    def offsets(self, table: Array) -> np.ndarray:
        """Where each state's choices begin in the flattened `table`, and where the last end."""
        return np.arange(0, table.size + 1, table.shape[1], dtype=np.int32)


class Uneven(NamedTuple):
    """Each state has only its own choices, in flat NumPy arrays. The methods are those of `Even`."""

    bounds: np.ndarray  # [S + 1]

    def spread(self, values: Array) -> Array:
        return np.repeat(values, np.diff(self.bounds))

    def best(self, q: Array) -> Array:
        return np.maximum.reduceat(q, self.bounds[:-1])

    def count(self, mask: Array) -> Array:
        return np.add.reduceat(mask, self.bounds[:-1], dtype=np.int32)

    def top(self, q: Array) -> tuple[Array, Array]:
        top = self.best(q)
        found = np.flatnonzero(~(q < self.spread(top)))
        first = found if len(found) == len(top) else found[np.searchsorted(found, self.bounds[:-1])]
        return top, first - self.bounds[:-1]

    def rows(self, table: Array, policy: Array) -> Array:
        return self.bounds[:-1] + policy

    def pick(self, table: Array, policy: Array) -> Array:
        return table[self.rows(table, policy)]

    def offsets(self, table: Array) -> np.ndarray:
        return self.bounds


Choices = Even | Uneven


def states_of(choices: Choices, table: Array) -> np.ndarray:
    """The state of each entry of the flattened `table`."""
    counts = np.diff(choices.offsets(table))
    return np.repeat(np.arange(len(counts), dtype=np.int32), counts)
