"""A policy takes its environment's own observations and gives its own actions, and defaults read them rightly."""

import collections
import itertools

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import jumanji
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_value as jv
from jaxrl_value.parts.spaces import Discrete
from tests.support import KEY, loop_world, small, transitions


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(-5, 5)), min_size=1, max_size=4))
def test_combinations_are_numbered_as_itertools_lists_them(entries):
    space = Discrete.of(*zip(*entries, strict=True))
    listed = np.array(list(itertools.product(*(range(start, start + size) for size, start in entries))))
    assert_array_equal(space.value(np.arange(space.n)), listed)
    assert_array_equal(space.index(listed), np.arange(space.n))
    masks = tuple(np.arange(size) % 2 == 0 for size, _ in entries)
    assert_array_equal(space.mask(masks), ((listed - space.starts) % 2 == 0).all(1))


def quiz(observation_space, action_space):
    """One step, in which each observation has one right action: its own random draw."""

    class Quiz(gymnasium.Env):
        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.observation_space.seed(int(self.np_random.integers(2**30)))
            self.obs = self.observation_space.sample()
            return self.obs, {}

        def step(self, action):
            assert action in self.action_space
            code = spaces.flatten(self.observation_space, self.obs)
            self.action_space.seed(int(code @ 2 ** np.arange(len(code))))
            right = np.array_equal(
                *(spaces.flatten(self.action_space, x) for x in (action, self.action_space.sample()))
            )
            return self.obs, float(right), True, False, {}

    Quiz.observation_space, Quiz.action_space = observation_space, action_space
    return Quiz


SHIFTED = spaces.Discrete(3, start=-1)
QUIZZES = {
    "shifted": (spaces.Discrete(4, start=7), SHIFTED),
    "tuple": (spaces.Tuple((SHIFTED, spaces.Discrete(2))), spaces.MultiDiscrete([2, 2], start=[1, -3])),
    "dict": (spaces.Dict([("z", SHIFTED), ("a", spaces.MultiBinary(1))]), spaces.Tuple((SHIFTED, spaces.Discrete(2)))),
    "arrays": (spaces.MultiDiscrete([2, 2], start=[900, 5]), spaces.Dict(b=SHIFTED, a=spaces.Discrete(1, start=4))),
    "narrow": (SHIFTED, spaces.Box(-1, 0, (2,), np.int8)),
    "switches": (spaces.MultiBinary(2), spaces.MultiBinary([1, 2])),
}


@pytest.mark.parametrize("name, agent", [*((name, "sarsa") for name in QUIZZES), ("dict", "dqn"), ("arrays", "pqn")])
def test_a_saved_policy_plays_the_environment_itself(name, agent, tmp_path):
    own = quiz(*QUIZZES[name])()
    env = jv.make_env(type(own))
    runs = jv.train(small(agent, env, total_steps=2_400, epsilon=1.0), env)
    runs[0].save(tmp_path / "policy.npz")
    policy = jv.load_policy(tmp_path / "policy.npz")
    seen = [own.reset(seed=seed)[0] for seed in range(12)]
    for seed, obs in enumerate(seen):
        own.reset(seed=seed)
        assert own.step(policy(obs))[1] == 1
    assert runs.scores["score"][0] == 1
    one_by_one = np.stack([policy.q_values(obs) for obs in seen])
    stacked = jax.tree.map(lambda *parts: np.stack(parts), *seen)
    for batch in runs.q_values(seen)[0], policy.q_values(stacked), jax.jit(policy.q_values)(stacked):
        assert_allclose(batch, one_by_one, atol=1e-5)
    jax.tree.map(assert_array_equal, jax.jit(jax.vmap(policy))(stacked), policy(seen))


@pytest.mark.parametrize("keys", [(0, 1), (2, 10)])
def test_a_dict_of_actions_with_integer_keys(keys, tmp_path):
    actions = spaces.Dict(dict(zip(keys, (SHIFTED, spaces.Discrete(2)), strict=True)))
    untrained(jv.make_env(quiz(SHIFTED, actions)), "sarsa").save(tmp_path / "policy.npz")
    assert jv.load_policy(tmp_path / "policy.npz")(0) == dict(zip(keys, (-1, 0), strict=True))


def test_a_table_learns_blackjack():
    env = jv.make_env("Blackjack-v1")
    policy = jv.train(jv.make_agent("q_learning", env, total_steps=40_000, gamma=1.0), env)[0].policy
    assert policy([(20, 10, 0), (21, 3, 1), (11, 10, 0)]).tolist() == [0, 0, 1]
    assert policy.q_values((20, 10, 0))[1] < -0.6  # only an ace saves a hit: 12 in 13 lose
    assert policy([20, 10, False]) == 0 and policy(np.array([[20, 10, 0]] * 3)).tolist() == [0] * 3


def untrained(env, name="dqn", **fields):
    agent = jv.make_agent(name, env, total_steps=1000, **fields)
    return agent.policy(agent.init(KEY, env.spec))


