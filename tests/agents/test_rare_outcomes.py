"""Action values are expectations, also where much of one rests on a rare outcome."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl_value as jv
from tests.support import KEY, small


def lottery():
    """State 0 leads to 1 or 2. There, action 0 pays nothing and action 1 is a gamble: 2% lose 80, or 2% win 80."""
    next_state = np.array([[[1, 1], [2, 2]], [[0, 0]] * 2, [[0, 0]] * 2])
    probability = np.array([[[1, 0]] * 2] + [[[1, 0], [0.98, 0.02]]] * 2)
    reward = np.array([[[0, 0]] * 2, [[0, 0], [0.8, -80]], [[0, 0], [-0.8, 80]]])
    terminal = np.broadcast_to(np.array([False, True, True])[:, None, None], reward.shape)
    return jv.make_env(jv.MDP.from_outcomes(next_state, probability, reward, terminal, start=[1, 0, 0]))


@pytest.mark.parametrize("name", ["iqn", "qr_dqn"])
def test_rare_losses_and_gains_count_in_values_and_in_backups(name, optimized):
    env = lottery()
    sizes = {"num_envs": 512, "total_steps": 2_000_000, "batch_size": 256, "replay.capacity": 2_000_000}
    runs = jv.train(small(name, env, gamma=1.0, epsilon=1.0, learning_rate=jv.Linear(3e-3, 0), **sizes), env)
    assert_allclose(runs.q_values([0, 1, 2])[0], [[0, 0.816], [0, -0.816], [0, 0.816]], atol=0.25)


@pytest.mark.parametrize("head", [jv.Head(dueling=True), jv.Head(hidden=(8,))], ids=["linear", "hidden"])
def test_iqn_acts_and_reports_by_the_mean_over_all_levels(head):
    agent = jv.DQN(value=jv.Implicit(2), head=head, network=jv.MLP((8,)), epsilon=0.0, warmup_steps=0)

    @jax.jit
    def values_and_actions(obs):
        state = agent.init(KEY, jv.Spec.of(0, 5, num_states=40))
        policy = agent.policy(state)
        fine = policy.network.apply(policy.params, obs, None, (jnp.arange(2000) + 0.5) / 2000)
        return fine, policy.q_values(obs), agent.act(state, KEY, obs)

    fine, q, actions = map(np.asarray, values_and_actions(np.arange(40)))
    assert np.abs(q - fine.mean(-1)).max() < 0.1 * fine.std(-1).max()
    assert (q[np.arange(40), actions] == q.max(1)).all()


def test_the_default_categorical_value_holds_large_returns():
    env = jv.make_env(jv.MDP.from_arrays(np.ones((1, 2, 1)), [[300.0, -40.0]]), max_steps=10)
    runs = jv.train(small("dqn", env, value=jv.Categorical(), normalize_returns=False, total_steps=16_000), env)
    assert_allclose(runs.q_values([0])[0, 0], [1500, 1160], rtol=0.03)
