"""Live metrics in TensorBoard. Needs `pip install tensorboardX`.

Run: python examples/tensorboard_log.py [FOLDER]
"""

import math
import sys

from tensorboardX import SummaryWriter

import jaxrl_value as jv

env = jv.make_env("CartPole-v1")
with SummaryWriter(sys.argv[1] if sys.argv[1:] else "runs/tensorboard") as writer:

    def log(run, metrics):
        for name, value in metrics.items():
            if not math.isnan(value):  # no episode ended, or no update was made
                writer.add_scalar(f"{name}/run_{run}", value, metrics["steps"])

    jv.train(jv.make_agent("pqn", env), env, seeds=2, callback=log)