def echo(obs, **options):
    return jv.make_env((lambda key: (obs, 0), lambda key, state, a: (obs, 0, 0.0, True)), num_actions=2, **options)


@pytest.mark.parametrize("shape", [(), (2,), (2, 2)])
def test_a_tuple_means_the_same_as_lists_and_as_an_array(shape):
    batch = np.random.default_rng(0).random((2, 2, *shape), np.float32)
    policy = untrained(echo(tuple(batch[0])))
    wanted = policy.q_values([tuple(one) for one in batch])
    for same in batch, batch.tolist(), (batch[:, 0], batch[:, 1]):
        np.testing.assert_allclose(policy.q_values(same), wanted, atol=1e-6)
    for same in batch[1], batch[1].tolist(), list(batch[1]):
        np.testing.assert_allclose(policy.q_values(same), wanted[1], atol=1e-6)
    with pytest.raises(jv.InputError, match="may be the parts of a batch"):
        policy(list(batch))


def test_the_parts_of_an_observation_go_by_their_names():
    Pair = collections.namedtuple("Pair", "z a")
    policy = untrained(echo(Pair(jnp.zeros(1), jnp.zeros(1))), normalize_observations=False)
    wanted = policy.q_values(Pair(np.array([1.0]), np.array([5.0])))
    assert_array_equal(policy.q_values({"a": [5], "z": [1]}), wanted)
    assert (policy.q_values({"a": [1], "z": [5]}) != wanted).all()
    with pytest.raises(jv.InputError, match=r"observation\['z'\]"):
        policy({"a": [5], "y": [1]})


@pytest.mark.parametrize("name", ["q_learning", "dqn"])
def test_a_state_that_does_not_exist_gets_no_action(name):
    policy = untrained(loop_world(), name)
    for state, message in (3, "is 3, but must be from 0 to 2"), ([0, -1], "is -1"), (0.5, "0.5"), ("a", "number"):
        with pytest.raises(jv.InputError, match=message):
            policy(state)
    assert (jax.jit(policy)(jnp.array([-1, 2, 3])) == -1).tolist() == [True, False, True]
    assert np.isnan(jax.jit(policy.q_values)(3)).all()


def test_pixels_in_other_units_are_refused():
    with pytest.raises(jv.InputError, match=r"uint8 values, and 0\.5"):
        untrained(echo(jnp.zeros((6, 6), jnp.uint8)))(np.full((6, 6), 0.5))


@pytest.mark.parametrize("name", ["expected_sarsa", "pqn"])
def test_a_models_policy_keeps_to_the_legal_actions(name, tmp_path):
    legal = np.eye(3, dtype=bool)[[2, 0, 1]]
    env = jv.make_env(jv.MDP.from_arrays(np.full((3, 3, 3), 1 / 3), -np.ones((3, 3)), legal=legal))
    jv.train(small(name, env, total_steps=2000), env, out=tmp_path)
    policy = jv.load(tmp_path)[0].policy
    assert policy([0, 1, 2]).tolist() == jax.jit(policy)(jnp.arange(3)).tolist() == [2, 0, 1]
    assert policy(0, [0, 1, 0]) == 1


def test_a_mask_that_the_observation_does_not_hold_is_asked_for():
    policy = untrained(echo(jnp.zeros(2), mask=lambda obs, state: jnp.array([False, True])))
    with pytest.raises(jv.InputError, match=r"policy\(obs, mask\)"):
        policy([0, 0])
    assert (policy([0, 0], [1, 0]), policy([0, 0], [0, 1])) == (0, 1)
    assert policy([0, 0], True) == policy.q_values([0, 0]).argmax()


def test_a_mask_in_the_observation_is_used():
    class Masked(gymnasium.Env):
        observation_space, action_space = spaces.Dict(action_mask=spaces.MultiBinary(3)), spaces.Discrete(3, start=1)

        def reset(self, *, seed=None, options=None):
            return {"action_mask": [1, 1, 1]}, {}

        def step(self, action):
            return self.reset()[0], 0.0, True, False, {}

    assert untrained(jv.make_env(Masked))({"action_mask": np.eye(3)}).tolist() == [1, 2, 3]


def test_jumanji_with_several_choices_to_an_action():
    env = jv.make_env(jumanji.make("Minesweeper-v0"))
    steps = transitions(env, 5, num_envs=8)
    assert env.num_actions == 100 and np.take_along_axis(steps.mask, steps.action[..., None], -1).all()
    obs = jax.tree.map(lambda x: x[-1], steps.obs)
    row, column = untrained(env)(obs).T
    assert (obs.board[np.arange(8), row, column] == -1).all() and (obs.board != -1).any()


def test_functions_with_several_choices_to_an_action():
    pair = lambda key: (0, 0), lambda key, state, action: (0, 0, action[0] - action[1], True)
    masks = jnp.array([True, True, False]), jnp.array([False, True, True, True])
    env = jv.make_env(pair, num_actions=(3, 4), num_states=1, mask=lambda obs, state: masks)
    assert jv.train(jv.QLearning(total_steps=500, epsilon=1.0), env)[0].policy(0, masks).tolist() == [1, 1]


