"""`tune`: batches of proposals through successive halving, and the winner on held-out seeds.

A search follows from its options, its proposals and its runs' scores. So it resumes by going through its batches again,
with the proposals from its record and the finished runs from its folder.
"""

import contextlib
import dataclasses
import itertools
import json
import math
import os
import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from jaxrl_value.agents.base import Agent
from jaxrl_value.backend.devices import local_devices
from jaxrl_value.envs.base import Env
from jaxrl_value.errors import InputError, check_count, check_number
from jaxrl_value.experiments.plan import MOST_RUNS, Evaluation, Sweep, seeds_of
from jaxrl_value.loop.core import check_pair
from jaxrl_value.parts.archive import Damaged, encode
from jaxrl_value.search.defaults import default_space
from jaxrl_value.search.halving import KEPT, Halving, Rules
from jaxrl_value.search.proposals import propose
from jaxrl_value.search.result import SearchResult
from jaxrl_value.search.space import Space
from jaxrl_value.search.trials import FULL, RUNGS, Trial
from jaxrl_value.storage.folder import SEARCH
from jaxrl_value.storage.searches import Record, SearchFolder
from jaxrl_value.sweeps import capacity, hosts
from jaxrl_value.sweeps.grouping import check_fits
from jaxrl_value.sweeps.runs import Runs
from jaxrl_value.sweeps.training import carry_out

_BATCH = 16


