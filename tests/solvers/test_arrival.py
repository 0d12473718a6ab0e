"""The policy is as good as the values, where they are far below the tolerance and at any scale of reward."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxrl_value.mdp.catalog import make_model
from jaxrl_value.mdp.model import MDP
from jaxrl_value.solvers import ties
from jaxrl_value.solvers.solution import solve
from tests.solvers import exact

METHODS = ("auto", "value_iteration", "policy_iteration", "modified_policy_iteration")
SPARSE = {"step_reward": 0, "goal_reward": 1}
each_payment = pytest.mark.parametrize("rewards", [SPARSE, {"step_reward": -3}], ids=["goal pays", "steps cost"])


def field(height, width, **options):
    """Open floor with its goal at the bottom left, where the first actions, up and right, never lead."""
    return make_model("Gridworld", desc=["." * width] * (height - 1) + ["G".ljust(width, ".")], **options)


def assert_takes_shortest_paths(mdp, policy):
    height, width = mdp.grid.shape
    row, column = np.divmod(np.arange(mdp.num_states), width)
    distance = height - 1 - row + column
    aimed_at = mdp.next_state[np.arange(mdp.num_states), np.asarray(policy), mdp.next_state.shape[2] // 2]
    assert_array_equal(distance[aimed_at], np.maximum(distance - 1, 0))


@each_payment
@pytest.mark.parametrize("method", METHODS)
def test_every_method_arrives(rewards, method):
    mdp = field(25, 100, **rewards)
    assert_takes_shortest_paths(mdp, solve(mdp, 0.6, method=method).policy)


@each_payment
@pytest.mark.parametrize("options", [{}, {"horizon": 700}])
def test_a_slippery_corridor_whose_values_underflow(rewards, options):
    mdp = field(1, 600, slip=0.3, **rewards)
    assert_takes_shortest_paths(mdp, solve(mdp, 0.125, **options).policy)


def test_under_jit_with_underflow_and_without_discount():
    mdp, policy = field(2, 400, **SPARSE), jax.jit(lambda mdp, gamma: solve(mdp, gamma).policy)
    assert_takes_shortest_paths(mdp, policy(mdp, 0.1))
    assert_takes_shortest_paths(mdp, policy(mdp, 1.0))
    assert_takes_shortest_paths(mdp, policy(field(2, 400), 0.5))


def assert_arrives(mdp, policy):
    """From every state, some run of the policy ends."""
    next_state, ends = (table[np.arange(mdp.num_states), policy] for table in (mdp.next_state, mdp.terminal))
    arrives = ends.any(1)
    while (more := arrives[next_state].any(1) & ~arrives).any():
        arrives |= more
    assert arrives.all()


@each_payment
@pytest.mark.parametrize(("side", "slip"), [(50, 0), (130, 0.1)], ids=["small", "large"])
def test_it_arrives_at_any_tolerance(rewards, side, slip):
    mdp = field(side, side, slip=slip, **rewards)
    assert (mdp.next_state.size > ties.LARGE) == (side == 130)
    for gamma, tol in (0.4, 0.02), (0.6, 0.1), (0.999, 0.05), (0.99, 1e4):
        assert_arrives(mdp, solve(mdp, gamma, tol=tol).policy)


def test_a_large_model_without_endings_arrives():
    here = np.arange(ties.LARGE // 2)
    next_state = np.where(here[:, None] == here[-1], here[-1], np.maximum(here[:, None] + [-1, 0, 1], 0))
    mdp = MDP.from_outcomes(next_state[..., None], 1, np.where(here == here[-1], 0, -2))
    for tol in 1e-6, 0.5:
        assert (solve(mdp, 0.8, tol=tol, method="value_iteration").policy[:-1] == 2).all()


def test_a_large_model_whose_ties_are_harmless_is_spared_the_work(monkeypatch):
    monkeypatch.delattr(ties, "break_ties")
    mdp = make_model("RandomMDP", num_states=130**2, num_outcomes=3)  # compiled as the large field is
    answer = solve(mdp, 0.9, tol=0.01)
    assert (np.diff(np.sort(answer.q)[:, -2:]) < answer.error_bound).any()


@pytest.mark.parametrize(("step", "at_goal"), [(0, 1), (-1, 0)])
def test_a_goal_that_absorbs_instead_of_ending(step, at_goal):
    here = np.arange(300)
    next_state = np.where(here[:, None] == 299, 299, np.maximum(here[:, None] + [-1, 0, 1], 0))
    mdp = MDP.from_outcomes(next_state[..., None], 1, np.where(here == 299, at_goal, step))
    assert (solve(mdp, 0.05).policy[:-1] == 2).all()


def test_far_from_the_goal_it_still_weighs_risk_against_distance():
    cells = np.where(np.random.default_rng(3).random((6, 120)) < 0.08, "H", ".")
    cells[0, 0] = "G"
    mdp = make_model("Gridworld", desc=cells, slip=0.3, hole_reward=0, **SPARSE)
    v = np.zeros(mdp.num_states)
    for _ in range(600):  # from zero, sums of positive terms keep their relative precision
        q = (mdp.probability * (mdp.reward + 0.7 * v[mdp.next_state] * ~mdp.terminal)).sum(-1)
        v = q.max(1)
    assert 0 < v[v > 0].min() < 1e-20
    assert_allclose(q[np.arange(len(q)), solve(mdp, 0.7).policy], v, rtol=1e-9)


@each_payment
@pytest.mark.parametrize("options", [{"gamma": 0.8}, {"gamma": 0.8, "horizon": 200}, {"gamma": 1}])
def test_the_unit_of_reward_changes_no_action(rewards, options):
    mdp = field(35, 35, slip=0.1, **rewards)
    expected = solve(mdp, **options)
    for scale in 3e-10, 7e8:
        scaled = solve(mdp.replace(reward=scale * mdp.reward), **options)
        assert_array_equal(scaled.policy, expected.policy)
        assert_allclose(scaled.v / scale, expected.v, atol=2e-6)


@pytest.mark.parametrize("seed", range(12))
def test_the_policy_is_optimal_even_if_the_tolerance_exceeds_every_value(seed):
    rng, shape = np.random.default_rng(seed), (4, 3, 2)
    reward = rng.integers(-2, 3, shape) * 10.0 ** rng.integers(-12, 2)
    legal = (rng.random(shape[:2]) < 0.8) | [False, True, False]
    mdp = MDP.from_outcomes(rng.integers(4, size=shape), 0.5, reward, rng.random(shape) < 0.1, legal=legal)
    policy = solve(mdp, 0.875, tol=1000, method=METHODS[seed % 4]).policy
    assert_allclose(*np.array([exact.policy_values(mdp, 0.875, policy), exact.optimal_values(mdp, 0.875)], float))
