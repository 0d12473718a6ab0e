"""Numbers that change over a run. Wherever a schedule fits, so does a plain number."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_value.errors import InputError, check_number
from jaxrl_value.parts.node import Node


class Progress(NamedTuple):
    """How far a run has come: the share of its steps, the episodes an env has finished, a table cell's visits."""

    fraction: Any = 0.0
    episodes: Any = 0.0
    visits: Any = 1.0


class Schedule(Node):
    def __call__(self, progress: Progress) -> jax.Array:
        raise NotImplementedError

    def check(self, name: str, high: float) -> None:
        raise NotImplementedError


class Linear(Schedule):
    """From `start` to `end` over the first `fraction` of the run."""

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


class PerEpisode(Schedule):
    """`start` times `decay` for each episode, down to `floor`. With many envs, episodes count per env."""

    start: float = 1.0
    decay: float = 0.995
    floor: float = 0.01

    def __call__(self, progress: Progress) -> jax.Array:
        return jnp.maximum(self.start * jnp.power(self.decay, progress.episodes), self.floor)

    def check(self, name: str, high: float) -> None:
        check_number(f"{name}.start", self.start, 0, high)
        check_number(f"{name}.decay", self.decay, 0, 1)
        _check_floor(name, self.floor, self.start, high)


class PerVisit(Schedule):
    """A table's learning rate `start` / visits^`power`, counted per cell, down to `floor`."""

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


def value_at(schedule: Schedule | float, progress: Progress) -> jax.Array:
    """The present value of a schedule or a plain number."""
    return jnp.asarray(schedule(progress) if isinstance(schedule, Schedule) else schedule, jnp.float32)


def check_schedule(name: str, schedule: Any, high: float = math.inf, per_visit: bool = False) -> None:
    """Require a number or a schedule whose values lie in [0, high]."""
    if isinstance(schedule, PerVisit) and not per_visit:
        raise InputError(f"{name} cannot be PerVisit: only the learning rate of a tabular agent counts visits.")
    if isinstance(schedule, Schedule):
        schedule.check(name, high)
    else:
        check_number(name, schedule, 0, high)