def tune(
    agent: Agent,
    env: Env,
    trials: int = 64,
    out: str | os.PathLike[str] | None = None,
    space: Mapping[str, Any] | None = None,
    seeds: int = 4,
    held_out: int | Iterable[int] = 16,
    early: float | None = None,
    batch: int | None = None,
    seed: int = 0,
    eval_episodes: int | None = None,
    progress: bool = True,
    checkpoint_seconds: float = 60,
) -> SearchResult:
    """Search for the settings with the highest mean score, and score the winner on seeds that the search never saw.

    Args:
        agent: From `make_agent`, or made from its class. It is the first trial, and has all fields outside the space.
        env: From `make_env`.
        trials: How many settings to try.
        out: A folder. The same call resumes the search from it, and one with more `trials` extends it.
        space: For each field, a range `(low, high)` or `(low, high, scale)`, or a list of choices. A scale is "linear",
            "log" or "logit". Fields are named as in a grid. By default, `default_space(agent, env)`.
        seeds: Full runs for a trial that is not stopped. Early runs are half as many, and finalists get twice as many
            again.
        held_out: The seeds on which the winner and the agent as given are scored: a count, or a list.
        early: The share of `total_steps` in the early runs, after which three trials in four stop. By default the
            least of 0.25, 0.5 and 1 that ranks the first batch as whole runs do.
        batch: Trials that are proposed and trained together. By default 16, or enough to fill the cores or devices.
        seed: Another one gives an independent search.
        eval_episodes: Greedy episodes for each run's score. By default, as in `train`.
        progress: Whether to show progress on standard error.
        checkpoint_seconds: The least time between checkpoints.

    Example:
        >>> agent, env = jv.QLearning(total_steps=1_000, epsilon=0.0), jv.make_env("TwoCell")
        >>> found = jv.tune(agent, env, trials=4, space={"epsilon": (0.1, 1)}, progress=False)
        >>> len(found.trials), len(found.runs)
        (4, 16)
    """
    check_pair("tune", agent, env)
    rules = Rules(seeds, early, seed, eval_episodes)
    check_count("trials", trials, high=MOST_RUNS // (2 * seeds))
    check_number("checkpoint_seconds", checkpoint_seconds, 0)
    if batch is not None:
        check_count("batch", batch, KEPT, MOST_RUNS // (2 * seeds))
    given = _held_out_sweep(agent, env, held_out, rules)
    searched = Space(agent, env, default_space(agent, env) if space is None else space)
    check_fits([*given.settings, *given.settings_at(searched.check())], 1)
    folder = None if out is None else SearchFolder(out)

    def run(sweep: Sweep, title: str, trial: int | None = None) -> Runs:
        own = None if folder is None else folder.trials if trial is None else folder.held_out(trial)
        return carry_out(sweep, own, progress, None, checkpoint_seconds, title)

    with contextlib.ExitStack() as held:
        record = _agreed_record(given, searched, rules, batch, folder, held)
        mine = folder if jax.process_index() == 0 else None
        halving = Halving(searched, rules, record.batch, run)
        for number in itertools.count():
            if (done := len(halving.trials)) == trials:
                break
            if number == len(record.proposals):
                first = [searched.given()] * (number == 0)
                record.proposals.append(
                    first + propose(searched, halving.trials, record.batch - len(first), (seed, number))
                )
                if mine:
                    mine.write(record)
            if not (proposals := record.proposals[number][: trials - done]):
                break
            halving.add_batch(proposals, title := f"Trials {done + 1} to {done + len(proposals)} of {trials}")
            if progress and jax.process_index() == 0:
                print(f"{title}: the best mean score so far is {halving.leaders()[0].score(FULL):.4g}", file=sys.stderr)
        winner = halving.winner()
        best = Sweep.of(*searched.made(winner.values), given.seeds, None, evaluation=given.evaluation)
        runs = run(best, "The winner, on held-out seeds", winner.number)
        baseline = run(given, "The agent as given, on held-out seeds", 0) if winner.number else runs
        found = SearchResult(searched, halving, winner, best, runs, baseline)
        if mine:
            record.winner = winner.number
            mine.write(record)
            found.write(mine.path)
    _warn(halving.trials, winner)
    return found


def _held_out_sweep(agent: Agent, env: Env, held_out: Any, rules: Rules) -> Sweep:
    try:
        seeds = seeds_of(held_out)
    except InputError as error:
        raise InputError(f"held_out: {error}") from None
    if seen := set(seeds) & {seed for own in rules.seeds_at.values() for seed in own}:
        raise InputError(f"held_out has the seed {min(seen)}, on which the search trains. Choose others.")
    return Sweep.of(agent, env, seeds, None, evaluation=Evaluation(rules.eval_episodes))


def _agreed_record(
    given: Sweep, space: Space, rules: Rules, batch: int | None, folder: SearchFolder | None, held: contextlib.ExitStack
) -> Record:
    """The first host claims the folder. A search keeps the size of its batches when it resumes on other hardware."""

    def claim() -> Any:
        devices = local_devices()
        on_cores = devices[0].platform == "cpu" and (len(devices) == 1 or given.env.on_host)
        lanes = jax.process_count() * (capacity.cores() if on_cores else len(devices))
        record = Record({}, int(batch or max(_BATCH, KEPT * math.ceil(lanes / rules.seeds))))
        if folder:
            options = {field.name: encode(getattr(rules, field.name)) for field in dataclasses.fields(rules)}
            dimensions = {f"space.{name}": own.description for name, own in space.dimensions.items()}
            record.identity = json.loads(json.dumps(given.identity | dimensions | options))
            folder.admit(record, batch)  # before the lock is made, so that a refused folder is left as it is
            held.enter_context(folder.root.claim())
            record = folder.admit(record, batch)
            if not all(space.holds(params) for params in itertools.islice(itertools.chain(*record.proposals), 1, None)):
                raise Damaged(folder.path / SEARCH)
        return vars(record)

    return Record(**hosts.decided_by_first(claim))


def _warn(trials: list[Trial], winner: Trial) -> None:
    if refused := [trial for trial in trials if trial.refusal]:
        warnings.warn(
            f"{len(refused)} of {len(trials)} trials combined values that are refused, and were not trained. The "
            f"first: {refused[0].refusal}",
            stacklevel=3,
        )
    if len(trials) > 1 and len(scores := {x for trial in trials for x in trial.runs(*RUNGS)["score"]}) == 1:
        warnings.warn(
            f"Every run scored {scores.pop():.4g}, so the winner means little. Try another total_steps or space.",
            stacklevel=3,
        )
    if winner.runs(*RUNGS)["diverged"].any():
        warnings.warn("Even the winner diverged on some seeds. Try a space with lower rates.", stacklevel=3)
