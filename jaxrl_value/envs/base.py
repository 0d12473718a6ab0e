"""The interface that the loop steps."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl_value.backend.control_flow import select, unless_idle
from jaxrl_value.backend.devices import is_one_kernel
from jaxrl_value.backend.kernels import redo_rows
from jaxrl_value.backend.random import split
from jaxrl_value.backend.trees import PyTree
from jaxrl_value.errors import InputError
from jaxrl_value.mdp.model import MDP
from jaxrl_value.parts.node import Node
from jaxrl_value.parts.transition import Spec


class _NoModel(InputError, AttributeError):
    """So that `hasattr(env, "mdp")` answers."""


class TimeStep(NamedTuple):
    """Where a batch of envs stands: what the agent sees, the legal actions (or None), and the hidden state."""

    obs: PyTree
    mask: jax.Array | None
    state: PyTree


class Outcome(NamedTuple):
    """The result of a step. `timestep` is the true successor: a step never resets.

    Where `life_lost`, the episode goes on, but an agent learns as if it had terminated. An env that must do its
    own resets gives `following`: the timestep to go on from, which after an ending is that of a new episode.
    """

    timestep: TimeStep
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    life_lost: jax.Array | None = None
    following: TimeStep | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """What `make_env` was given, so that an env can be described and made again with other options.

    A finite model is `mdp` where agents observe its state, and `hidden` where they observe a stack of frames.
    """

    name: str
    source: Any
    options: dict[str, Any]
    mdp: MDP | None = None
    hidden: MDP | None = None


def check_order(reward: Any, terminated: Any) -> None:
    """Given the dtypes of a step's reward and ending, refuse a pair that looks swapped."""
    if reward == np.bool_ and terminated != np.bool_:
        raise InputError(
            f"The step gives a boolean as its reward and a number ({terminated}) as terminated. Return the reward "
            "first, or, if that is the order already, make terminated a boolean."
        )


class Env(Node, kw_only=True):
    """A batch of environments as pure functions. Its numbers are leaves, so they can vary by run under `vmap`.

    Make one with `make_env`.

    Attributes:
        spec: The shapes of its observations, its actions and its time limit: what `agent.init` needs.
        origin: What `make_env` was given, from which a grid makes it again with other options.
        terminal_limit: Whether the task ends at a truncation, so that targets do not bootstrap there.
        starts_from_keys: Whether it can start some episodes of a batch alone.
        traces: A digest of a user's code, set by `train`, so that no compiled program outlives the data in it.
        on_host: Whether it steps in Python, as Gymnasium's do. Then only `train` and `evaluate` can start it.

    Example:
        >>> env = jv.make_env("CliffWalking-v1")
        >>> timestep = env.reset(jax.random.key(0), num_envs=2)
        >>> outcome = env.step(jax.random.key(1), timestep, jnp.array([0, 1]))  # up, and over the cliff
        >>> outcome.timestep.obs.tolist(), outcome.reward.tolist()
        ([24, 36], [-1.0, -100.0])
    """

    spec: Spec = struct.field(pytree_node=False)
    origin: Origin | None = struct.field(pytree_node=False, default=None)
    terminal_limit: bool = struct.field(pytree_node=False, default=False)
    traces: str = struct.field(pytree_node=False, default="")
    on_host: ClassVar[bool] = False
    starts_from_keys: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return self.origin.name if self.origin else type(self).__name__

    @property
    def num_actions(self) -> int:
        return self.spec.num_actions

    @property
    def unwrapped(self) -> "Env":
        """The environment without its bins or its stack of frames."""
        return self

    @property
    def mdp(self) -> MDP:
        """The exact model of a finite environment, with the `max_steps` that `make_env` was given, if any."""
        if self.origin is None or self.origin.mdp is None:
            raise _NoModel(f"{self.name} is not a finite model, so it has no exact solution.")
        limit = self.origin.options.get("max_steps")
        return self.origin.mdp if limit is None else self.origin.mdp.replace(max_steps=int(limit))

    @property
    def model(self) -> MDP | None:
        """The finite model that it steps, also where agents do not observe that model's state."""
        return (self.origin.mdp or self.origin.hidden) if self.origin else None

    def reset(self, key: jax.Array, num_envs: int) -> TimeStep:
        """Start `num_envs` episodes."""
        raise NotImplementedError

    def reset_each(self, keys: jax.Array) -> TimeStep:
        """If it `starts_from_keys`: an episode from each key, as `reset` starts them from the keys that it splits."""
        raise NotImplementedError

    def step(self, key: jax.Array, timestep: TimeStep, action: jax.Array) -> Outcome:
        """Take one action in each env. The caller applies the time limit, `spec.max_steps`."""
        raise NotImplementedError

    def auto_reset(self, key: jax.Array, timestep: TimeStep, done: jax.Array) -> TimeStep:
        """Start new episodes where `done`. On a CPU, a step on which none ends computes no reset."""
        if is_one_kernel() and self.unwrapped.starts_from_keys:
            return redo_rows(done, type(self).reset_each, self, split(key, len(done)), timestep)
        return unless_idle(jnp.any(done), lambda old: select(done, self.reset(key, len(done)), old), timestep)

    def next_timestep(self, key: jax.Array, outcome: Outcome, done: jax.Array) -> TimeStep:
        """The timestep after `outcome`, with new episodes where `done`."""
        if outcome.following is None:
            return self.auto_reset(key, outcome.timestep, done)
        return self.auto_reset(key, outcome.following, done & ~outcome.terminated & ~outcome.truncated)

    def stray_message(self, index: int) -> str:
        """What to tell a user whose environment gave a state's index that is out of range."""
        last = (self.spec.num_states or 0) - 1
        return f"{self.name} gave the state {index}, but its {last + 1:,} states are numbered from 0 to {last}."

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"
