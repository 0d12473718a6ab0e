import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import jaxrl_value as jv
from jaxrl_value.parts import losses
from jaxrl_value.parts.backups import Estimates
from jaxrl_value.parts.fractions import cosines, grid
from jaxrl_value.parts.returns import ReturnRange
from jaxrl_value.parts.values import Target

SEEDS = st.integers(0, 10**6)
BATCH, ACTIONS = 6, 3


def test_weighted_loss():
    assert losses.weighted_mean(losses.td_loss(jnp.zeros(2), jnp.array([1.0, 2.0])), jnp.array([1, 0.5])) == 1.5


@pytest.mark.parametrize("r, gamma, wanted", [(0, 1, [0.2, 0.3, 0.5]), (0, 0.5, [0.1, 0.65, 0.25]), (5, 1, [0, 0, 1])])
def test_projection(r, gamma, wanted):
    atoms = jnp.array([-1.0, 0, 1])
    assert_allclose(losses.project(r + gamma * atoms, jnp.array([0.2, 0.3, 0.5]), atoms), wanted, atol=1e-6)


def test_cross_entropy_of_far_logits():
    loss, gradient = jax.value_and_grad(losses.cross_entropy)(jnp.array([0.0, -200]), jnp.array([0.0, 1]))
    assert loss == 200
    assert_allclose(gradient, [1, -1])


@pytest.mark.parametrize(
    "loss",
    [losses.td_loss, losses.cross_entropy, lambda x, y: losses.quantile_loss(x, jnp.array([0.25, 0.75]), y, 1.0)],
)
def test_no_gradient_reaches_a_target(loss):
    to_prediction, to_target = jax.grad(lambda x, y: loss(x, y).sum(), (0, 1))(
        jnp.array([2.0, 3]), jnp.array([0.9, 0.1])
    )
    assert to_prediction.any()
    assert not to_target.any()


def draw(seed, outputs):
    rng = np.random.default_rng(seed)
    now, ahead, online = 2 * rng.normal(size=(3, BATCH, ACTIONS, outputs)).astype(np.float32)
    reward, discount = rng.normal(size=BATCH).astype(np.float32), rng.choice([0, 0.9], BATCH).astype(np.float32)
    return now, ahead, online, jv.Batch(None, rng.integers(ACTIONS, size=BATCH), reward, discount, *[None] * 5)


def our_loss(value, backup, now, ahead, online, batch):
    policy, bonus = backup(Estimates(value.mean(ahead), value.mean(online), value.mean(now)), batch)
    target = Target(batch.reward + bonus, batch.discount, policy, ahead)
    return value.loss(now[np.arange(BATCH), batch.action], None, target)[0]


@given(SEEDS, st.booleans())
def test_scalar_equals_rlax(seed, double):
    now, ahead, online, b = inputs = draw(seed, 1)
    chooser, backup = (online, jv.Double()) if double else (ahead, jv.Greedy())
    error = jax.vmap(rlax.double_q_learning)(
        now[..., 0], b.action, b.reward, b.discount, ahead[..., 0], chooser[..., 0]
    )
    assert_allclose(our_loss(jv.Scalar(), backup, *inputs), rlax.huber_loss(error), rtol=1e-5, atol=1e-6)
    assert_allclose(our_loss(jv.Scalar(None), backup, *inputs), error**2, rtol=1e-5, atol=1e-6)


@given(SEEDS)
def test_categorical_equals_rlax(seed):
    now, ahead, online, b = inputs = draw(seed, 11)
    value, atoms = jv.Categorical(11, -2, 3), jnp.linspace(-2, 3, 11)
    theirs = jax.vmap(rlax.categorical_double_q_learning, (None, 0, 0, 0, 0, None, 0, 0))(
        atoms, now, b.action, b.reward, b.discount, atoms, ahead, jax.nn.softmax(online) @ atoms
    )
    assert_allclose(our_loss(value, jv.Double(), *inputs), theirs, rtol=1e-4)


@given(SEEDS)
def test_quantile_equals_rlax(seed):
    now, ahead, online, b = inputs = draw(seed, 4)
    now, ahead, online = (x.swapaxes(1, 2) for x in (now, ahead, online))
    theirs = jax.vmap(rlax.quantile_q_learning, (0, None, 0, 0, 0, 0, 0, None))(
        now, jnp.array([1, 3, 5, 7]) / 8, b.action, b.reward, b.discount, online, ahead, 1.0
    )
    assert_allclose(our_loss(jv.Quantile(4), jv.Double(), *inputs), theirs, rtol=1e-5)


