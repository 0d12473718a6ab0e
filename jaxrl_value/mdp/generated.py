"""Models of any size, for tests and benchmarks."""

import numpy as np

from jaxrl_value.errors import check_count, check_number
from jaxrl_value.mdp.checks import check_size
from jaxrl_value.mdp.model import MDP


def forest(num_states: int = 3, r1: float = 4.0, r2: float = 2.0, p: float = 0.1) -> MDP:
    """The MDP Toolbox's forest, whose state is its age. Each year it is cut, burns with probability `p`, or grows.

    At the greatest age, waiting pays `r1` and cutting `r2`. At other ages but 0, cutting pays 1.
    """
    check_count("num_states", num_states, 2)
    check_number("r1", r1)
    check_number("r2", r2)
    check_number("p", p, 0, 1)
    check_size(num_states, 2, 4 * num_states)
    next_state = np.zeros((num_states, 2, 2), np.int32)
    next_state[:, 0, 0] = np.minimum(np.arange(num_states) + 1, num_states - 1)
    reward = np.zeros((num_states, 2))
    reward[1:, 1] = 1
    reward[-1] = r1, r2
    return MDP.from_outcomes(next_state, [[[1 - p, p], [1, 0]]], reward, name="Forest", action_names=("wait", "cut"))


def random_mdp(num_states: int = 100, num_actions: int = 4, num_outcomes: int = 4, seed: int = 0) -> MDP:
    """Uniform successors, flat Dirichlet probabilities, and a reward in [0, 1) for each state and action. No end."""
    check_count("num_states", num_states)
    check_count("num_actions", num_actions)
    check_count("num_outcomes", num_outcomes)
    check_count("seed", seed, 0, 2**63 - 1)
    check_size(num_states, num_actions, num_states * num_actions * num_outcomes)
    rng = np.random.default_rng(seed)
    pairs = (num_states, num_actions)
    next_state = rng.integers(num_states, size=(*pairs, num_outcomes), dtype=np.int32)
    probability = rng.dirichlet(np.ones(num_outcomes), pairs)
    return MDP.from_outcomes(next_state, probability, rng.random(pairs), name="RandomMDP")
