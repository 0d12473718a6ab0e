"""One small search, whose programs all tests share. `python -m tests.search.world FOLDER` is killed in the middle."""

import os
import signal
import sys

import jaxrl_value as jv
from jaxrl_value.storage.folder import Folder

ENV = jv.make_env("FrozenLake-v1", is_slippery=False)
AGENT = jv.QLearning(total_steps=4_000, num_envs=4, epsilon=0.0, learning_rate=0.0)
SPACE = {"epsilon": (0, 1), "learning_rate": (1e-3, 1, "log"), "gamma": [0.9, 0.99]}


def tune(out=None, trials=16, agent=AGENT, env=ENV, **options):
    return jv.tune(agent, env, trials, out, **{"space": SPACE, "batch": 8, "seeds": 2, "held_out": 2} | options)


def write_then(act, group):
    """A `Folder.write` that calls `act` when this group of runs has been stored, and is not yet scored."""

    def write(folder, number, result, write=Folder.write):
        write(folder, number, result)
        if number == group:
            act()

    return write


if __name__ == "__main__":
    Folder.write = write_then(lambda: os.kill(os.getpid(), signal.SIGKILL), 5)
    tune(sys.argv[1])
