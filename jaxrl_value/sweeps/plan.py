"""From a request to its list of runs: every setting of a grid, times every seed."""

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from jaxrl_value.agents.base import Agent
from jaxrl_value.agents.effects import check_grid
from jaxrl_value.agents.fields import with_fields
from jaxrl_value.envs.base import Env
from jaxrl_value.envs.registry import recipe, variants
from jaxrl_value.errors import InputError, check_count
from jaxrl_value.loop.core import check_pair
from jaxrl_value.sweeps.encoding import FORMAT
from jaxrl_value.sweeps.migrations import env_of_format_1

MOST_RUNS = 100_000
LOG_POINTS = 50
ENV_PREFIX = "env."


@dataclasses.dataclass(frozen=True)
class Setting:
    """One point of the grid."""

    values: dict[str, Any]
    agent: Agent
    env: Env

    @property
    def marks(self) -> tuple[int, ...]:
        """The steps of all envs at which metrics are logged. The last ends the run, within `total_steps`."""
        cycles = int(self.agent.total_steps) // (self.agent.num_envs * self.agent.cycle)
        points = min(LOG_POINTS, cycles)
        return tuple(cycles * point // points * self.agent.cycle for point in range(1, points + 1))


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Run r has setting r // len(seeds) and seed seeds[r % len(seeds)]."""

    agent: Agent
    env: Env
    seeds: list[int]
    grid: dict[str, list[Any]]
    format: int = FORMAT  # of its folder

    @classmethod
    def of(
        cls, agent: Agent, env: Env, seeds: int | Iterable[int], grid: Mapping[str, Any] | None, format: int = FORMAT
    ) -> "Sweep":
        """Check a request, with every one of its settings."""
        check_pair("train", agent, env)
        if not isinstance(grid or {}, Mapping):
            raise InputError("grid must be a dict from field names to lists of values.")
        axes = {name: _axis(f"grid[{name!r}]", values) for name, values in (grid or {}).items()}
        sweep = cls(agent, env, _seeds(seeds), axes, format)
        if len(sweep) > MOST_RUNS:
            raise InputError(f"{len(sweep):,} runs are too many; the limit is {MOST_RUNS:,}. Lower seeds or the grid.")
        for setting in sweep.settings:
            setting.agent.check(setting.env.spec)
        fields = [name for name in axes if not name.startswith(ENV_PREFIX) and format > 1]
        check_grid(fields, [(setting.values, setting.agent, setting.env.spec) for setting in sweep.settings])
        return sweep

    def __len__(self) -> int:
        return len(self.seeds) * math.prod(map(len, self.grid.values()))

    @functools.cached_property
    def settings(self) -> list[Setting]:
        points = combinations(self.grid)
        options = [
            {k.removeprefix(ENV_PREFIX): x for k, x in values.items() if k.startswith(ENV_PREFIX)} for values in points
        ]
        distinct = {tuple(map(id, own.values())): own for own in options}
        if self.format == 1 and self.env.origin:
            made = [env_of_format_1(*recipe(self.env, own)) for own in distinct.values()]
        else:
            made = variants(self.env, list(distinct.values()))
        envs = dict(zip(distinct, made, strict=True))
        return [
            Setting(values, agent_in(self.agent, values), envs[tuple(map(id, own.values()))])
            for values, own in zip(points, options, strict=True)
        ]

    def setting(self, run: int) -> Setting:
        return self.settings[run // len(self.seeds)]

    def seed(self, run: int) -> int:
        return self.seeds[run % len(self.seeds)]


def agent_in(agent: Agent, values: dict[str, Any]) -> Agent:
    """The agent at one point of a grid."""
    return with_fields(agent, {name: value for name, value in values.items() if not name.startswith(ENV_PREFIX)})


def combinations(grid: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    """A grid's settings in order; the last field changes fastest."""
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _axis(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list of values, not {values!r}.")
    values = values.tolist() if hasattr(values, "tolist") else list(itertools.islice(values, MOST_RUNS + 1))
    values = [value.item() if getattr(value, "shape", None) == () else value for value in values]
    if not values:
        raise InputError(f"{name} is empty.")
    plain = [value for value in values if isinstance(value, numbers.Number | str)]
    if len(set(plain)) < len(plain):
        raise InputError(f"{name} repeats a value. Equal runs would count twice in the statistics.")
    return values


def _seeds(seeds: int | Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        check_count("seeds", seeds, high=MOST_RUNS)
        return list(range(seeds))
    listed = _axis("seeds", seeds)
    for seed in listed:
        check_count("Each seed", seed, 0, 2**32 - 1)
    return listed
