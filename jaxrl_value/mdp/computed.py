"""A model whose outcomes a JAX function computes whenever they are needed, a block of states at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxrl_value.backend.blocks import map_rows
from jaxrl_value.backend.compiler import jit_on_all_cores
from jaxrl_value.backend.devices import local_devices
from jaxrl_value.mdp import checks
from jaxrl_value.mdp.outcomes import Array, Outcomes, Padded, Quantity, Rows, bar_actions, checked
from jaxrl_value.mdp.precision import float64, is_traced


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A traced function of a state and an action. Its tables are kept out of the pytree, where jit would round them."""

    function: ClosedJaxpr
    pairs: tuple[int, int]

    @property
    def width(self) -> int:
        return math.prod(self.function.out_avals[0].shape)

    def table(self, states: np.ndarray) -> Outcomes:
        """The outcomes of some states, unchecked."""
        with float64():
            return jax.device_get(tabulate(self.function.jaxpr, self.function.consts, states, np.arange(self.pairs[1])))


def _outcomes(jaxpr: Any, tables: list[Any], state: Array, actions: Array) -> Outcomes:
    """Those of one state, [actions, K]."""
    step, index = jaxpr_as_fun(ClosedJaxpr(jaxpr, tables)), jaxpr.invars[0].aval.dtype
    return Outcomes(*jax.vmap(step, (None, 0))(state.astype(index), actions.astype(index)))


@functools.partial(jax.jit, static_argnums=0)
def tabulate(jaxpr: Any, tables: list[Any], states: Array, actions: Array) -> Outcomes:
    return jax.vmap(lambda state: _outcomes(jaxpr, tables, state, actions))(states)


class Means(NamedTuple):
    """What one pass over a model's outcomes tells a solver."""

    reward: Array  # [S, A]
    ending: Array  # [S, A]: the chance of an ending; None if there is none
    gain: Array  # the largest reward of any outcome
    loss: Array  # minus the least


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Computed:
    """Only numbers for each state and action are stored. The methods are those of `Padded`."""

    columns: Outcomes  # None, but for an [S, A] reward that stands in for the function's
    legal: Array  # the actions whose outcomes have been checked
    totals: Array  # the sums of the probabilities; None if they are 1
    means: Any
    actions: Array  # [S, 1], if each state has only one
    program: Program = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, program: Program, legal: np.ndarray, place: checks.Place) -> "Computed":
        """Check every outcome, and note the means."""
        usable, sound, total, reward, ending, gain, loss = _run(_survey, program, None, legal, program.pairs[1])
        if not sound.all():
            state = int(sound.argmin())
            outcomes = Padded(program.table(np.array([state])))
            checked(outcomes, legal[[state]], program.pairs[0], lambda _, *action: place(state, *action))
        checks.check_choice(usable, place)
        whole = max(total.max() - 1, 1 - total.min()) <= (program.width + 4) * np.finfo(float).eps / 2
        means = Means(reward, ending if ending.any() else None, gain.max(), loss.max())
        return cls(Outcomes(None, None, None, None), usable, None if whole else total, means, None, program)

    @property
    def pairs(self) -> tuple[int, int]:
        return self.legal.shape[-2:]

    @property
    def width(self) -> int:
        return self.program.width

    @property
    def size(self) -> int:
        return math.prod(self.pairs) * self.width

    def padded(self) -> Padded:
        checks.check_padding(*self.pairs, self.width)
        checks.check_concrete(self.legal)
        count = self.pairs[0]
        table = checked(Padded(self.program.table(np.arange(count))), np.asarray(self.legal), count, str)[0]
        reward = table.columns.reward if self.columns.reward is None else table.spread(self.columns.reward)
        return Padded(table.columns._replace(reward=reward))

    def rows(self) -> Rows:
        return self.padded().rows()

    def paying(self, reward: Array) -> "Computed":
        """The same transitions with a reward for each state and action."""
        means = self.means._replace(reward=reward, gain=reward.max(), loss=-reward.min())
        return dataclasses.replace(self, columns=self.columns._replace(reward=reward), means=means)

    def follow(self, policy: Array) -> "Computed":
        def pick(table: Array) -> Array:
            return policy.__array_namespace__().take_along_axis(table, policy[:, None], axis=1)

        columns, legal, totals = jax.tree.map(pick, (self.columns, self.legal, self.totals))
        actions = policy[:, None] if self.actions is None else self.actions
        return Computed(columns, legal, totals, None, actions, self.program)

    def expect(self, quantity: Quantity, *tables: Array, shared: tuple[Array, ...] = ()) -> Array:
        """`quantity` gets `shared` first. One function that closes over no array is compiled only once."""
        own = dataclasses.replace(self, means=None), tables
        return _run(_mean_of(quantity), self.program, shared, own, self.pairs[1])


