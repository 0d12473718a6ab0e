"""The manual's recipes, each run as it stands there with a time limit of three steps."""

import re

import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_array_equal

import jaxrl_value as jv
from tests.support import KEY, ROOT, transitions

PAGE = (ROOT / "docs" / "third_party.md").read_text("utf-8")
RECIPES = dict(re.findall(r"^## (\w+)\n.*?^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))


def recipe(library, max_steps):
    pytest.importorskip(library.lower())
    names = {}
    exec(re.sub(r"max_steps=[\d_]+", f"max_steps={max_steps}", RECIPES[library]), names)
    return names


@pytest.mark.parametrize("library", ["pgx", "navix", "xminigrid", "Craftax"])
def test_the_limit_truncates_at_the_true_successor(library):
    env = recipe(library, 3)["env"]
    steps = transitions(env, 7, num_envs=4)
    assert not steps.terminated.any()
    assert_array_equal(steps.truncated.T, [[0, 0, 1, 0, 0, 1, 0]] * 4)
    assert_array_equal(steps.next_obs[:2], steps.obs[1:3])
    assert (steps.next_obs[2] != steps.obs[3]).any() and steps.obs.any()
    agent = jv.make_agent("pqn", env)
    jax.eval_shape(lambda: jv.train_step(agent, env, jv.init(agent, env, KEY)))


@pytest.mark.parametrize("library", ["pgx", "navix", "xminigrid"])
def test_the_end_of_the_task_terminates(library):
    steps = transitions(recipe(library, 500)["env"], 499, num_envs=32)
    assert steps.terminated.any() and not (steps.truncated & ~steps.terminated).any()
    if library == "pgx":
        assert jnp.take_along_axis(steps.mask, steps.action[..., None], -1).all() and not steps.mask.all()
    else:
        assert_array_equal(steps.reward > 0, steps.terminated)
        codes = steps.obs.reshape(*steps.action.shape, -1, 11 if library == "navix" else 13)
        assert (codes.sum(-1) == 1).all()
