import jax.numpy as jnp
import numpy as np
import pytest
import rlax
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxrl_value.parts import returns

NONE, MIDDLE = jnp.zeros(3, bool), jnp.array([False, True, False])


@pytest.mark.parametrize("terminated, truncated, target", [(0, 1, 10), (1, 0, 1), (1, 1, 1), (0, 0, 10)])
def test_a_time_limit_is_no_ending(terminated, truncated, target):
    gain, discount, _ = returns.n_step(jnp.ones(1), jnp.array([terminated], bool), jnp.array([truncated], bool), 0.9)
    assert gain + discount * 10 == pytest.approx(target)


@pytest.mark.parametrize(
    "terminated, truncated, target", [(NONE, NONE, 2.75), (NONE, MIDDLE, 3.5), (MIDDLE, NONE, 1.5)]
)
def test_n_step(terminated, truncated, target):
    gain, discount, _ = returns.n_step(jnp.ones(3), terminated, truncated, 0.5)
    assert gain + discount * 8 == target


@pytest.mark.parametrize(
    "terminated, truncated, targets",
    [(NONE, NONE, [6.3125, 11.25, 21]), (MIDDLE, NONE, [3.75, 1, 21]), (NONE, MIDDLE, [6.25, 11, 21])],
)
def test_q_lambda(terminated, truncated, targets):
    assert_allclose(returns.q_lambda(jnp.ones(3), jnp.array([10.0, 20, 40]), terminated, truncated, 0.5, 0.5), targets)


@given(st.integers(0, 10**6), st.sampled_from([0, 0.3, 0.99, 1]), st.sampled_from([0, 0.65, 1]))
def test_returns_equal_rlax(seed, gamma, decay):
    rng = np.random.default_rng(seed)
    reward, value = rng.normal(size=(2, 5)).astype(np.float32)
    terminated, truncated = rng.random((2, 5)) < 0.25
    discounts = (gamma * ~terminated).astype(np.float32)
    theirs = rlax.lambda_returns(reward, discounts, value, (decay * ~truncated).astype(np.float32))
    assert_allclose(returns.q_lambda(reward, value, terminated, truncated, gamma, decay), theirs, atol=1e-5)
    gain, discount, last = returns.n_step(reward, terminated, truncated, gamma)
    theirs = rlax.n_step_bootstrapped_returns(reward, discounts, value, 5, (~truncated).astype(np.float32))
    assert_allclose(gain + discount * value[last], theirs[0], atol=1e-5)


@given(st.lists(st.integers(-9, 9), min_size=1, max_size=12), st.sampled_from([0.5, 0.9, 1.0]))
def test_the_range_holds_every_return_seen(rewards, gamma):
    seen = returns.ReturnRange.start(1)
    for reward in rewards:
        seen = seen.observe(jnp.array([reward], jnp.float32), jnp.array([False]), gamma)
    for start in range(len(rewards)):
        value = sum(gamma**k * reward for k, reward in enumerate(rewards[start:]))
        assert -seen.bound[1] - 1e-4 <= value <= seen.bound[0] + 1e-4
