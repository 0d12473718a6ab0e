"""What every agent has."""

from typing import Any, ClassVar

import jax
from flax import struct

from jaxrl_value.backend.trees import PyTree, size_in_bytes
from jaxrl_value.errors import InputError, check_count, check_number
from jaxrl_value.networks.policies import Policy
from jaxrl_value.parts.counters import Clock
from jaxrl_value.parts.node import Node
from jaxrl_value.parts.schedules import Progress, Schedule, check_schedule, value_at
from jaxrl_value.parts.transition import Spec, Transition

Info = dict[str, jax.Array]


def static(default: Any) -> Any:
    """A field that changes a shape or the program. Every other field is a leaf, and sweeps without recompiling."""
    return struct.field(pytree_node=False, default=default)


class AgentState(Node):
    clock: Clock


class Agent(Node, kw_only=True):
    """An algorithm and its settings.

    Attributes:
        gamma: The discount.
        learning_rate: A number or a schedule.
        epsilon: The chance of a random action while training: a number or a schedule.
        total_steps: Environment steps per run, summed over its envs. Schedules stretch over them.
        num_envs: Environments that one run steps at once.
        name: The label in reports; by default the class's name.
    """

    gamma: float = 0.99
    learning_rate: float | Schedule = 1e-3
    epsilon: float | Schedule = 0.1
    total_steps: float = 100_000
    num_envs: int = static(1)
    name: str = static("")
    logs: ClassVar[tuple[str, ...]] = ()  # the names in the info of `update`
    loop_counts: ClassVar[tuple[str, ...]] = ()  # the fields that bound a `repeat`

    def __post_init__(self) -> None:
        if type(self.total_steps) is int and 2**31 <= self.total_steps < 2**63:  # jit takes no larger integer
            object.__setattr__(self, "total_steps", float(self.total_steps))

    def init(self, key: jax.Array, spec: Spec) -> Any:
        """The state before any step."""
        raise NotImplementedError

    def act(self, state: Any, key: jax.Array, obs: PyTree, mask: jax.Array | None = None) -> jax.Array:
        """An exploring action for each of the `num_envs` observations."""
        raise NotImplementedError

    def update(self, state: Any, key: jax.Array, transition: Transition) -> tuple[Any, Info]:
        """Learn from one step of every env.

        If the info is not empty it has "updates", the gradient updates made, and means over them, such as "loss".
        """
        raise NotImplementedError

    def policy(self, state: Any) -> Policy:
        """The greedy policy."""
        raise NotImplementedError

    def inheritance(self, policy: Policy, spec: Spec) -> PyTree:
        """The arrays that a run takes over from a trained policy. Raises InputError if it does not suit this agent."""
        raise InputError(f"{type(self).__name__} cannot start from a policy: it defines no inheritance and inherit.")

    def inherit(self, state: Any, inheritance: PyTree) -> Any:
        """A new run's `state`, acting greedily as the policy did."""
        raise NotImplementedError

    def diverged(self, state: Any) -> jax.Array:
        """Whether the values have diverged."""
        raise NotImplementedError

    def report(self, state: Any) -> Info:
        """Present values to log."""
        return {"epsilon": value_at(self.epsilon, self.progress(state))}

    def work(self, state: Any) -> int:
        """Roughly how many numbers one step touches, from the state's shapes. It decides how runs are grouped."""
        return 64 * self.num_envs

    def memory(self, state: Any) -> dict[str, int]:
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
        return Progress(state.clock.steps.value / self.total_steps, state.clock.episodes.value / self.num_envs)

    def check(self, spec: Spec) -> None:
        """Raise InputError if a setting is out of range, contradicts another, or does not suit the environment."""
        check_number("gamma", self.gamma, 0, 1)
        check_schedule("epsilon", self.epsilon, 1)
        check_count("num_envs", self.num_envs, high=2**24)
        check_number("total_steps", self.total_steps, 1, 2**53)
        if is_known(self.total_steps) and self.total_steps < self.num_envs * self.cycle:
            raise InputError(
                f"total_steps ({self.total_steps:,.0f}) counts the steps of all envs together, so with num_envs="
                f"{self.num_envs:,} this agent needs at least {self.num_envs * self.cycle:,}."
            )


def check_spaces(policy: Policy, spec: Spec) -> None:
    """Refuse to start from a policy whose actions or bins mean something else here."""
    for name in "action", "bins":
        there, here = getattr(policy.spaces, name, None), getattr(spec.spaces, name)
        if there and here and there != here:
            raise unfit(f"its {name} is {there}, and this environment's is {here}")


def unfit(reason: str) -> InputError:
    return InputError(f"The runs cannot start from this policy: {reason}.")


def is_known(*values: Any) -> bool:
    """Whether these are plain numbers, not arrays that a caller sweeps or traces."""
    return all(isinstance(value, int | float) for value in values)
