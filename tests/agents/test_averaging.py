"""The policy may have an average of the weights, which training never reads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_value as jv
from tests.support import KEY, loop_world, small

SPEC = jv.Spec.of(np.zeros(1, np.float32), 2)
OBS = jnp.ones((4, 1))
BATCH = jv.Batch.of(jv.Transition(OBS, jnp.arange(4) % 2, jnp.arange(4.0), OBS, *[jnp.ones(4, bool)] * 2), 0.9)


def biases(agent, updates):
    """The head's latest biases and the policy's, at the start and after each update."""
    state, learn, seen = agent.init(KEY, SPEC), jax.jit(agent.learn), []
    for _ in range(updates + 1):
        seen.append([x["params"]["actions_0"]["bias"] for x in (state.learner.params, agent.policy(state).params)])
        state = learn(state, KEY, BATCH)[0]
    return np.moveaxis(np.array(seen), 1, 0)


@pytest.mark.parametrize("share, weights", [(0, [0, 0, 0, 1]), (0.5, [1, 2, 3, 4]), (1, [1, 1, 1, 1])])
def test_the_average_weighs_updates_by_a_power_of_their_number(share, weights):
    latest, policy = biases(jv.DQN(network=jv.MLP(()), learning_rate=0.1, weight_average=share), 4)
    assert np.ptp(latest[1:, 1]) > 0.1
    assert_allclose(policy[-1], np.average(latest[1:], 0, weights), atol=1e-6)


def test_a_weight_that_an_addition_changes_starts_its_average_anew():
    class Reset(jv.Addition):
        def after_update(self, context, learner):
            params = jax.tree.map(lambda x: jnp.where(learner.updates == 3, 7.0, x), learner.params)
            return context.state, learner.replace(params=params)

    latest, policy = biases(jv.DQN(network=jv.MLP(()), learning_rate=0.1, weight_average=1, additions=[Reset()]), 3)
    assert_allclose(policy[2:], [latest[1:3].mean(0), [7, 7]], atol=1e-6)


@pytest.mark.parametrize("name", ["dqn", "pqn_rnn"])
def test_training_goes_as_it_would_without_the_average(name):
    env = loop_world()
    agents = [small(name, env, weight_average=share) for share in (None, 1)]
    plain, averaged = (jv.train_step(agent, env, jv.init(agent, env, KEY), 300)[0] for agent in agents)
    assert plain.agent.learner.updates > 1
    assert_array_equal(plain.sums.since.episodes.value, averaged.sums.since.episodes.value)
    jax.tree.map(lambda *x: assert_allclose(*x, atol=1e-5), plain.agent.learner.params, averaged.agent.learner.params)
