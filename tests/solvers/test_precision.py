"""The error bound covers the model as it was written, whatever float32 did to it on the way."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from jaxrl_value.errors import InputError
from jaxrl_value.mdp import functions, precision
from jaxrl_value.mdp.catalog import make_model
from jaxrl_value.mdp.model import MDP
from jaxrl_value.solvers.solution import evaluate_policy, solve
from tests.solvers import exact

GAMMA = 1 - 2**-11  # the same in float32
MODELS = [make_model("RandomMDP", num_states=4, num_actions=2, num_outcomes=3, seed=seed) for seed in range(5)]


def test_a_function_is_tabulated_in_float64():
    def step(state, action):
        return (state + jnp.arange(2)) % 3, jnp.array([0.3, 0.7]), state / 7 + 0.1 * action, False

    mdp = MDP.from_function(step, 3, 2)
    assert_allclose(mdp.reward[..., 0], np.arange(3)[:, None] / 7 + [0, 0.1], rtol=1e-15)
    assert_allclose(mdp.probability[2, 1], [0.3, 0.7], rtol=1e-15)
    assert jnp.zeros(1).dtype == jnp.float32


@pytest.mark.parametrize(
    "step",
    [
        lambda state, action: (jax.lax.select(action > 0, state, jnp.int32(0)), 1, 0.5, False),
        lambda state, action: (
            state * action,
            1,
            jax.lax.cond(action > 0, lambda: jnp.float32(0.5), lambda: jnp.ones(()) / 2),
            False,
        ),
        lambda state, action: (state * action, jnp.array([0.5, 0.5]), 0.5, False),
    ],
)
def test_functions_that_name_32_bit_types_or_one_successor(step):
    mdp = MDP.from_function(step, 2, 2)
    assert mdp.next_state[..., 0].tolist() == [[0, 0], [0, 1]] and (mdp.reward == 0.5).all()


def test_models_through_jit_and_vmap():
    results = jax.jit(jax.vmap(lambda mdp: solve(mdp, GAMMA)))(jax.tree.map(lambda *parts: np.stack(parts), *MODELS))
    assert results.converged.all()
    for mdp, v, bound in zip(MODELS, results.v, results.error_bound.tolist(), strict=True):
        assert exact.error(v, exact.optimal_values(mdp, GAMMA)) <= bound < 1e-3


def test_a_model_that_was_put_on_the_device():
    for mdp in MODELS:
        moved = jax.device_put(mdp)
        result = solve(moved, GAMMA)
        assert exact.error(result.v, exact.optimal_values(mdp, GAMMA)) <= result.error_bound < 1e-3
        assert result.converged and not solve(moved, GAMMA, tol=1e-6).converged
        short = solve(moved, 1, horizon=30)
        assert abs(short.v - solve(mdp, 1, horizon=30).v).max() <= short.error_bound < 1e-3


def test_a_traced_float32_policy():
    mdp, policy = MODELS[0], np.tile([0.1, 0.9], (4, 1))
    chances = mdp.probability * policy[..., None]
    mixed = MDP.from_outcomes(*(table.reshape(4, 1, 6) for table in (mdp.next_state, chances, mdp.reward)))
    result = jax.jit(lambda policy: evaluate_policy(mdp, policy, GAMMA))(policy)
    assert exact.error(result.v, exact.policy_values(mixed, GAMMA, [0] * 4)) <= float(result.error_bound) < 1e-3


def test_replaced_probabilities_are_rescaled_or_refused():
    mdp = MODELS[1]
    result = solve(mdp.replace(probability=mdp.probability * (1 - 2**-20)), GAMMA)
    assert exact.error(result.v, exact.optimal_values(mdp, GAMMA)) <= result.error_bound <= 1e-6
    with pytest.raises(InputError, match=r"State 0, action 0: the probabilities sum to 0\.5"):
        solve(mdp.replace(probability=mdp.probability / 2))


def test_a_device_without_float64_leaves_the_work_to_the_host(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with precision.float64():
        assert jax.config.jax_default_device.platform == "cpu"
    mdp = MODELS[2]
    by_gamma = jax.vmap(lambda gamma: solve(mdp, gamma))
    gammas = np.float32([0.5, GAMMA])
    program = str(jax.make_jaxpr(by_gamma)(gammas))
    assert "pure_callback" in program and "f64" not in program
    results = jax.jit(by_gamma)(gammas)
    assert exact.error(results.v[1], exact.optimal_values(mdp, GAMMA)) <= float(results.error_bound[1]) < 1e-3
    assert_array_equal(results.policy[0], solve(mdp, 0.5).policy)
    uniform = jax.jit(lambda mdp: evaluate_policy(mdp, "uniform", 0.0))(mdp)
    assert_allclose(uniform.v, mdp.reward.mean((1, 2)), rtol=1e-6)


def share(state):
    return jnp.mean(jnp.arange(7) < state)  # a float32


@pytest.mark.parametrize(
    ("reward", "truth"),
    [
        (lambda state: 0.1 * share(state), 0.2 / 7),
        (lambda state: jnp.argsort(jnp.arange(3)).astype(jnp.int32)[state] / 7 * jnp.asarray(np.ones(3))[state], 2 / 7),
        (lambda state: jax.lax.cond(state > 0, share, lambda state: -share(state), state), 2 / 7),
        (lambda state: jax.lax.fori_loop(0, 3, lambda _, total: total + share(state), share(state)), 8 / 7),
        (lambda state: jax.nn.relu(jnp.zeros(2, jnp.float32).at[state % 2].add(share(state)))[0], 2 / 7),
    ],
)
def test_what_jax_would_compute_in_float32_is_widened(reward, truth):
    mdp = MDP.from_function(lambda state, action: (state, 1, reward(state), False), 3, 1)
    assert_allclose(mdp.reward[2], truth, rtol=1e-15)
    assert solve(mdp, 0.99).error_bound < 1e-9


PRICES, STAY = jnp.array([1234.5678, 1234.4321]), jnp.array([0.9991234])


@pytest.mark.parametrize(
    ("chance", "reward", "truth"),
    [
        (lambda: 1, lambda: np.pi * share(2), 200 * np.pi / 7),
        (lambda: 1, lambda: np.pi * share(2) - 3.141 * share(2), 200 * (np.pi - 3.141) / 7),
        (lambda: 1, lambda: PRICES[0] - PRICES[1], 100 * (1234.5678 - 1234.4321)),
        (lambda: STAY[0], lambda: 1, 1 / (1 - 0.99 * 0.9991234)),
    ],
)
def test_a_constant_that_float32_has_rounded_counts_in_the_bound(chance, reward, truth):
    mdp = MDP.from_function(lambda state, action: (state, [chance(), 1 - chance()], reward(), [False, True]), 1, 1)
    result = solve(mdp, 0.99)
    assert 1e-8 < abs(result.v[0] - truth) <= result.error_bound < 2e-3 * truth


@pytest.mark.parametrize(("most_probed", "terms"), [(10**7, 64), (0, 2)], ids=["by entry", "as a whole"])
def test_roundings_that_add_up_over_a_table(monkeypatch, most_probed, terms):
    monkeypatch.setattr(functions, "MOST_PROBED", most_probed)
    signs = np.random.default_rng(1).permutation(np.resize([1, -1], terms))
    written = 1024 + 2.0**-7 + signs * 5e-5  # all round to one float32
    table = jnp.array(written)
    result = solve(MDP.from_function(lambda state, action: (state, 1, table @ signs + 1, True), 1, 1), 0)
    assert result.v[0] == 1 and written @ signs <= result.error_bound < 2 * written @ signs


def test_a_successor_that_rounding_decides_leaves_no_bound():
    mdp = MDP.from_function(lambda state, action: (1 * (PRICES[0] > 1234.5678), 1, state, False), 2, 1)
    assert solve(mdp, 0.5).error_bound == np.inf


COUNTS = jnp.array([70_000, 90_000])


@pytest.mark.parametrize(
    "one",
    [
        lambda action: jax.lax.cond(COUNTS[0] > 0, lambda: jax.lax.top_k(COUNTS, 1)[1][0], lambda: COUNTS[0]),
        lambda action: jax.random.uniform(jax.random.key(0), (), jnp.float32) < 2,
        lambda action: jnp.linalg.solve(jnp.eye(2), jnp.ones(2))[action].astype(jnp.int32),
    ],
)
def test_integers_do_not_overflow(one):
    mdp = MDP.from_function(lambda state, action: (state, 1, COUNTS[action] ** 2 * one(action), True), 1, 2)
    assert mdp.reward.ravel().tolist() == [70_000**2, 90_000**2]


@pytest.mark.parametrize("gamma", [GAMMA, 1])
def test_concrete_float32_counts_as_rounded(gamma):
    P, R, policy = (
        np.array([[[0.7, 0.3], [0.99, 0.01]], [[0, 1]] * 2]),
        np.array([[30.7, 0.1], [0, 0]]),
        [[0.1, 0.9]] * 2,
    )
    written = MDP.from_arrays(P, R, terminal=[1])
    truth = evaluate_policy(written, policy, gamma).v
    for mdp, given in (
        (MDP.from_arrays(jnp.array(P), R, terminal=[1]), policy),
        (MDP.from_arrays(P, [[np.float32(30.7), 0.1], [0, 0]], terminal=[1]), policy),
        (MDP.from_sparse(sparse.csr_array(np.float32(P).reshape(4, 2)), R, terminal=[1]), policy),
        (written.replace(reward=jnp.array(R)), policy),
        (written, jnp.array(policy)),
    ):
        result = evaluate_policy(mdp, given, gamma)
        assert 1e-9 < abs(result.v - truth).max() <= result.error_bound < 0.05 and result.converged


def test_a_function_that_needs_its_float32():
    draws = jax.random.uniform(jax.random.key(0), (3,))

    def step(state, action):
        return state, 1, jax.random.uniform(jax.random.key(0), (3,), jnp.float32)[state], False

    assert_array_equal(MDP.from_function(step, 3, 1).reward.ravel(), draws)
