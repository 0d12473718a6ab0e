"""What an agent meets is what the environment means: its masks, its last observations and its chance."""

import random

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import jaxrl_value as jv
from jaxrl_value.envs.gymnasium_wrappers import Adapter
from jaxrl_value.envs.trials import episode
from jaxrl_value.errors import InputError


class Ring(gymnasium.Env):
    """One action is legal, a different one at each step."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(3)

    def info(self):
        return {"action_mask": np.arange(3) == self.place}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return 0, self.info()

    def step(self, action):
        self.place = (self.place + 1) % 3
        return self.place, 0.0, False, False, self.info()


class Turned(gymnasium.ActionWrapper):
    def action(self, action):
        return (action + 1) % 3


class Renumbered(Turned):
    def step(self, action):
        result = super().step(action)
        result[-1]["action_mask"] = np.roll(result[-1]["action_mask"], -1)
        return result


class Noisy(gymnasium.ActionWrapper):
    def action(self, action):
        return self.np_random.integers(3) if self.np_random.random() < 0.5 else action


def test_a_mask_from_below_an_action_wrapper():
    with pytest.raises(InputError, match="from below Turned"):
        list(episode(Adapter(Turned(Ring()), None), 0))
    for env in Renumbered(Ring()), Noisy(Ring()), wrappers.TransformAction(Ring(), int, None):
        assert len(list(episode(Adapter(env, None), 0, 30))) == 31


def test_an_environment_that_resets_itself():
    class Resetting(Ring):
        def step(self, action):
            last, *_, final = super().step(action)
            obs, info = self.reset()
            return obs, 0.0, False, True, info | {"terminal_observation": last, "final_info": final}

    env = Adapter(Resetting(), None)
    env.reset()
    obs, *_, info = env.step(0)
    assert obs == 1 and info["action_mask"].tolist() == [False, True, False]
    with pytest.raises(InputError, match="resets itself"):
        list(episode(Adapter(wrappers.TransformObservation(Resetting(), lambda x: 2 - x, None), None), 0))


def test_chance_from_the_host_is_refused(monkeypatch):
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # other tests' programs stay compiled
    generator, fixed = np.random.default_rng(0), {}

    def make(draw):
        return jv.make_env((lambda key: (0.0, 0), lambda key, s, a: (0.0, s, draw(), False)), num_actions=2)

    for draw in random.random, lambda: np.random.rand() < 1e-9, lambda: generator.normal():
        with pytest.raises(InputError, match="same draw"):
            make(draw)
    assert make(lambda: fixed.get("prize") or fixed.setdefault("prize", random.random())).num_actions == 2
