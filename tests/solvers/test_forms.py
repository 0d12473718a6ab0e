"""Padded, listed and computed models give the same answers, within their bounds, by every route."""

import dataclasses
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from scipy.sparse.linalg import spsolve

import jaxrl_value as jv
from jaxrl_value.backend import sparse as kernels
from jaxrl_value.mdp import checks, outcomes
from jaxrl_value.mdp.computed import Computed
from jaxrl_value.mdp.outcomes import Listed, Outcomes
from jaxrl_value.solvers import concrete, discounted, matrix
from jaxrl_value.solvers.equations import Band
from tests.solvers import exact

SHAPE = (4, 5, 3)


def tables(seed, ending):
    rng = np.random.default_rng(seed)
    weight = rng.choice([0, 0, 1, 3], SHAPE) + np.array([1, 0, 0])
    legal = rng.random(SHAPE[:2]) < (0.1, 0.6)[seed % 2]
    legal[np.arange(4), rng.integers(5, size=4)] = True
    reward = rng.integers(-3, 1 if ending else 3, SHAPE) / 4
    ends = (rng.random(SHAPE) < ending) | (ending > 0) & (np.arange(3) == 0) & (rng.random((4, 5, 1)) < 0.8)
    return Outcomes(rng.integers(4, size=SHAPE), weight / weight.sum(-1, keepdims=True), reward, ends), legal


def listed(mdp):
    rows = mdp.outcomes.rows().possible(mdp.legal)
    return dataclasses.replace(mdp, outcomes=Listed(rows.columns, rows.spread(rows.pair), mdp.legal.shape, 3))


def computed(columns, legal):
    def step(state, action):
        return tuple(jnp.asarray(column)[state, action] for column in columns)

    return jv.MDP.from_function(step, *SHAPE[:2], legal=legal, store=False)


def assert_agree(found, due):
    assert found.converged and abs(found.v - due.v).max() <= found.error_bound + due.error_bound
    assert_allclose(found.q, due.q, atol=3e-6)


@pytest.mark.parametrize("seed", range(1, 24))
def test_listed_models_in_blocks_and_threads(seed, monkeypatch):
    columns, legal = tables(seed, (0, 0.2)[seed % 3 > 0])
    padded = jv.MDP.from_outcomes(*columns, legal=legal)
    questions = [{"gamma": 0.9}, {"gamma": 0.9, "method": "value_iteration"}, {"gamma": 1, "horizon": 5}]
    questions.append({"gamma": 1} if seed % 3 else {"criterion": "average"})
    due = [jv.solve(padded, **asked) for asked in questions]
    assert exact.error(due[0].v, exact.optimal_values(padded, 0.9)) <= due[0].error_bound
    monkeypatch.setattr(matrix, "FEWEST_SHARED", 1)
    monkeypatch.setattr(discounted, "TINY", 0)
    if seed % 4 == 0:
        monkeypatch.setattr(kernels, "_kernel", lambda name: None)
    mdp = listed(padded)
    for asked, answer in zip(questions, due, strict=True):
        found = jv.solve(mdp, **asked)
        assert_agree(found, answer)
        assert_array_equal(found.policy, answer.policy)
    for policy in "uniform", due[0].policy:
        assert_agree(jv.evaluate_policy(mdp, policy, 0.9), jv.evaluate_policy(padded, policy, 0.9))
    assert_array_equal(mdp.finished(), padded.finished())
    assert_allclose((mdp.probability * mdp.reward).sum(-1), (padded.probability * padded.reward).sum(-1))
    for change in {"reward": 2 * mdp.reward}, {"reward": np.arange(4)}, {"legal": True}, {"terminal": True}:
        other = {"reward": 2 * padded.reward} if np.ndim(change.get("reward")) == 3 else change
        assert_agree(jv.solve(mdp.replace(**change), 0.5), jv.solve(padded.replace(**other), 0.5))


