"""A Rainbow ablation on two environments. Kill it at any moment: the same command goes on where it stopped.

Run: python examples/ablation.py [FOLDER] [--seeds 8] [--steps 40000] [--rates 0.001 0.004]
"""

import argparse
from pathlib import Path

import jaxrl_value as jv

PARTS = ["double", "dueling", "prioritized", "n_step", "c51", "noisy"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", nargs="?", type=Path, default=Path("runs/ablation"))
parser.add_argument("--seeds", type=int, default=8)
parser.add_argument("--steps", type=int, default=40_000)
parser.add_argument("--envs", nargs="+", default=["CartPole-v1", "Acrobot-v1"])
parser.add_argument("--parts", nargs="+", default=PARTS)
parser.add_argument("--rates", nargs="+", type=float, help="also sweep the first learning rate")
args = parser.parse_args()

sweeps = []
for env in map(jv.make_env, args.envs):
    for name in ["rainbow", *(f"rainbow_no_{part}" for part in args.parts)]:
        agent = jv.make_agent(name, env, total_steps=args.steps, batch_size=32)
        grid = args.rates and {"learning_rate.start": args.rates}
        sweeps.append(jv.train(agent, env, args.seeds, grid, out=args.out / f"{name}-{env.name}"))

report = jv.Report(*sweeps)
print(report.summary().to_string(), report.improvement().to_string(), sep="\n\n")
report.write(args.out / "report")
