"""Greedy curves, scores and the best policy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_value as jv
from tests.support import Counter, assert_same_runs, loop_world, small
from tests.sweeps.test_folders import Stop, stop_at


def bandit(noise):
    """Action 1 pays 1 more than action 0, in the mean."""
    pair = lambda key: (0, 0), lambda key, state, action: (0, 0, action + noise * jax.random.normal(key), True)
    return jv.make_env(pair, num_actions=2, num_states=1, max_steps=1)


def test_the_curve_shows_greedy_play_where_training_returns_show_exploring():
    logged = []
    agent = jv.QLearning(epsilon=1.0, total_steps=5000)
    runs = jv.train(agent, bandit(0), 2, eval_points=5, callback=lambda run, now: logged.append(now["greedy_return"]))
    assert_array_equal(runs.metrics["greedy_return"], [np.where(np.arange(50) % 10 == 9, 1, np.nan)] * 2)
    assert np.nansum(logged) == 10 and np.nanmax(runs.metrics["episode_return"]) < 0.7
    assert (
        "Greedy" in runs.plot().axes[0].get_ylabel()
        and "Training" in runs.plot(metric="episode_return").axes[0].get_ylabel()
    )


@pytest.mark.parametrize("source", ["CartPole-v1", "gymnasium:CartPole-v1"])
def test_evaluating_changes_no_bit_of_the_training(source):
    env = jv.make_env(source, max_steps=20)
    agent = small("dqn", env, total_steps=800, warmup_steps=0)
    plain, judged = (jv.train(agent, env, 2, eval_points=points) for points in (1, 7))
    assert [np.isfinite(runs.metrics.pop("greedy_return")).sum(1).tolist() for runs in (plain, judged)] == [
        [1, 1],
        [7, 7],
    ]
    assert_same_runs(plain, judged)


def test_by_default_a_long_run_gets_a_curve_and_a_short_one_only_its_last_point():
    for steps, several in (4_000, False), (4_000_000, True):
        runs = jv.train(jv.QLearning(total_steps=steps, num_envs=16), loop_world())
        curve = runs.metrics["greedy_return"][0]
        assert (np.isfinite(curve).sum() >= 3) == several and curve[-1] == runs.scores["score"][0]


def test_the_default_score_has_little_noise_and_says_how_much():
    scores = jv.train(jv.QLearning(initial_value=0, learning_rate=0.0, total_steps=10), bandit(3), 64).scores
    assert scores["score"].std() < 0.08  # 0.53 from 32 episodes
    assert_allclose(scores["standard_error"], 3 / np.sqrt(scores["episodes"]), rtol=0.1)
    assert scores["score"].std() == pytest.approx(scores["standard_error"].mean(), rel=0.3)


@pytest.mark.parametrize(
    "env", [bandit(1), loop_world(), jv.make_env(Counter, max_steps=2)], ids=["jax", "finite", "host"]
)
def test_other_eval_episodes_score_a_folder_again_without_training(env, tmp_path):
    agent = jv.PQN(total_steps=4, num_envs=2, rollout_steps=2, minibatches=1, network=jv.MLP(()))
    assert jv.train(agent, env, out=tmp_path, eval_episodes=5).scores["episodes"] == 5
    assert jv.train(agent, env, out=tmp_path, eval_episodes=21, callback=stop_at(0)).scores["episodes"] == 21
    assert jv.load(tmp_path).scores["episodes"] == 21
    assert jv.train(agent, env, out=tmp_path).scores["score"] == jv.train(agent, env).scores["score"]


def test_the_best_policy_is_kept_also_through_a_resume(tmp_path):
    """The table prefers action 1 in the first half of an episode, and action 0 in the second. Action 1 earns 0.5."""

    def step(key, time, action):
        return 0, time + 1, jnp.where(time < 100, action, -action) + 0.5 * action * (time == 0), False

    env = jv.make_env((lambda key: (0, 0), step), num_actions=2, num_states=1, max_steps=200)
    agent = jv.QLearning(gamma=0.0, epsilon=1.0, learning_rate=1.0, total_steps=200)
    last, best = (jv.train(agent, env, 3, keep=keep, eval_points=4) for keep in ("last", "best"))
    assert_array_equal(best.metrics["greedy_return"], last.metrics["greedy_return"])
    assert (last.scores["score"] == 0).all() and (best.scores["score"] == 0.5).all()
    with pytest.raises(Stop):
        jv.train(agent, env, 3, None, tmp_path, keep="best", eval_points=4, callback=stop_at(160), checkpoint_seconds=0)
    assert_same_runs(jv.train(agent, env, 3, out=tmp_path, keep="best", eval_points=4), best)
    assert [cell.label() for cell in jv.Report(last, tmp_path).cells] == ["QLearning", "QLearning keep=best"]
    with pytest.raises(jv.InputError, match='keep is "best" there'):
        jv.train(agent, env, 3, out=tmp_path)


def test_the_best_policy_is_scored_on_fresh_episodes():
    """Both actions are worth 0, so the best of the curve is luck."""
    pair = lambda key: (0, 0), lambda key, state, action: (0, 0, (2 * action - 1) * jax.random.normal(key), True)
    env = jv.make_env(pair, num_actions=2, num_states=1, max_steps=1)
    runs = jv.train(
        jv.QLearning(epsilon=1.0, learning_rate=1.0, total_steps=100), env, 64, keep="best", eval_episodes=32
    )
    assert np.nanmax(runs.metrics["greedy_return"], 1).mean() > 0.1 and abs(runs.scores["score"].mean()) < 0.07


def test_the_best_run():
    runs = jv.train(jv.QLearning(epsilon=1.0, total_steps=50), bandit(0), 2, {"learning_rate": [0.0, 0.5]})
    assert (runs.best().setting, runs.best().score, runs.best().policy(0)) == ({"learning_rate": 0.5}, 1, 1)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"keep": "bset"}, "Did you mean 'best'"),
        ({"eval_episodes": 0}, "eval_episodes"),
        ({"eval_points": 51}, "eval_points"),
        ({"keep": "best", "eval_points": 1}, "from 2"),
        ({"start_from": "nowhere"}, "does not exist"),
        ({"start_from": 3}, "takes a policy"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(jv.InputError, match=message):
        jv.train(jv.QLearning(), loop_world(), **options)
