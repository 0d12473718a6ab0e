"""QuantEcon on a sparse copy of our model. Its virtualenv needs `quantecon`."""

import sys
from functools import partial

import numpy as np
from quantecon.markov import DiscreteDP
from scipy import sparse

from benchmarks.families import build
from benchmarks.sides.exchange import load_model, report_values
from benchmarks.worker import Settings, Trial, serve


def solve(s: Settings) -> Trial:
    next_state, probability, reward, terminal = load_model(s)
    states, actions, outcomes = next_state.shape
    pairs = states * actions
    probability = probability / probability.sum(-1, keepdims=True, dtype=np.float64)
    rewards = (probability * reward).sum(-1).ravel()
    transitions = sparse.csr_matrix(
        (probability.ravel(), np.where(terminal, states, next_state).ravel(), np.arange(pairs + 1) * outcomes),
        shape=(pairs, states + 1),
    )
    if terminal.any():  # endings lead to one more state, which loops and pays nothing
        transitions = sparse.vstack([transitions, sparse.eye(1, states + 1, states)], format="csr")
        rewards = np.append(rewards, 0.0)
    else:
        transitions = transitions[:, :states]
    transitions.sum_duplicates()
    transitions.eliminate_zeros()
    problem = DiscreteDP(rewards, transitions, s.gamma, *np.divmod(np.arange(len(rewards)), actions))
    run = partial(problem.solve, "modified_policy_iteration", epsilon=2 * s.tol)  # its values are within epsilon / 2
    return Trial(
        states,
        partial(run, max_iter=100_000),
        lambda result: report_values(s, result.v[:states]),
        partial(run, max_iter=1),
    )


def family(s: Settings) -> Trial:
    """The command's argument names the method."""
    pairs = build(s.family, s.states, s.seed)
    problem = DiscreteDP(pairs.R, pairs.P, s.gamma, pairs.states, pairs.actions)
    run = partial(problem.solve, sys.argv[1], epsilon=2 * s.tol, max_iter=100_000)
    return Trial(problem.num_states, run, lambda result: report_values(s, result.v))


if __name__ == "__main__":
    serve(["quantecon", "numba", "scipy"], solve=solve, family=family)
