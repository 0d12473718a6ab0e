"""A table's loop as one kernel learns what the loop of separate kernels does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_value as jv
from jaxrl_value.backend import kernels
from jaxrl_value.loop import core

MARK = "xla_cpu_small_call"
KEY = jax.random.key(3)


def trained(agent, env, runs):
    """With a new function each time, so that nothing traced before serves."""

    def run(key):
        return core.advance(agent, env, jv.init(agent, env, key), 150)

    lowered = jax.jit(jax.vmap(run) if runs else run).lower(keys := jax.random.split(KEY, runs) if runs else KEY)
    return lowered.compile()(keys), MARK in lowered.as_text()


@pytest.mark.parametrize(
    ("agent", "source", "options", "runs"),
    [
        (jv.QLearning(learning_rate=jv.PerVisit()), "Taxi-v4", {}, 3),
        (jv.Sarsa(num_envs=5, learning_rate=jv.PerVisit()), "FrozenLake-v1", {}, 2),
        (jv.ExpectedSarsa(num_envs=9, exploration=jv.EzGreedy()), "TwoCell", {}, 0),
        (jv.DoubleQLearning(num_envs=3), "RandomMDP", {"num_states": 7, "num_actions": 11, "num_outcomes": 40}, 0),
        (jv.QLearning(), "CartPole-v1", {"bins": 3}, 3),
    ],
)
def test_both_forms_agree(agent, source, options, runs, monkeypatch):
    env = jv.make_env(source, **options)
    whole, marked = trained(agent, env, runs)
    monkeypatch.setattr(kernels, "WIDEST", 0)
    apart, also_marked = trained(agent, env, runs)
    assert marked and not also_marked and np.asarray(apart.agent.q).any()
    assert_array_equal(whole.elapsed, apart.elapsed)
    assert_allclose(whole.agent.q, apart.agent.q, atol=1e-5)


def test_what_one_kernel_cannot_hold_is_left_to_xla():
    def step(key, state, action):
        state = jnp.sort(state.at[action].add(1) % 3)
        return state[0], state, state[1], False

    reset = lambda key: (jnp.int32(0), jnp.zeros(2, jnp.int32))  # noqa: E731
    state, marked = trained(jv.QLearning(num_envs=2), jv.make_env((reset, step), num_actions=2, num_states=3), 0)
    assert not marked and np.asarray(state.agent.q).any()


def test_gradients_pass_through_the_loop():
    env = jv.make_env("TwoCell")

    def total(start):
        agent = jv.QLearning(initial_value=start, learning_rate=0.5, gamma=0.0, epsilon=1.0)
        return jv.train_step(agent, env, jv.init(agent, env, KEY), 1)[0].agent.q.sum()

    assert jax.grad(total)(2.0) == 3.5
