"""Exploration that holds a course: εz-greedy and bootstrapped DQN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import zipf

import jaxrl_value as jv
from tests.support import KEY, loop_world, step

SPEC = jv.Spec.of(0, 4, num_states=1)


def acted(agent, steps, mask=None, done=False):
    """The actions and the carries before them, [steps, envs]."""
    obs = jnp.zeros(agent.num_envs, int)

    def one(state, key):
        action = agent.act(state, key, obs, mask)
        return agent.advance(state, jax.random.fold_in(key, 1), step(obs, obs, action=action, terminated=done)), (
            action,
            state.carry,
        )

    return jax.device_get(jax.jit(lambda: jax.lax.scan(one, agent.init(KEY, SPEC), jax.random.split(KEY, steps))[1])())


def test_repeats_last_as_the_zeta_distribution_says():
    actions, carry = acted(jv.QLearning(exploration=jv.EzGreedy(2.5), epsilon=0.2, num_envs=40_000), 8)
    place = carry["exploration"][0]
    started = place[1] == 1
    assert started.mean() == pytest.approx(0.2, abs=0.01)
    assert_allclose([(place[n][started] == n).mean() for n in range(1, 8)], zipf.sf(np.arange(7), 2.5), atol=0.015)
    assert (actions[1:] == actions[:-1])[place[1:] > 1].all()
    assert_allclose(np.bincount(actions[1][started]) / started.sum(), 0.25, atol=0.02)


def test_a_repeat_ends_with_its_episode_and_keeps_to_legal_actions():
    exploration, envs = jv.EzGreedy(1.01), jnp.zeros(100, int)
    carry = exploration.update((envs + 5, envs + 2), KEY, step(envs, envs, action=2, truncated=True), 0.0)
    assert not carry[0].any()
    legal = jnp.array([[True, True, False, False], [False, True, True, False]])
    chances = exploration((jnp.array([5, 5]), jnp.array([2, 2])), jnp.eye(4)[:2], 0.0, legal)
    assert chances.tolist() == [[0.5, 0.5, 0, 0], [0, 0, 1, 0]]


def test_ez_greedy_reaches_the_end_of_a_chain_that_epsilon_greedy_does_not():
    ahead = np.minimum(np.arange(30) + 1, 29)
    successor = np.stack([np.zeros(30, int), ahead], 1)[..., None]  # action 0 leads back to the start
    mdp = jv.MDP.from_outcomes(successor, np.ones((30, 2, 1)), 1.0 * (successor == 29), successor == 29, start=0)
    agent = jv.Sarsa(total_steps=100_000, num_envs=4, epsilon=0.1, learning_rate=0.5)
    runs = jv.train(agent, jv.make_env(mdp, max_steps=60), grid={"exploration": [jv.EpsilonGreedy(), jv.EzGreedy()]})
    assert runs.scores["score"].tolist() == [0, 1]


ENSEMBLE = jv.BootstrappedDQN(
    network=jv.MLP((8,)), members=6, num_envs=64, warmup_steps=0, replay=jv.UniformReplay(640)
)


def test_an_episode_follows_one_member():
    (actions, kept), (_, redrawn) = (acted(ENSEMBLE, 4, done=done) for done in (False, True))
    assert (kept["member"] == kept["member"][0]).all() and (redrawn["member"] != redrawn["member"][0]).mean() > 0.4
    best = jax.jit(lambda: ENSEMBLE.policy(ENSEMBLE.init(KEY, SPEC)).members(lambda x: x.action_values(x.encode(0))))()
    assert len(set(best[:, 0].argmax(-1).tolist())) > 1
    assert (actions == np.asarray(best[:, 0].argmax(-1))[kept["member"]]).all()


def test_members_learn_from_their_own_share_and_priors_stay():
    env, agent = loop_world(), ENSEMBLE.replace(mask_probability=0.25)
    before = jv.init(agent, env, KEY)
    state = jv.train_step(agent, env, before, 10)[0].agent
    assert state.ring.extras["bootstrap_mask"].mean() == pytest.approx(0.25, abs=0.04)
    assert jax.tree.all(jax.tree.map(np.array_equal, state.prior, before.agent.prior))

    def moved():
        batch = agent.sample(state, KEY)._replace(extras={"bootstrap_mask": jnp.tile(jnp.arange(6) != 1, (32, 1))})
        after = agent.learn(before.agent, KEY, batch)[0]
        old, new = (x.learner.params["params"]["actions_0"]["kernel"] for x in (before.agent, after))
        return (old != new).any((1, 2))

    assert jax.jit(moved)().tolist() == [True, False, True, True, True, True]


def test_priors_solve_a_deep_sea_and_the_policy_reloads(tmp_path):
    env = jv.make_env("DeepSea-bsuite", size=8)
    agent = jv.make_agent("bootstrapped_dqn", env, total_steps=16_000, members=5)
    runs = jv.train(agent, env, out=tmp_path, eval_points=1)
    assert runs[0].score == pytest.approx(0.99)
    obs = np.eye(64, dtype=np.float32).reshape(64, 8, 8)
    assert_allclose(jv.load(tmp_path).q_values(obs), runs.q_values(obs))


class Weighted(jv.Exploration):
    weight: float = 0.1

    def __call__(self, carry, q, epsilon, mask):
        return jnp.full_like(q, self.weight)


def test_a_users_exploration_is_kept_legal_and_sums_to_one():
    mask = jnp.tile(jnp.array([True, True, False, True]), (3_000, 1))
    actions = acted(jv.QLearning(exploration=Weighted(), num_envs=3_000), 1, mask)[0]
    assert_allclose(np.bincount(actions[0]) / 3_000, [1 / 3, 1 / 3, 0, 1 / 3], atol=0.03)
    with pytest.raises(jv.InputError, match="must give probabilities"):
        jv.QLearning(exploration=Weighted(np.nan)).check(SPEC)