@pytest.mark.parametrize(
    "actions, message", [(spaces.MultiDiscrete([50] * 3), "more than 65,536"), (spaces.Text(3), "kind Text")]
)
def test_actions_that_cannot_be_listed(actions, message):
    with pytest.raises(jv.InputError, match=message):
        jv.make_env(quiz(SHIFTED, actions))


def test_a_table_over_bins_takes_raw_observations(tmp_path):
    env = jv.make_env("MountainCar-v0", bins=(6, 4))
    jv.train(jv.QLearning(total_steps=3000), env)[0].save(tmp_path / "policy.npz")
    policy, raw = jv.load_policy(tmp_path / "policy.npz"), [[-0.5, 0.001], [-0.65, -0.02], [9, 9]]
    assert env.index(np.array(raw)).tolist() == [10, 5, 23]
    assert_array_equal(policy.q_values(raw), policy.table[np.array([10, 5, 23])])
    assert_array_equal(policy(raw), policy(env.index(np.array(raw))))
    assert_array_equal(policy.q_values([-1, 0]), policy.q_values([-1.0, 0.0]))
    assert_array_equal(policy.q_values([5, 23]), policy.table[np.array([5, 23])])
    for call in policy, jax.jit(policy):
        with pytest.raises(jv.InputError, match="one observation, or a batch"):
            call(np.array([0, 0]))
    with pytest.raises(jv.InputError, match="The policy's bins are"):
        jv.evaluate(policy, jv.make_env("MountainCar-v0", bins=(4, 6)), KEY)


@pytest.mark.parametrize(
    "shape, options, sides",
    [
        ((6, 12, 12), {}, (12, 12)),
        ((20, 9, 9), {}, (9, 9)),
        ((9, 9, 20), {}, (9, 9)),
        ((5, 20, 30), {}, (20, 30)),
        ((20, 30, 7), {}, (20, 30)),
        ((3, 10, 40), {}, (10, 40)),
        ((16, 50, 50), {}, (50, 50)),
        ((7, 6), {"frame_stack": 9}, (7, 6)),
        ((6, 6, 6), {"frame_stack": 5}, (6, 6)),
        ((2, 40, 50), {"frame_stack": 6}, (40, 50)),
        ((9, 11, 30), {"channel_axis": -1}, (9, 11)),
        ((9, 11, 30), {"channel_axis": 0}, (11, 30)),
        ((9, 11, 30), {}, None),
        ((50,), {"frame_stack": 40}, None),
    ],
)
def test_the_default_network_convolves_over_height_and_width(shape, options, sides):
    class Screen(gymnasium.Env):
        observation_space, action_space = spaces.Box(0, 1, shape), spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return np.zeros(shape, np.float32), {}

        def step(self, action):
            return self.reset()[0], 0.0, True, False, {}

    env = jv.make_env(Screen, **options)
    assert isinstance(jv.make_agent("pqn", env).network, jv.ConvNet) == (sides is not None)
    if sides:
        network = jv.ConvNet((), convolutions=[(1, 2, 1)])
        params = jax.eval_shape(lambda: untrained(env, network=network)).params["params"]
        assert len(params["actions_0"]["kernel"]) == (sides[0] - 1) * (sides[1] - 1)


@pytest.mark.parametrize("dtype, first, shape", [(jnp.int16, -9000, ()), (jnp.uint8, 200, ()), (int, 700, (5, 5, 1))])
def test_integers_are_learned_like_floats(dtype, first, shape):
    def reset(key):
        cue = jax.random.randint(key, (), 0, 4)
        return {"count": jnp.full(shape, first + cue, dtype)}, cue

    env = jv.make_env((reset, lambda key, cue, action: (*reset(key), action == cue % 2, True)), num_actions=2)
    policy = jv.train(small("pqn", env), env)[0].policy
    assert policy([{"count": np.full(shape, first + cue)} for cue in range(4)]).tolist() == [0, 1, 0, 1]


def test_a_users_own_network_gets_integers_as_they_are():
    class Words(nn.Module):
        @nn.compact
        def __call__(self, obs):
            return nn.Embed(9, 4)(obs)

    assert untrained(echo(jnp.array([3, 8])), network=Words()).q_values([3, 8]).shape == (2,)


@pytest.mark.parametrize("obs", [0.0, 0.3])
def test_a_bandit_is_learned_from_an_observation_that_never_changes(obs):
    pair = lambda key: (jnp.full(2, obs), 0), lambda key, state, action: (jnp.full(2, obs), 0, 7.0 * action - 2, True)
    env = jv.make_env(pair, num_actions=2)
    runs = jv.train(jv.make_agent("dqn", env, total_steps=3000, num_envs=6), env)
    assert_allclose(runs.q_values([[obs, obs]]).ravel(), [-2, 5], atol=0.2)
