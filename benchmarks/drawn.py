"""Time cases that are drawn from a seed, each beside the best baseline for it, and list the worst ratios first."""

import argparse
import json
import random
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import solvers
from benchmarks.lineup import OURS, line_up
from benchmarks.measure import measure
from benchmarks.table import markdown
from benchmarks.workloads import DQN, PQN, TABULAR, Workload

TABLES = ("q_learning", "sarsa", "expected_sarsa", "double_q_learning")
FINITE = {
    "Taxi-v4": 200,
    "FrozenLake8x8-v1": 200,
    "CliffWalkingSlippery-v1": 1000,
    "RandomMDP": 1000,
    "CartPole-v1": 500,
}
CONTROL = ("CartPole-v1", "Acrobot-v1", "MountainCar-v0")


class Case(NamedTuple):
    title: str
    workload: Workload
    commands: dict[str, list[str]]


def between(rng: random.Random, low: int, high: int) -> int:
    """A whole number that is as likely to lie in one decade as in another."""
    return int(low * ((high + 1) / low) ** rng.random())


def table(rng: random.Random, peers: Path | None) -> Case:
    agent, env, interface = rng.choice(TABLES), rng.choice(list(FINITE)), rng.choice(["python", "jit", "command"])
    seeds, envs, options = between(rng, 1, 64), between(rng, 1, 64), {}
    if env == "RandomMDP":
        options = {"num_states": between(rng, 100, 100_000), "num_actions": between(rng, 2, 12)}
    if env == "CartPole-v1":
        options = {"bins": rng.randint(3, 10)}
    steps = 10_000_000 // (seeds * envs) * envs
    settings = TABULAR | {"agent": agent, "env": env, "options": options, "max_steps": FINITE[env], "epsilon": 0.1}
    settings |= {"seeds": seeds, "num_envs": envs, "total_steps": steps, "interface": interface}
    others = ("numba-loops", *["plain"] * (agent == "q_learning" and envs == 1 and env != "CartPole-v1"))
    title = f"{agent}, {env}{f' {list(options.values())}' * bool(options)}, {seeds} × {envs} envs, {interface}"
    return Case(title, Workload("table", settings, others), line_up(others, peers)[0])


def dqn(rng: random.Random, peers: Path | None) -> Case:
    hidden = [between(rng, 16, 256) for _ in range(rng.randint(1, 2))]
    env, seeds, envs, batch = rng.choice(CONTROL), between(rng, 1, 16), between(rng, 1, 256), between(rng, 16, 256)
    updates = min(max(int(4e9 / (seeds * batch * (hidden[0] * hidden[-1] + 2_000))), 100), 10_000 // seeds)
    settings = DQN | {
        "env": env,
        "seeds": seeds,
        "num_envs": envs,
        "hidden": hidden,
        "batch_size": batch,
        "episodes": 1,
    }
    warmup, interface = envs * (1 + batch // envs), rng.choice(["python", "jit"])
    settings |= {"capacity": 1000 * envs, "warmup_steps": warmup, "total_steps": warmup + updates * envs}
    title = f"dqn, {env}, {seeds} × {envs} envs, MLP {hidden}, batch {batch}, {interface}"
    return Case(title, Workload("dqn", settings | {"interface": interface}, ("plain",)), line_up(("plain",), peers)[0])


def pqn(rng: random.Random, peers: Path | None) -> Case:
    env, interface = rng.choice(["Breakout", "Asterix", "Freeway", "SpaceInvaders"]), rng.choice(["python", "jit"])
    seeds, envs, minibatches = between(rng, 1, 4), 2 ** rng.randint(4, 7), 2 ** rng.randint(1, 4)
    settings = PQN | {"env": f"{env}-MinAtar", "seeds": seeds, "num_envs": envs, "minibatches": minibatches}
    settings |= {"total_steps": 8192, "episodes": 1, "interface": interface}
    title = f"pqn, {env}, {seeds} × {envs} envs, {minibatches} minibatches, {interface}"
    return Case(title, Workload("pqn", settings, ("plain",), repeats=2), line_up(("plain",), peers)[0])


def model(rng: random.Random, peers: Path | None) -> Case:
    family, states, gamma = rng.choice(solvers.FAMILIES), between(rng, 1_000, 100_000), rng.choice([0.9, 0.95, 0.99])
    settings = {"family": family, "states": states, "seed": rng.randrange(2**31), "gamma": gamma, "tol": 1e-6}
    title = f"solve, {family}, {states:,} states, γ {gamma}"
    return Case(title, Workload("family", settings, (), repeats=5), solvers.commands(family, states, peers)[0])


def report(results: list[dict[str, Any]], seed: int) -> str:
    rows, ratios = [], []
    for result in sorted(results, key=lambda result: solvers.ratio(result, "median_seconds")[1]):
        fastest, ratio = solvers.ratio(result, "median_seconds")
        ratios.append(ratio)
        rows.append([result["title"], f"{result['sides'][OURS]['median_seconds']:.3g} s", fastest, f"{ratio:.2f}×"])
    mean = statistics.geometric_mean(ratios)
    summary = f"Seed {seed}, {len(rows)} cases: geometric mean {mean:.2f}×, worst {min(ratios):.2f}×"
    return f"{markdown(['Case', 'Ours', 'Fastest other', 'Ratio'], rows)}\n\n{summary}\n"


def main(argv: list[str] | None = None) -> int:
    """Returns 1 if a side failed or a case had no baseline."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drawn", description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("--cases", type=int, default=30)
    parser.add_argument("--peers", type=Path, metavar="DIR", help="holds a virtualenv DIR/NAME for each peer")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), metavar="DIR")
    args = parser.parse_args(argv)
    rng, results, failed = random.Random(args.seed), [], False
    for number in range(args.cases):
        case = rng.choices([table, dqn, pqn, model], [4, 3, 1, 2])[0](rng, args.peers)
        sides, errors = measure(case.workload, case.commands, args.out / "logs" / f"drawn-{number}")
        print(case.title, *(f"{name} failed: {error}" for name, error in errors.items()), sep="; ", file=sys.stderr)
        failed |= bool(errors) or len(sides) < 2
        if OURS in sides and len(sides) > 1:
            results.append({"title": case.title, "settings": case.workload.settings, "sides": sides})
            (args.out / "drawn.json").write_text(json.dumps(results, indent=1))
            (args.out / "drawn.md").write_text(report(results, args.seed), encoding="utf-8")
    print(report(results, args.seed) if results else "No case had a baseline.\n", end="")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
