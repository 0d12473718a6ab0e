"""Three textbook results: the two-cell world, Q-learning on FrozenLake, and Q-learning against SARSA on the cliff.

Run: python examples/textbook.py [FOLDER]
"""

import sys
from pathlib import Path

import numpy as np

import jaxrl_value as jv

out = Path(sys.argv[1] if sys.argv[1:] else "runs/textbook")
out.mkdir(parents=True, exist_ok=True)


def show_policy(run, arrows, width):
    """The greedy action in each state; a dot where the table was never updated."""
    table = np.asarray(run.policy.table)
    marks = np.where(table.any(1), np.array(list(arrows))[table.argmax(1)], "·")
    print("\n".join(" ".join(row) for row in marks.reshape(-1, width)))


two_cell = jv.make_env("TwoCell").mdp
print("Two cells, uniform policy:", jv.evaluate_policy(two_cell, "uniform", gamma=0.9).v)
print("Two cells, optimal:", jv.solve(two_cell, gamma=0.9).v)

lake = jv.make_env("FrozenLake-v1", is_slippery=False)
agent = jv.QLearning(learning_rate=0.1, gamma=0.99, epsilon=jv.PerEpisode(1, 0.995, 0.01), total_steps=13_000)
runs = jv.train(agent, lake, seeds=40)
episodes, success = runs.metrics["episodes"].cumsum(1).mean(0), runs.metrics["episode_return"].mean(0)
print("\nFrozenLake, success while training:")
for episode in 200, 600, 1000, 2000:
    print(f"  around episode {episode}: {np.interp(episode, episodes, success):.2f}")
show_policy(runs[0], "←↓→↑", 4)
runs.plot(out / "frozen_lake.png")

cliff = jv.make_env("CliffWalking-v1")
settings = {"epsilon": 0.1, "gamma": 1.0, "learning_rate": jv.Linear(0.3, 0), "total_steps": 200_000}
sweeps = [jv.train(kind(**settings), cliff, seeds=16) for kind in (jv.QLearning, jv.Sarsa)]
for runs in sweeps:
    online, greedy = runs.metrics["episode_return"][:, -10:].mean(), np.median(runs.scores["score"])
    print(f"\n{runs.agent_name} on the cliff: {online:.0f} while exploring, {greedy:.0f} when greedy")
    show_policy(runs[0], "↑→↓←", 12)
jv.Report(*sweeps).plot(out / "cliff.png")
