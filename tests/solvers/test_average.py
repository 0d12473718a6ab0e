"""The average reward, against hand-worked values and the linear program over occupancies."""

import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from typer.testing import CliRunner

import jaxrl_value as jv
from jaxrl_value.cli.main import app
from jaxrl_value.mdp.catalog import make_model

AVERAGE = {"criterion": "average"}
METHODS = ("auto", "value_iteration", "policy_iteration", "modified_policy_iteration")


@pytest.mark.parametrize("method", METHODS)
def test_a_cycle_of_period_two_and_the_forest(method):
    best = jv.solve(make_model("TwoCell"), **AVERAGE, method=method)
    assert abs(best.gain - 0.5) <= best.error_bound <= 1e-6 and best.policy.tolist() == [1, 0]
    assert abs(best.v - [0.25, -0.25]).max() <= best.bias_bound <= 1e-6
    assert_allclose(best.q, [[-1.25, 0.25], [-0.25, -1.75]])
    assert jv.solve(make_model("Forest"), **AVERAGE, method=method).gain == pytest.approx(3.24)


def test_a_policy_and_the_command():
    assert jv.evaluate_policy(make_model("TwoCell"), "uniform", **AVERAGE).gain == pytest.approx(-0.25)
    command = ["solve", "Forest", "--criterion", "average"]
    assert "Gain per step: 3.240000" in CliRunner().invoke(app, command).output
    assert json.loads(CliRunner().invoke(app, [*command, "--json"]).output)["gain"] == pytest.approx(3.24)


def limit_of(P):
    limit = (P + np.eye(len(P))) / 2
    for _ in range(40):
        limit = limit @ limit
        limit /= limit.sum(1, keepdims=True)
    return limit


def best_gains(P, R):
    """The multichain program: the least g and any h with g ≥ Pg and g + h ≥ r + Ph."""
    size, actions = R.shape
    own, P = np.repeat(np.eye(size), actions, 0), P.reshape(-1, size)
    bounds = np.block([[P - own, 0 * own], [-own, P - own]]), np.append(np.zeros(R.size), -R.ravel())
    return linprog(np.append(np.ones(size), np.zeros(size)), *bounds, bounds=(None, None)).x[:size]


@pytest.mark.parametrize("seed", range(60))
def test_random_models_of_any_structure(seed):
    rng = np.random.default_rng(seed)
    size, actions, width = rng.integers(2, 9), rng.integers(1, 4), 1 + seed % 2
    next_state, chances = rng.integers(size, size=(size, actions, width)), rng.dirichlet([1] * width, (size, actions))
    R, P = rng.integers(3, size=(size, actions)), (np.eye(size)[next_state] * chances[..., None]).sum(2)
    mdp, gains = jv.MDP.from_outcomes(next_state, chances, R), best_gains(P, R)
    if np.ptp(gains) > 1e-7:
        with pytest.raises(jv.InputError, match="depends on the start"):
            jv.solve(mdp, **AVERAGE, method=METHODS[seed % 4])
        return
    best = jv.solve(mdp, **AVERAGE, method=METHODS[seed % 4])
    assert best.converged and best.gain == pytest.approx(gains[0], abs=1e-7)
    chain, paid = P[np.arange(size), best.policy], R[np.arange(size), best.policy]
    limit = limit_of(chain)
    assert_allclose(best.v, np.linalg.solve(np.eye(size) - chain + limit, paid - limit @ paid), atol=1e-7)
    assert best.bias_bound < 1e-8
    early = jv.solve(mdp, **AVERAGE, max_iterations=1)
    assert abs(early.gain - gains[0]) <= early.error_bound + 1e-9


def test_two_closed_classes_are_named():
    mdp = jv.MDP.from_outcomes([[[0]], [[1]]], 1, [1, 2], state_names=["poor", "rich"])
    with pytest.raises(jv.InputError, match=r"'poor' gains 1 a step, and State 'rich' gains 2"):
        jv.solve(mdp, **AVERAGE)


@pytest.mark.parametrize("up", [0.3, 0.7])
def test_a_long_queue_whose_far_end_is_never_seen(up):
    here = np.arange(3000)
    mdp = jv.MDP.from_outcomes(np.clip(here[:, None, None] + [1, -1], 0, 2999), [[[up, 1 - up]]], -here)
    found = jv.solve(mdp, **AVERAGE)
    assert abs(found.gain + (0.75 if up < 0.5 else 2998.25)) <= found.error_bound <= 1e-6
    assert found.bias_bound < 1e-3


def test_under_vmap():
    mdp = make_model("Forest")
    found = jax.vmap(lambda scale: jv.solve(mdp.replace(reward=scale * mdp.reward), **AVERAGE))(np.float32([1, 2]))
    assert (abs(found.gain - np.array([3.24, 6.48])) <= found.error_bound).all() and found.converged.all()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("FrozenLake-v1", {}, "State 1: an episode can end"),
        ("TwoCell", {"gamma": 0.9}, "no discount"),
        ("TwoCell", {"horizon": 3}, "no horizon"),
        ("TwoCell", {"criterion": "averge"}, "Did you mean 'average'"),
    ],
)
def test_questions_without_an_average(name, options, message):
    with pytest.raises(jv.InputError, match=message):
        jv.solve(make_model(name), **AVERAGE | options)


@pytest.mark.parametrize("seed", range(4))
def test_the_numbering_of_states_changes_no_gain(seed):
    """Most policies of this queue have wells that they leave only once in an astronomical time."""
    rng, here = np.random.default_rng(seed), np.arange(700)
    targets, reward = np.clip(here[:, None, None] + np.array([[1, -1, 0]] * 2), 0, 699), rng.random((700, 2))
    chances, order = [[[0.3, 0.22, 0.48], [0.3, 0.38, 0.32]]], rng.permutation(700)
    plain = jv.solve(jv.MDP.from_outcomes(targets, chances, reward), **AVERAGE)
    mixed = jv.solve(jv.MDP.from_outcomes(order.argsort()[targets[order]], chances, reward[order]), **AVERAGE)
    assert plain.converged and mixed.converged and abs(plain.gain - mixed.gain) < 2e-6


def test_wells_too_deep_for_float64_give_a_wide_bound_and_no_absurd_gain():
    here = np.arange(800)
    up = np.where(here < 300, 0.3, 0.7)[:, None, None]
    mdp = jv.MDP.from_outcomes(np.clip(here[:, None, None] + [1, -1], 0, 799), [0, 1] + up * [1, -1], here >= 300)
    found = jv.solve(mdp, **AVERAGE)
    assert 0 <= found.gain <= 1 and 1 - found.gain <= found.error_bound + 1e-30 and found.bias_bound == np.inf
