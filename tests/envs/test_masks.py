"""A mask is honoured wherever an environment gives it, and folders of format 1 keep their own reading."""

import gymnasium
import jax
import jax.numpy as jnp
import jumanji
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl_value as jv
from jaxrl_value.experiments.format_1 import env_of_format_1
from tests.envs.test_adapters import GymnaxCounter
from tests.envs.test_spaces import echo, untrained
from tests.envs.test_trust import on_host, scripted
from tests.support import KEY, Counter, transitions

LEFT, RIGHT = np.int8([1, 0]), np.int8([0, 1])


def of_format_1(env):
    return env_of_format_1(env.origin.source, env.origin.options)


def masks(env, steps=2):
    """Those of a host environment's first episode."""
    seen = on_host(env, steps)
    return [None if timestep.mask is None else timestep.mask[0].astype(int).tolist() for timestep in seen]


class Alternating(GymnaxCounter):
    def reset_env(self, key, params):
        return {"action_mask": jnp.array([True, False])}, super().reset_env(key, params)[1]

    def step_env(self, key, state, action, params):
        _, state, *rest = super().step_env(key, state, action, params)
        return {"action_mask": jnp.arange(2) == state.time % 2}, state, *rest


def test_a_mask_in_a_gymnax_observation():
    env = jv.make_env(Alternating())
    steps = transitions(env, 4)
    assert steps.action.ravel().tolist() == [0, 1, 0, 0] and steps.next_mask[2].tolist() == [[False, True]]
    old = of_format_1(env)
    assert old.reset(KEY, 1).mask is None and old.spec.spaces.mask_in(None) is None and not old.spec.masked


def test_a_mask_in_the_observation_of_plain_functions():
    obs = {"seen": {"action_mask": np.array([False, True])}}
    env = echo(obs)
    assert env.reset(KEY, 1).mask.tolist() == [[False, True]]
    assert untrained(env)({"seen": {"action_mask": np.eye(2)}}).tolist() == [0, 1]
    own = echo(obs, mask=lambda obs, state: ~obs["seen"]["action_mask"])
    assert own.reset(KEY, 1).mask.tolist() == [[True, False]] and of_format_1(own).spec.masked
    assert not of_format_1(jv.make_env(env, frame_stack=2)).spec.masked
    with pytest.raises(jv.InputError, match="Choose with mask="):
        echo(obs | {"action_mask": LEFT})


class Maskable(Counter):
    def action_masks(self):
        return [self.count[0] % 2 == 0, self.count[0] % 2 == 1]


NESTED = scripted(
    spaces.Dict(seen=spaces.Dict(action_mask=spaces.MultiBinary(2))),
    [{"seen": {"action_mask": mask}} for mask in (LEFT, RIGHT, LEFT)],
)


def in_info(key):
    return scripted(spaces.Discrete(1), [0] * 3, [{key: mask} for mask in (LEFT, RIGHT, LEFT)])


@pytest.mark.parametrize(
    "source, was_read",
    [
        (Maskable, False),
        (lambda: gymnasium.wrappers.TimeLimit(Maskable(), 2), False),
        (NESTED, False),
        (in_info("action_masks"), False),
        (in_info("action_mask"), True),
    ],
)
def test_the_masks_of_a_host_env(source, was_read):
    env, wanted = jv.make_env(source), [[1, 0], [0, 1], [1, 0]]
    assert masks(env) == wanted
    assert masks(of_format_1(env)) == (wanted if was_read else [None] * 3)


def test_format_1_keeps_jumanjis_mask():
    assert of_format_1(jv.make_env(jumanji.make("Knapsack-v1"))).spec.masked


def test_a_policy_reads_the_newest_nested_mask_of_a_host_env():
    spaces = jv.make_env(NESTED, frame_stack=2).spec.spaces
    assert spaces.mask_in({"seen": {"action_mask": np.stack([LEFT, RIGHT])}}).tolist() == [0, 1]


@pytest.mark.parametrize("sizes, mask, wanted", [([2, 2], [0, 1, 1, 0], 2), ([2, 3], [0, 1, 0, 1, 0], 4)])
def test_the_masks_of_several_choices_end_to_end(sizes, mask, wanted):
    class Choices(Counter):
        action_space = spaces.MultiDiscrete(sizes)

        def action_masks(self):
            return mask

    assert np.flatnonzero(masks(jv.make_env(Choices), 0)).tolist() == [wanted]


def test_masks_that_disagree_are_refused():
    class Torn(in_info("action_mask")):
        def action_masks(self):
            return LEFT

    with pytest.raises(jv.InputError, match=r"info\['action_mask'\] and action_masks\(\) differ"):
        jv.make_env(Torn)


@pytest.mark.parametrize("where", ["method", "info", "observation", "jax", "nowhere"])
def test_a_policy_takes_the_end_to_end_mask_that_its_environment_gives(where, tmp_path):
    joined = np.array([1, 0, 1, 0, 0, 1], bool)  # as many entries as there are combinations
    seen = {"action_masks": joined if where == "jax" else joined.astype(np.int8)}

    class Choices(gymnasium.Env):
        observation_space = spaces.Discrete(1)
        action_space = spaces.MultiDiscrete([1, 2, 3])
        if where == "observation":
            observation_space = spaces.Dict(action_masks=spaces.MultiBinary(6))
        if where == "method":
            action_masks = staticmethod(lambda: joined)

        def reset(self, *, seed=None, options=None):
            return seen if where == "observation" else 0, seen if where == "info" else {}

        def step(self, action):
            obs, info = self.reset()
            return obs, 0.0, True, False, info

    functions = lambda key: (seen, 0), lambda key, state, action: (seen, 0, 0.0, True)
    env = jv.make_env(functions, num_actions=(1, 2, 3)) if where == "jax" else jv.make_env(Choices)
    if where == "jax":
        assert (
            jax.jit(lambda: env.reset(KEY, 1).mask)().tolist() == [[False] * 5 + [True]]
            and env.spec.spaces.joined_masks
        )
        return
    agent = jv.QLearning()
    agent.policy(agent.init(KEY, env.spec)).save(tmp_path / "policy.npz")
    policy = jv.load_policy(tmp_path / "policy.npz")
    if where == "nowhere":  # it could as well list the combinations
        with pytest.raises(jv.InputError, match="must have shape"):
            policy(0, joined)
    else:
        assert (policy(seen) if where == "observation" else policy(0, joined)).tolist() == [0, 1, 2]


def test_a_mask_may_be_a_property():
    class Plain(Maskable):
        action_masks = property(Maskable.action_masks)

    assert masks(jv.make_env(Plain)) == masks(jv.make_env(Maskable))
