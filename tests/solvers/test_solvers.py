"""Hard cases for the solvers, and their use under jit and vmap."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl_value as jv
from jaxrl_value.errors import InputError
from jaxrl_value.mdp.catalog import make_model
from jaxrl_value.mdp.model import MDP
from jaxrl_value.solvers import chains, problems
from jaxrl_value.solvers.solution import evaluate_policy, solve
from tests.solvers import exact

each_method = pytest.mark.parametrize("method", ["value_iteration", "policy_iteration", "modified_policy_iteration"])


def certain(next_state, reward, terminal=False, **options):
    """A deterministic model from [S, A] tables."""
    return MDP.from_outcomes(np.array(next_state)[..., None], 1, reward, terminal, **options)


@each_method
def test_one_state_is_worth_the_whole_series(method):
    result = solve(certain([[0]], 1), 0.99, method=method)
    assert exact.error(result.v, exact.optimal_values(certain([[0]], 1), 0.99)) <= result.error_bound <= 1e-6
    assert result.v[0] == pytest.approx(100)


@each_method
@pytest.mark.parametrize("gamma", [0.99, 1])
def test_flat_problems_stop_at_once(method, gamma):
    result = solve(certain([[1, 1], [0, 0]], 0), gamma, method=method)
    assert result.converged and result.iterations < 6
    assert result.v.tolist() == [0, 0]


@each_method
def test_a_chain_without_discount(method):
    result = solve(certain([[1, 1], [1, 1]], -1, [0, 1]), 1, method=method)
    assert result.converged
    assert_allclose(result.v, [-2, -1])


@each_method
@pytest.mark.parametrize(("reward", "ends"), [(1, [[0, 1], [1, 1]]), (1, False), (-1, False)])
def test_unbounded_values_are_refused(method, reward, ends):
    with pytest.raises(InputError, match=r"State 'a'.*unbounded"):
        solve(certain([[0, 1], [1, 1]], reward, ends, state_names=["a", "b"]), 1, method=method)


def test_a_policy_that_never_ends_is_refused_without_discount():
    with pytest.raises(InputError, match="unbounded"):
        evaluate_policy(make_model("CliffWalking-v1"), np.zeros(48, int), 1)


def test_a_cycle_whose_rewards_cancel_gets_no_bound():
    result = solve(certain([[1, 0], [0, 1]], [[1, 0], [-1, 0]], [[0, 1], [0, 1]]), 1)
    assert_allclose(result.v, [1, 0])
    assert result.error_bound == np.inf and not result.converged


@pytest.mark.parametrize("options", [{}, {"is_slippery": False}, {"reward_schedule": (-1, -1, 0)}])
def test_the_policy_without_discount_collects_its_value(options):
    mdp = make_model("FrozenLake8x8-v1", **options)
    best = solve(mdp, 1)
    assert_allclose(evaluate_policy(mdp, best.policy, 1).v, best.v, atol=1e-9)


@each_method
def test_endings_sit_on_transitions(method):
    assert_allclose(solve(certain([[1, 1], [1, 1]], [1, 5], [1, 0]), 0.9, method=method).v, [1, 50], atol=1e-6)


def test_repeated_successors_add_up():
    assert_allclose(solve(MDP.from_outcomes([[[0, 0]]], [[[0.25, 0.75]]], [[[4, 8]]]), 0.5).v, [14])


@each_method
def test_illegal_actions_are_never_chosen(method):
    mdp = certain([[0, -7], [1, 1]], [[-1, np.nan], [9, -2]], legal=[[1, 0], [0, 1]])
    result = solve(mdp, 0.5, method=method)
    assert_allclose(result.q, [[-2, -np.inf], [-np.inf, -4]], atol=1e-6)
    assert result.policy.tolist() == [0, 1]
    assert_allclose(evaluate_policy(mdp, "uniform", 0.5).v, [-2, -4])
    with pytest.raises(InputError, match="State 1, action 0: the policy takes this illegal action"):
        evaluate_policy(mdp, [0, 0])


@each_method
def test_large_rewards_near_gamma_one(method):
    mdp = certain([[0, 1], [0, 1]], [[-300, 700.1], [0.3, -300]])
    result = solve(mdp, 0.9999, method=method)
    assert exact.error(result.v, exact.optimal_values(mdp, 0.9999)) <= result.error_bound
    assert result.converged or np.finfo(np.longdouble).eps == np.finfo(float).eps
    assert not solve(mdp, 0.9999, tol=1e-15, method=method).converged


def test_a_horizon_changes_the_best_action():
    mdp = certain([[0, 1], [1, 1]], [[1, 0], [3, 3]])
    short, long = solve(mdp, 1, horizon=1), solve(mdp, 1, horizon=3)
    assert (short.policy[0], short.v[0], long.policy[0], long.v[0]) == (0, 1, 1, 6)


def test_concrete_models_compile_nothing(compilations):
    mdp = make_model("RandomMDP", num_states=9_000, num_actions=8)
    with compilations() as compiled:
        for options in {}, {"horizon": 7}, {"method": "value_iteration", "gamma": 0.5}, {"criterion": "average"}:
            evaluate_policy(mdp, solve(mdp, **options).policy, **options | {"method": "auto"})
    assert compiled == []


@pytest.mark.parametrize(
    ("name", "options", "gamma"),
    [
        ("RandomMDP", {"num_states": 1500, "num_actions": 17, "num_outcomes": 17}, 0.9999),
        ("Gridworld", {"desc": ["." * 175] * 6 + ["." * 174 + "G"], "slip": 0.3}, 0.99),
        ("Gridworld", {"desc": ["." * 175] * 6 + ["." * 174 + "G"], "slip": 0.3}, 1),
    ],
)
def test_sweeps_and_equations_agree_on_larger_models(name, options, gamma):
    mdp = make_model(name, **options)
    swept, solved = solve(mdp, gamma), solve(mdp, gamma, method="policy_iteration")
    assert swept.converged and solved.converged
    assert abs(swept.v - solved.v).max() <= swept.error_bound + solved.error_bound


def test_the_default_gives_up_sweeping_round_a_long_cycle():
    size, gamma = 1001, 0.99999
    result = solve(certain(np.roll(np.arange(size), -1)[:, None], np.arange(size) == 0), gamma)
    assert result.converged and result.iterations < 20_000
    assert result.v[0] == pytest.approx(1 / (1 - gamma**size), abs=1e-6)


def test_vmap_over_gamma_under_jit():
    mdp, gammas = make_model("FrozenLake-v1"), jnp.array([0.5, 0.99, 0.9999])
    results = jax.vmap(jax.jit(lambda gamma: solve(mdp, gamma)))(gammas)
    assert results.v.dtype == jnp.float32 and results.converged.all()
    for v, bound, gamma in zip(results.v, results.error_bound, gammas, strict=True):
        assert abs(np.asarray(v) - solve(mdp, gamma).v).max() <= bound <= 1e-6


def test_vmap_over_rewards_and_policies():
    mdp = make_model("TwoCell")

    def values(reward, policy):
        changed = mdp.replace(reward=reward)
        return solve(changed, 0.9, method="value_iteration").v, evaluate_policy(changed, policy, 1, horizon=4).v

    rewards = jnp.array([[[-1.0, 1], [0, -1]], [[2, 0], [0, 0]]])
    best, followed = jax.jit(jax.vmap(values))(rewards, jnp.array([[1, 0], [0, 0]]))
    assert_allclose(best, [[5.263158, 4.736842], [20, 18]], atol=1e-5)
    assert_allclose(followed, [[2, 2], [8, 6]])


def test_the_model_as_an_argument_of_jit_and_float32_in_the_bound():
    mdp = make_model("TwoCell")
    result = jax.jit(lambda mdp: solve(mdp, 0.9999, tol=1e-6))(mdp)
    assert 1e-6 < exact.error(result.v, exact.optimal_values(mdp, 0.9999)) <= float(result.error_bound) < 1e-3
    assert not result.converged


def test_concrete_arguments_inside_jit():
    mdp = make_model("TwoCell")
    assert jax.jit(lambda x: x * solve(mdp, 0.5, method="value_iteration").v[0])(3.0) == pytest.approx(4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mdp: solve(mdp, 1.5), "gamma must be"),
        (lambda mdp: solve(mdp, np.array([0.1, 0.2])), "one number"),
        (lambda mdp: solve(mdp, tol=0), "tol must be"),
        (lambda mdp: solve(mdp, horizon=0), "horizon must be"),
        (lambda mdp: solve(mdp, method="value-iteration"), "Did you mean 'value_iteration'"),
        (lambda mdp: solve("TwoCell"), "Expected an MDP"),
        (lambda mdp: solve(mdp.replace(reward=np.array([0, np.nan]))), "State 'L2', action 'left': the reward nan"),
        (lambda mdp: jax.jit(lambda g: solve(mdp, g, method="policy_iteration"))(0.5), "not under jit"),
        (lambda mdp: evaluate_policy(mdp, [0, 2]), "State 'L2': the policy's action 2"),
        (lambda mdp: evaluate_policy(mdp, [0, 1, 1]), "shape"),
        (lambda mdp: evaluate_policy(mdp, [[1, 0], [0.5, 0.4]]), "State 'L2', in the policy.*sum to 0.9"),
    ],
)
def test_bad_questions(call, message):
    with pytest.raises(InputError, match=message):
        call(make_model("TwoCell"))


def test_a_good_guest():
    script = """