@functools.lru_cache(8)
def _mean_of(quantity: Quantity) -> Callable[..., Array]:
    def mean(step: Callable[..., Outcomes], shared: Any, own: tuple[Computed, Any]) -> Array:
        row, tables = own
        outcomes = step(row.actions)
        reward = outcomes.reward if row.columns.reward is None else row.columns.reward[:, None]
        outcomes = _typed(outcomes._replace(reward=reward))
        found = (outcomes.probability * quantity(*shared, outcomes, *(table[:, None] for table in tables))).sum(-1)
        return jnp.where(row.legal, found if row.totals is None else found / row.totals, 0)

    return mean


def _typed(outcomes: Outcomes) -> Outcomes:
    next_state, probability, reward, terminal = outcomes
    reward = jnp.where(probability > 0, reward, 0).astype(float)
    return Outcomes(next_state.astype(np.int32), probability.astype(float), reward, terminal != 0)


def _survey(step: Callable[..., Outcomes], count: int, legal: Array) -> tuple[Array, ...]:
    """Of one state: the actions left, whether `checked` would pass them, and their sums and means."""
    given = step(None)
    outcomes, legal = bar_actions(Padded(jax.tree.map(lambda column: column[None], given)), legal[None])
    _, probability, reward, terminal = _typed(given)
    legal, total = legal[0], probability.sum(-1)
    sound = (probability >= 0) & (abs(outcomes.columns.reward[0]) <= checks.MAX_REWARD)
    sound &= (checks.is_state(given.next_state, count) | (probability == 0)) & (given.terminal == terminal)
    sound = sound.all(-1) & (abs(total - 1) <= checks.SUM_TOLERANCE)
    total, reward = jnp.where(legal, total, 1), jnp.where(legal[:, None], reward, 0)
    means = (jnp.where(legal, (probability * x).sum(-1) / total, 0) for x in (reward, terminal))
    return legal, (sound | ~legal).all(), total, *means, reward.max(), -reward.min()


def _run(function: Callable[..., Any], program: Program, shared: Any, tables: Any, actions: int) -> Any:
    """`function(step, shared, rows of the tables)` for every state. Concrete results come as NumPy's arrays."""
    count = program.pairs[0]
    arguments = function, program, actions, program.function.consts, count if shared is None else shared, tables
    if is_traced(arguments[3:]):
        return jax.tree.map(lambda x: x[:count], _each_state(*arguments))
    with float64():
        return jax.tree.map(lambda x: np.asarray(x)[:count], _compiled(local_devices()[0].platform)(*arguments))


@functools.cache
def _compiled(platform: str) -> Callable[..., Any]:
    return jit_on_all_cores(_each_state, platform, static_argnums=(0, 1, 2))


def _each_state(function: Any, program: Program, actions: int, constants: Any, shared: Any, tables: Any) -> Any:
    def one(given: Any, state: Array, rows: Any) -> Any:
        def step(chosen: Array) -> Outcomes:
            return _outcomes(program.function.jaxpr, given[0], state, jnp.arange(actions) if chosen is None else chosen)

        return function(step, given[1], rows)

    return map_rows(one, program.pairs[0], actions * program.width, (constants, shared), tables)
