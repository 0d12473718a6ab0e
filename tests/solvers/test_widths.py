"""Short axes are reduced slice by slice and long ones at once. No answer may depend on which."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrl_value.mdp.model import MDP
from jaxrl_value.mdp.outcomes import UNROLL
from jaxrl_value.solvers.solution import evaluate_policy, solve


@pytest.mark.parametrize(("wide_actions", "wide_outcomes"), [(False, True), (True, False), (True, True)])
def test_any_number_of_actions_and_outcomes(wide_actions, wide_outcomes):
    rng = np.random.default_rng([wide_actions, wide_outcomes])
    actions, width = (rng.integers(1, 4) + (UNROLL if wide else 1) for wide in (wide_actions, wide_outcomes))
    for size in actions, actions + 3:  # where S = A, a wrong broadcast raises nothing
        here = np.arange(size)
        target, onward = rng.integers(here[:, None] + 1, size=(size, actions)), rng.integers(actions, size=size)
        target[here, onward] = here + 1  # the other actions stay or fall back
        next_state, ends = (np.repeat(table[..., None], width, 2) for table in (target % size, target == size))
        mdp = MDP.from_outcomes(next_state, rng.dirichlet(np.ones(width), target.shape), 1.0 * ends, ends)
        answers = [(gamma, solve(mdp, gamma)) for gamma in (1e-200, 0.5, 1)] + [(1, solve(mdp, 1, horizon=50))]
        if size == actions:
            traced = jax.jit(solve)
            answers += [(gamma, traced(mdp, gamma)) for gamma in (1e-30, 0.5, 1.0)]
        for gamma, answer in answers:
            assert answer.policy.tolist() == onward.tolist()
            assert_allclose(answer.v, float(gamma) ** here[::-1], atol=2e-6)
        assert_allclose(evaluate_policy(mdp, np.eye(actions)[onward], 1).v, 1)
