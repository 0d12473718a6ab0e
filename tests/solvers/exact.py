"""An oracle in rational arithmetic, which has no rounding at all."""

import itertools
from fractions import Fraction

import numpy as np


def policy_values(mdp, gamma, policy):
    """Gauss-Jordan elimination on the equations of a deterministic policy."""
    size = mdp.num_states
    rows = np.full((size, size + 1), Fraction(0))
    for state, action in enumerate(policy):
        rows[state, state] += 1
        chances = [Fraction(p) for p in mdp.probability[state, action]]
        for k, chance in enumerate(chances):
            rows[state, size] += chance / sum(chances) * Fraction(mdp.reward[state, action, k])
            if not mdp.terminal[state, action, k]:
                rows[state, mdp.next_state[state, action, k]] -= Fraction(gamma) * chance / sum(chances)
    for pivot in range(size):
        rows[pivot] /= rows[pivot, pivot]
        for other in set(range(size)) - {pivot}:
            rows[other] -= rows[pivot] * rows[other, pivot]
    return rows[:, size]


def optimal_values(mdp, gamma):
    """The best that any deterministic policy does in each state."""
    policies = itertools.product(*(np.flatnonzero(row) for row in mdp.legal))
    return np.max([policy_values(mdp, gamma, policy) for policy in policies], axis=0)


def error(values, truth):
    return max(abs(Fraction(float(value)) - exact) for value, exact in zip(values, truth, strict=True))
