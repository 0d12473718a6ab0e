"""Tabular learners. They share one update, Q(s,a) ← Q(s,a) + α (r + γ·v(s′) − Q(s,a)), and differ in v(s′)."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl_value.agents.base import Agent, AgentState, Info, check_spaces, unfit
from jaxrl_value.backend.random import below, split
from jaxrl_value.backend.reductions import total
from jaxrl_value.backend.tables import at_rows, draw_at_rows, move_cells, scratch_for
from jaxrl_value.backend.trees import PyTree
from jaxrl_value.errors import InputError, check_number
from jaxrl_value.networks.policies import Policy, TablePolicy
from jaxrl_value.parts.counters import Clock
from jaxrl_value.parts.exploration import best_value, epsilon_greedy, sample_action
from jaxrl_value.parts.returns import discount
from jaxrl_value.parts.schedules import PerVisit, Schedule, check_schedule, value_at
from jaxrl_value.parts.transition import Spec, Transition


class TableState(AgentState):
    q: jax.Array  # [states, tables × actions]
    visits: jax.Array | None  # per cell, if the learning rate counts them
    scratch: jax.Array | None  # zeros in which the envs that meet in a cell of a large table are counted
    plan: Any  # SARSA's next states and the actions that it has chosen there
    spec: Spec = struct.field(pytree_node=False)


class Tabular(Agent, kw_only=True):
    """A table of action values that starts at `initial_value`.

    Envs that meet in one cell count as one visit, with their mean target. One env thus gives the textbook update, and
    many give a less noisy one that never overshoots.
    """

    learning_rate: float | Schedule = 0.1
    initial_value: float = 0.0
    tables: ClassVar[int] = 1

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

    def init(self, key: jax.Array, spec: Spec) -> TableState:
        self.check(spec)
        q = jnp.full((spec.spaces.num_states, self.tables * spec.num_actions), self.initial_value, jnp.float32)
        visits = jnp.zeros_like(q) if isinstance(self.learning_rate, PerVisit) else None
        scratch = scratch_for(q, self.num_envs)
        return TableState(Clock.start(), q, visits, scratch, None, spec)

    def act(self, state: TableState, key: jax.Array, obs: PyTree, mask: jax.Array | None = None) -> jax.Array:
        return self._choose(state, key, state.spec.spaces.index(obs), mask)

    def _choose(self, state: TableState, key: jax.Array, obs: jax.Array, mask: jax.Array | None) -> jax.Array:
        return draw_at_rows(key, lambda q, legal: self._behaviour(state, q, legal), state.q, obs, mask)

    def update(self, state: TableState, key: jax.Array, transition: Transition) -> tuple[TableState, Info]:
        t, index = state.spec.guard(jax.tree.map(jnp.asarray, transition)), state.spec.spaces.index
        t = t._replace(obs=index(t.obs), next_obs=index(t.next_obs))
        state = state.replace(clock=state.clock.tick(t.done))
        state, table, next_value = self._look_ahead(state, key, t)
        target = t.reward.astype(jnp.float32) + discount(t.terminated, self.gamma) * next_value
        return self._move(state, (t.obs, table * (state.q.shape[1] // self.tables) + t.action), target), {}

    def policy(self, state: TableState) -> TablePolicy:
        return TablePolicy(self._apart(state.q).mean(-2), spaces=state.spec.spaces)

    def inheritance(self, policy: Policy, spec: Spec) -> jax.Array:
        shape = spec.spaces.num_states, spec.num_actions
        if not isinstance(policy, TablePolicy) or policy.table.shape != shape:
            raise unfit(f"this agent needs a table of {shape[0]:,} states and {shape[1]:,} actions")
        check_spaces(policy, spec)
        return policy.table

    def inherit(self, state: TableState, inheritance: jax.Array) -> TableState:
        return state.replace(q=jnp.tile(inheritance, self.tables))

    def diverged(self, state: TableState) -> jax.Array:
        return ~jnp.isfinite(state.q).all()

    def _apart(self, q: jax.Array) -> jax.Array:
        return q.reshape(len(q), self.tables, -1)

    def _behaviour(self, state: TableState, q: jax.Array, mask: jax.Array | None) -> jax.Array:
        return epsilon_greedy(self._apart(q).mean(-2), value_at(self.epsilon, self.progress(state)), mask)

    def _look_ahead(self, state: TableState, key: jax.Array, t: Transition) -> tuple[TableState, Any, jax.Array]:
        """For each env, the table to update and v(s′)."""
        raise NotImplementedError

    def _move(self, state: TableState, cells: tuple[jax.Array, jax.Array], target: jax.Array) -> TableState:
        def step(q: jax.Array, target: jax.Array, visits: jax.Array | None) -> jax.Array:
            return value_at(self.learning_rate, self.progress(state)._replace(visits=visits)) * (target - q)

        q, visits, scratch = move_cells(state.q, state.visits, state.scratch, cells, target, step)
        return state.replace(q=q, visits=visits, scratch=scratch)


class QLearning(Tabular):
    """v(s′) = maxₐ Q(s′,a) (Watkins 1989)."""

    def _look_ahead(self, state: TableState, key: jax.Array, t: Transition) -> tuple[TableState, int, jax.Array]:
        return state, 0, at_rows(best_value, state.q, t.next_obs, t.next_mask)


class ExpectedSarsa(Tabular):
    """v(s′) = Σₐ π(a|s′) Q(s′,a), under the ε-greedy policy (van Seijen et al. 2009)."""

    def _look_ahead(self, state: TableState, key: jax.Array, t: Transition) -> tuple[TableState, int, jax.Array]:
        def expected(q: jax.Array, legal: jax.Array | None) -> jax.Array:
            return total(self._behaviour(state, q, legal) * q)

        return state, 0, at_rows(expected, state.q, t.next_obs, t.next_mask)


class Sarsa(Tabular):
    """v(s′) = Q(s′,a′), where a′ is the action that the agent then takes (Rummery and Niranjan 1994)."""

    def init(self, key: jax.Array, spec: Spec) -> TableState:
        nowhere = jnp.full(self.num_envs, -1, jnp.int32)
        return super().init(key, spec).replace(plan=(nowhere, jnp.zeros_like(nowhere)))

    def _choose(self, state: TableState, key: jax.Array, obs: jax.Array, mask: jax.Array | None) -> jax.Array:
        planned_at, planned = state.plan
        return jnp.where(obs == planned_at, planned, super()._choose(state, key, obs, mask))

    def _look_ahead(self, state: TableState, key: jax.Array, t: Transition) -> tuple[TableState, int, jax.Array]:
        action = super()._choose(state, key, t.next_obs, t.next_mask)
        plan = jnp.where(t.done, -1, t.next_obs.astype(jnp.int32)), action
        return state.replace(plan=plan), 0, state.q[t.next_obs, action]


class DoubleQLearning(Tabular):
    """Two tables. A coin picks the one to update; it chooses a′ and the other values it (van Hasselt 2010)."""

    tables: ClassVar[int] = 2

    def _look_ahead(self, state: TableState, key: jax.Array, t: Transition) -> tuple[TableState, jax.Array, jax.Array]:
        coin, tie = split(key)
        table = below(coin, t.action.shape, 2)
        rows, envs = self._apart(state.q[t.next_obs]), jnp.arange(len(table))
        action = sample_action(tie, epsilon_greedy(rows[envs, table], 0.0, t.next_mask))
        return state, table, rows[envs, 1 - table, action]
