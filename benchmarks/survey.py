"""Look for cliffs: `python -m benchmarks.survey [SECTION...]` times the library alone, over many agents and sizes.

Each row gives the time of the first call beyond a warm one, the time of the shortest run, and the environment steps a
second that longer runs add through `jv.train`.
A deep agent's floor is the time that its network's arithmetic would take at this machine's matrix rate.
"""

import functools
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxrl_value as jv
from jaxrl_value.agents.recipes import RECIPES
from jaxrl_value.sweeps.capacity import cores

SECONDS = 0.5  # of training in each timing
Case = tuple[str, Any, Any, int]  # label, agent, env, seeds


def timed(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - began


@functools.cache
def matrix_rate() -> float:
    """Operations a second of one core, or of the accelerator."""
    x, product = jax.numpy.ones((2048, 2048)), jax.jit(lambda x: x @ x)
    lanes = cores() if jax.default_backend() == "cpu" else 1
    return 2 * 2048**3 / min(timed(lambda: product(x)) for _ in range(4)) / lanes


def floor(agent: Any, runs: Any) -> float:
    """Seconds for one step of all envs: a pass to act, three for each sample learned from, and one for its target."""
    forward = jax.jit(runs[0].policy.q_values).lower(runs.env().spec.zeros(1)).cost_analysis()["flops"]
    if isinstance(agent, jv.PQN):
        return forward * agent.num_envs * (1 + 3 * agent.epochs) / matrix_rate()
    passes = 4 + (not isinstance(agent.backup, jv.Greedy))
    return forward * (agent.num_envs + passes * agent.batch_size * agent.updates_per_step) / matrix_rate()


def row(label: str, agent: Any, env: Any, seeds: int) -> str:
    agent = agent.replace(warmup_steps=0) if isinstance(agent, jv.DQN) else agent

    def train(cycles: int) -> Any:
        return jv.train(agent.replace(total_steps=cycles * agent.cycle * agent.num_envs), env, seeds, progress=False)

    cold, cycles, took = timed(lambda: train(1)), 1, timed(lambda: train(1))
    compiling, fixed, took = max(cold - took, 0), took, 0.0
    while took < max(SECONDS, fixed):
        cycles *= 4
        took = timed(functools.partial(train, cycles)) - fixed
    steps, over = (cycles - 1) * agent.cycle * seeds, ""
    if isinstance(agent, jv.DQN | jv.PQN):
        over = f"{took * min(seeds, cores()) / steps / floor(agent, train(1)):.1f}"
    return f"| {label} | {compiling:.1f} | {fixed:.3f} | {steps * agent.num_envs / took:,.0f} | {over} |"


def cases(section: str) -> Iterator[Case]:
    pole, lake = jv.make_env("CartPole-v1"), jv.make_env("FrozenLake-v1")
    dqn = jv.DQN(network=jv.MLP((64, 64)), batch_size=64, num_envs=8)
    if section == "agents":
        for name, (kind, *_) in RECIPES.items():
            env = lake if issubclass(kind, jv.Tabular) else pole
            sizes = {"batch_size": 64} if kind is jv.DQN else {}
            if "_no_" not in name and name not in (
                "r2d2",
                "pqn_rnn",
                "bootstrapped_dqn",
            ):  # `floor` knows plain networks
                yield name, jv.make_agent(name, env, **sizes), env, 2
    if section == "sizes":
        for seeds in 1, 3, 1000:
            yield f"Q-learning, seeds={seeds:_}", jv.QLearning(), lake, seeds
            yield f"DQN, seeds={seeds:_}", dqn, pole, seeds
        for envs in 64, 65_536:
            yield f"Q-learning, {envs:,} envs", jv.QLearning(num_envs=envs), lake, 2
            yield f"DQN, {envs:,} envs", dqn.replace(num_envs=envs), pole, 2
        for size in 10**3, 10**6:
            yield (
                f"Q-learning, 64 envs, {size:,} states",
                jv.QLearning(num_envs=64),
                jv.make_env("RandomMDP", num_states=size),
                2,
            )
            for kind in jv.UniformReplay, jv.PrioritizedReplay:
                yield f"DQN, {kind.__name__}({size:_})", dqn.replace(replay=kind(size)), pole, 2
    if section == "minatar":
        for game in "Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders":
            yield f"PQN, {game}", jv.PQN(network=jv.ConvNet()), jv.make_env(f"{game}-MinAtar"), 2


def interfaces() -> Iterator[tuple[str, Callable[[], Any]]]:
    env = jv.make_env("CartPole-v1")
    agent = jv.make_agent("dqn", env, total_steps=40_000)
    own = jax.jit(lambda key: jv.train_step(agent, env, jv.init(agent, env, key), 5_000)[1])
    yield "One DQN seed of 40,000 steps: jv.train", lambda: jv.train(agent, env)
    yield "The same in a caller's jit", lambda: own(jax.random.key(0))
    with tempfile.TemporaryDirectory() as folder:
        runs = jv.train(agent.replace(total_steps=2_000), env, 32, out=folder)
        yield "32 seeds: evaluate 32 episodes each", runs.evaluate
        yield "Their Q-values at 10,000 observations", lambda: runs.q_values(np.zeros((10_000, 4)))
        yield "Load their folder", lambda: jv.load(folder)
        yield "Write their report", lambda: jv.Report(runs).write(f"{folder}/report")
        yield "Save one policy", lambda: runs[0].save(f"{folder}/policy.npz")


def main() -> None:
    warnings.filterwarnings("ignore", ".*were clipped")  # a run of one step has seen no range of returns yet
    known = "agents", "sizes", "minatar", "interfaces"
    for section in sys.argv[1:] or known:
        if section not in known:
            sys.exit(f"Sections: {', '.join(known)}")
        if section == "interfaces":
            print("\n| Interface | First call, s | Again, s |\n|---|---|---|")
            for label, work in interfaces():
                print(f"| {label} | {timed(work):.3f} | {timed(work):.3f} |", flush=True)
        else:
            print(f"\n| {section.capitalize()} | Compiling, s | Shortest run, s | Steps a second | Over the floor |")
            print("|---" * 5 + "|")
            for case in cases(section):
                print(row(*case), flush=True)


if __name__ == "__main__":
    main()
