"""What a policy takes from a caller, and which environments it agrees to meet."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

import jaxrl_value as jv
from jaxrl_value.networks.policies import OwnPolicy
from jaxrl_value.reports.movies import write_gif
from tests.support import KEY

TWO, SIX = Discrete(2), Discrete(6)


def world(observations=TWO, actions=TWO, last=lambda obs: obs):
    class World(gymnasium.Env):
        observation_space, action_space = observations, actions

        def reset(self, *, seed=None, options=None):
            observations.seed(0)
            return observations.sample(), {}

        def step(self, action):
            return last(self.reset()[0]), 1.0, True, False, {}

    return jv.make_env(World)


def untrained(agent, env):
    return jax.eval_shape(lambda: agent.policy(agent.init(KEY, env.spec)))


@pytest.mark.parametrize("agent", [jv.QLearning(), jv.DQN(network=jv.MLP(()))], ids=["table", "network"])
@pytest.mark.parametrize(
    "there, here, reason",
    [
        ((Discrete(4, start=-2),), (Discrete(4),), "-2 to 1, but here 0 to 3"),
        ((MultiDiscrete([2, 3]),), (MultiDiscrete([3, 2]),), "values of the observation"),
        ((Dict(a=TWO, b=TWO),), (Dict(a=TWO, c=TWO),), r"observation\['c'\]"),
        ((TWO, Discrete(6, start=5)), (TWO, SIX), "actions are 5 to 10"),
        ((TWO, MultiDiscrete([2, 3])), (TWO, MultiDiscrete([3, 2])), "actions are"),
        ((TWO, Dict(x=TWO, y=TWO)), (TWO, Dict(x=TWO, z=TWO)), "actions are"),
    ],
)
def test_other_spaces_are_refused_wherever_a_policy_meets_them(agent, there, here, reason, tmp_path):
    policy, env = untrained(agent, world(*there)), world(*here)
    stored = OwnPolicy.of(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), policy))
    for meet in (
        lambda: jv.evaluate(policy, env, KEY),
        lambda: write_gif(policy, env, tmp_path / "play.gif", 0, 5),
        lambda: agent.inheritance(policy, env.spec),
        lambda: stored.rebuilt(untrained(agent, env)),
    ):
        with pytest.raises(jv.InputError, match=reason):
            meet()


def test_shapes_count_and_the_type_of_an_action_does_not():
    policy = untrained(jv.PQN(), world(Box(0, 1, (2, 3)), MultiDiscrete([2, 2], np.int8)))
    policy.check_suits(world(Box(-5, 5, (2, 3)), MultiDiscrete([2, 2])).spec)
    with pytest.raises(jv.InputError, match="shape of observations"):
        jv.evaluate(policy, world(Box(0, 1, (3, 2)), MultiDiscrete([2, 2])), KEY)


def test_a_policy_takes_the_names_of_states(tmp_path):
    def model(*names):
        return jv.make_env(jv.MDP.from_arrays(np.full((3, 2, 3), 1 / 3), np.zeros((3, 2)), state_names=names))

    table = np.float32([[0, 1], [3, 2], [4, 5]])
    untrained(jv.QLearning(), model("2", "dry", "0")).replace(table=table).save(tmp_path / "policy.npz")
    policy = jv.load_policy(tmp_path / "policy.npz")
    assert policy("dry") == 0 and policy(np.array(["dry", "2"])).tolist() == [0, 1]
    assert policy.q_values(["2", 2, "0"]).tolist() == table[[0, 2, 2]].tolist()
    with pytest.raises(jv.InputError, match="Did you mean 'dry'"):
        policy("dri")
    with pytest.raises(jv.InputError, match="state 'dry' is at position 1, but here at position 2"):
        jv.evaluate(policy, model("2", "0", "dry"), KEY)


@pytest.mark.parametrize("space", [Discrete(3, start=1), Box(0, 1, ()), Dict(a=TWO), Tuple([TWO, Box(0, 1, (2,))])])
@pytest.mark.parametrize("last", [None, "over"])
def test_a_last_observation_must_hold_numbers(space, last):
    with pytest.raises(jv.InputError, match="also that of a step that terminates"):
        world(space, last=lambda obs: last)


@pytest.mark.parametrize("space, one", [(Tuple([TWO, SIX]), (1, 0)), (Dict(a=TWO), {"a": 1})])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_batch_is_a_list(space, one, count):
    policy = untrained(jv.QLearning(), world(space))
    assert policy.read([one] * count)[1].shape == (count,)
    with pytest.raises(jv.InputError, match="as a list"):
        policy((one,) * count)
