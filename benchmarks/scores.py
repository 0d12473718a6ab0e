"""The learning targets: `python -m benchmarks.scores [ENV...] [--agents A,B] [--out DIR]`.

Each preset trains on seeds from 1000 up, which no tuning uses. With --out, the same command again resumes.
"""

import argparse
import time
from pathlib import Path

import jaxrl_value as jv
from jaxrl_value.agents.recipes import RECIPES
from jaxrl_value.reports.statistics import iqm_interval

FIRST_SEED, EPISODES = 1000, 100
DEEP = [name for name, (kind, *_) in RECIPES.items() if kind in (jv.DQN, jv.PQN) and "_no_" not in name]

# For each environment: its seeds, and the IQM that each agent must reach.
TARGETS: dict[str, tuple[int, dict[str, float]]] = {
    "CartPole-v1": (16, dict.fromkeys(DEEP, 475)),
    "Acrobot-v1": (16, {"dqn": -85, "rainbow": -75, "pqn": -85}),
    "MountainCar-v0": (16, {"dqn": -105, "rainbow": -120}),
    "Asterix-MinAtar": (4, {"pqn": 71}),
    "Breakout-MinAtar": (4, {"pqn": 28}),
    "Freeway-MinAtar": (4, {"pqn": 58}),
    "SpaceInvaders-MinAtar": (4, {"pqn": 131}),
}


def row(env_id: str, name: str, out: Path | None) -> str:
    env, (seeds, targets) = jv.make_env(env_id), TARGETS[env_id]
    agent, began = jv.make_agent(name, env), time.monotonic()
    runs = jv.train(agent, env, range(FIRST_SEED, FIRST_SEED + seeds), out=out and out / f"{name}-{env_id}")
    seconds = time.monotonic() - began
    iqm, low, high = iqm_interval(runs.evaluate(EPISODES, seed=1).mean(1))
    verdict = f"{targets[name]:g}, {'met' if iqm >= targets[name] else 'MISSED'}" if name in targets else "none"
    figures = f"{agent.total_steps:,.0f} | {iqm:.1f} [{low:.1f}, {high:.1f}] | {verdict} | {runs.diverged.sum()}"
    return f"| {env_id} | `{name}` | {seeds} | {figures} | {seconds:.0f} s |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", metavar="ENV", help=f"any of {', '.join(TARGETS)}; by default all")
    parser.add_argument("--agents", type=lambda text: text.split(","), help="by default, those with a target")
    parser.add_argument("--out", type=Path, help="keep the runs in this folder")
    arguments = parser.parse_args()
    if strangers := set(arguments.envs) - set(TARGETS):
        parser.error(f"no target for {', '.join(strangers)}")
    print("| Environment | Agent | Seeds | Steps | IQM [95% interval] | Target | Diverged | Wall time |")
    print("|---" * 8 + "|")
    for env_id in arguments.envs or TARGETS:
        for name in arguments.agents or TARGETS[env_id][1]:
            print(row(env_id, name, arguments.out), flush=True)


if __name__ == "__main__":
    main()
