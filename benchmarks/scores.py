"""The learning targets: `python -m benchmarks.scores [ENV...] [--agents A,B] [--out DIR]`.

Each preset trains on seeds from 1000 up, which no tuning uses. With --out, the same command again resumes.
"""

import argparse
import time
from pathlib import Path

import jaxrl_value as jv
from benchmarks.tasks import make_task
from jaxrl_value.agents.recipes import RECIPES
from jaxrl_value.reports.statistics import iqm_interval

FIRST_SEED, EPISODES = 1000, 100
RECURRENT = "pqn_rnn", "r2d2"
DEEP = [
    name for name, x in RECIPES.items() if x.kind in (jv.DQN, jv.PQN) and "_no_" not in name and name not in RECURRENT
]


# For each environment: its seeds, and the IQM that each agent must reach. None marks a control, which lacks the part.
TARGETS: dict[str, tuple[int, dict[str, float | None]]] = {
    "CartPole-v1": (64, dict.fromkeys(DEEP, 475)),
    "Acrobot-v1": (16, {"dqn": -85, "rainbow": -75, "pqn": -85}),
    "MountainCar-v0": (16, {"dqn": -105, "rainbow": -120}),
    "MountainCar-rescaled": (6, {"dqn": -13_000, "pqn": -13_000}),
    "Taxi-v4": (16, {"dqn": 7.9}),
    "LunarLander-v3": (4, dict.fromkeys(("dqn", "rainbow", "pqn"), 200)),
    "CartPole-positions": (8, {"pqn_rnn": 450, "r2d2": 450, "pqn": None, "dqn": None}),
    "MemoryChain-10": (8, {"r2d2": 1, "dqn": None}),
    "MemoryChain-30": (8, {"pqn_rnn": 1, "pqn": None}),
    "DeepSea-20": (8, {"bootstrapped_dqn": 0.98, "dqn": None}),
    "Asterix-MinAtar": (4, {"pqn": 71}),
    "Breakout-MinAtar": (4, {"pqn": 28}),
    "Freeway-MinAtar": (4, {"pqn": 58}),
    "SpaceInvaders-MinAtar": (4, {"pqn": 131}),
}


def row(env_id: str, name: str, out: Path | None) -> str:
    env, (seeds, targets) = make_task(env_id), TARGETS[env_id]
    agent, began = jv.make_agent(name, env), time.monotonic()
    folder, episodes = out and out / f"{name}-{env_id}", None if env.model else EPISODES
    runs = jv.train(
        agent, env, range(FIRST_SEED, FIRST_SEED + seeds), None, folder, eval_episodes=episodes, eval_points=1
    )
    seconds = time.monotonic() - began
    iqm, low, high = iqm_interval(scores := runs.scores["score"])
    target, digits = targets.get(name), 1 + (abs(iqm) < 10)
    verdict = "none" if target is None else f"{target:g}, {'met' if iqm >= target else 'MISSED'}"
    verdict += f"; by {(scores >= target).sum()} seeds" if target else ""
    interval = f"{iqm:.{digits}f} [{low:.{digits}f}, {high:.{digits}f}]"
    figures = f"{agent.total_steps:,.0f} | {interval} | {verdict} | {runs.diverged.sum()}"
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