@given(SEEDS, st.sampled_from([0.25, 1.0, 4.0]))
def test_quantile_gradient_equals_rlax(seed, huber):
    quantiles, samples = 2 * np.random.default_rng(seed).normal(size=(2, 5)).astype(np.float32)
    inputs = quantiles, jnp.linspace(0.1, 0.9, 5), samples, huber
    assert_allclose(
        jax.grad(losses.quantile_loss)(*inputs), jax.grad(rlax.quantile_regression_loss)(*inputs), atol=1e-5
    )


@given(SEEDS)
def test_munchausen_equals_its_equation(seed):
    now, ahead, _, b = inputs = draw(seed, 1)
    q, q_next, rows, tau = now[..., 0].astype(float), ahead[..., 0].astype(float), np.arange(BATCH), 0.5
    log_now, log_next = log_softmax(q / tau, 1), log_softmax(q_next / tau, 1)
    soft = (np.exp(log_next) * (q_next - tau * log_next)).sum(1)
    target = b.reward + 0.9 * np.clip(tau * log_now[rows, b.action], -1, 0) + b.discount * soft
    ours = our_loss(jv.Scalar(None), jv.Munchausen(tau), *inputs)
    assert_allclose(ours, (target - q[rows, b.action]) ** 2, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backup", [jv.Greedy(), jv.Double(), jv.Munchausen()])
def test_a_target_ignores_illegal_actions(backup):
    q, mask = jnp.array([[1.0, 100]]), jnp.array([[True, False]])
    batch = jv.Batch(None, jnp.zeros(1, int), jnp.zeros(1), jnp.array([0.5]), None, mask, mask, None, None)
    policy, bonus = backup(Estimates(q, q, q), batch)
    assert_allclose(bonus + 0.5 * (policy * q).sum(), 0.5)


def test_a_target_on_the_edge_of_the_range_is_not_counted_as_clipped():
    unit = np.linspace(0.5, 20, 200, dtype=np.float32)
    at_lowest = jnp.full((1, 1, 31), -100.0).at[..., 0].set(0)

    def clipped(unit, reward):
        target = Target(jnp.array([reward / unit]), jnp.array([0.99]), jnp.ones((1, 1)), at_lowest)
        return jv.Categorical(31, -100 / unit, 0.0).clipped(target)

    assert not jax.vmap(clipped, (0, None))(unit, -1.0).any()  # −1 + 0.99 × −100
    assert jax.vmap(clipped, (0, None))(unit, -1.1).all()


@given(SEEDS)
def test_without_huber_the_quantiles_mean_is_pulled_to_the_samples_mean(seed):
    quantiles, samples = 20 * np.random.default_rng(seed).standard_cauchy((2, 8)).clip(-9, 9).astype(np.float32)
    gradient = jax.grad(losses.mean_preserving_quantile_loss)(quantiles, (jnp.arange(8) + 0.5) / 8, samples)
    assert_allclose(gradient.mean(), (quantiles.mean() - samples.mean()) / 2, atol=1e-4)
    assert np.ptp(gradient) > 0


def test_the_cosines_of_drawn_and_of_fixed_levels():
    for levels in jnp.linspace(0, 1, 999), grid(100):
        wanted = np.cos(np.pi * np.outer(np.asarray(levels, float), np.arange(64)))
        assert_allclose(cosines(levels), wanted, atol=3e-5)


@pytest.mark.parametrize(
    "ends, wanted",
    [
        ({}, (-50, 230)),
        ({"low": 0}, (0, 230)),
        ({"high": 100}, (-50, 100)),
        ({"low": -1, "high": 2}, (-1, 2)),
        ({"low": 1000}, (1000, 1040)),
        ({"high": -1000}, (-1040, -1000)),
    ],
)
def test_an_end_of_the_range_that_is_not_given_follows_the_returns(ends, wanted):
    seen = ReturnRange.start(2).observe(jnp.array([200.0, -20]), jnp.ones(2, bool), 0.9)
    value = jv.Categorical(**ends)
    value.check()
    assert_allclose(value.fitted(seen, 1.0).support[np.array([0, -1])], wanted, rtol=1e-6)
