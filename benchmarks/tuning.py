"""`jv.tune` against other searches: `python -m benchmarks.tuning random [TASK...]`, or `... race --peers DIR`.

random: Random search gets the same space, the agent as given, and as many environment steps as `tune` took.
race: The wall time until a search's winner has a given score on held-out seeds, against Optuna driving
    Stable-Baselines3's DQN. The virtualenv DIR/stable-baselines3 needs `stable-baselines3 optuna`.

Imports are late, since neither side's virtualenv has the other's packages.
"""

import argparse
import concurrent.futures
import json
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.process import ENVIRONMENT, ROOT

# An agent, an environment, a run's steps and a search's trials. Runs are cut short, so that settings matter.
TASKS = {
    "lake": ("q_learning", "FrozenLake8x8-v1", 60_000, 64),
    "taxi": ("sarsa", "Taxi-v4", 60_000, 64),
    "cliff": ("expected_sarsa", "CliffWalkingSlippery-v1", 16_000, 64),
    "pqn": ("pqn", "CartPole-v1", 16_384, 48),
}
HELD_OUT, EPISODES = 32, 16
RACE_ENV, RACE_HELD_OUT, RACE_EPISODES, RACE_BATCH = "CartPole-v1", 4, 32, 16


def random_search(agent: Any, env: Any, steps: int, seeds: int, seed: int, **options: Any) -> dict[str, Any]:
    """The setting with the highest mean score, out of as many as `steps` pay for."""
    import jaxrl_value as jv
    from jaxrl_value.search.space import Space

    space, rng = Space(agent, env, jv.default_space(agent, env)), np.random.default_rng(seed)
    trials = math.ceil(steps / (seeds * agent.total_steps))
    settings = [{}, *(space.values(space.draw(rng)) for _ in range(trials - 1))]
    first = 10_000 + seeds * seed
    runs = jv.train(agent, env, range(first, first + seeds), settings, eval_points=1, **options)
    return settings[np.where(runs.diverged, -np.inf, runs.scores["score"]).reshape(trials, seeds).mean(1).argmax()]


def against_random(task: str, random_seeds: int, search_seeds: range) -> str:
    """A row of the table. Every winner is scored on the same seeds, which no search used."""
    import jaxrl_value as jv

    name, env_id, steps, trials = TASKS[task]
    env = jv.make_env(env_id)
    agent = jv.make_agent(name, env, total_steps=steps)
    options: dict[str, Any] = {"progress": False, "eval_episodes": None if env.model else EPISODES}

    def score(setting: dict[str, Any]) -> float:
        return jv.train(agent, env, HELD_OUT, [setting], eval_points=1, **options).scores["score"].mean()

    rows = []
    for seed in search_seeds:
        found = jv.tune(agent, env, trials, seed=seed, held_out=1, **options)
        rival = random_search(agent, env, found.steps, random_seeds, seed, **options)
        rows.append((score(found.setting), score(rival)))
    ours, theirs = np.transpose(rows)
    cells = [f"`{name}`, {env_id}, {steps:,} steps", trials, len(ours), f"{score({}):.3g}"]
    cells += [f"{x.mean():.3g} ± {x.std(ddof=1):.2g}" for x in (ours, theirs)]
    gain = ours - theirs
    cells += [f"{gain.mean():+.3g} ± {gain.std(ddof=1) / len(gain) ** 0.5:.2g}", (gain > 0).sum()]
    return f"| {' | '.join(map(str, cells))} |"


def our_side(steps: int, trials: int, seed: int) -> Iterator[tuple[int, float]]:
    """After each batch, the trials so far and the winner's held-out score."""
    import jaxrl_value as jv

    env = jv.make_env(RACE_ENV)
    agent = jv.make_agent("dqn", env, total_steps=steps)
    options = {"seed": seed, "held_out": RACE_HELD_OUT, "eval_episodes": RACE_EPISODES, "progress": False}
    with tempfile.TemporaryDirectory() as folder:
        for done in (*range(RACE_BATCH, trials, RACE_BATCH), trials):
            yield done, jv.tune(agent, env, done, folder, **options).runs.scores["score"].mean()


