"""The unit of a report: the seeds of one agent in one setting and one task, from however many sweeps."""

import collections
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from jaxrl_value.experiments import identity
from jaxrl_value.experiments.identity import Identity
from jaxrl_value.experiments.plan import ENV_PREFIX, Setting, Values
from jaxrl_value.reports import statistics

T = TypeVar("T")
NOTES = "keep", "start_from"  # these stand in a cell's setting, though no grid varies them
_MOST_NAMED = 3  # settings that differ in more fields are told apart by a number


class Catalogue(NamedTuple):
    """What is known of the settings of some runs, each by its number."""

    agent_name: str
    env_name: str
    env_options: Values  # as labels
    values: list[Values]
    labels: list[Values]
    keep: str
    warm_start: bool
    setting: Callable[[int], Setting]
    identity: Callable[[int], Identity]


class Sweep(Protocol):
    """What a report reads of `Runs`."""

    catalogue: Catalogue
    keys: list[tuple[int, int]]
    unfinished: list[tuple[int, int]]

    @property
    def metrics(self) -> dict[str, np.ndarray]: ...
    @property
    def diverged(self) -> np.ndarray: ...
    @property
    def clipped(self) -> np.ndarray: ...
    def known_scores(self) -> dict[str, np.ndarray]: ...


@dataclasses.dataclass(eq=False)
class Cell:
    """Its arrays have a row for each of `seeds`."""

    agent: str
    env: str
    setting: Values
    seeds: list[int]
    unfinished: int
    diverged: np.ndarray
    clipped: np.ndarray
    scores: dict[str, np.ndarray]
    metrics: dict[str, np.ndarray]

    @property
    def names(self) -> Values:
        return {"agent": self.agent, "env": self.env, **self.setting}

    def label(self, without: str | None = None) -> str:
        """The agent with its part of the setting."""
        return self._named(self.agent, False, without)

    def task(self, without: str | None = None) -> str:
        """The environment with its part of the setting. Agents are compared only within a task."""
        return self._named(self.env, True, without)

    def _named(self, name: str, of_env: bool, without: str | None) -> str:
        return " ".join([name, *[text for field, text in self._texts[of_env] if field != without]])

    @functools.cached_property
    def _texts(self) -> dict[bool, list[tuple[str, str]]]:
        texts = [(field, f"{field.removeprefix(ENV_PREFIX)}={value}") for field, value in self.setting.items()]
        return {
            of_env: [pair for pair in texts if pair[0].startswith(ENV_PREFIX) == of_env] for of_env in (False, True)
        }

    @functools.cached_property
    def iqm(self) -> float:
        return float(statistics.iqm(self.score))

    def with_options_in_label(self, without: str | None) -> "Cell":
        """A copy that counts the environment's options, all but `without`, as the agent's."""
        setting = {name if name == without else name.removeprefix(ENV_PREFIX): x for name, x in self.setting.items()}
        return dataclasses.replace(self, setting=setting)

    @property
    def score(self) -> np.ndarray:
        return self.scores["score"]

    @functools.cached_property
    def interval(self) -> tuple[float, float, float]:
        """The scores' IQM and the ends of its interval."""
        return statistics.iqm_interval(self.score) if self.seeds else (np.nan,) * 3


def by_task(cells: Sequence[Cell], without: str | None = None) -> dict[str, list[Cell]]:
    return _grouped(cells, lambda cell: cell.task(without))