import sys, jax
from jaxrl_value.mdp.catalog import make_model
from jaxrl_value.solvers.solution import solve
assert not {"scipy", "pandas", "gymnasium", "matplotlib"} & set(sys.modules)
assert not jax._src.xla_bridge.backends_are_initialized()
assert solve(make_model("TwoCell"), horizon=2).v.dtype == "float64"
assert jax.numpy.zeros(1).dtype == "float32"
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@jax.jit
def solve_undiscounted(mdp):
    return solve(mdp, 1)


def test_free_loops_under_jit_without_discount():
    rng, shape = np.random.default_rng(1), (5, 3, 2)
    for _ in range(40):
        next_state, ends = rng.integers(5, size=shape), rng.random(shape) < 0.3
        reward = np.where(ends, rng.integers(-3, 4, shape), rng.integers(-1, 1, shape))
        next_state[:3, 0], ends[:3, 0], reward[:3, 0] = np.arange(3)[:, None], False, 0
        ends[3:, :, 0] = True
        mdp = MDP.from_outcomes(next_state, 0.5, reward, ends)
        result = solve_undiscounted(mdp)
        assert_allclose(result.v, solve(mdp, 1).v, atol=1e-6)
        assert_allclose(evaluate_policy(mdp, result.policy, 1).v, result.v, atol=1e-6)


