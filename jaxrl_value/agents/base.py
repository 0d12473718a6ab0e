"""What every agent has."""

import zlib
from collections.abc import Iterable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl_value.backend.random import fold_in
from jaxrl_value.backend.trees import PyTree, size_in_bytes, strongly_typed
from jaxrl_value.errors import InputError, check_count, check_number
from jaxrl_value.networks.policies import Policy
from jaxrl_value.parts.counters import Clock
from jaxrl_value.parts.exploration import EpsilonGreedy, Exploration, check_probabilities
from jaxrl_value.parts.node import Node, static
from jaxrl_value.parts.precision import kept_like
from jaxrl_value.parts.schedules import Component, Progress, Scheduled, check_schedule, value_at
from jaxrl_value.parts.transition import Spec, Transition

Info = dict[str, jax.Array]


def key_for(use: str, key: jax.Array) -> jax.Array:
    """One of a step's keys. Those of its gradient updates count up from 0, so these lie in the upper half."""
    return fold_in(key, np.uint32(zlib.crc32(use.encode()) | 2**31))


class AgentState(Node):
    """The base of an agent's state. Subclass it to add fields.

    Args:
        clock: The steps and episodes so far.
        carry: What the actor carries from step to step, by name. `act` reads it, and `Agent.advance` moves it on.

    Example:
        >>> class Counts(jv.AgentState):
        ...     counts: jax.Array
        >>> state = Counts(jv.Clock.start(), jnp.zeros(3))
    """

    clock: Clock
    carry: dict[str, PyTree] = struct.field(default_factory=dict, kw_only=True)