def peer_score(params: dict[str, Any], steps: int, seed: int) -> float:
    """One run, with our preset's network, batch size and steps for each update, so that the work is alike."""
    import torch
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    torch.set_num_threads(1)
    envs = 8
    model = DQN(
        "MlpPolicy",
        make_vec_env(RACE_ENV, envs, seed=envs * seed),
        policy_kwargs={"net_arch": [64, 64]},
        learning_rate=lambda left: params["learning_rate"] * left,
        buffer_size=steps,
        learning_starts=min(1_000, steps // 5),
        batch_size=128,
        gamma=1 - params["one_minus_gamma"],
        train_freq=1,
        target_update_interval=params["target_period"] * envs,
        exploration_final_eps=params["epsilon_end"],
        exploration_fraction=params["epsilon_fraction"],
        seed=envs * seed,
    ).learn(steps)
    return float(evaluate_policy(model, make_vec_env(RACE_ENV, envs, seed=2**30 + envs * seed), RACE_EPISODES)[0])


def peer_side(steps: int, trials: int, seed: int) -> Iterator[tuple[int, float]]:
    """TPE over the ranges of our default space, with one seed for a trial and a process on each core.

    Each new leader is scored on the held-out seeds.
    """
    import optuna
    from optuna.distributions import FloatDistribution, IntDistribution

    space = {
        "learning_rate": FloatDistribution(2e-4, 0.02, log=True),
        "one_minus_gamma": FloatDistribution(0.001, 0.1, log=True),
        "epsilon_end": FloatDistribution(0, 0.5),
        "epsilon_fraction": FloatDistribution(0.03, 1, log=True),
        "target_period": IntDistribution(4, 500, log=True),
    }
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    cores, best = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, -math.inf
    with concurrent.futures.ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as pool:
        while (done := len(study.trials)) < trials:
            asked = [study.ask(space) for _ in range(min(cores, trials - done))]
            jobs = [pool.submit(peer_score, x.params, steps, 1_000 * (seed + 1) + x.number) for x in asked]
            for trial, job in zip(asked, jobs, strict=True):
                study.tell(trial, job.result())
            if leaders := [trial for trial in study.trials[done:] if trial.value >= best]:  # scores saturate, and tie
                leader = max(leaders, key=lambda trial: trial.value)
                jobs = [pool.submit(peer_score, leader.params, steps, x) for x in range(RACE_HELD_OUT)]
                best, score = leader.value, np.mean([job.result() for job in jobs])
            yield len(study.trials), score


def run_side(arguments: argparse.Namespace) -> None:
    side = {"jaxrl_value": our_side, "stable-baselines3": peer_side}[arguments.name]
    for trials, score in side(arguments.steps, arguments.trials, arguments.seed):
        outcome = {"trials": trials, "score": float(score)}
        if score >= arguments.score:
            break
    print(json.dumps(outcome))


def race(arguments: argparse.Namespace) -> None:
    """The sides take turns, each in a new process whose start and cold compilation count."""
    sides = {"jaxrl_value": sys.executable, "stable-baselines3": arguments.peers / "stable-baselines3/bin/python"}
    if not Path(sides["stable-baselines3"]).exists():
        sys.exit(f"{arguments.peers} has no virtualenv stable-baselines3.")
    options = [f"--{name}={getattr(arguments, name)}" for name in ("steps", "trials", "score")]
    print("| Search seed | Side | Trials | Held-out score | Reached | Wall time |\n" + "|---" * 6 + "|")
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.repeats):
        for name, python in sides.items():
            command = [Path(python).absolute(), "-m", "benchmarks.tuning", "side", name, str(seed), *options]
            began = time.monotonic()
            outcome = json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | ENVIRONMENT))
            seconds, reached = time.monotonic() - began, "yes" if outcome["score"] >= arguments.score else "NO"
            figures = f"{outcome['trials']} | {outcome['score']:.0f} | {reached} | {seconds:.0f} s"
            print(f"| {seed} | {name} | {figures} |", flush=True)


def table(arguments: argparse.Namespace) -> None:
    if strangers := set(arguments.tasks) - set(TASKS):
        sys.exit(f"No task is called {', '.join(strangers)}.")
    if arguments.repeats < 2:
        sys.exit("A spread needs at least two repeats.")
    columns = "Task", "Trials", "Searches", "As given", "`tune` ± s.d.", "Random ± s.d.", "Gain ± s.e.", "Wins"
    print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.repeats)
    for task in arguments.tasks or TASKS:
        print(against_random(task, arguments.seeds, seeds), flush=True)


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    random, racing, side = map(commands.add_parser, ("random", "race", "side"))
    for command, function in (random, table), (racing, race), (side, run_side):
        command.set_defaults(run=function)
    for command, repeats in (random, 12), (racing, 3):
        command.add_argument("--repeats", type=count, default=repeats, help="searches, each with its own seed")
        command.add_argument("--first-seed", type=int, default=100, help="the method was developed on seeds below this")
    for command in racing, side:
        command.add_argument("--trials", type=count, default=64, help="the most that a side may take")
        command.add_argument("--steps", type=count, default=50_000, help="of each full run")
        command.add_argument("--score", type=float, default=475, help="the held-out mean to reach")
    random.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of {', '.join(TASKS)}; by default all")
    random.add_argument("--seeds", type=count, default=2, help="for each trial of random search")
    racing.add_argument("--peers", type=Path, required=True, metavar="DIR")
    side.add_argument("name")
    side.add_argument("seed", type=int)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
