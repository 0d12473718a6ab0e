"""From a request to its settings: every point of a grid, each to be trained with every seed."""

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_value.agents.base import Agent
from jaxrl_value.agents.effects import check_grid, check_reach
from jaxrl_value.agents.fields import as_traced, with_fields
from jaxrl_value.agents.recipes import is_usual
from jaxrl_value.envs.base import Env
from jaxrl_value.envs.registry import leniently, recipe, variants
from jaxrl_value.errors import InputError, check_count, unknown
from jaxrl_value.experiments import identity
from jaxrl_value.experiments.format_1 import env_of_format_1
from jaxrl_value.experiments.identity import Identity
from jaxrl_value.experiments.labels import label
from jaxrl_value.loop.core import check_pair
from jaxrl_value.networks.policies import Policy
from jaxrl_value.parts.archive import FORMAT, encode
from jaxrl_value.parts.plain_data import copied

MOST_RUNS = 100_000
LOG_POINTS = 50
ENV_PREFIX = "env."

Values = dict[str, Any]
Grid = Mapping[str, Iterable[Any]] | Sequence[Mapping[str, Any]] | None


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """How policies are judged and kept. None leaves a count to the library."""

    episodes: int | None = None
    points: int | None = None
    keep: str = "last"
    q_star: bool = True  # whether a finite model is solved for each γ, to compare the values with

    def __post_init__(self) -> None:
        if self.episodes is not None:
            check_count("eval_episodes", self.episodes, high=2**24)
        if self.keep not in ("last", "best"):
            raise unknown("policy to keep", self.keep, ("last", "best"))
        if self.points is not None:
            check_count(
                'With keep="best", eval_points' if self.keep == "best" else "eval_points",
                self.points,
                1 + (self.keep == "best"),
                LOG_POINTS,
            )

    @property
    def identity(self) -> Identity:
        return {"keep": "best", "eval_points": self.points} if self.keep == "best" else {"keep": {"default": "last"}}


class Start(NamedTuple):
    """Where the runs of a setting start from."""

    identity: Identity
    policy: Callable[[int], Policy]  # by seed


class Series(NamedTuple):
    """What successive requests agree on, so that they share their programs whatever their sizes and values."""

    runs: int  # groups are sized as for a request of this many
    fields: tuple[str, ...]  # each run has its own numbers in these, even where they happen to be equal


