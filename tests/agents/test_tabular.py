import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxrl_value as jv
from jaxrl_value.parts.counters import Count
from tests.support import KEY, step

update = jax.jit(lambda agent, state, transition: agent.update(state, KEY, transition)[0])


def test_the_textbook_updates():
    agent = jv.QLearning(learning_rate=0.1, gamma=0.99)
    first = state = update(agent, agent.init(KEY, jv.Spec.of(0, 4, num_states=16)), step(14, 15, 1, 2, terminated=True))
    for n in range(1, 6):
        assert state.q[14, 2] == pytest.approx(1 - 0.9**n)
        state = update(agent, state, step(14, 15, 1, 2, terminated=True))
    assert update(agent, first, step(10, 14, action=1)).q[10, 1] == pytest.approx(0.0099)


@pytest.mark.parametrize("kind", [jv.QLearning, jv.Sarsa, jv.ExpectedSarsa, jv.DoubleQLearning])
@pytest.mark.parametrize("terminated, truncated, target", [(False, True, 10), (True, False, 1), (True, True, 1)])
def test_a_time_limit_is_no_ending(kind, terminated, truncated, target):
    agent = kind(learning_rate=1.0, gamma=0.9)
    state = agent.init(KEY, jv.Spec.of(0, 2, num_states=2))
    state = update(agent, state.replace(q=state.q.at[1].set(10)), step(0, 1, 1, 0, terminated, truncated))
    assert state.q[0].sum() == pytest.approx(target)


@pytest.mark.parametrize("states", [3, 500])
@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(-9, 9)), min_size=40, max_size=40), st.sampled_from([0.1, 1.0])
)
def test_many_envs_in_one_cell_never_overshoot_their_mean(states, visits, rate):
    agent = jv.QLearning(learning_rate=rate, num_envs=40)
    cells, targets = np.array(visits).T
    state = agent.init(KEY, jv.Spec.of(0, 1, num_states=states))
    for done in 1, 2:
        state = update(agent, state, step(cells, cells, targets, terminated=True))
        for cell in range(3):
            mine = targets[cells == cell]
            assert_allclose(state.q[cell, 0], (1 - (1 - rate) ** done) * mine.sum() / max(len(mine), 1), atol=1e-4)


@pytest.mark.parametrize("num_envs, states", [(1, 2), (4, 2), (4, 50)])
def test_a_rate_of_one_over_visits_averages(num_envs, states):
    agent = jv.QLearning(learning_rate=jv.PerVisit(power=1.0), num_envs=num_envs)
    state = agent.init(KEY, jv.Spec.of(0, 2, num_states=states))
    cells = np.minimum(np.arange(num_envs), 1)
    for reward in 3, 5, 10:
        state = update(agent, state, step(cells, cells, reward, terminated=True))
    assert state.q[0, 0] == pytest.approx(6)


def test_sarsa_takes_the_action_that_it_backed_up():
    agent = jv.Sarsa(learning_rate=1.0, gamma=1.0, epsilon=1.0, num_envs=20)
    state = agent.init(KEY, jv.Spec.of(0, 4, num_states=21))
    state = update(agent, state.replace(q=state.q.at[20].set(jnp.arange(4.0))), step(np.arange(20), np.full(20, 20)))
    assert_allclose(state.q[:20, 0], agent.act(state, jax.random.key(5), jnp.full(20, 20)))
    assert len(set(state.q[:20, 0].tolist())) > 2


def test_thousands_of_envs_solve_slippery_frozen_lake():
    env = jv.make_env("FrozenLake-v1")
    runs = jv.train(jv.make_agent("q_learning", env, num_envs=4096), env, seeds=2)
    assert runs.scores["score"].min() >= 0.72
    assert_allclose(runs.evaluate(20_000).mean(1), runs.scores["score"], atol=0.012)
    assert_allclose(runs.scores["optimal_return"], 0.744190, atol=1e-6)


def test_many_envs_average_out_the_noise_of_a_constant_rate():
    agent = jv.QLearning(learning_rate=0.1, epsilon=0.3, num_envs=4096, total_steps=10**8)
    assert jv.train(agent, jv.make_env("FrozenLake-v1"), seeds=2).scores["score"].min() >= 0.72


def test_the_frozen_lake_learning_curve():
    env = jv.make_env("FrozenLake-v1", is_slippery=False)
    agent = jv.QLearning(learning_rate=0.1, epsilon=jv.PerEpisode(1, 0.995, 0.01))

    def run(key):
        return jax.lax.scan(lambda state, _: jv.train_step(agent, env, state), jv.init(agent, env, key), length=22_000)

    states, metrics = jax.jit(jax.vmap(run))(jax.random.split(KEY, 40))
    success = np.array([row[~np.isnan(row)][:2000] for row in np.asarray(metrics["episode_return"])])
    assert success[:, :200].mean() == pytest.approx(0.2, abs=0.05)
    assert success[:, 400:600].mean() == pytest.approx(0.91, abs=0.03)
    assert success[:, 800:].mean() == pytest.approx(0.99, abs=0.01)
    for q in np.asarray(states.agent.q):
        assert jv.evaluate_policy(env.mdp, q.argmax(1), gamma=0.99).v[0] == pytest.approx(0.99**5, abs=1e-5)


def test_on_the_cliff_q_learning_takes_the_edge_and_sarsa_is_safer():
    env = jv.make_env("CliffWalking-v1")
    settings = {"epsilon": 0.1, "gamma": 1.0, "learning_rate": jv.Linear(0.3, 0), "total_steps": 200_000}
    edge, safe = (jv.train(kind(**settings), env, seeds=8) for kind in (jv.QLearning, jv.Sarsa))
    assert (edge.scores["score"] == -13).all() and -19 <= np.median(safe.scores["score"]) <= -15
    assert safe.metrics["episode_return"][:, -10:].mean() > edge.metrics["episode_return"][:, -10:].mean() + 15


def test_tables_learn_binned_cartpole():
    env = jv.make_env("CartPole-v1", bins=10)
    runs = jv.train(jv.make_agent("q_learning", env), env, seeds=4)
    assert env.spec.num_states == 10_000 and runs[0].policy.table.size == 20_000
    assert np.median(runs.scores["score"]) > 150


@pytest.mark.parametrize("start", [2**31 - 3000, 2**32 - 3000])
def test_counts_schedules_and_metrics_survive_billions_of_steps(start):
    env = jv.make_env("TwoCell", max_steps=5)
    agent = jv.QLearning(num_envs=1000, total_steps=2**33, epsilon=jv.Linear(1, 0))
    state = jv.init(agent, env, KEY)
    clock = state.agent.clock.replace(steps=Count.of(start), episodes=Count.of(start))
    state = state.replace(agent=state.agent.replace(clock=clock), sums=state.sums.replace(since=clock))
    state, metrics = jv.train_step(agent, env, state, 20)
    assert int(state.agent.clock.steps) == start + 20_000
    assert (metrics["episodes"], metrics["episode_length"]) == (4000, 5)
    assert metrics["epsilon"] == pytest.approx(1 - start / 2**33, abs=1e-4)