def _grouped(things: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for thing in things:
        groups.setdefault(key(thing), []).append(thing)
    return groups


@dataclasses.dataclass(eq=False)
class _Source:
    """One setting of one sweep."""

    runs: Sweep
    scores: dict[str, np.ndarray]
    labels: Values
    identity: Identity
    rows: list[int]
    unfinished: list[int]  # seeds

    @functools.cached_property
    def by_seed(self) -> dict[int, int]:
        return {self.runs.keys[run][1]: run for run in self.rows}

    def conflicts(self, other: "_Source") -> list[int]:
        """The seeds that both have, and whose runs went differently."""
        return [seed for seed in self.by_seed if seed in other.by_seed and not self._repeats(other, seed)]

    def _repeats(self, other: "_Source", seed: int) -> bool:
        sides = [(side, side.by_seed[seed]) for side in (self, other)]
        curves = [side.runs.metrics["episode_return"][run] for side, run in sides]
        scores = [side.scores["score"][run] for side, run in sides]
        counts = [side.scores["episodes"][run] if "episodes" in side.scores else np.nan for side, run in sides]
        points = min(map(len, curves))
        is_comparable = _close(*counts) and not np.isnan(scores).any()
        return _close(*(curve[:points] for curve in curves)) and (not is_comparable or _close(*scores))


def _close(first: Any, second: Any) -> bool:
    return bool(np.allclose(first, second, rtol=1e-5, atol=0, equal_nan=True))


@dataclasses.dataclass(eq=False)
class _Kind:
    """The sources that share a task, or those among them that share an agent too."""

    name: str
    labels: Values
    identity: Identity
    sources: list[_Source]


def cells_of(sweeps: Sequence[Sweep]) -> list[Cell]:
    """Equal settings are pooled, with each seed once. Different ones get different names."""
    sources = [source for runs in sweeps for source in _sources(runs, alone=len(sweeps) == 1)]
    tasks = _kinds(sources, of_env=True)
    for namesakes in _grouped(tasks, lambda task: task.name).values():
        options = [task.sources[0].runs.catalogue.env_options for task in namesakes]
        for name in dict.fromkeys(name for own in options for name in own):
            if any(own.get(name, options) != options[0].get(name, options) for own in options):
                for task, own in zip(namesakes, options, strict=True):
                    task.labels = ({ENV_PREFIX + name: own[name]} if name in own else {}) | task.labels
    _number_alike(tasks)
    cells, places = {}, {source: i for i, source in enumerate(sources)}
    agents_in = {task: _kinds(task.sources, of_env=False) for task in tasks}
    for agents in agents_in.values():
        for namesakes in _grouped(agents, lambda agent: agent.name).values():
            _name_differences(namesakes)
    for namesakes in _grouped(itertools.chain(*agents_in.values()), lambda agent: agent.name).values():
        _show(namesakes, dict.fromkeys(field for kind in namesakes for field in kind.labels))  # alike in every task
    for task, agents in agents_in.items():
        _number_alike(agents)
        for agent in agents:
            found = agent.labels | task.labels
            setting = {name: found[name] for name in (*agent.sources[0].labels, *found)}
            cells[places[agent.sources[0]]] = _pooled(agent.name, task.name, setting, agent.sources)
    return [cells[place] for place in sorted(cells)]


def _sources(runs: Sweep, alone: bool) -> list[_Source]:
    """The settings of one grid differ, so a sweep that is `alone` and has one needs no identities."""
    alone = alone and len({frozenset(labels) for labels in runs.catalogue.labels}) == 1
    catalogue, scores = runs.catalogue, runs.known_scores() if runs.keys else {}
    rows, waiting = (
        _grouped(range(len(runs.keys)), lambda run: runs.keys[run][0]),
        _grouped(runs.unfinished, lambda key: key[0]),
    )
    notes = ({"keep": "best"} if catalogue.keep == "best" else {}) | (
        {"start_from": True} if catalogue.warm_start else {}
    )
    sources = []
    for i, labels in enumerate(catalogue.labels):
        of_env = {name: x for name, x in labels.items() if name.startswith(ENV_PREFIX)}
        known = of_env | {"agent": {"setting": i}} if alone else catalogue.identity(i)
        sources.append(
            _Source(runs, scores, labels | notes, known, rows.get(i, []), [key[1] for key in waiting.get(i, ())])
        )
    return sources


def _kinds(sources: Sequence[_Source], of_env: bool) -> list[_Kind]:
    kinds: list[_Kind] = []
    buckets: dict[str, list[_Kind]] = {}
    for source in sources:
        own = identity.part(source.identity, of_env)
        peers = buckets.setdefault(identity.bucket(own), [])
        same = (peer for peer in peers if not identity.difference(peer.identity, own))
        if (kind := next((peer for peer in same if of_env or not _is_disproved(peer, source)), None)) is None:
            kind = _Kind(source.runs.catalogue.env_name if of_env else source.runs.catalogue.agent_name, {}, own, [])
            peers.append(kind)
            kinds.append(kind)
        kind.labels |= {name: x for name, x in source.labels.items() if name.startswith(ENV_PREFIX) == of_env}
        kind.sources.append(source)
    return kinds


def _is_disproved(kind: _Kind, source: _Source) -> bool:
    """A probe can miss a difference between two environments, which the runs of one seed then show."""
    return "env.probe" in source.identity and any(map(source.conflicts, kind.sources))


def _show(kinds: list[_Kind], fields: Iterable[str]) -> None:
    for field in fields:
        for kind in kinds:
            if field not in kind.labels and identity.is_readable(entry := kind.identity.get(f"agent.{field}", {})):
                value = identity.plain(entry)
                kind.labels[field] = f"({', '.join(map(str, value))})" if isinstance(value, list) else value


def _name_differences(namesakes: list[_Kind]) -> None:
    """Give agents of one name the fields that tell them apart, beside those that their grids vary."""
    sweeps = list({id(kind.sources[0].runs): kind for kind in namesakes[::-1]}.values())
    differing = {
        name.removeprefix("agent.")
        for kind in sweeps
        for name in identity.differing(sweeps[-1].identity, kind.identity)
        if name.startswith("agent.")
    }
    shown = {field for kind in namesakes for field in kind.labels}
    unnamed = [x for x in differing - shown if not any(x.startswith(f"{outer}.") for outer in differing | shown)]
    if len(unnamed) <= _MOST_NAMED:
        _show(namesakes, sorted(unnamed))


def _number_alike(kinds: list[_Kind]) -> None:
    seen: collections.Counter[str] = collections.Counter()
    for kind in kinds:
        seen[key := repr((kind.name, sorted((name, str(x)) for name, x in kind.labels.items())))] += 1
        kind.name += f" ({seen[key]})" * (seen[key] > 1)


def _warn_of_conflicts(agent: str, env: str, sources: list[_Source]) -> None:
    if seeds := sorted({seed for a, b in itertools.combinations(sources, 2) for seed in a.conflicts(b)}):
        warnings.warn(
            f"{agent} on {env} was trained more than once in one setting with the seeds {seeds!s:.80}, and ended "
            "differently, as rounding can make it. Only the first run of each seed counts; to keep all, give the "
            "agents different names.",
            stacklevel=2,
        )


def _pooled(agent: str, env: str, setting: Values, sources: list[_Source]) -> Cell:
    first: dict[int, tuple[_Source, int]] = {}
    for source in sources:
        for seed, run in source.by_seed.items():
            first.setdefault(seed, (source, run))
    _warn_of_conflicts(agent, env, sources)
    taken = [
        (source, [run for _, run in pairs]) for source, pairs in _grouped(first.values(), lambda pair: pair[0]).items()
    ]
    unfinished = len({seed for source in sources for seed in source.unfinished} - first.keys())
    if not taken:
        return Cell(agent, env, setting, [], unfinished, np.zeros(0, bool), np.zeros(0), {"score": np.zeros(0)}, {})

    def joined(parts: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        return {
            name: np.concatenate([part[name] for part in parts])
            for name in parts[0]
            if all(name in part for part in parts)
        }

    points = int((~np.isnan(taken[0][0].runs.metrics["steps"][taken[0][1][0]])).sum())
    flags = joined([{"diverged": s.runs.diverged[rows], "clipped": s.runs.clipped[rows]} for s, rows in taken])
    scores = joined([{name: x[rows] for name, x in s.scores.items()} for s, rows in taken])
    metrics = joined([{name: x[rows, :points] for name, x in s.runs.metrics.items()} for s, rows in taken])
    return Cell(agent, env, setting, list(first), unfinished, flags["diverged"], flags["clipped"], scores, metrics)
