"""A sweep for tests to run, disturb and run again: `python -m tests.sweeps.job FOLDER [DISTURBANCE]`."""

import os
import signal
import sys
import time

import jaxrl_value as jv
from jaxrl_value.storage import checkpoints


def train(out=None, seeds=3, **options):
    env = jv.make_env("CartPole-v1")
    agent = jv.make_agent("rainbow", env, total_steps=1600, num_envs=4, network=jv.MLP((8,)), batch_size=8)
    return jv.train(agent, env, seeds, out=out, progress=False, **options)


def disturb(how):
    def midway(run, metrics):
        if how in signal.Signals.__members__ and run == 0 and metrics["steps"] == (160 if how == "SIGKILL" else 32):
            os.kill(os.getpid(), signal.Signals[how])
            time.sleep(0.5)  # for the main thread to take the signal; the next call would end this short run

    def die_while_saving(path, value):
        if path.name == "record.npz" and any(path.parent.parent.glob("[0-9]*")):
            os.kill(os.getpid(), signal.SIGKILL)
        write(path, value)

    write = checkpoints.write_file
    if how == "saving":
        checkpoints.write_file = die_while_saving
    return {"callback": midway, "checkpoint_seconds": 60 if how in ("SIGINT", "SIGTERM") else 0}


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for jobs in the background
    train(sys.argv[1], **disturb(sys.argv[2]) if sys.argv[2:] else {})
