"""`train`: plan a sweep, compile it, and share its groups of runs among cores, devices and hosts."""

import contextlib
import os
import warnings
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxrl_value.agents.base import Agent
from jaxrl_value.envs.base import Env
from jaxrl_value.errors import check_number
from jaxrl_value.experiments import changes, format_1
from jaxrl_value.experiments.plan import Evaluation, Grid, Sweep
from jaxrl_value.networks.policies import Policy
from jaxrl_value.parts.archive import pack, unpack
from jaxrl_value.storage.folder import Folder
from jaxrl_value.storage.ledger import Ledger
from jaxrl_value.storage.results import Result, renumbered
from jaxrl_value.sweeps import hosts
from jaxrl_value.sweeps.agenda import Agenda, usable
from jaxrl_value.sweeps.grouping import check_fits, train_groups
from jaxrl_value.sweeps.progress import show_progress
from jaxrl_value.sweeps.runs import Run, Runs
from jaxrl_value.sweeps.signals import stop_on_signals
from jaxrl_value.sweeps.starts import starts_of
from jaxrl_value.sweeps.worker import Callback, Worker


def train(
    agent: Agent,
    env: Env,
    seeds: int | Iterable[int] = 1,
    grid: Grid = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    callback: Callback | None = None,
    checkpoint_seconds: float = 60,
    eval_episodes: int | None = None,
    eval_points: int | None = None,
    keep: str = "last",
    start_from: Policy | Run | Runs | str | os.PathLike[str] | None = None,
) -> Runs:
    """Train every seed in every setting of the grid.

    Args:
        agent: From `make_agent`, or made from its class.
        env: From `make_env`.
        seeds: A count, for the seeds 0 to n − 1, or a list.
        grid: Values to try for each field: "gamma", "replay.capacity", or "env.gravity" for the environment's.
            Or a list of settings, each a dict from fields to values.
        out: A folder for results and checkpoints. Only the runs that it has not finished are trained.
        progress: Whether to show progress on standard error.
        callback: Called as `callback(run, metrics)` each time a run logs, one call at a time.
        checkpoint_seconds: The least time between checkpoints. At 0, every log point has one.
        eval_episodes: Greedy episodes for a run's score. By default, enough to keep its noise small.
        eval_points: How many log points get a greedy return, the last among them. By default, as many as are cheap.
        keep: "last", or "best" for each run's policy with the highest greedy return, scored again on fresh episodes.
        start_from: A policy, a run, runs, or the path of a saved policy or a folder, whose weights the runs start with.

    Example:
        >>> runs = jv.train(jv.QLearning(total_steps=1_000), jv.make_env("TwoCell"), grid={"gamma": [0.5, 0.9]})
        >>> runs.summary()["gamma"].tolist()
        [0.5, 0.9]
    """
    check_number("checkpoint_seconds", checkpoint_seconds, 0)
    folder = None if out is None else Folder(out)
    sweep = request(agent, env, seeds, grid, folder, eval_episodes, eval_points, keep, start_from)
    return carry_out(sweep, folder, progress, callback, checkpoint_seconds)


def request(
    agent: Agent,
    env: Env,
    seeds: Any,
    grid: Grid,
    folder: Folder | None,
    episodes: int | None,
    points: int | None,
    keep: str,
    start_from: Any,
) -> Sweep:
    """A sweep that has been checked, against its folder too."""
    options = {
        "evaluation": Evaluation(episodes, points, keep),
        "start": None if start_from is None else starts_of(start_from),
    }
    sweep = (folder.sweep_of if folder else Sweep.of)(agent, env, seeds, grid, **options)
    if not (folder and folder.has_begun(sweep)):
        sweep.check_reach()
    if folder and jax.process_count() == 1:
        folder.admit(sweep)
    return sweep


def carry_out(
    sweep: Sweep,
    folder: Folder | None,
    progress: bool = True,
    callback: Callback | None = None,
    checkpoint_seconds: float = 60,
    title: str = "",
) -> Runs:
    check_fits(sweep.settings, len(sweep.seeds))
    sources = changes.sources_of(sweep.settings)
    with contextlib.ExitStack() as held:
        if jax.process_count() > 1 and not (folder and folder.ledger()):
            Agenda(sweep, None).grow()  # so that the hosts compile side by side
        agenda = _agreed_agenda(sweep, folder, held)
        groups = agenda.groups()
        mine = [group for group in groups if group.number % jax.process_count() == jax.process_index()]
        stored = {g.number: result for g in mine if folder and (result := folder.read(g.number, sweep.evaluation))}
        left = [agenda.complete(group) for group in mine if group.number not in stored]
        title = title or f"{sweep.agent.name or type(sweep.agent).__name__} on {sweep.env.name}"
        advanced = held.enter_context(show_progress(title, sum(group.steps for group in left), progress))
        worker = Worker(agenda.places, folder, checkpoint_seconds, callback, advanced)
        with stop_on_signals(worker.stop), hosts.in_step(worker.stop):
            results = [agenda.scored(group, stored[group.number], worker) for group in mine if group.number in stored]
            for work in agenda.work(left):
                results += train_groups(*work, worker, sweep.series)
        if worker.stop.is_set():
            raise RuntimeError("Another host has stopped, so this one has too. Run the same command again to go on.")
        results = renumbered(_from_all_hosts(results, agenda), agenda.wanted)
    runs = Runs.of(sweep, results, *changes.settle(sweep.settings, sources))
    if sweep.rules == 1:
        for old in {id(setting.env): setting.env for setting in sweep.settings}.values():
            format_1.warn_if_changed(old)
    _warn_of_clipping(runs)
    return runs


def _agreed_agenda(sweep: Sweep, folder: Folder | None, held: contextlib.ExitStack) -> Agenda:
    """The first host claims the folder and adds the new runs to it."""

    def claim() -> Any:
        if folder:
            if jax.process_count() > 1:  # a lone process has asked already
                folder.admit(sweep)
            held.enter_context(folder.claim())
        agenda = Agenda(sweep, folder.admit(sweep) if folder else None)
        if agenda.grow() and folder:
            folder.write_ledger(agenda.ledger, sweep.env)
        return vars(agenda.ledger), agenda.numbers

    fields, numbers = hosts.decided_by_first(claim)
    return Agenda(sweep, (Ledger(**fields), numbers))


def _from_all_hosts(results: list[Result], agenda: Agenda) -> list[Result]:
    if jax.process_count() == 1:
        return results
    packed = hosts.gather(pack([result.stored() for result in results]))
    results = [Result.of(**fields) for content in packed for fields in unpack(content, "A host's results")]
    return [usable(r, next(agenda.setting(run) for run in r.runs if run in agenda.places)) for r in results]


def _warn_of_clipping(runs: Runs) -> None:
    if (clipped := runs.clipped).max() > 0.01:
        warnings.warn(
            f"In {np.sum(clipped > 0.01)} of {len(runs)} runs, up to {clipped.max():.0%} of the targets lay outside "
            "the Categorical value's range and were clipped. Widen it with value.low and value.high; an end that is "
            "None follows the returns.",
            stacklevel=4,
        )
