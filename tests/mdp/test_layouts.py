"""Arrays as other libraries lay them out, and arguments that could be read along the wrong axis."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from jaxrl_value.errors import InputError
from jaxrl_value.mdp.catalog import make_model
from jaxrl_value.mdp.model import MDP
from jaxrl_value.solvers.solution import evaluate_policy, solve

# Puterman's two states, as QuantEcon writes them. At γ = 0.95 they are worth -60/7 and -20.
Q, R = np.array([[[0.5, 0.5], [0, 1]], [[0, 1], [0.5, 0.5]]]), np.array([[5, 10], [-1, -np.inf]])
EMPTY_ROW = Q * np.isfinite(R)[..., None]
PAIRS = {"s_indices": [1, 0, 0], "a_indices": [0, 0, 1]}
ROWS, PAID = np.array([[0, 1], [0.5, 0.5], [0, 1]]), [-1, 5, 10]


@pytest.mark.parametrize(
    "build",
    [
        lambda: MDP.from_arrays(Q, R),
        lambda: MDP.from_arrays(EMPTY_ROW, R),
        lambda: MDP.from_arrays(Q * np.where(np.isfinite(R), 1, np.nan)[..., None], R),
        lambda: MDP.from_sparse(sparse.csr_array(EMPTY_ROW.reshape(4, 2)), R),
        lambda: MDP.from_sparse(sparse.csr_matrix(ROWS), PAID, **PAIRS),
        lambda: MDP.from_sparse(ROWS, PAID, **PAIRS),
        lambda: MDP.from_outcomes(np.broadcast_to([0, 1], Q.shape), Q, np.where(Q > 0, R[..., None], -np.inf)),
        lambda: MDP.from_function(
            lambda s, a: ([0, 1], jax.numpy.asarray(Q)[s, a], jax.numpy.asarray(R)[s, a], False), 2, 2
        ),
        lambda: MDP.from_gymnasium(
            [[[(Q[s, a, to], to, R[s, a], False) for to in (0, 1)] for a in (0, 1)] for s in (0, 1)]
        ),
    ],
)
def test_a_reward_of_minus_infinity_bars_its_action(build):
    mdp = build()
    assert mdp.legal.tolist() == [[True, True], [True, False]]
    assert_allclose(solve(mdp, 0.95).v, [-60 / 7, -20])


def boxed(matrices):
    box = np.empty(len(matrices), object)
    for action, matrix in enumerate(matrices):
        box[action] = matrix
    return box


def as_sparse(matrices):
    return [sparse.csr_matrix(matrix) for matrix in matrices]


@pytest.mark.parametrize("num_actions", [2, 3])
@pytest.mark.parametrize("form", [np.array, list, tuple, boxed, as_sparse, lambda P: boxed(as_sparse(P))])
def test_pymdptoolbox_arrays(form, num_actions):
    rng = np.random.default_rng(num_actions)
    P, paid = rng.dirichlet(np.ones(3), (num_actions, 3)), rng.normal(size=(num_actions, 3, 3))
    mean, v = (P * paid).sum(-1), np.zeros(3)
    for _ in range(60):
        v = (mean + 0.5 * P @ v).max(0)
    for rewards in mean.T, paid, form(paid), as_sparse(paid):
        assert_allclose(solve(MDP.from_arrays(form(P), rewards, action_first=True), 0.5).v, v)


def test_a_list_of_square_matrices_must_say_its_order():
    with pytest.raises(InputError, match="one per action or one per state"):
        MDP.from_arrays(list(Q), R)
    for mdp in MDP.from_arrays(list(Q), R, action_first=False), MDP.from_arrays(Q.tolist(), R):
        assert_allclose(solve(mdp, 0.95).v, [-60 / 7, -20])


RING = np.eye(4)[[1, 2, 3, 0]][:, None].repeat(2, 1)  # both actions step round four states
NEXT = RING.argmax(-1)[..., None]


@pytest.mark.parametrize(
    ("terminal", "v"),
    [
        ([1], [1, 4, 3, 2]),
        ([0, 2], [2, 1, 2, 1]),
        ({1, 0}, [1, 3, 2, 1]),
        (3, [3, 2, 1, 4]),
        ([0, 0, 0, 1], [3, 2, 1, 4]),
    ],
)
def test_terminal_states_by_number(terminal, v):
    assert_allclose(solve(MDP.from_arrays(RING, 1, terminal=terminal), 1).v, v)
    assert_allclose(solve(MDP.from_sparse(sparse.csr_array(RING[:, 0]), 1, terminal=terminal), 1).v, v)


def test_a_terminal_state_needs_no_transitions():
    P = RING * (np.arange(4) < 3)[:, None, None]
    assert_allclose(solve(MDP.from_arrays(P, -1, terminal=[3]), 1).v, [-3, -2, -1, 0])


@pytest.mark.parametrize(
    "policy", [[0, 1, 0, -1], [0, 1, 0, np.nan], [[0.5, 0.5]] * 3 + [[0, 0]], [[1, 0]] * 3 + [[np.nan] * 2]]
)
def test_a_policy_may_be_blank_at_terminal_states_only(policy):
    mdp = MDP.from_arrays(RING, 1, terminal=[3])
    assert_allclose(evaluate_policy(mdp, policy, 1).v, [3, 2, 1, 0])
    with pytest.raises(InputError, match="State 3"):
        evaluate_policy(MDP.from_arrays(RING, 1, terminal=[2]), policy, 0.5)


def test_a_blank_row_under_jit_and_on_the_cliff():
    mdp, policy = MDP.from_arrays(RING, 1, terminal=[3]), np.array([[0.5, 0.5]] * 3 + [[0, 0]])
    assert_allclose(jax.jit(lambda policy: evaluate_policy(mdp, policy, 0.5).v)(policy), [1.75, 1.5, 1, 0], atol=1e-6)
    cliff = make_model("CliffWalking-v1")
    walk = np.eye(4)[solve(cliff, 1).policy] * (np.arange(48) <= 36)[:, None]
    assert evaluate_policy(cliff, walk, 1).v[36] == pytest.approx(-13)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MDP.from_arrays(RING.swapaxes(0, 1), 0), "pass action_first=True"),
        (lambda: MDP.from_arrays(RING, 0, action_first=True), "Leave action_first out"),
        (lambda: MDP.from_arrays(R, Q), "P comes before R"),
        (lambda: MDP.from_arrays(as_sparse(Q), 0), "from_sparse"),
        (lambda: MDP.from_sparse(sparse.csr_array(ROWS), PAID), "give s_indices"),
        (lambda: MDP.from_sparse(ROWS, PAID, s_indices=[1, 0, 0]), "together"),
        (lambda: MDP.from_sparse(ROWS, PAID, s_indices=[1, 0, 0], a_indices=[0, 1, 1]), "twice"),
        (lambda: MDP.from_sparse(ROWS, PAID, s_indices=[2, 0, 0], a_indices=[0, 0, 1]), "from 0 to 1"),
        (lambda: MDP.from_arrays(Q, [[1, 2], [-np.inf] * 2]), "State 1: it has no legal action"),
        (lambda: MDP.from_arrays(RING, 0, terminal=1), "ambiguous"),
        (lambda: MDP.from_arrays(RING, 0, terminal=[4]), "from 0 to 3"),
        (lambda: MDP.from_arrays(RING, 0, terminal=[0, 0, 1]), "mask of all 4 states"),
        (lambda: MDP.from_arrays(RING, 0, terminal=[True]), "does not fit"),
        (lambda: MDP.from_arrays(RING, 0, terminal=np.argwhere([0, 1, 0, 0])), "not a list of numbers"),
        (lambda: MDP.from_arrays(RING, [5]), "R has shape"),
        (lambda: MDP.from_arrays(RING, 0, legal=[1]), "a column for each action"),
        (lambda: MDP.from_arrays(RING, 0, legal=[[1]] * 4), "not a list of numbers"),
        (lambda: MDP.from_arrays(RING, 0, start=[1]), "start must be"),
        (lambda: MDP.from_outcomes(NEXT, 1, 0, [1]), "not a list of numbers"),
        (lambda: solve(MDP.from_arrays(RING, 0).replace(terminal=[1])), "not a list of numbers"),
        (lambda: solve(MDP.from_arrays(RING, 0).replace(reward=[1])), "reward has shape"),
    ],
)
def test_what_could_be_misread_is_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()
