"""Gymnasium environments and Atari."""

import sys

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_value as jv
from jaxrl_value.envs.episodes import Episodes
from tests.support import KEY, Counter, loop_world, small


class HostLoopWorld(gymnasium.Env):
    """`loop_world` in Python, with shifted spaces and its best action illegal."""

    observation_space, action_space = spaces.Discrete(3, start=5), spaces.Discrete(2, start=-1)
    mdp = loop_world(legal=np.array([[True, True], [True, True], [True, False]])).mdp

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(2))
        return self.state + 5, {"action_mask": self.mdp.legal[self.state]}

    def step(self, action):
        assert self.mdp.legal[self.state, action + 1]
        cell = self.state, action + 1, 0
        self.state = int(self.mdp.next_state[cell])
        return (
            self.state + 5,
            self.mdp.reward[cell],
            self.mdp.terminal[cell],
            False,
            {"action_mask": self.mdp.legal[self.state]},
        )


@pytest.mark.parametrize("name", ["q_learning", "dqn", "pqn"])
def test_the_same_agents_learn_q_star_on_the_host(name):
    env, mdp = jv.make_env(HostLoopWorld, max_steps=3), HostLoopWorld.mdp
    runs = jv.train(small(name, env, total_steps=24_000), env)
    assert_allclose(runs.q_values([5, 6, 7])[0][mdp.legal], jv.solve(mdp, gamma=0.8).q[mdp.legal], atol=0.08)
    assert set(runs.evaluate(20).ravel()) == {1.5}


class Drift(gymnasium.Env):
    """A square drifts across an 84×84 screen for two steps. Its direction shows only in a stack of frames."""

    observation_space, action_space = spaces.Box(0, 255, (84, 84), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.right, self.time = self.np_random.integers(2), 0
        return self.draw(), {}

    def step(self, action):
        self.time += 1
        return self.draw(), 5.0 * (self.time == 2 and action == self.right), self.time == 2, False, {}

    def draw(self):
        screen, x = np.zeros((84, 84), np.uint8), 32 + 24 * (self.time - 1) * (2 * self.right - 1)
        screen[20:60, x : x + 20] = 255
        return screen


def test_learns_from_stacked_pixels(optimized):
    env = jv.make_env(Drift, frame_stack=4)
    settings = {"total_steps": 1200, "num_envs": 4, "warmup_steps": 64, "batch_size": 8, "target_period": 20}
    agent = jv.make_agent(
        "dqn", env, **settings, updates_per_step=1, epsilon=0.5, gamma=0.5, learning_rate=jv.Linear(5e-4, 0)
    )
    assert isinstance(agent.network, jv.NatureCNN) and env.spec.frame_stack == 4
    runs = jv.train(agent.replace(reward_clip=1.0, normalize_returns=False), env)
    assert (runs.evaluate(16) == 5).all()
    assert_allclose(runs.q_values(Episodes(env.vector(4), env.spec, 0).timestep.obs), 0.5, atol=0.15)


def test_dicts_and_tuples_from_gymnasium():
    env = jv.make_env("Blackjack-v1")
    runs = jv.train(small("dqn", env, gamma=1.0), env)
    assert (runs[0].policy((20, 6, 0)), runs[0].policy((8, 6, 0))) == (0, 1)
    as_replayed = np.eye(32)[[20]], np.eye(11)[[6]], np.eye(2)[[0]]
    assert_array_equal(runs.q_values(as_replayed), runs.q_values([(20, 6, 0)]))


def test_replay_rebuilds_the_stacks_that_ale_gives():
    env, replay = jv.make_env("ALE/Pong-v5", max_steps=9), jv.UniformReplay(100)
    running, ring, steps, add = Episodes(env.vector(1), env.spec, 0), replay.init(env.spec), [], jax.jit(replay.add)
    for t in range(25):
        obs, outcome = running.timestep.obs, running.step(np.array([t % 6]))
        steps.append(jv.Transition(obs, np.array([t]), outcome.reward, outcome.timestep.obs, *outcome[2:]))
        ring = add(ring, steps[-1])
    batch = replay.sample(ring, KEY, 100)
    assert env.spec.obs.shape == (4, 84, 84) and sum(step.truncated[0] for step in steps) == 2
    assert_array_equal(batch.obs, np.concatenate([steps[t].obs for t in batch.action]))
    assert_array_equal(batch.next_obs, np.concatenate([steps[t].next_obs for t in batch.action]))


def test_pong_trains_end_to_end(optimized):
    env = jv.make_env("ALE/Pong-v5", max_steps=80)
    runs = jv.train(
        jv.make_agent("rainbow", env, total_steps=200, updates_per_step=0.25, num_envs=2, batch_size=4),
        env,
        eval_episodes=1,
    )
    assert runs.metrics["updates"][0, -1] > 0 and not runs.diverged[0]
    assert np.nanmin(runs.metrics["episode_return"]) < 0


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py.vector_env", None)
    with pytest.raises(jv.InputError, match=r"pip install '\.\[atari\]'"):
        jv.make_env("ALE/Pong-v5")


class Faulty(Counter):
    def step(self, action):
        if self.count[0] == 30:
            raise ZeroDivisionError("the simulator broke")
        return super().step(action)


def test_an_error_in_the_env_reaches_the_caller_as_it_is():
    with pytest.raises(ZeroDivisionError, match="the simulator broke"):
        jv.train(jv.DQN(network=jv.MLP(())), jv.make_env(Faulty), seeds=2)


class UsesJax(Counter):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float((jnp.ones((300, 300)) @ jnp.ones((300, 300))).mean()), *rest


def test_an_env_may_itself_call_jax():
    agent = jv.DQN(network=jv.MLP((256, 256)), total_steps=60, warmup_steps=0)
    assert (
        jv.train(agent, jv.make_env(UsesJax, max_steps=2), seeds=4, eval_episodes=2, eval_points=1).evaluate(2) == 600
    ).all()


def test_a_host_env_cannot_be_jitted():
    with pytest.raises(jv.InputError, match="runs on the host"):
        jv.init(jv.DQN(), jv.make_env("gymnasium:CartPole-v1"), KEY)
