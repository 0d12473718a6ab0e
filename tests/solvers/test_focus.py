"""Large models whose error lies in a few states, which are then solved alone."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrl_value.mdp.catalog import make_model
from jaxrl_value.mdp.model import MDP
from jaxrl_value.solvers import focus
from jaxrl_value.solvers.bellman import backup
from jaxrl_value.solvers.problems import discounted, prepared
from jaxrl_value.solvers.solution import evaluate_policy, solve

SIZE = focus.FEWEST_STATES + 37  # the last block is short
FOREST = make_model("Forest", num_states=SIZE)


def forest_values(gamma):
    """From linear equations for 200 states: all that are far from both ends are worth the same."""
    small = solve(make_model("Forest", num_states=200), gamma, method="policy_iteration").v
    return np.concatenate([small[:100], np.full(SIZE - 200, small[100]), small[100:]])


def test_the_forest_takes_few_sweeps():
    result = solve(FOREST, 0.99)
    assert abs(result.v - forest_values(0.99)).max() <= result.error_bound <= 1e-6
    assert result.iterations <= 8
    assert solve(FOREST, 0.99, method="value_iteration").iterations > 100


@pytest.mark.parametrize("limit", [1, 2, 3, 4])
def test_a_cut_short_solution_keeps_its_limit_and_its_bound(limit):
    result = solve(FOREST, 0.99, max_iterations=limit)
    assert result.iterations <= limit
    assert abs(result.v - forest_values(0.99)).max() <= result.error_bound < np.inf


def test_news_crosses_many_blocks_of_a_corridor():
    here = np.arange(SIZE)
    next_state = np.clip(here[:, None] + [-1, 1], 0, SIZE - 1)[..., None]
    goal = (here[:, None] + [-1, 1] == SIZE)[..., None]
    corridor = MDP.from_outcomes(next_state.repeat(2, 2), 0.5, 1.0 * goal, goal)
    for result in solve(corridor, 0.995), evaluate_policy(corridor, np.ones(SIZE, int), 0.995):
        assert abs(result.v - 0.995 ** here[::-1]).max() <= result.error_bound <= 1e-6
        assert result.iterations < 40  # value iteration takes thousands


def test_a_spike_in_a_well_mixed_model_costs_few_more_sweeps():
    model = make_model("RandomMDP", num_states=SIZE, num_actions=2, num_outcomes=2)
    model = model.replace(reward=np.where(np.arange(SIZE) == 5, 50.0, 1.0))
    ours, plain = solve(model, 0.999), solve(model, 0.999, method="value_iteration")
    assert ours.converged and ours.iterations <= plain.iterations
    assert abs(ours.v - plain.v).max() <= ours.error_bound + plain.error_bound


@pytest.mark.parametrize("seed", range(3))
def test_a_backup_of_isolated_blocks_is_that_of_the_whole(seed):
    rng, size = np.random.default_rng(seed), 30 * focus.BLOCK + 5
    shape = size, 3, 2
    chances = rng.dirichlet([1, 1], shape[:2])
    legal = (rng.random(shape[:2]) < (0.05, 0.7, 1)[seed]) | [True, False, False]
    nearby = (np.arange(size)[:, None, None] + rng.integers(-60, 60, shape)) % size
    mdp = MDP.from_outcomes(nearby, chances, rng.normal(size=shape), rng.random(shape) < 0.1, legal=legal)
    problem, v = discounted(prepared(mdp).problem, 0.9), rng.normal(size=size)
    states = np.flatnonzero(np.arange(size) // focus.BLOCK % 5 < 3)
    assert_allclose(backup(focus.isolate(problem, v, states), v[states]), backup(problem, v)[states])


def test_a_front_crosses_a_maze_in_few_full_sweeps():
    walls = np.where(np.random.default_rng(0).random((60, 900)) < 0.15, "#", ".")
    walls[30, :2] = "G"
    maze = make_model("Gridworld", desc=walls, slip=0.1, step_reward=0, goal_reward=1)
    ours, plain = solve(maze, 0.97), solve(maze, 0.97, method="value_iteration")
    assert ours.converged and ours.iterations < plain.iterations / 4
    assert abs(ours.v - plain.v).max() <= ours.error_bound + plain.error_bound
