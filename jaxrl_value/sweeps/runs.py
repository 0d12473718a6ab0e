"""`Runs`: the trained runs of one sweep, fresh from `train` or read by `load`."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.agents.base import Agent
from jaxrl_value.envs.base import Env
from jaxrl_value.errors import InputError, check_count
from jaxrl_value.parts.policies import NetworkPolicy, Policy
from jaxrl_value.sweeps import scoring
from jaxrl_value.sweeps.encoding import decode, encode, label, pack, unpack, write_whole
from jaxrl_value.sweeps.folder import Folder, describe, difference
from jaxrl_value.sweeps.plan import Setting, Sweep, agent_in, combinations
from jaxrl_value.sweeps.results import Result

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from jaxrl_value.sweeps.report import Report


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """One seed in one setting. `policy` is a pure function from observations to greedy actions."""

    seed: int
    setting: dict[str, Any]
    policy: Policy
    metrics: dict[str, np.ndarray]
    diverged: bool

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy alone to a file, for `jv.load_policy`."""
        write_whole(Path(path), pack(self.policy))

    def __repr__(self) -> str:
        return f"<Run seed={self.seed} setting={self.setting}>"


class Runs:
    """Runs ordered by setting, then seed. Arrays that its methods return have a row for each run.

    Attributes:
        seeds: The seeds of each setting.
        settings: Each setting's values from the grid.
    """

    def __init__(
        self,
        names: tuple[str, str],
        seeds: list[int],
        grid: dict[str, list[Any]],
        results: list[Result],
        sweep: Callable[[], Sweep],
    ) -> None:
        self.agent_name, self.env_name = names
        self.seeds, self.settings = seeds, combinations(grid)
        self._results, self._sweep = sorted(results, key=lambda result: result.runs[0]), functools.cache(sweep)
        self._places = {int(run): (result, i) for result in results for i, run in enumerate(result.runs)}

    @classmethod
    def of(cls, sweep: Sweep, results: list[Result]) -> "Runs":
        results = _with_own_networks(results, lambda run: sweep.setting(run).agent)
        results = _with_spaces(results, sweep)
        return cls((_name(sweep.agent), sweep.env.name), sweep.seeds, sweep.grid, results, lambda: sweep)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> Run:
        run = range(len(self))[index]
        result, i = self._places[run]
        setting, seed = divmod(run, len(self.seeds))
        metrics = {name: values[i] for name, values in result.metrics.items()}
        policy = jax.tree.map(jnp.asarray, scoring.row(result.policy, i))
        return Run(self.seeds[seed], self.settings[setting], policy, metrics, bool(result.diverged[i]))

    def __iter__(self) -> Iterator[Run]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return (
            f"<Runs of {self.agent_name} on {self.env_name}: {len(self.settings)} settings × {len(self.seeds)} seeds>"
        )

    def env(self, run: int = 0) -> Env:
        """The environment of a run."""
        return self._sweep().setting(range(len(self))[run]).env

    @functools.cached_property
    def metrics(self) -> dict[str, np.ndarray]:
        """Each metric of `train_step`, and "seconds", as [runs, log points]. Shorter runs end in NaN."""
        return self._by_name([result.metrics for result in self._results])

    @functools.cached_property
    def diverged(self) -> np.ndarray:
        return self._in_order([result.diverged for result in self._results])

    @functools.cached_property
    def clipped(self) -> np.ndarray:
        """The largest share of targets, in the second half of each run, that a Categorical value had to clip."""
        shares = [result.metrics.get("clipped", np.zeros((len(result.runs), 1))) for result in self._results]
        return self._in_order([np.nan_to_num(x[:, x.shape[1] // 2 :]).max(1) for x in shares])

    def evaluate(self, episodes: int = scoring.EPISODES, seed: int = 0) -> np.ndarray:
        """Undiscounted greedy returns, [runs, episodes]. Another `seed` plays other episodes."""
        check_count("episodes", episodes, high=2**24)
        check_count("seed", seed, 0)

        def play(result: Result) -> np.ndarray:
            settings, seeds = self._members(result)
            return scoring.play(result.policy, [setting.env for setting in settings], seeds, episodes, seed)

        return self._in_order([play(result) for result in self._results])

    def q_values(self, obs: Any) -> np.ndarray:
        """Action values [runs, batch, actions] for observations [batch, ...]."""
        obs = list(obs) if isinstance(obs, range) else obs
        return self._in_order([np.asarray(scoring.q_values(r.policy, r.policy.read(obs)[0])) for r in self._results])

    def against_exact(self) -> dict[str, np.ndarray]:
        """How each run on a finite environment compares with the exact solution.

        exact_return, optimal_return: The expected undiscounted return within the time limit, of the greedy policy
            and of the best possible one.
        q_error: The largest |Q − Q*| over the legal actions of the states that an episode can reach.
        overestimation: The mean of maxₐ Q − V* over those states.
        """
        return self._by_name([scoring.against_exact(r.policy, self._members(r)[0]) for r in self._results])

    @functools.cached_property
    def scores(self) -> dict[str, np.ndarray]:
        """ "score", on which reports rest: each greedy policy's mean return over 32 episodes.

        In a small finite environment it is exact, and the entries of `against_exact` come with it.
        """
        return self._by_name([r.scores or scoring.scores(r.policy, *self._members(r)) for r in self._results])

    def summary(self, threshold: float | None = None) -> "pd.DataFrame":
        """A row for each setting; see `Report.summary`."""
        return self._report().summary(threshold)

    def to_frame(self) -> "pd.DataFrame":
        """The metrics, with a row for each run and log point."""
        return self._report().to_frame()

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Learning curves; see `Report.plot`."""
        return self._report().plot(path)

    def labels(self) -> list[dict[str, Any]]:
        """`settings`, with components written as text."""
        return [{name: label(value) for name, value in setting.items()} for setting in self.settings]

    def _report(self) -> "Report":
        from jaxrl_value.sweeps.report import Report

        return Report(self)

    def _members(self, result: Result) -> tuple[list[Setting], list[int]]:
        sweep = self._sweep()
        return [sweep.setting(run) for run in result.runs], [sweep.seed(run) for run in result.runs]

    def _by_name(self, parts: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        def column(name: str) -> np.ndarray:
            like = next(part[name] for part in parts if name in part)
            blanks = (np.full((len(result.runs), *like.shape[1:]), np.nan) for result in self._results)
            return self._in_order([part.get(name, blank) for part, blank in zip(parts, blanks, strict=True)])

        return {name: column(name) for name in dict.fromkeys(name for part in parts for name in part)}

    def _in_order(self, parts: list[np.ndarray]) -> np.ndarray:
        """Join an array of each group into one, by run. Short last axes are filled up with NaN."""
        if len(widths := {part.shape[-1] for part in parts if part.ndim > 1}) > 1:
            gaps = ([(0, 0)] * (part.ndim - 1) + [(0, max(widths) - part.shape[-1])] for part in parts)
            parts = [
                np.pad(part.astype(float), gap, constant_values=np.nan) for part, gap in zip(parts, gaps, strict=True)
            ]
        return np.concatenate(parts)[np.argsort(np.concatenate([result.runs for result in self._results]))]


def _name(agent: Any) -> str:
    return str(agent.name or type(agent).__name__) if isinstance(agent, Agent) else str(agent)


def _with_torso(policy: Any, torso: Any) -> Any:
    if not isinstance(policy, NetworkPolicy) or policy.network.torso is torso:
        return policy
    if found := difference({"network": encode(policy.network.torso)}, {"network": encode(torso)}):
        raise InputError(f"This is not the network that was trained: {found}.")
    return policy.replace(network=policy.network.clone(torso=torso))


def _with_own_networks(results: list[Result], agent_of: Callable[[int], Any]) -> list[Result]:
    """Results that came from a file or another host hold only a description of a user's network."""
    return [r._replace(policy=_with_torso(r.policy, getattr(agent_of(r.runs[0]), "network", None))) for r in results]


def _with_spaces(results: list[Result], sweep: Sweep) -> list[Result]:
    """The policies in a folder of format 1 learn their spaces from the environment."""
    if sweep.format > 1:
        return results
    return [r._replace(policy=r.policy.replace(spaces=sweep.setting(r.runs[0]).env.spec.spaces)) for r in results]


def load(path: str | os.PathLike[str], agent: Agent | None = None, env: Env | None = None) -> Runs:
    """Open a run folder. Reports need nothing more; acting needs `agent` or `env` where those were your own code."""
    folder = Folder(path)
    stored = folder.settings()
    found = [folder.read(i) for i in range(len(stored["groups"]))]
    results = [result for result in found if result]
    if len(results) < len(found):
        done, total = sum(len(result.runs) for result in results), sum(map(len, stored["groups"]))
        raise InputError(f"{folder.path} has finished {done} of {total} runs. Run the same command again to resume it.")
    if env and (other := difference({"env": stored["env"]}, {"env": describe(Agent(), env)["env"]})):
        raise InputError(f"This is not the environment of {folder.path}: {other}.")
    grid = {name: list(decode(values)) for name, values in stored["grid"]}
    trained = agent or decode(stored["agent"])

    @functools.cache
    def sweep() -> Sweep:
        return Sweep(trained, env or folder.make_env(), stored["seeds"], grid, stored["format"])

    if agent and "network" not in grid:
        settings = combinations(grid)
        results = _with_own_networks(results, lambda run: agent_in(agent, settings[run // len(stored["seeds"])]))
    if stored["format"] == 1 and isinstance(trained, Agent) and (env or folder.holds_model()):
        results = _with_spaces(results, sweep())
    return Runs((_name(trained), stored["env"]["name"]), stored["seeds"], grid, results, sweep)


def load_policy(path: str | os.PathLike[str], network: Any = None) -> Policy:
    """Read a file from `Run.save`. Pass `network` if the torso was your own."""
    policy = unpack(Path(path).read_bytes(), path)
    if not isinstance(policy, Policy):
        raise InputError(f"{path} holds no single policy. Write one with runs[i].save(path).")
    return jax.tree.map(jnp.asarray, policy if network is None else _with_torso(policy, network))