def test_a_free_loop_that_rounding_lifts_while_another_state_settles():
    """State 0 ends slowly. The others wait or collect, and in a few of them waiting gains a rounding each sweep."""
    rng, shape = np.random.default_rng(2), (5, 3, 2)
    here, ends = np.arange(5)[:, None, None] + np.zeros(shape, int), np.zeros(shape, bool)
    ends[0, :, 0] = ends[1:, 2] = True
    for _ in range(100):
        chances = rng.dirichlet([1, 1], shape[:2])
        chances[0] = 0.004, 0.996
        mdp = MDP.from_outcomes(here, chances, ends * rng.random((5, 1, 1)), ends)
        assert solve_undiscounted(mdp).policy[1:].tolist() == [2] * 4


def test_a_long_queue_without_discount_is_not_swept():
    here = np.random.default_rng(0).permutation(3000)
    targets = here.argsort()[np.clip(here[:, None, None] + np.array([[1, -1]] * 2), 0, 2999)]
    found = solve(MDP.from_outcomes(targets, [[[0.6, 0.4], [0.25, 0.75]]], -1, here[targets] == 0), 1)
    assert found.iterations < 10 and found.v[here == 1000] == pytest.approx(-2000)


@pytest.mark.parametrize("method", ["auto", "iterative"])
def test_a_discount_that_only_rounding_tells_from_one(method):
    here = np.arange(300)
    chain = certain(np.minimum(here + 1, 299)[:, None], here < 299)
    assert_allclose(evaluate_policy(chain, 0 * here, 1 - 2**-53, method=method).v, here[::-1])


def test_a_chain_amended_in_a_few_states_sweeps_like_one_made_anew():
    rng, count = np.random.default_rng(0), chains.FEWEST_AMENDED
    mdp = jv.make_env("RandomMDP", num_states=count, num_actions=3, num_outcomes=2).mdp
    problem = problems.discounted(problems.prepared(mdp).problem, 0.9)
    v, policy, chain = rng.random(count), rng.integers(3, size=count), None
    for changed in 0, 5, 50, count:
        policy = np.append(rng.integers(3, size=changed), policy[changed:])
        chain, where = chains.Chain(problem, policy, chain), (np.arange(count), policy)
        wanted = (mdp.probability[where] * (mdp.reward[where] + 0.9 * v[mdp.next_state[where]])).sum(1)
        np.testing.assert_allclose(chain.sweep(v, 1)[1], wanted, atol=1e-12)
        assert (chain.base[0] is policy) == (changed in (0, count))