@pytest.mark.parametrize(("seed", "ending"), [(0, 0.2), (3, 0)])
def test_computed_models_that_are_too_large_to_store(seed, ending, monkeypatch):
    columns, legal = tables(seed, ending)
    spoiled = columns._replace(reward=np.where(legal[..., None], columns.reward, np.nan))
    padded, mdp = jv.MDP.from_outcomes(*columns, legal=legal), computed(spoiled, legal)
    assert isinstance(mdp.outcomes, Computed)
    assert_array_equal(mdp.reward, padded.reward)
    monkeypatch.setattr(checks, "MAX_OUTCOMES", 10)
    for asked in {"gamma": 0.9}, {"gamma": 1, "horizon": 4}:
        assert_agree(found := jv.solve(mdp, **asked), due := jv.solve(padded, **asked))
        assert_array_equal(found.policy, due.policy)
    for policy in "uniform", due.policy:
        assert_agree(jv.evaluate_policy(mdp, policy, 0.9), jv.evaluate_policy(padded, policy, 0.9))
    paid = np.arange(20.0).reshape(4, 5)
    assert_agree(jv.solve(mdp.replace(reward=paid), 0.5), jv.solve(padded.replace(reward=paid), 0.5))
    asked = {"gamma": 1} if ending else {"criterion": "average"}
    found, due = jv.solve(mdp, **asked), jv.solve(padded, **asked)
    assert_allclose(found.v, due.v, atol=1e-5)
    assert ending or abs(found.gain - due.gain) <= found.error_bound <= 1e-6
    for call in (lambda: jv.make_env(mdp)), (lambda: jv.solve(mdp, method="policy_iteration")):
        with pytest.raises(jv.InputError, match="too large"):
            call()


def test_both_under_jit_and_vmap():
    columns, legal = tables(5, 0.2)
    padded, scales = jv.MDP.from_outcomes(*columns, legal=legal), np.float32([1, 2])
    due, uniform = jv.solve(padded, 0.75), jv.evaluate_policy(padded, "uniform", 0.75)

    def answers(mdp, scale):
        mdp = mdp.replace(reward=scale * mdp.reward)
        return jv.solve(mdp, 0.75), jv.evaluate_policy(mdp, "uniform", 0.75)

    best, even = jax.jit(jax.vmap(answers, (None, 0)))(listed(padded), scales)
    assert_allclose(best.v, scales[:, None] * due.v, atol=1e-5)
    assert_allclose(even.v, scales[:, None] * uniform.v, atol=1e-5)
    assert_array_equal(best.policy[1], due.policy)
    assert_allclose(jax.jit(lambda mdp: jv.solve(mdp, 0.75).v)(computed(columns, legal)), due.v, atol=1e-5)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [(0, 9, "the successor 9"), (1, 0.123, "the probabilities sum to"), (2, np.inf, "the reward inf")],
)
def test_a_computed_model_is_checked(column, value, message):
    columns, _ = tables(0, 0)
    columns[column][2, 3, 0] = value
    with pytest.raises(jv.InputError, match=f"State 2, action 3: {message}"):
        computed(columns, None)


def hub(count, actions):
    """A ring, one of whose states has many actions, one of which can lead anywhere."""
    states, choices = np.append(np.arange(count), np.zeros(actions - 1, int)), np.arange(1, actions)
    ring = sparse.csr_array((np.ones(count), (np.arange(count), (np.arange(count) + 1) % count)))
    P = sparse.vstack([ring, ring[choices[:-1]], np.full((1, count), 1 / count)], format="csr")
    R = np.append(np.cos(np.arange(count)), 2.0 * (choices == actions - 1) - 1 + 50 * (choices == actions - 1))
    return P, R, states, np.append(np.zeros(count, int), choices)


def test_memory_follows_the_nonzeros():
    P, R, states, actions = hub(20_000, 500)
    tracemalloc.start()
    mdp = jv.MDP.from_sparse(P, R, s_indices=states, a_indices=actions)
    best, peak = jv.solve(mdp, 0.95), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * mdp.legal.size and best.policy[0] == 499
    taken = np.append(len(R) - 1, np.arange(1, 20_000))
    assert abs(best.v - spsolve(sparse.eye_array(20_000) - 0.95 * P[taken], R[taken])).max() <= 1e-6
    with pytest.raises(jv.InputError, match="too large"):
        mdp.reward  # noqa: B018


