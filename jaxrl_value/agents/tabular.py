"""Tabular learners. They share one update, Q(s,a) ← Q(s,a) + α (r + γ·v(s′) − Q(s,a)), and differ in v(s′)."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl_value.agents.base import Agent, AgentState, Info, unfit
from jaxrl_value.backend.control_flow import refresh
from jaxrl_value.backend.random import below, split
from jaxrl_value.backend.reductions import total
from jaxrl_value.backend.tables import at_rows, draw_at_rows, move_cells, scratch_for, take_cells
from jaxrl_value.backend.trees import PyTree
from jaxrl_value.errors import InputError, check_number
from jaxrl_value.networks.policies import Policy, TablePolicy
from jaxrl_value.parts.counters import Clock
from jaxrl_value.parts.exploration import best_value, epsilon_greedy, probabilities
from jaxrl_value.parts.registry import register
from jaxrl_value.parts.returns import discount
from jaxrl_value.parts.schedules import Scheduled, check_schedule, counts_visits, value_at
from jaxrl_value.parts.transition import Spec, Transition


class TableState(AgentState):
    q: jax.Array  # [states, tables × actions]
    visits: jax.Array | None  # per cell, if the learning rate counts them
    scratch: jax.Array | None  # for `move_cells`
    spec: Spec = struct.field(pytree_node=False)


class Tabular(Agent, kw_only=True):
    """The base of agents with a table of action values. A subclass defines `next_value`.

    Envs that meet in one cell count as one visit, with their mean target. One env thus gives the textbook update, and
    many give a less noisy one that never overshoots.

    Args:
        initial_value: What the table starts at.

    Example:
        >>> class Cautious(jv.Tabular):
        ...     def next_value(self, state, key, transition):
        ...         return state.q[transition.next_obs].mean(-1, where=transition.next_mask)
        >>> agent = Cautious(learning_rate=0.5)
    """

    learning_rate: Scheduled = 0.1
    initial_value: float = 0.0
    tables: ClassVar[int] = 1

    def next_value(self, state: TableState, key: jax.Array, transition: Transition) -> jax.Array:
        """v(s′) for each env. The transition's observations are the states' indices."""
        raise NotImplementedError

    def update(self, state: TableState, key: jax.Array, transition: Transition) -> tuple[TableState, Info]:
        t, index = state.spec.guard(jax.tree.map(jnp.asarray, transition)), state.spec.spaces.index
        t = t._replace(obs=index(t.obs), next_obs=index(t.next_obs), reward=t.reward.astype(jnp.float32))
        state, table, next_value = self._look_ahead(self.advance(state, key, t), key, t)
        progress = self.progress(state)

        def change(q: jax.Array, target: jax.Array, visits: jax.Array | None) -> jax.Array:
            alpha = value_at(self.learning_rate, progress._replace(visits=visits, updates=progress.updates - 1))
            return alpha * (target - q)

        target = t.reward + discount(t.terminated, self.gamma) * next_value
        cells = t.obs, table * state.spec.num_actions + t.action
        q, visits, scratch = move_cells(state.q, state.visits, state.scratch, cells, target, change)
        return state.replace(q=q, visits=visits, scratch=scratch), {}

    def init(self, key: jax.Array, spec: Spec) -> TableState:
        self.check(spec)
        q = jnp.full((spec.spaces.num_states, self.tables * spec.num_actions), self.initial_value, jnp.float32)
        visits = jnp.zeros_like(q) if counts_visits(self.learning_rate) else None
        return TableState(
            Clock.start(), q, visits, scratch_for(q, self.num_envs), spec, carry=self.initial_carry(key, spec)
        )

    def act(self, state: TableState, key: jax.Array, obs: PyTree, mask: jax.Array | None = None) -> jax.Array:
        return self._choose(state, key, state.spec.spaces.index(obs), mask)

    def policy(self, state: TableState) -> TablePolicy:
        return TablePolicy(self._mean(state.q), spaces=state.spec.spaces)

    def check(self, spec: Spec) -> None:
        super().check(spec)
        check_schedule("learning_rate", self.learning_rate, 1, per_visit=True)
        check_number("initial_value", self.initial_value)
        if (states := spec.spaces.num_states) is None:
            raise InputError(
                "A tabular agent needs observations that are state indices, or made of Discrete spaces. Bin a JAX "
                "environment's vectors with make_env(..., bins=10) (--env-set bins=10), or use an agent such as dqn."
            )
        if states * spec.num_actions * self.tables >= 2**31:
            raise InputError(f"A table holds under 2³¹ cells, not {states:,} states. Lower bins, or use a deep agent.")

    def inheritance(self, policy: Policy, spec: Spec) -> jax.Array:
        shape = spec.spaces.num_states, spec.num_actions
        if not isinstance(policy, TablePolicy) or policy.table.shape != shape:
            raise unfit(f"this agent needs a table of {shape[0]:,} states and {shape[1]:,} actions")
        policy.check_suits(spec)
        return policy.table

    def inherit(self, state: TableState, inheritance: jax.Array) -> TableState:
        return state.replace(q=jnp.tile(inheritance, self.tables))

    def diverged(self, state: TableState) -> jax.Array:
        return ~jnp.isfinite(state.q).all()

    def _look_ahead(self, state: TableState, key: jax.Array, t: Transition) -> tuple[TableState, Any, jax.Array]:
        """For each env, the table to update and v(s′)."""
        return state, 0, self.next_value(state, key, t)

    def _choose(self, state: TableState, key: jax.Array, obs: jax.Array, mask: jax.Array | None) -> jax.Array:
        return draw_at_rows(
            key, functools.partial(self._behaviour, state), state.q, obs, mask, state.carry["exploration"]
        )

    def _behaviour(self, state: TableState, q: jax.Array, mask: jax.Array | None, carry: PyTree) -> jax.Array:
        return probabilities(self.exploration, carry, self._mean(q), self.present_epsilon(state), mask)

    def _mean(self, q: jax.Array) -> jax.Array:
        """Of the tables, which lie side by side."""
        return functools.reduce(jnp.add, jnp.split(q, self.tables, -1)) / self.tables


@register
class QLearning(Tabular):
    """v(s′) = maxₐ Q(s′,a) (Watkins 1989).

    Example:
        >>> agent = jv.QLearning(learning_rate=0.5, epsilon=jv.Linear(1, 0.1))
    """

    def next_value(self, state: TableState, key: jax.Array, transition: Transition) -> jax.Array:
        return at_rows(best_value, state.q, transition.next_obs, transition.next_mask)


@register
class ExpectedSarsa(Tabular):
    """v(s′) = Σₐ π(a|s′) Q(s′,a), under the exploring policy (van Seijen et al. 2009).

    Example:
        >>> agent = jv.ExpectedSarsa(learning_rate=1.0)
    """

    def next_value(self, state: TableState, key: jax.Array, transition: Transition) -> jax.Array:
        def expected(q: jax.Array, *given: Any) -> jax.Array:
            return total(self._behaviour(state, q, *given) * q)

        return at_rows(expected, state.q, transition.next_obs, transition.next_mask, state.carry["exploration"])


@register
class Sarsa(Tabular):
    """v(s′) = Q(s′,a′), where a′ is the action that the agent then takes (Rummery and Niranjan 1994).

    Example:
        >>> agent = jv.Sarsa(epsilon=0.1)
    """

    def next_value(self, state: TableState, key: jax.Array, transition: Transition) -> jax.Array:
        return take_cells(state.q, (transition.next_obs, state.carry["plan"][1]))

    def initial_carry(self, key: jax.Array, spec: Spec) -> dict[str, PyTree]:
        """The plan is each env's next state, or −1, and the action chosen there."""
        nowhere = jnp.full(self.num_envs, -1, jnp.int32)
        return super().initial_carry(key, spec) | {"plan": (nowhere, jnp.zeros_like(nowhere))}

    def next_carry(self, state: TableState, key: jax.Array, transition: Transition) -> dict[str, PyTree]:
        carry, t = super().next_carry(state, key, transition), transition
        action = super()._choose(state.replace(carry=carry), key, t.next_obs, t.next_mask)
        return carry | {"plan": (jnp.where(t.done, -1, t.next_obs.astype(jnp.int32)), action)}

    def _choose(self, state: TableState, key: jax.Array, obs: jax.Array, mask: jax.Array | None) -> jax.Array:
        planned_at, planned = state.carry["plan"]
        choose = functools.partial(super()._choose, state, key, obs, mask)
        return refresh((obs != planned_at).any(), lambda old: jnp.where(obs == planned_at, old, choose()), planned)


@register
class DoubleQLearning(Tabular):
    """Two tables. A coin picks the one to update; it chooses a′ and the other values it (van Hasselt 2010).

    Example:
        >>> agent = jv.DoubleQLearning(learning_rate=jv.PerVisit())
    """

    tables: ClassVar[int] = 2

    def _look_ahead(self, state: TableState, key: jax.Array, t: Transition) -> tuple[TableState, jax.Array, jax.Array]:
        coin, tie = split(key)
        table = below(coin, t.action.shape, 2)

        def greedy(q: jax.Array, table: jax.Array, mask: jax.Array | None) -> jax.Array:
            first, second = jnp.split(q, 2, -1)
            return epsilon_greedy(jnp.where(table[:, None], second, first), 0.0, mask)

        action = draw_at_rows(tie, greedy, state.q, t.next_obs, table, t.next_mask)
        return state, table, take_cells(state.q, (t.next_obs, (1 - table) * state.spec.num_actions + action))
