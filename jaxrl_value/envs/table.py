"""A finite model as an environment that steps by table look-up."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.backend.control_flow import select
from jaxrl_value.backend.fusion import VALID, stored
from jaxrl_value.backend.random import uniform, words
from jaxrl_value.backend.reductions import choose
from jaxrl_value.envs.base import Env, Outcome, TimeStep
from jaxrl_value.mdp.model import MDP
from jaxrl_value.mdp.outcomes import Outcomes, Padded
from jaxrl_value.parts.node import Node, static
from jaxrl_value.parts.transition import Spec

DEFAULT_LIMIT = 1_000
FEW = 32  # outcomes, up to which comparing with them all is quicker than a binary search


class FewOutcomes(Node):
    """Draws from rows of one length."""

    limits: jax.Array  # [rows, outcomes]: the probability that lies before each outcome, infinite for padding

    @classmethod
    def of(cls, mdp: MDP) -> tuple["FewOutcomes", Outcomes]:
        chance = np.asarray(mdp.probability, np.float32).reshape(-1, mdp.outcomes.width)
        limits = np.where(chance > 0, np.cumsum(chance, -1) - chance, np.float32(np.inf))
        return cls(jnp.asarray(limits)), mdp.outcomes.columns

    def draw(self, key: jax.Array, row: jax.Array) -> jax.Array:
        return row * self.limits.shape[1] + choose(self.limits.at[row].get(**VALID), uniform(key, row.shape))


class ManyOutcomes(Node):
    """Draws from rows of any lengths, by a binary search. After them lies one outcome for each state, which stays."""

    limits: jax.Array  # the probability that lies before each outcome in its row, times 2³²
    first: jax.Array  # the first outcome of each row, or for an illegal action the one that stays
    last: jax.Array
    halvings: int = static(1)

    @classmethod
    def of(cls, mdp: MDP) -> tuple["ManyOutcomes", Outcomes]:
        rows, states = (
            mdp.outcomes.rows().possible(mdp.legal).over(np.flatnonzero(mdp.legal)),
            np.arange(mdp.num_states),
        )
        before = np.append(0, np.cumsum(rows.columns.probability, dtype=np.float64))
        limits = _as_words(np.append(before[:-1] - rows.spread(before[rows.offsets[:-1]]), 0 * states))
        first = np.repeat((rows.offsets[-1] + states).astype(np.int32), mdp.num_actions)
        last = first.copy()
        first[rows.pair], last[rows.pair] = rows.offsets[:-1], rows.offsets[1:] - 1
        halvings = int(np.diff(rows.offsets).max() - 1).bit_length()
        columns = map(np.append, rows.columns, (states, 0 * states + 1, 0 * states, states < 0))
        return cls(jnp.asarray(limits), jnp.asarray(first), jnp.asarray(last), halvings), Outcomes(*columns)

    def draw(self, key: jax.Array, row: jax.Array) -> jax.Array:
        point, last = words(key, row.shape), self.last.at[row].get(**VALID)

        def halve(step: jax.Array, found: jax.Array) -> jax.Array:
            tried = jnp.minimum(found + (1 << (self.halvings - 1 - step)).astype(np.int32), last)
            return jnp.where(self.limits.at[tried].get(**VALID) <= point, tried, found)

        return jax.lax.fori_loop(0, self.halvings, halve, self.first.at[row].get(**VALID))


def _as_words(probability: np.ndarray) -> np.ndarray:
    return (probability * 2**32).clip(0, 2**32 - 1).astype(np.uint32)


class TableEnv(Env, kw_only=True):
    """Observations are state indices. Rows are state × actions + action."""

    outcomes: FewOutcomes | ManyOutcomes
    successor: jax.Array  # of each outcome: twice the next state, plus 1 if the episode ends
    reward: jax.Array  # of each outcome
    legal: jax.Array | None  # [states, actions]
    starts: jax.Array  # the states that an episode can start in
    start_limits: jax.Array | None  # the probability before each but the first, times 2³²; None if all are alike

    @classmethod
    def of(cls, mdp: MDP, max_steps: int | None) -> "TableEnv":
        few = isinstance(mdp.outcomes, Padded) and mdp.outcomes.width <= FEW
        outcomes, columns = (FewOutcomes if few else ManyOutcomes).of(mdp)
        starts, masked = np.flatnonzero(mdp.start), not mdp.legal.all()
        is_even = len(starts) < 2**16 and np.ptp(mdp.start[starts]) == 0
        limit = max_steps or mdp.max_steps or DEFAULT_LIMIT
        spec = Spec.of(np.int32(0), mdp.num_actions, mdp.num_states, masked, limit, in_range=True)
        return cls(
            spec=spec.with_spaces(legal=np.packbits(mdp.legal).tobytes().hex()) if masked else spec,
            outcomes=outcomes,
            successor=jnp.asarray((2 * columns.next_state + columns.terminal).ravel(), jnp.int32),
            reward=jnp.asarray(columns.reward.ravel(), jnp.float32),
            legal=jnp.asarray(mdp.legal) if masked else None,
            starts=jnp.asarray(starts, jnp.int32),
            start_limits=None if is_even else jnp.asarray(_as_words(np.cumsum(mdp.start[starts])[:-1])),
        )

    def _timestep(self, state: jax.Array) -> TimeStep:
        return TimeStep(state, None if self.legal is None else self.legal[state], None)

    def reset(self, key: jax.Array, num_envs: int) -> TimeStep:
        if len(self.starts) == 1:
            return self._timestep(jnp.broadcast_to(self.starts, num_envs))
        point, count = words(key, (num_envs,)), np.uint32(len(self.starts))
        if self.start_limits is None:  # the high word of their product
            drawn = ((point >> 16) * count + ((point & 0xFFFF) * count >> 16)) >> 16
        else:
            drawn = jnp.searchsorted(self.start_limits, point, "right", method="scan_unrolled")
        return self._timestep(self.starts.at[drawn].get(**VALID))

    def step(self, key: jax.Array, timestep: TimeStep, action: jax.Array) -> Outcome:
        cell = stored(self.outcomes.draw(key, timestep.obs * self.num_actions + action))
        successor, reward = (table.at[cell].get(**VALID) for table in (self.successor, self.reward))
        return Outcome(self._timestep(successor >> 1), reward, successor & 1 == 1, jnp.zeros(action.shape, bool))

    def auto_reset(self, key: jax.Array, timestep: TimeStep, done: jax.Array) -> TimeStep:
        if self.start_limits is None:  # cheaper than asking whether any episode has ended
            return select(done, self.reset(key, len(done)), timestep)
        return super().auto_reset(key, timestep, done)