def test_a_listed_model_steps_trains_and_is_stored(tmp_path):
    P, R, states, actions = hub(300, 3)
    P = sparse.vstack([P[:-1], (chances := stats.binom.pmf(np.arange(300), 299, 0.02))[None]])
    mdp = jv.MDP.from_sparse(P, R, s_indices=states, a_indices=actions, max_steps=20)
    assert isinstance(mdp.outcomes, Listed)
    env, key = jv.make_env(mdp), jax.random.key(0)
    moved = env.step(key, env.reset(key, 40_000), jnp.full(40_000, 2))
    assert_allclose(np.bincount(moved.timestep.obs, minlength=300) / 40_000, chances, atol=0.008)
    again = env.step(key, moved.timestep, jnp.ones(40_000, int))  # illegal but in state 0
    assert ((again.timestep.obs == moved.timestep.obs) & (again.reward == 0) | (moved.timestep.obs == 0)).all()
    runs = jv.train(jv.QLearning(total_steps=4_000), env, out=tmp_path / "runs")
    policy = runs[0].policy(np.arange(300))
    assert policy[0] == 2
    assert runs.against_exact()["exact_return"][0] == pytest.approx(jv.evaluate_policy(mdp, policy, 1, horizon=20).v[0])
    assert_array_equal(jv.load(tmp_path / "runs").evaluate(), runs.evaluate())


def test_padding_is_kept_only_while_it_is_cheap(monkeypatch):
    monkeypatch.setattr(outcomes, "ALWAYS_PADDED", 0)
    P = np.stack([np.eye(6), np.eye(6)[::-1]], 1)
    assert not isinstance(jv.MDP.from_arrays(P, np.arange(6)).outcomes, Listed)
    P[0, 0] = 1 / 6
    mdp = jv.MDP.from_arrays(P, np.arange(6))
    assert isinstance(mdp.outcomes, Listed) and mdp.probability.shape == (6, 2, 6)


def test_a_model_cannot_change_behind_its_solver():
    reward = np.ones((2, 2))
    mdp = jv.make_env("TwoCell").mdp.replace(reward=reward)
    first = jv.solve(mdp, 0.5).v
    reward[:] = 7
    assert_array_equal(jv.solve(mdp, 0.5).v, first)
    with pytest.raises(ValueError, match="read-only"):
        mdp.reward[0] = 3
    own = jax.tree.map(np.array, mdp)
    jv.solve(own, 0.5)
    own.reward[:] = 3
    assert_allclose(jv.solve(own, 0.5).v, 3 * first)


@pytest.mark.parametrize("seed", range(12))
def test_bands_with_hubs(seed):
    rng, count = np.random.default_rng(seed), 400
    reach = np.arange(count) - np.arange(count)[:, None]
    P = rng.random((count, count)) * ((reach >= -(seed % 3) * 4) & (reach <= seed % 2 * 5))
    P[:, rng.integers(count, size=seed % 4)] += 1
    P[rng.integers(count, size=seed // 6)] += 1
    P /= P.sum(1, keepdims=True)
    band, b = Band.of(kernels.CSR.of(sparse.csr_array(P))), rng.normal(size=count)
    assert band.below + band.above <= 13
    assert_allclose(band.solver(0.99)(b), np.linalg.solve(np.eye(count) - 0.99 * P, b), atol=1e-9)


def test_long_work_goes_to_compiled_sweeps(monkeypatch, compilations):
    mdp = jv.make_env("FrozenLake-v1").mdp
    questions = [{"method": "value_iteration"}, {"horizon": 30}]
    due = [jv.solve(mdp, **asked) for asked in questions]
    for module in concrete, discounted:
        monkeypatch.setattr(module, "MOST_CALLS", 5)
    with compilations() as compiled:
        for asked, answer in zip(questions, due, strict=True):
            assert_agree(jv.solve(mdp, **asked), answer)
        monkeypatch.setattr(discounted, "uses_accelerator", lambda: True)
        monkeypatch.setattr(discounted, "WORTH_AN_ACCELERATOR", 0)
        assert_agree(jv.solve(mdp, method="modified_policy_iteration"), due[0])
    assert len(compiled) >= 3
