"""Random models and random files."""

import contextlib
from fractions import Fraction

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jaxrl_value.errors import InputError
from jaxrl_value.mdp.catalog import make_model
from jaxrl_value.mdp.model import MDP
from jaxrl_value.solvers.solution import evaluate_policy, solve
from tests.solvers import exact

METHODS = ("policy_iteration", "value_iteration", "modified_policy_iteration")
SHAPE = (4, 2, 2)  # one shape, so one compilation
quick = settings(
    max_examples=60, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)


def table(dtype, elements, shape=SHAPE):
    return arrays(dtype, shape, elements=elements, fill=st.nothing())


@st.composite
def models(draw, rewards):
    weight = draw(table(float, st.sampled_from([0, 1, 2, 7]))) + np.array([1, 0])
    legal = draw(table(bool, st.sampled_from([True, True, True, False]), SHAPE[:2]))
    legal[~legal.any(1), 1] = True
    terminal = draw(table(bool, st.sampled_from([False, False, True]))) & draw(st.sampled_from([True, True, False]))
    next_state, reward = draw(table(int, st.integers(0, 3))), draw(table(float, rewards))
    return MDP.from_outcomes(next_state, weight / weight.sum(-1, keepdims=True), reward, terminal, legal=legal)


@quick
@given(
    models(st.floats(-100, 100) | st.sampled_from([0, 1])),
    st.sampled_from([0, 0.5, 0.99, 0.9999]),
    st.sampled_from([1e-1, 1e-6]),
)
def test_every_method_meets_its_tolerance_and_its_bound_is_true(mdp, gamma, tol):
    truth = exact.optimal_values(mdp, gamma)
    for method in METHODS:
        result = solve(mdp, gamma, tol=tol, method=method)
        assert exact.error(result.v, truth) <= result.error_bound <= tol
        assert mdp.legal[np.arange(4), result.policy].all()
    truth = exact.policy_values(mdp, gamma, result.policy)
    for method in ("linear", "iterative"):
        evaluated = evaluate_policy(mdp, result.policy, gamma, tol=tol, method=method)
        assert exact.error(evaluated.v, truth) <= evaluated.error_bound <= tol


@quick
@given(models(st.floats(-5, 5)), st.integers(1, 6))
def test_the_bound_is_true_when_stopped_early(mdp, iterations):
    truth = exact.optimal_values(mdp, 0.9)
    for method in METHODS:
        result = solve(mdp, 0.9, method=method, max_iterations=iterations)
        assert exact.error(result.v, truth) <= result.error_bound
        assert result.iterations <= iterations


@settings(quick, max_examples=100)
@given(models(st.sampled_from([0, 0, 0, 0, 0, -1, -0.25, 2])))
def test_no_discount_is_the_limit_of_discounts(mdp):
    near, nearer = (exact.optimal_values(mdp, 1 - Fraction(1, 10**digits)) for digits in (40, 80))
    for method in METHODS[:2]:
        try:
            result = solve(mdp, 1, method=method)
        except InputError:
            assert max(abs(near - nearer)) > 1 or (mdp.reward > 0).any()  # unbounded, or gains and losses cancel
            continue
        assert exact.error(result.v, nearer) <= result.error_bound + 1e-60
        assert result.converged or ((mdp.reward > 0).any() and (mdp.reward < 0).any())
        np.testing.assert_allclose(evaluate_policy(mdp, result.policy, 1).v, result.v, atol=1e-6)


def read_or_refuse(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with contextlib.suppress(InputError):
        mdp = make_model(path)
        np.testing.assert_allclose(mdp.probability.sum(-1), 1)
        assert np.isfinite(solve(mdp, 0.5).v).all()


CELLS = st.sampled_from(["a", "b", "1", "0", "1/2", "0,5", "1/0", "nan", "1e999", "", '"', "true", "#", "²", "\0"])
ROWS = st.lists((CELLS | st.text(max_size=3)), max_size=7).map(",".join) | st.sampled_from(["a,x,a,1,2", "b,y,a,1,0"])
TABLES = st.lists(ROWS, max_size=4).map(lambda rows: "\n".join(["state,action,next_state,p,reward,terminal", *rows]))


@settings(quick, max_examples=300)
@given(TABLES | st.text() | st.binary())
def test_any_csv_is_read_or_refused(tmp_path, content):
    read_or_refuse(tmp_path / "model.csv", content)


@settings(quick, max_examples=300)
@given(st.text(".#SGHf \n\r", max_size=12) | st.text() | st.binary())
def test_any_map_is_read_or_refused(tmp_path, content):
    read_or_refuse(tmp_path / "map.txt", content)
