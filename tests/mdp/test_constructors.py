"""Every way to build a model gives the same one, and a bad model is refused by name."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import wrappers
from numpy.testing import assert_allclose
from scipy import sparse

from jaxrl_value.errors import InputError
from jaxrl_value.mdp.catalog import make_model
from jaxrl_value.mdp.model import MDP
from jaxrl_value.solvers.solution import evaluate_policy, solve

P = np.array([[[0.1, 0.9, 0], [1, 0, 0]], [[0.1, 0, 0.9], [1, 0, 0]], [[0.1, 0, 0.9], [1, 0, 0]]])
R = np.array([[0, 0], [0, 1], [4, 2]])
PER_TRANSITION = R[..., None] * (P > 0)


def per_action(array):
    return [sparse.csr_matrix(array[:, action]) for action in range(2)]


def step(state, action):
    fire = jnp.where(action == 0, 0.1, 1)
    return jnp.array([0, jnp.minimum(state + 1, 2)]), [fire, 1 - fire], jnp.asarray(R)[state, action], False


@pytest.mark.parametrize(
    "build",
    [
        lambda: make_model("Forest"),
        lambda: MDP.from_arrays(P, R),
        lambda: MDP.from_arrays(P.astype(np.float32), PER_TRANSITION.tolist()),
        lambda: MDP.from_sparse(per_action(P), R),
        lambda: MDP.from_sparse(per_action(P), per_action(PER_TRANSITION)),
        lambda: MDP.from_sparse(sparse.coo_array(P.reshape(6, 3)), R),
        lambda: MDP.from_arrays(P, sparse.csr_array(R), terminal=None),
        lambda: MDP.from_arrays(per_action(P), sparse.csr_matrix(R), terminal=None, action_first=True),
        lambda: MDP.from_outcomes(np.broadcast_to(np.arange(3), P.shape), P, R, None),
        lambda: MDP.from_function(step, 3, 2),
        lambda: MDP.from_gymnasium(
            [{a: [(p, to, R[s, a], False) for to, p in enumerate(P[s, a])] for a in range(2)} for s in range(3)]
        ),
    ],
)
def test_the_forest_in_every_form(build):
    assert_allclose(solve(build(), 0.9).v, [26.244, 29.484, 33.484], atol=1e-5)


def test_terminal_states_and_transitions():
    last = np.array([False, False, True])
    for mdp in (
        MDP.from_arrays(P, R, terminal=last),
        MDP.from_arrays(P, R, terminal=np.broadcast_to(last, P.shape)),
        MDP.from_sparse(per_action(P), R, terminal=last),
        MDP.from_arrays(P, R, terminal=np.where(last)),
        MDP.from_sparse(per_action(P), R, terminal=np.nonzero(last)),
    ):
        assert (mdp.terminal == (mdp.next_state == 2)).all()


def test_a_large_sparse_model_stays_sparse():
    mdp = MDP.from_sparse([sparse.eye_array(200_000)] * 2, 1.0, start=5)
    assert mdp.next_state.shape == (200_000, 2, 1) and mdp.start[5] == 1


def test_a_text_map():
    mdp = make_model("Gridworld", desc="s # g\n. . H\n", slip=0.2, goal_reward=5)
    assert mdp.start[0] == 1
    assert mdp.finished().tolist() == [False, True, True, False, False, True]
    right = 4, 1  # from below the wall: veer into the wall, fall into the hole, or veer into the edge
    assert mdp.next_state[right].tolist() == [4, 5, 4]
    assert mdp.probability[right].tolist() == [0.1, 0.8, 0.1]
    assert mdp.reward[right].tolist() == [-1, -100, -1]
    assert mdp.terminal[right].tolist() == [False, True, False]


def with_row(row):
    changed = P.copy()
    changed[2, 1] = row
    return changed


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MDP.from_arrays(with_row([-0.5, 1, 0.5]), R), "State 2, action 1: the probability -0.5"),
        (lambda: MDP.from_arrays(with_row([np.nan, 1, 0]), R), "State 2, action 1: the probability nan"),
        (lambda: MDP.from_arrays(with_row([0.5, 0.4, 0]), R), "State 2, action 1: the probabilities sum to 0.9,"),
        (lambda: MDP.from_arrays(with_row([0, 0, 0]), R), "State 2, action 1: the probabilities sum to 0,"),
        (lambda: MDP.from_arrays(P, np.where(R == 4, np.inf, R)), "State 2, action 0: the reward inf"),
        (lambda: MDP.from_arrays(P, R, legal=R > 0), "State 0: it has no legal action"),
        (lambda: MDP.from_arrays(P.transpose(1, 0, 2), R), r"\[states, actions, states\]"),
        (lambda: MDP.from_arrays(P, R.T), "R has shape"),
        (lambda: MDP.from_arrays([[[1]], [[1, 0]]], 0), "one length"),
        (lambda: MDP.from_arrays(P, R, start=3), "start must be"),
        (lambda: MDP.from_arrays(P, R, start=[1, 1, 0]), "start: the probabilities sum to 2"),
        (lambda: MDP.from_arrays(P, R, state_names="aab"), "3 different names"),
        (lambda: MDP.from_outcomes([[[0], [2**32]]], 1, 0), "State 0, action 1: the successor 4294967296"),
        (lambda: MDP.from_outcomes([[[0.5]]], 1, 0), "the successor 0.5"),
        (lambda: MDP.from_sparse(P, R), "SciPy sparse"),
        (lambda: MDP.from_sparse(sparse.eye_array(4, 3), 0), "must be"),
        (lambda: MDP.from_function(lambda state, action: state, 3, 2), "must return"),
        (lambda: MDP.from_function(lambda s, a: (s, 1, R[s, a], False), 3, 2), r"jnp.asarray\(table\)"),
        (lambda: MDP.from_function(lambda s, a: (max(s, a), 1, 0, False), 3, 2), "jnp.where for if"),
        (lambda: jax.jit(lambda r: MDP.from_sparse(per_action(P), [r, 0, 0]))(1.0), r"mdp.replace\(reward"),
        (lambda: jax.jit(lambda p: MDP.from_arrays(p, R))(P), r"mdp.replace\(reward"),
        (lambda: jax.jit(lambda r: MDP.from_function(lambda s, a: (s, 1, r, False), 3, 2))(1.0), "mdp.replace"),
        (lambda: MDP.from_arrays(P * [[[0]], [[1]], [[1]]], [5, -1, -1], terminal=[0]), "State 0: its reward 5 would"),
        (lambda: MDP.from_arrays(P, R).replace(reward=[0, -np.inf, 0]), "State 1: it has no legal action"),
        (lambda: make_model("Gridworld", desc="S\t.\t \tG\n.\t\t.\t."), "line 1, cell 3 is empty"),
        (lambda: make_model("Gridworld", desc="S\t.\t\n\t.\tG"), "line 2, cell 1 is empty"),
        (lambda: make_model("Gridworld", desc=[["S", "", "G"]]), "line 1, cell 2 is empty"),
        (lambda: MDP.from_function(step, 10**9, 2), "too large"),
        (lambda: MDP.from_gymnasium(gymnasium.make("CartPole-v1")), "Expected a table"),
        (lambda: make_model("RandomMDP", num_states=10**9), "too large"),
        (lambda: make_model("Forest", num_states=10**9), "too large"),
        (lambda: make_model("Gridworld", desc=["S..", "..", "..G"]), "line 2 has 2 cells"),
        (lambda: make_model("Gridworld", desc=["S..", ".?G"]), r"line 2, cell 2: '\?'"),
        (lambda: make_model("Gridworld", desc=["#G"]), "no cell to start"),
        (lambda: make_model("Gridworld", desc=7), "must be text"),
        (lambda: make_model("Taxi-v4", fickle_passenger=True), "no exact model"),
        (lambda: make_model("frozenlake"), "Did you mean 'FrozenLake-v1'"),
        (lambda: make_model("FrozenLake8x8-v1", slippery=False), "Did you mean 'is_slippery'"),
        (lambda: make_model("FrozenLake-v1", is_slippery="no"), "true or false"),
    ],
)
def test_bad_models(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_tabs_as_a_margin():
    assert make_model("Gridworld", desc="\tS\t.\t\n\n\t#\tG\n").grid.rows == ("S.", "#G")


def test_a_replaced_reward_of_minus_infinity_bars_its_action():
    def values(mdp):
        return solve(mdp, 0.5).q, evaluate_policy(mdp, "uniform", 0.5).v

    mdp, reward = MDP.from_arrays(P, R), np.where(R == 4, -np.inf, R)
    for found in values(mdp.replace(reward=reward)), jax.jit(lambda r: values(mdp.replace(reward=r)))(reward):
        jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), found, values(MDP.from_arrays(P, reward)))


def test_wrappers_of_rewards_and_time_apply_in_order():
    cliff = gymnasium.make("CliffWalking-v1", max_episode_steps=30)
    env = wrappers.TransformReward(wrappers.ClipReward(cliff, -5, 0), lambda reward: 2 * reward + 1)
    mdp = MDP.from_gymnasium(wrappers.RecordEpisodeStatistics(wrappers.TimeLimit(env, 50)))
    assert mdp.reward[36, :2, 0].tolist() == [-1, -9] and mdp.max_steps == 30


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (wrappers.NormalizeReward, "NormalizeReward"),
        (lambda env: wrappers.TransformReward(env, np.random.default_rng(0).normal), "TransformReward"),
        (lambda env: wrappers.TransformAction(env, lambda action: 3 - action, None), "TransformAction"),
        (lambda env: wrappers.TransformObservation(env, lambda state: 47 - state, None), "TransformObservation"),
        (lambda env: wrappers.StickyAction(env, 0.5), "StickyAction"),
    ],
)
def test_wrappers_that_no_table_shows_are_refused(wrap, name):
    with pytest.raises(InputError, match=f"The wrapper {name}"):
        MDP.from_gymnasium(wrappers.TimeLimit(wrap(gymnasium.make("CliffWalking-v1")), 9))


def test_a_map_as_gymnasium_keeps_it():
    desc = gymnasium.make("FrozenLake8x8-v1").unwrapped.desc
    assert make_model("FrozenLake-v1", desc=desc).grid.rows == make_model("FrozenLake8x8-v1").grid.rows
