"""Numbers that change over a run. Wherever a schedule fits, so does a plain number."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl_value.backend.dataflow import depends
from jaxrl_value.errors import InputError, check_number
from jaxrl_value.parts.node import Node, static
from jaxrl_value.parts.registry import register


class Progress(NamedTuple):
    """How far a run has come.

    Args:
        fraction: The share of `total_steps` taken.
        episodes: The episodes that an env has finished, on average.
        visits: A table cell's visits, for a tabular learning rate.
        updates: The gradient updates made so far; for a table, the steps of all envs at once.

    Example:
        >>> float(jv.Linear(1, 0)(jv.Progress(fraction=0.25)))
        0.75
    """

    fraction: Any = 0.0
    episodes: Any = 0.0
    visits: Any = 1.0
    updates: Any = 0


class Schedule(Node):
    """The base of schedules. Subclass it for one whose numbers a grid can vary; otherwise a function will do.

    Example:
        >>> class Halving(jv.Schedule):
        ...     period: float = 1_000
        ...
        ...     def __call__(self, progress):
        ...         return 0.5 ** (progress.updates / self.period)
        >>> agent = jv.QLearning(epsilon=Halving(), learning_rate=lambda progress: 1 - progress.fraction)
    """

    def __call__(self, progress: Progress) -> jax.Array:
        """The value at this point of a run."""
        raise NotImplementedError

    def check(self, name: str, high: float) -> None:
        """Raise InputError if the schedule, which is the field `name`, is not within [0, high]."""
        for when, progress in ("start", Progress()), ("end", Progress(1.0)):
            value = self(Progress(*map(jnp.asarray, progress)))
            check_number(f"{name} at a run's {when}", value + 1e-7 * (value < 0), 0, high)


@register
class FromFunction(Schedule):
    """A function of `Progress`, or of the number of updates as optax's schedules are."""

    function: Any = static(None)

    def __call__(self, progress: Progress) -> jax.Array:
        updates = jnp.asarray(progress.updates, jnp.int32)
        try:
            jax.eval_shape(self.function, updates)
        except (AttributeError, IndexError, TypeError) as error:
            if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
                raise
            return self.function(progress)
        return self.function(updates)

    def check(self, name: str, high: float) -> None:
        try:
            shape = jax.eval_shape(lambda progress: jnp.float32(self(progress)), Progress()).shape
        except Exception as error:  # a user's function can raise anything
            raise InputError(
                f"The function {name} must take a traced jv.Progress or count of updates, so use jax.numpy and no `if` "
                f"({type(error).__name__}: {str(error).partition(chr(10))[0][:150]})."
            ) from error
        if shape:
            raise InputError(f"The function {name} must give one number, not an array of shape {shape}.")
        super().check(name, high)


class Component(Node):
    """A part of an agent, or an agent. A function given for a field that is annotated with `Schedule` becomes one."""

    def __post_init__(self) -> None:
        for name in _scheduled(type(self)):  # type: ignore[arg-type]
            if callable(value := getattr(self, name)) and not isinstance(value, Schedule | nn.Module | type):
                object.__setattr__(self, name, FromFunction(value))


@functools.cache
def _scheduled(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if "Schedule" in str(field.type)]


# A number, a `Schedule`, a function of `Progress`, or an optax schedule.
Scheduled = float | Schedule | Callable[[Any], Any]


@register
class Linear(Schedule):
    """From `start` to `end` over the first `fraction` of the run.

    Args:
        start: The first value.
        end: The last value.
        fraction: The share of the run after which it stays at `end`.

    Example:
        >>> agent = jv.DQN(epsilon=jv.Linear(1, 0.05, fraction=0.2))
    """

    start: float = 1.0
    end: float = 0.05
    fraction: float = 1.0

    def __call__(self, progress: Progress) -> jax.Array:
        left = 1 - progress.fraction / jnp.maximum(self.fraction, 1e-30)
        return self.end + (self.start - self.end) * jnp.where(progress.fraction < self.fraction, left, 0.0)

    def check(self, name: str, high: float) -> None:
        check_number(f"{name}.start", self.start, 0, high)
        check_number(f"{name}.end", self.end, 0, high)
        check_number(f"{name}.fraction", self.fraction, 0, 1)


@register
class PerEpisode(Schedule):
    """Decays with each episode. With many envs, episodes count per env.

    Args:
        start: The first value.
        decay: The factor for each episode.
        floor: The lowest value.

    Example:
        >>> agent = jv.QLearning(epsilon=jv.PerEpisode(1, 0.99, 0.05))
    """

    start: float = 1.0
    decay: float = 0.995
    floor: float = 0.01

    def __call__(self, progress: Progress) -> jax.Array:
        return jnp.maximum(self.start * jnp.power(self.decay, progress.episodes), self.floor)

    def check(self, name: str, high: float) -> None:
        check_number(f"{name}.start", self.start, 0, high)
        check_number(f"{name}.decay", self.decay, 0, 1)
        _check_floor(name, self.floor, self.start, high)


@register
class PerVisit(Schedule):
    """A table's learning rate `start` / visits^`power`, counted per cell.

    Args:
        start: The rate on a first visit.
        power: 1 averages all targets; less favours the later ones.
        floor: The lowest rate.

    Example:
        >>> agent = jv.QLearning(learning_rate=jv.PerVisit(power=0.6))
    """

    start: float = 1.0
    power: float = 0.7
    floor: float = 0.0

    def __call__(self, progress: Progress) -> jax.Array:
        return jnp.maximum(self.start / jnp.power(jnp.maximum(progress.visits, 1.0), self.power), self.floor)

    def check(self, name: str, high: float) -> None:
        check_number(f"{name}.start", self.start, 0, high)
        check_number(f"{name}.power", self.power, 0, 1)
        _check_floor(name, self.floor, self.start, high)


def _check_floor(name: str, floor: float, start: float, high: float) -> None:
    check_number(f"{name}.floor", floor, 0, high)
    if isinstance(floor, int | float) and isinstance(start, int | float) and floor > start:
        raise InputError(
            f"{name}.floor ({floor:g}) is above {name}.start ({start:g}), so {name} would stay at the floor. Lower it."
        )


def value_at(schedule: Scheduled, progress: Progress) -> jax.Array:
    """The present value of a field that holds a schedule or a plain number.

    Args:
        schedule: The field's value.
        progress: As from `agent.progress(state)`, or an addition's `context.progress`.

    Example:
        >>> float(jv.value_at(jv.Linear(2, 0), jv.Progress(0.5))), float(jv.value_at(3, jv.Progress()))
        (1.0, 3.0)
    """
    return jnp.asarray(schedule(progress) if isinstance(schedule, Schedule) else schedule, jnp.float32)


def counts_visits(schedule: Scheduled) -> bool:
    if not isinstance(schedule, Schedule) or type(schedule) in (Linear, PerEpisode, PerVisit):
        return isinstance(schedule, PerVisit)
    return depends(lambda visits: schedule(Progress(visits=visits)), jnp.float32(1))


def check_schedule(name: str, schedule: Any, high: float = math.inf, per_visit: bool = False) -> None:
    """Require a number or a schedule whose values lie in [0, high]."""
    if isinstance(schedule, Schedule):
        schedule.check(name, high)
    else:
        check_number(name, schedule, 0, high)
    if not per_visit and counts_visits(schedule):
        raise InputError(f"{name} cannot be PerVisit, or read visits: only a tabular agent's learning rate has them.")
