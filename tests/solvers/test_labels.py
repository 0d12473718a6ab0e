"""Policies that name their states and actions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from jaxrl_value.errors import InputError
from jaxrl_value.mdp.model import MDP
from jaxrl_value.solvers.solution import evaluate_policy


def model(states=("low", "high"), actions=("wait", "sell", "buy")):
    reward = [[1, 2, 3], [4, 5, 6]]
    return MDP.from_outcomes([[[0]] * 3, [[1]] * 3], 1, reward, state_names=states, action_names=actions)


NUMBERED = model((1, 2), (1, 2, 3))


@pytest.mark.parametrize(
    ("mdp", "policy"),
    [
        (model(), ["buy", "wait"]),
        (model(), np.array(["buy", "wait"])),
        (model(), {"high": "wait", "low": 2}),
        (model(), {"high": {"wait": 1}, "low": {"buy": 1.0}}),
        (model(), {1: [1, 0, 0], 0: [0, 0, 1]}),
        (model(), pd.Series({"high": "wait", "low": "buy"})),
        (model(), pd.DataFrame({"buy": {"low": 1}, "wait": {"high": 1}}).iloc[::-1]),
        (model(None, None), pd.Series({1: 0.0, 0: 2.0})),
        (NUMBERED, ["3", "1"]),
        (NUMBERED, {2: 1, 1: 3}),
        (NUMBERED, [2, 0]),
        (NUMBERED, pd.DataFrame(np.eye(3)[[2, 0]])),
    ],
)
def test_one_policy_in_every_form(mdp, policy):
    assert_array_equal(evaluate_policy(mdp, policy, 0).v, [3, 4])


def test_an_array_of_numbers_holds_positions():
    assert_array_equal(evaluate_policy(NUMBERED, np.array([2, 1]), 0).v, [3, 5])


@pytest.mark.parametrize(
    ("mdp", "policy", "message"),
    [
        (NUMBERED, [2, 1], "action 2 is ambiguous"),
        (model(actions=(-1, 0, 1)), [0, 1], "action 0 is ambiguous"),
        (model(), ["buy", "sel"], "Did you mean 'sell'"),
        (model(), {"low": "buy"}, "State 'high': the policy gives no action"),
        (model(), {0: 0, 2: 0}, "state 2 is not one from 0 to 1"),
        (model(), pd.Series([0, 1], ["low", "low"]), "state low twice"),
    ],
)
def test_labels_that_do_not_fit(mdp, policy, message):
    with pytest.raises(InputError, match=message):
        evaluate_policy(mdp, policy)
