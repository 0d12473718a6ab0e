"""Every option that is accepted takes effect."""

import inspect

import jax
import numpy as np
import pytest

from jaxrl_value.envs.registry import make_env
from jaxrl_value.errors import InputError
from jaxrl_value.mdp.catalog import MODELS, make_model
from jaxrl_value.solvers.solution import evaluate_policy, solve

NO_HOLE, NO_GOAL, NO_FLOOR = ["SF", "FG"], ["SF", "FH"], ["GHG", "GSG", "GGG"]
BY_NAME = {"desc": [NO_HOLE, NO_GOAL, NO_FLOOR], "reward_schedule": [(2, 0, 0), (1, -1, 0), (1, 0, -1)]}


def other_values(name, default):
    if name == "map_name":
        return [size for size in ("4x4", "8x8") if size != default]
    if name in BY_NAME:
        return BY_NAME[name]
    return [
        not default if isinstance(default, bool) else default + 1 if isinstance(default, int) else default / 2 + 0.125
    ]


def changes(model):
    parameters = inspect.signature(MODELS[model]).parameters.values()
    return [(option.name, value) for option in parameters for value in other_values(option.name, option.default)]


def content(model, options):
    """The model's arrays, or None if it is refused."""
    try:
        return [np.asarray(array).tobytes() for array in jax.tree.leaves(make_model(model, **options))]
    except InputError:
        return None


@pytest.mark.parametrize(("model", "name"), sorted({(model, name) for model in MODELS for name, _ in changes(model)}))
def test_an_option_changes_the_model_or_is_refused_beside_any_other(model, name):
    settings = [{}] + [{other: value} for other, value in changes(model) if other != name]
    accepted = False
    for setting in settings:
        before = content(model, setting)
        for value in (value for option, value in changes(model) if option == name):
            after = content(model, setting | {name: value})
            assert after is None or after != before, f"{name}={value} does nothing beside {setting}"
            accepted |= after is not None
    assert accepted or name == "fickle_passenger"


def test_defaults_may_be_spelled_out():
    plain = {"desc": NO_HOLE, "is_slippery": False}
    spelled = plain | {"map_name": "4x4", "success_rate": 1 / 3, "reward_schedule": [1, 0, 0]}
    assert content("FrozenLake-v1", spelled) == content("FrozenLake8x8-v1", plain | {"map_name": None}) is not None
    assert make_model("Gridworld", desc=NO_HOLE, hole_reward=-100).num_states == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "modified_policy_iteration"}, "Leave method out"),
        ({"max_iterations": 9}, "Leave max_iterations out"),
    ],
)
def test_keywords_that_a_horizon_would_ignore(options, message):
    with pytest.raises(InputError, match=message):
        solve(make_model("TwoCell"), horizon=10, **options)


def test_keywords_that_agree_with_a_horizon():
    result = evaluate_policy(make_model("TwoCell"), [1, 0], 1, horizon=10, method="iterative", max_iterations=10)
    assert result.v.tolist() == [5, 5]


def test_an_environments_model_has_its_limit():
    env = make_env("Taxi-v4", max_steps=9)
    assert (env.mdp.max_steps, env.model.max_steps) == (9, 200)