class Agent(Component, kw_only=True):
    """The base of agents: an algorithm and its settings, as a frozen pytree.

    A new kind of agent defines `init`, `act`, `update` and `policy`. Most ideas need less: a component, or a subclass
    of `Tabular`, `DQN` or `PQN`.

    Args:
        gamma: The discount.
        learning_rate: A number or a schedule.
        epsilon: The chance of a random action while training: a number or a schedule.
        exploration: How actions follow from values and `epsilon`: `EpsilonGreedy`, `EzGreedy` or your own.
        total_steps: Environment steps per run, summed over its envs. Schedules stretch over them.
        num_envs: Environments that one run steps at once.
        name: The label in reports; by default the class's name.

    Example:
        >>> agent = jv.QLearning(gamma=0.9).replace(num_envs=2)
        >>> state = agent.init(jax.random.key(0), jv.Spec.of(0, num_actions=4, num_states=16))
        >>> agent.act(state, jax.random.key(1), jnp.array([0, 5])).shape
        (2,)
    """

    gamma: float = 0.99
    learning_rate: Scheduled = 1e-3
    epsilon: Scheduled = 0.1
    exploration: Exploration = EpsilonGreedy()
    total_steps: float = 100_000
    num_envs: int = static(1)
    name: str = static("")
    loop_counts: ClassVar[tuple[str, ...]] = ()  # the fields that bound a `repeat`

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.total_steps) is int and 2**31 <= self.total_steps < 2**63:  # jit takes no larger integer
            object.__setattr__(self, "total_steps", float(self.total_steps))

    def init(self, key: jax.Array, spec: Spec) -> AgentState:
        """The state before any step."""
        raise NotImplementedError

    def act(self, state: Any, key: jax.Array, obs: PyTree, mask: jax.Array | None = None) -> jax.Array:
        """An exploring action for each of the `num_envs` observations."""
        raise NotImplementedError

    def update(self, state: Any, key: jax.Array, transition: Transition) -> tuple[Any, Info]:
        """Learn from one step of every env.

        Each number in the info is logged as a metric. If one is "updates", the others are means over that many.
        """
        raise NotImplementedError

    def policy(self, state: Any) -> Policy:
        """The greedy policy."""
        raise NotImplementedError

    def initial_carry(self, key: jax.Array, spec: Spec) -> dict[str, PyTree]:
        """What the actor carries into its first step. A subclass adds entries."""
        return {"exploration": strongly_typed(self.exploration.init(spec, self.num_envs))}

    def next_carry(self, state: Any, key: jax.Array, transition: Transition) -> dict[str, PyTree]:
        """What it carries into the step after `transition`. `state` has counted that step, and not yet learned."""
        old, epsilon = state.carry.get("exploration"), self.present_epsilon(state)
        return state.carry | {
            "exploration": self.exploration.update(old, key_for("exploration", key), transition, epsilon)
        }

    def advance(self, state: Any, key: jax.Array, transition: Transition) -> Any:
        """Count a step and move the carry on. Every `update` begins with this."""
        state = state.replace(clock=state.clock.tick(transition.done))
        carry = self.next_carry(state, key, transition)
        return state.replace(
            carry={name: kept_like(x, state.carry.get(name), f"The carry {name!r}") for name, x in carry.items()}
        )

    def present_epsilon(self, state: Any) -> jax.Array:
        return value_at(self.epsilon, self.progress(state))

    def inheritance(self, policy: Policy, spec: Spec) -> PyTree:
        """The arrays that a run takes over from a trained policy. Raises InputError if it does not suit this agent."""
        raise InputError(f"{type(self).__name__} cannot start from a policy: it defines no inheritance and inherit.")

    def inherit(self, state: Any, inheritance: PyTree) -> Any:
        """A new run's `state`, acting greedily as the policy did."""
        raise NotImplementedError

    def diverged(self, state: Any) -> jax.Array:
        """Whether the values have diverged."""
        return jnp.bool_(False)

    def info_names(self, state: Any, spec: Spec) -> Iterable[str]:
        """Those in the info of `update`, which is traced to find them."""
        return jax.eval_shape(lambda: self.update(state, jax.random.key(0), spec.blank(self.num_envs))[1])

    def report(self, state: Any) -> Info:
        """Present values to log."""
        return {"epsilon": self.present_epsilon(state)}

    def work(self, state: Any) -> int:
        """Roughly how many numbers one step touches, from the state's shapes. It decides how runs are grouped."""
        return 64 * self.num_envs

    def footprint(self, state: Any) -> dict[str, int]:
        """Roughly the bytes that training takes, from the state's shapes, by the setting that would lower them."""
        return {"the number of states": 2 * size_in_bytes(state)}

    @property
    def cycle(self) -> int:
        """Steps of all envs after which everything seen has been learned from. Runs are whole cycles long."""
        return 1

    @property
    def learning_passes(self) -> float:
        """Roughly what learning costs for each step of one env, in passes of one observation through the network."""
        return 0.0

    def progress(self, state: AgentState) -> Progress:
        """What schedules are called with."""
        steps, episodes = state.clock.steps.value, state.clock.episodes.value
        return Progress(steps / self.total_steps, episodes / self.num_envs, updates=jnp.int32(steps / self.num_envs))

    def check(self, spec: Spec) -> None:
        """Raise InputError if a setting is out of range, contradicts another, or does not suit the environment."""
        check_number("gamma", self.gamma, 0, 1)
        check_schedule("epsilon", self.epsilon, 1)
        check_slot("exploration", self.exploration, Exploration, "EpsilonGreedy() or EzGreedy()")
        self.exploration.check()
        check_probabilities(self.exploration, spec)
        check_count("num_envs", self.num_envs, high=2**24)
        check_number("total_steps", self.total_steps, 1, 2**53)
        if is_known(self.total_steps) and self.total_steps < self.num_envs * self.cycle:
            raise InputError(
                f"total_steps ({self.total_steps:,.0f}) counts the steps of all envs together, so with num_envs="
                f"{self.num_envs:,} this agent needs at least {self.num_envs * self.cycle:,}."
            )


def check_slot(name: str, value: Any, kind: Any, example: str) -> None:
    if not isinstance(value, kind):
        raise InputError(f"{name} must be {example}, not {value!r}.")


def unfit(reason: str) -> InputError:
    return InputError(f"The runs cannot start from this policy: {reason}.")


def is_known(*values: Any) -> bool:
    """Whether these are plain numbers, not arrays that a caller sweeps or traces."""
    return all(isinstance(value, int | float) for value in values)
