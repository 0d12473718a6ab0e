"""Values known from books and from Gymnasium's environments."""

import gymnasium
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrl_value.mdp.catalog import MODELS, make_model
from jaxrl_value.reports.solution_text import equations
from jaxrl_value.solvers.solution import evaluate_policy, solve


@pytest.mark.parametrize("method", ["linear", "iterative"])
def test_two_cells_under_the_uniform_policy(method):
    result = evaluate_policy(make_model("TwoCell"), np.full((2, 2), 0.5), gamma=0.9, method=method)
    assert_allclose(result.v, [-2.25, -2.75], atol=1e-6)
    assert_allclose(result.q, [[-3.025, -1.475], [-2.025, -3.475]], atol=1e-6)


def test_two_cell_equations():
    mdp = make_model("TwoCell")
    uniform = ["-0.55·v(L1) + 0.45·v(L2) = 0", "0.45·v(L1) - 0.55·v(L2) = 0.5"]
    assert equations(mdp, 0.9, np.full((2, 2), 0.5)) == uniform
    assert equations(mdp, 0.9)[0] == "v(L1) = max{ left: -1 + 0.9·v(L1),  right: 1 + 0.9·v(L2) }"


@pytest.mark.parametrize("method", ["value_iteration", "policy_iteration", "modified_policy_iteration"])
def test_two_cells_at_their_best(method):
    result = solve(make_model("TwoCell"), gamma=0.9, method=method)
    assert_allclose(result.v, [5.263158, 4.736842], atol=2e-6)
    assert result.policy.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("name", "options", "gamma", "horizon", "expected"),
    [
        ("FrozenLake-v1", {"is_slippery": False}, 0.99, None, 0.99**5),
        ("FrozenLake-v1", {}, 0.99, None, 0.542026),
        ("FrozenLake-v1", {}, 1, 100, 0.744190),
        ("FrozenLake-v1", {}, 1, None, 14 / 17),
        ("FrozenLake8x8-v1", {}, 0.99, None, 0.414640),
        ("FrozenLake8x8-v1", {}, 1, 200, 0.913220),
        ("Taxi-v4", {}, 0.99, None, 6.327464),
        ("Taxi-v4", {}, 1, None, 7.93),
        ("CliffWalking-v1", {}, 1, None, -13),
        ("Forest", {}, 0.9, None, 26.244),
    ],
)
def test_best_value_at_the_start(name, options, gamma, horizon, expected):
    mdp = make_model(name, **options)
    result = solve(mdp, gamma=gamma, horizon=horizon)
    assert result.converged
    assert mdp.start @ result.v == pytest.approx(expected, abs=6e-7)


@pytest.mark.parametrize(("name", "expected"), [("FrozenLake-v1", 0.740165), ("FrozenLake8x8-v1", 0.862955)])
def test_success_of_the_discounted_policy_within_the_time_limit(name, expected):
    mdp = make_model(name)
    result = evaluate_policy(mdp, solve(mdp, gamma=0.99).policy, gamma=1, horizon=mdp.max_steps)
    assert result.v[0] == pytest.approx(expected, abs=6e-7)


def test_sutton_and_barto():
    jumps, corners = make_model("Gridworld-3.5"), make_model("Gridworld-4.1")
    assert_allclose(evaluate_policy(jumps, "uniform", 0.9).v[:5], [3.3090, 8.7893, 4.4276, 5.3224, 1.4922], atol=6e-5)
    assert_allclose(solve(jumps, 0.9).v[:5], [21.9775, 24.4194, 21.9775, 19.4194, 17.4775], atol=6e-5)
    for method in ("linear", "iterative"):
        assert_allclose(evaluate_policy(corners, "uniform", 1, method=method).v[:4], [0, -14, -20, -22], atol=1e-9)


def merged(outcomes):
    totals = {}
    for probability, *what in outcomes:
        if probability:
            totals[tuple(what)] = totals.get(tuple(what), 0) + probability
    return totals


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("FrozenLake-v1", {}),
        ("FrozenLake-v1", {"is_slippery": False, "map_name": "8x8"}),
        ("FrozenLake-v1", {"desc": ["SFH", "GFS"], "success_rate": 0.8, "reward_schedule": (5, -2, -0.5)}),
        ("FrozenLake8x8-v1", {}),
        ("CliffWalking-v1", {}),
        ("CliffWalking-v1", {"is_slippery": True}),
        ("CliffWalkingSlippery-v1", {}),
        ("Taxi-v4", {}),
        ("Taxi-v4", {"is_rainy": True, "rainy_probability": 0.7}),
    ],
)
def test_equal_to_gymnasium_cell_for_cell(name, options):
    mdp, env = make_model(name, **options), gymnasium.make(name, **options)
    table = env.unwrapped.P
    assert (mdp.num_states, mdp.num_actions) == (env.observation_space.n, env.action_space.n)
    assert mdp.max_steps == env.spec.max_episode_steps
    assert_allclose(mdp.start, env.unwrapped.initial_state_distrib)
    for pair in np.ndindex(mdp.legal.shape):
        ours = zip(mdp.probability[pair], mdp.next_state[pair], mdp.reward[pair], mdp.terminal[pair], strict=True)
        assert merged(ours) == pytest.approx(merged(table[pair[0]][pair[1]]))


def test_taxi_names_and_fences_match_its_moves():
    mdp = make_model("Taxi-v4")
    assert mdp.state_name(gymnasium.make("Taxi-v4").unwrapped.encode(3, 1, 2, 0)) == "(3, 1) Y to R"
    east = mdp.next_state[::20, 2, 0].reshape(5, 5) // 20
    blocked = np.argwhere((east == np.arange(25).reshape(5, 5))[:, :4])
    assert tuple(map(tuple, blocked)) == mdp.grid.fences


@pytest.mark.parametrize("name", MODELS)
def test_every_built_in_model_is_solved_close_to_gamma_one(name):
    mdp = make_model(name)
    assert mdp.name == name
    assert solve(mdp, gamma=0.9999).converged
    assert evaluate_policy(mdp, "uniform", gamma=0.9999).converged
