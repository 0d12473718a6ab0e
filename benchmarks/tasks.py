"""Tasks that no id names. Presets cannot know them, so they get the general settings."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import jaxrl_value as jv


def disguised(name: str, observe: Callable[[Any], Any], pay: float = 1) -> jv.Env:
    """A gymnax task as plain functions, with other observations and rewards `pay` times as large."""
    import gymnax

    task, params = gymnax.make(name)

    def reset(key):
        obs, state = task.reset_env(key, params)
        return observe(obs), state

    def step(key, state, action):
        obs, state, reward, terminated, _ = task.step_env(key, state, action, params)
        return observe(obs), state, pay * reward, terminated

    return jv.make_env((reset, step), num_actions=task.num_actions, max_steps=params.max_steps_in_episode)


TASKS = {
    "MountainCar-rescaled": partial(disguised, "MountainCar-v0", lambda x: x * np.float32([1000, 0.1]) + 5, 100),
    "CartPole-positions": partial(disguised, "CartPole-v1", lambda x: x[::2]),
    "MemoryChain-10": partial(jv.make_env, "MemoryChain-bsuite", memory_length=10),
    "MemoryChain-30": partial(jv.make_env, "MemoryChain-bsuite", memory_length=30),
    "DeepSea-20": partial(jv.make_env, "DeepSea-bsuite", size=20),
}


def make_task(name: str) -> jv.Env:
    return TASKS[name]() if name in TASKS else jv.make_env(name)