@dataclasses.dataclass(frozen=True, eq=False)
class Setting:
    """One point of the grid."""

    values: Values
    agent: Agent
    env: Env
    evaluation: Evaluation
    start: Start | None
    agent_code: Identity | None
    env_identity: Callable[[], Identity]

    @functools.cached_property
    def log_steps(self) -> tuple[int, ...]:
        """The steps of all envs at which metrics are logged. The last ends the run, within `total_steps`."""
        cycles = int(self.agent.total_steps) // (self.agent.num_envs * self.agent.cycle)
        points = min(LOG_POINTS, cycles)
        return tuple(cycles * point // points * self.agent.cycle for point in range(1, points + 1))

    @functools.cached_property
    def identity(self) -> Identity:
        own = identity.of_agent(self.agent, self.env.spec, self.agent_code) | self.env_identity()
        return (
            own | self.evaluation.identity | (self.start.identity if self.start else {"start_from": {"default": None}})
        )

    @functools.cached_property
    def has_own_code(self) -> bool:
        """Then its scores and its identity cannot wait until they are asked for."""
        return self.agent_code is not None or identity.is_own_env(self.env)

    @functools.cached_property
    def traced(self) -> tuple[Agent, Env]:
        return _traced(self.agent, self.env)

    @functools.cached_property
    def signature(self) -> Any:
        """Settings with equal signatures run the same program."""
        return _signature(self.traced)

    @functools.cached_property
    def labels(self) -> Values:
        return {name: label(value) for name, value in self.values.items()}


@dataclasses.dataclass(frozen=True)
class Sweep:
    """A request. Its run r has the setting r // len(seeds) and the seed seeds[r % len(seeds)]."""

    agent: Agent
    env: Env
    seeds: list[int]
    points: list[Values]
    evaluation: Evaluation = Evaluation()
    start: Callable[[Values, Agent, Env], Start] | None = None
    rules: int = FORMAT  # the format in which its folder was started
    series: Series | None = None

    @classmethod
    def of(cls, agent: Agent, env: Env, seeds: int | Iterable[int], grid: Grid, **options: Any) -> "Sweep":
        """Check a request, with every one of its settings."""
        check_pair("train", agent, env)
        listed = seeds_of(seeds)
        sweep = cls(agent, env, listed, points_of(grid, len(listed)), **options)
        if isinstance(grid, Mapping) and sweep.rules > 1:
            fields = [name for name in grid if not name.startswith(ENV_PREFIX)]
            check_grid(fields, [(setting.values, setting.agent, setting.env.spec) for setting in sweep.settings])
        for setting in sweep.settings:
            if setting.start:
                for policy in {id(policy): policy for policy in map(setting.start.policy, listed)}.values():
                    setting.agent.inheritance(policy, setting.env.spec)
        return sweep

    def check_reach(self) -> None:
        """Refuse a value of the caller's that none of the runs gets to use."""
        check_reach(
            [setting.agent for setting in self.settings], functools.partial(is_usual, type(self.agent), self.env)
        )

    def __len__(self) -> int:
        return len(self.seeds) * len(self.points)

    @functools.cached_property
    def settings(self) -> list[Setting]:
        return self.settings_at(self.points)

    @functools.cached_property
    def identity(self) -> Identity:
        """That of the agent and the environment before the grid changes them. They need not suit each other yet."""
        if (plain := next((setting for setting in self.settings if not setting.values), None)) is not None:
            found = plain.identity
        else:
            env = self.env_at({})
            try:
                code = identity.agent_code(self.agent, env.spec)
            except InputError:
                code = None
            found = identity.of_agent(self.agent, env.spec, code) | identity.of_env(env, identity.env_code(env))
        own = {name: x for name, x in found.items() if not name.startswith("start_from")}
        return own | self.evaluation.identity | {"start_from": "given" if self.start else {"default": None}}

    def settings_at(self, points: Sequence[Values]) -> list[Setting]:
        """Checked settings. A user's code is traced once for each program."""
        options = list(map(env_options, points))
        keys = [tuple((name, id(x)) for name, x in own.items()) for own in options]
        distinct = dict(zip(keys, options, strict=True))
        envs = dict(zip(distinct, self._envs(list(distinct.values())), strict=True))
        codes: dict[Any, tuple[Identity | None, Identity | None]] = {}
        env_identities: dict[Any, Callable[[], Identity]] = {}
        stamped: dict[Any, Env] = {}
        settings = []
        for values, key in zip(points, keys, strict=True):
            agent, env = copied(agent_in(self.agent, values)), envs[key]
            agent.check(env.spec)
            has_code = identity.has_own_parts(agent) or identity.is_own_jax(env)
            program = _signature(_traced(agent, env)) if has_code else None
            if program not in codes:
                codes[program] = identity.agent_code(agent, env.spec), identity.env_code(env)
            if key not in env_identities:
                env_identities[key] = functools.cache(functools.partial(identity.of_env, env, codes[program][1]))
            traces = identity.traces(*codes[program])
            if (key, traces) not in stamped:
                stamped[key, traces] = env.replace(
                    traces=traces, spec=dataclasses.replace(env.spec, warm_start=bool(self.start))
                )
            start = self.start(values, agent, env) if self.start else None
            settings.append(
                Setting(
                    values, agent, stamped[key, traces], self.evaluation, start, codes[program][0], env_identities[key]
                )
            )
        return settings

    def env_at(self, values: Values) -> Env:
        """The environment of one point, whose options have been accepted before."""
        if not (options := env_options(values)) and self.rules > 1:
            return self.env
        return self._envs([options])[0] if self.rules == 1 else leniently(*recipe(self.env, options))[0]

    def _envs(self, changes: list[Values]) -> list[Env]:
        if self.rules == 1 and self.env.origin:
            return [env_of_format_1(*recipe(self.env, change)) for change in changes]
        return variants(self.env, changes)


def _traced(agent: Agent, env: Env) -> tuple[Agent, Env]:
    """A setting as a program takes it: as arrays, and without the labels, which must not cause a new compilation."""

    def array(x: Any) -> Any:
        return x if isinstance(x, jax.Array) else np.asarray(x, jax.dtypes.canonicalize_dtype(np.asarray(x).dtype))

    return jax.tree.map(array, (as_traced(agent.replace(name="")), env.replace(origin=None)))


def _signature(traced: tuple[Agent, Env]) -> Any:
    leaves, structure = jax.tree.flatten(traced)
    return structure, tuple((x.shape, x.dtype) for x in leaves)


def env_options(values: Values) -> Values:
    return {name.removeprefix(ENV_PREFIX): x for name, x in values.items() if name.startswith(ENV_PREFIX)}


def agent_in(agent: Agent, values: Values) -> Agent:
    """The agent at one point of a grid."""
    return with_fields(agent, {name: value for name, value in values.items() if not name.startswith(ENV_PREFIX)})


def combinations(grid: Mapping[str, list[Any]]) -> list[Values]:
    """A grid's settings in order; the last field changes fastest."""
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def points_of(grid: Grid, seeds: int) -> list[Values]:
    def check(settings: int) -> None:
        if settings * seeds > MOST_RUNS:
            raise InputError(
                f"{settings * seeds:,} runs are too many; the limit is {MOST_RUNS:,}. Lower seeds or the grid."
            )

    if grid is None or isinstance(grid, Mapping):
        axes = {name: _axis(f"grid[{name!r}]", values) for name, values in (grid or {}).items()}
        check(math.prod(map(len, axes.values())))
        return combinations(axes)
    listed = _axis("grid", grid)
    if not all(isinstance(point, Mapping) and all(isinstance(name, str) for name in point) for point in listed):
        raise InputError(
            "grid must be a dict from field names to lists of values, or a list of dicts, one for each setting."
        )
    check(len(listed))
    points = [{name: _scalar(value) for name, value in point.items()} for point in listed]
    texts = [repr(sorted((name, encode(x), label(x)) for name, x in point.items())) for point in points]
    if len(set(texts)) < len(texts):
        raise InputError("grid repeats a setting. Equal runs would count twice in the statistics.")
    return points


def _scalar(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value


def _axis(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list of values, not {values!r}.")
    values = values.tolist() if hasattr(values, "tolist") else list(itertools.islice(values, MOST_RUNS + 1))
    values = list(map(_scalar, values))
    if not values:
        raise InputError(f"{name} is empty.")
    plain = [value for value in values if isinstance(value, numbers.Number | str)]
    if len(set(plain)) < len(plain):
        raise InputError(f"{name} repeats a value. Equal runs would count twice in the statistics.")
    return values


def seeds_of(seeds: int | Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        check_count("seeds", seeds, high=MOST_RUNS)
        return list(range(seeds))
    listed = _axis("seeds", seeds)
    for seed in listed:
        check_count("Each seed", seed, 0, 2**32 - 1)
    return listed
