"""`frame_stack` means for a JAX environment what it does for Gymnasium's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxrl_value as jv
from jaxrl_value.reports.movies import write_gif
from tests.envs.test_adapters import COUNTERS, GymnaxCounter, chain
from tests.envs.test_spaces import echo, untrained
from tests.envs.test_trust import Seniority, walk
from tests.support import KEY, small, transitions

STACKS = [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]]


@pytest.mark.parametrize("name", ["functions", "model", "stateful", "stateful, cut by its own limit"])
def test_stacks_at_a_time_limit(name):
    env = COUNTERS[name]() if name in COUNTERS else jv.make_env(Seniority(GymnaxCounter()))
    if name == "stateful":
        env = jv.make_env(env, goal=3, max_steps=9)
    env = jv.make_env(env, frame_stack=3)
    steps = transitions(env, 4)
    obs, after = (x.argmax(-1) if name == "model" else x for x in jax.tree.leaves((steps.obs, steps.next_obs)))
    assert obs.reshape(4, 3).tolist() == [*STACKS[:3], STACKS[0]]
    assert after.reshape(4, 3).tolist() == [*STACKS[1:], STACKS[1]]
    assert steps.done.ravel().tolist() == [0, 0, 1, 0] and env.spec.frame_stack == 3


def cue(key):
    side = jax.random.randint(key, (), 0, 2)
    return 2.0 * side - 1, (side, 0)


def recall(key, state, action):
    side, time = state
    return 0.0, (side, time + 1), (time == 2) & (action == side), time == 2


def test_a_cue_seen_two_steps_earlier_needs_three_frames():
    env = jv.make_env((cue, recall), num_actions=2, max_steps=3)
    agent = small("pqn", env, network=jv.MLP(()), total_steps=12_800)
    alone, stacked = jv.train(agent, env, grid={"env.frame_stack": [1, 3]}, eval_episodes=200, eval_points=1).scores[
        "score"
    ]
    assert alone < 0.65 and stacked == 1


def test_a_stacked_model_in_a_folder(tmp_path):
    legal = np.eye(2, dtype=bool)[[0, 1, 1, 0, 1]]
    model = jv.MDP.from_arrays(np.eye(5)[[1, 2, 3, 4, 4]][:, None].repeat(2, 1), np.ones((5, 2)), legal=legal)
    env = jv.make_env(model, max_steps=3, frame_stack=2)
    agent = jv.PQN(network=jv.MLP(()), num_envs=1, rollout_steps=1, minibatches=1, total_steps=2)
    jv.train(agent, env, out=tmp_path / "runs")
    runs = jv.load(tmp_path / "runs")
    assert runs.scores["score"] == 3 and "exact_return" not in runs.scores
    stacks = np.eye(5, dtype=bool)[np.array([[0, 1], [2, 3], [3, 4]])]
    assert runs[0].policy(stacks).tolist() == [1, 0, 1]
    assert write_gif(runs[0].policy, runs.env(), tmp_path / "play.gif", 0, 1) == (1, 1)
    with pytest.raises(jv.InputError, match="frame_stack is 2 there and 3 here"):
        jv.train(agent, jv.make_env(env, frame_stack=3), out=tmp_path / "runs")


def test_only_one_frame_leaves_a_finite_model():
    assert [hasattr(jv.make_env("TwoCell", frame_stack=k), "mdp") for k in (1, 2)] == [True, False]


@pytest.mark.parametrize(
    "shape, options, channels",
    [((8, 8), {}, (0,)), ((8, 8, 5), {}, (0, 3)), ((9, 11, 30), {"channel_axis": 0}, (0, 1))],
)
def test_frames_count_as_channels(shape, options, channels):
    assert echo(np.zeros(shape), frame_stack=9, **options).spec.channels == channels


def test_a_saved_policy_reads_the_mask_of_the_newest_frame(tmp_path):
    untrained(echo({"action_mask": jnp.ones(2, bool)}, frame_stack=2)).save(tmp_path / "policy.npz")
    stacks = np.array([[[1, 0], [0, 1]], [[0, 1], [1, 0]]])
    assert_array_equal(jv.load_policy(tmp_path / "policy.npz")({"action_mask": stacks}), [1, 0])


@pytest.mark.parametrize("ends", [False, True])
def test_a_stacked_state_out_of_range_flags_the_run_unless_it_terminates(ends):
    env = jv.make_env(walk(6, 6, ends), frame_stack=2)

    def reward():
        timestep = env.reset(KEY, 1)
        late = timestep._replace(state=timestep.state._replace(state=jnp.array([39])))
        return env.step(KEY, late, jnp.zeros(1, int)).reward

    assert np.isnan(jax.jit(reward)()) != ends


@pytest.mark.parametrize(
    "source, options, message",
    [("CartPole-v1", {"frame_stack": 2, "bins": 3}, "does not go with"), (chain(), {"frame_stack": 0}, "frame_stack")],
)
def test_stacks_that_are_refused(source, options, message):
    with pytest.raises(jv.InputError, match=message):
        jv.make_env(source, **options)
