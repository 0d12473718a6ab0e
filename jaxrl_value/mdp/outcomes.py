"""The two ways to store a model's outcomes: padded to [S, A, K], or listed one after another."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_value.backend.sparse import CSR
from jaxrl_value.mdp import checks

Array = Any  # of NumPy or JAX
Quantity = Callable[..., Array]  # from `Outcomes` and the entries of some tables to a number for each outcome

UNROLL = 16  # axes up to this length are reduced slice by slice, which is several times faster
ALWAYS_PADDED = 100_000  # outcomes, padding included


class Outcomes(NamedTuple):
    """What can follow states and actions, as four arrays of one shape."""

    next_state: Array
    probability: Array
    reward: Array
    terminal: Array


class Rows(NamedTuple):
    """Flat outcomes on the host. Those from `offsets[i]` to `offsets[i + 1]` follow `pair[i]` = state × A + action."""

    pair: np.ndarray
    offsets: np.ndarray
    columns: Outcomes

    def spread(self, values: np.ndarray) -> np.ndarray:
        """A value of each row, for each of its outcomes."""
        return np.repeat(values, np.diff(self.offsets))

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum over each row."""
        return CSR(values, np.zeros(len(values), self.offsets.dtype), self.offsets, 1).times(np.ones(1, values.dtype))

    def where(self, keep: np.ndarray) -> "Rows":
        """The same rows with only some of their outcomes."""
        if keep.all():
            return self
        dropped = np.flatnonzero(~keep)
        offsets = self.offsets - np.searchsorted(dropped, self.offsets).astype(self.offsets.dtype)
        return Rows(self.pair, offsets, jax.tree.map(lambda column: column[keep], self.columns))

    def possible(self, legal: np.ndarray) -> "Rows":
        """Without padding, and without the outcomes of illegal actions."""
        keep, allowed = self.columns.probability != 0, legal.ravel()[self.pair]
        return self.where(keep if allowed.all() else keep & self.spread(allowed))

    def over(self, pair: np.ndarray) -> "Rows":
        """A row for each of these sorted pairs, which include all that have outcomes."""
        if np.array_equal(pair, self.pair):
            return self
        return Rows(pair, self.offsets[np.append(np.searchsorted(self.pair, pair), -1)], self.columns)

    def matrix(self, num_states: int) -> CSR:
        """The probabilities as a matrix, which shares their memory."""
        return CSR(self.columns.probability, self.columns.next_state, self.offsets, num_states)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Padded:
    """K outcomes for every state and action. Padding has probability 0, and an illegal action stays in place."""

    columns: Outcomes  # each [S, A, K]

    @property
    def pairs(self) -> tuple[int, int]:
        return self.columns.next_state.shape[-3:-1]

    @property
    def width(self) -> int:
        return self.columns.next_state.shape[-1]

    @property
    def size(self) -> int:
        return math.prod(self.pairs) * self.width

    def padded(self) -> "Padded":
        return self

    def rows(self) -> Rows:
        offsets = np.arange(0, self.size + 1, self.width, dtype=np.int32)
        return Rows(np.arange(len(offsets) - 1, dtype=np.int32), offsets, jax.tree.map(np.ravel, self.columns))

    def locate(self, state: int, action: int, *_: int) -> tuple[int, int]:
        """The state and action of the outcome at an index."""
        return state, action

    def spread(self, table: Array) -> Array:
        """The entries of an [S, 1] or [S, A] table, for each outcome."""
        return table.__array_namespace__().broadcast_to(table[..., None], (*self.pairs, self.width))

    def fit(self, table: Array) -> Array:
        """An [S, A, K] array as a column."""
        return table

    def any(self, mask: Array) -> Array:
        """The states and actions for some of whose outcomes `mask` is true."""
        return mask.any(-1)

    def totals(self, values: Array) -> Array:
        """For each outcome, the sum over its state and action."""
        return values.__array_namespace__().einsum("...k->...", values)[..., None]

    def expect(self, quantity: Quantity, *tables: Array) -> Array:
        """The mean of `quantity` for each state and action. What varies by state must reach it in `tables`."""
        given = self.columns, *map(self.spread, tables)
        if self.width > UNROLL:
            return (self.columns.probability * quantity(*given)).sum(-1)
        slices = (jax.tree.map(operator.itemgetter((..., k)), given) for k in range(self.width))
        return functools.reduce(operator.add, (each[0].probability * quantity(*each) for each in slices))

    def follow(self, policy: Array) -> "Padded":
        """The outcomes of one action in each state."""
        xp = policy.__array_namespace__()
        pair = xp.arange(len(policy), dtype=np.int32) * self.pairs[1] + policy

        def pick(table: Array) -> Array:
            return xp.take(table.reshape(-1, self.width), pair, axis=0, mode="clip")[:, None]

        return Padded(jax.tree.map(pick, self.columns))

    def only(self, legal: np.ndarray) -> "Padded":
        """Make the other actions harmless. This writes to the probabilities, rewards and endings."""
        if legal.all():
            return self
        next_state, probability, reward, terminal = self.columns
        probability[~legal], reward[~legal], terminal[~legal] = np.arange(self.width) == 0, 0, False
        return Padded(self.columns._replace(next_state=np.where(legal[..., None], next_state, self.origins())))

    def origins(self) -> np.ndarray:
        """The state that each outcome leaves."""
        return self.spread(np.arange(self.pairs[0], dtype=np.int32)[:, None])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Listed:
    """Only the outcomes that there are, for models whose rows are too uneven to pad. The methods are `Padded`'s."""

    columns: Outcomes  # each [N]
    pair: Array  # [N]: state × A + action, in order
    pairs: tuple[int, int] = dataclasses.field(metadata={"static": True})
    width: int = dataclasses.field(metadata={"static": True})

    @property
    def size(self) -> int:
        return self.pair.shape[-1]

    def padded(self) -> Padded:
        checks.check_padding(*self.pairs, self.width)
        xp, shape = self.pair.__array_namespace__(), (*self.pairs, self.width)
        offsets = xp.searchsorted(self.pair, xp.arange(math.prod(self.pairs) + 1, dtype=np.int32)).astype(np.int32)
        slot, lengths = xp.arange(self.width, dtype=np.int32), xp.diff(offsets).reshape(*self.pairs, 1)
        index, unlisted = offsets[:-1].reshape(lengths.shape) + slot, lengths == 0
        here = xp.arange(shape[0], dtype=np.int32)[:, None, None]
        blank = Outcomes(xp.where(unlisted, here, 0), unlisted & (slot == 0), False, False)

        def pad(column: Array, filling: Array) -> Array:
            own = jax.numpy if checks.is_traced((column, index)) else np
            return own.where(slot < lengths, own.take(column, index, mode="clip"), filling)

        return Padded(Outcomes(*map(pad, self.columns, blank)))

    def rows(self) -> Rows:
        first = np.flatnonzero(np.append(True, self.pair[1:] != self.pair[:-1]))
        return Rows(self.pair[first], np.append(first, self.size).astype(np.int32), self.columns)

    def locate(self, index: int) -> tuple[int, int]:
        return divmod(int(self.pair[index]), self.pairs[1])

    def spread(self, table: Array) -> Array:
        table = jax.numpy.asarray(table) if checks.is_traced(self.pair) else table
        return table.ravel()[self.pair // (self.pairs[1] // table.shape[1])]

    def fit(self, table: Array) -> Array:
        xp = self.pair.__array_namespace__()
        table = jax.numpy.asarray(table) if checks.is_traced(self.pair) else table
        return table[*xp.divmod(self.pair, self.pairs[1]), xp.arange(self.size) - xp.searchsorted(self.pair, self.pair)]

    def any(self, mask: Array) -> Array:
        if isinstance(mask, jax.Array):
            return self._sum(mask.astype(np.int32)) > 0
        return listed_pairs(self.pairs, self.pair[mask])

    def totals(self, values: Array) -> Array:
        if isinstance(values, jax.Array):
            return self.spread(self._sum(values))
        rows = self.rows()
        return rows.spread(rows.total(values))

    def expect(self, quantity: Quantity, *tables: Array) -> Array:
        return self._sum(self.columns.probability * quantity(self.columns, *map(self.spread, tables)))

    def _sum(self, values: Array) -> Array:
        count = math.prod(self.pairs)
        if isinstance(values, jax.Array):
            return jax.ops.segment_sum(values, self.pair, count, indices_are_sorted=True).reshape(self.pairs)
        return np.bincount(self.pair, values, count).reshape(self.pairs)

    def only(self, legal: np.ndarray) -> "Listed":
        keep = self.spread(legal)
        return self if keep.all() else jax.tree.map(lambda column: column[keep], self)

    def origins(self) -> np.ndarray:
        return self.pair // self.pairs[1]


Stored = Padded | Listed


def arrange(pairs: tuple[int, int], pair: np.ndarray, listed: Outcomes) -> Stored:
    """Outcomes in any order, of which the i-th follows `pair[i]`. They are padded if that at most doubles them."""
    checks.check_size(*pairs, len(pair))
    order = slice(None) if (pair[1:] >= pair[:-1]).all() else np.argsort(pair, kind="stable")
    stored = Listed(Outcomes(*(np.asarray(column)[order] for column in listed)), pair[order].astype(np.int32), pairs, 0)
    rows = stored.rows()
    lengths = np.diff(rows.offsets)
    width = int(lengths.max())
    if math.prod(pairs) * width > min(max(2 * len(pair), ALWAYS_PADDED), checks.MAX_OUTCOMES):
        return dataclasses.replace(stored, width=width)
    slots = np.zeros((math.prod(pairs), width), bool)
    slots[rows.pair] = np.arange(width) < lengths[:, None]

    def pad(column: np.ndarray) -> np.ndarray:
        padded = column if slots.size == len(column) else np.zeros(slots.size, column.dtype)
        if padded is not column:
            padded[slots.ravel()] = column
        return padded.reshape(*pairs, width)

    return Padded(jax.tree.map(pad, stored.columns))


def listed_pairs(pairs: tuple[int, int], pair: np.ndarray) -> np.ndarray:
    """Which states and actions are among `pair`, [S, A]."""
    listed = np.zeros(pairs, bool)
    listed.reshape(-1)[pair] = True
    return listed


def bar_actions(outcomes: Stored, legal: Array) -> tuple[Stored, Array]:
    """Rewards of -inf made illegal actions. As padding beside real outcomes, they bar nothing."""
    _, probability, reward, _ = outcomes.columns
    barred, possible = reward == -np.inf, probability > 0
    legal = legal & ~outcomes.any(barred & (possible | ~outcomes.spread(outcomes.any(possible))))
    return with_columns(outcomes, reward=reward.__array_namespace__().where(barred, 0, reward)), legal


def with_columns(outcomes: Any, **columns: Array) -> Any:
    return dataclasses.replace(outcomes, columns=outcomes.columns._replace(**columns))


def checked(outcomes: Stored, legal: np.ndarray, num_states: int, place: checks.Place) -> tuple[Stored, np.ndarray]:
    """A checked copy of `outcomes`, in which illegal actions are harmless, and the actions that are left."""
    given = outcomes.columns
    outcomes = with_columns(
        outcomes,
        probability=checks.own(given.probability, np.float64),
        reward=checks.own(given.reward, np.float64),
        terminal=checks.own(given.terminal, bool),
    )
    if np.isneginf(outcomes.columns.reward).any():
        outcomes, legal = bar_actions(outcomes, legal)
    checks.check_choice(legal, place)
    outcomes = outcomes.only(legal)
    next_state, probability, reward, _ = outcomes.columns

    def at(*index: int) -> str:
        return place(*outcomes.locate(*index))

    checks.normalize(probability, at, outcomes.totals)
    if isinstance(outcomes, Listed):
        checks.refuse(legal > listed_pairs(legal.shape, outcomes.pair), legal, place, "it has no outcome")
    checks.check_rewards(reward, at)
    next_state = checks.successors(next_state, probability > 0, outcomes.origins(), num_states, at)
    return with_columns(outcomes, next_state=next_state), legal
