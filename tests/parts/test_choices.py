"""Exploration, random draws, schedules, counters and control flow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxrl_value as jv
from jaxrl_value.backend import random as sampling
from jaxrl_value.backend.control_flow import repeat, when
from jaxrl_value.parts.counters import Count
from jaxrl_value.parts.exploration import epsilon_greedy, greedy_action, sample_action
from tests.support import KEY


def test_ties_share_the_greedy_probability():
    assert_array_equal(epsilon_greedy(jnp.array([1.0, 1, 0, 0]), 0.0), [0.5, 0.5, 0, 0])


@pytest.mark.parametrize("q", [[1.0, 100, 0], [np.nan] * 3])
def test_no_illegal_action_even_when_diverged(q):
    mask = jnp.array([False, False, True])
    assert_array_equal(epsilon_greedy(jnp.array(q), 0.5, mask), [0, 0, 1])
    assert greedy_action(jnp.array(q), mask) == 2


@pytest.mark.parametrize("options", [3, 8, 18, 200])
def test_draws_follow_their_probabilities(options):
    chance = np.random.default_rng(0).dirichlet(np.full(options, 5)) * (np.arange(options) % 3 != 2)
    chance /= chance.sum()
    drawn = jax.jit(sample_action)(KEY, jnp.broadcast_to(jnp.float32(chance), (50_000, options)))
    counts = np.bincount(drawn, minlength=options)
    assert not counts[chance == 0].any()
    assert stats.chisquare(counts[chance > 0], 50_000 * chance[chance > 0]).pvalue > 1e-3


@pytest.mark.parametrize("later_key, later_env", [(1, 0), (2, 0), (4, 0), (0, 1), (1, 1)])
def test_words_of_neighbouring_keys_and_envs_are_independent(later_key, later_env):
    data = np.stack([np.full(2_000, 7), np.arange(2_000)], 1).astype(np.uint32)
    keys = sampling.key_of(*data.T)
    u = np.asarray(jax.vmap(lambda key: sampling.uniform(key, (200,)))(keys))
    pairs = u[:1990, :190].ravel(), u[later_key : 1990 + later_key, later_env : 190 + later_env].ravel()
    assert stats.chisquare(np.histogram2d(*pairs, 32, [(0, 1)] * 2)[0].ravel()).pvalue > 1e-3


@pytest.mark.parametrize("size", [1, 7, 96, 4096])
def test_a_shuffle_is_a_permutation(size):
    orders = jax.jit(jax.vmap(lambda key: sampling.shuffled(key, size)))(jax.random.split(KEY, 200))
    assert_array_equal(np.sort(orders), np.broadcast_to(np.arange(size), orders.shape))
    if size > 1:
        assert 0.35 < np.mean(orders[:, 0] < orders[:, 1]) < 0.65


def test_a_schedule_of_no_length_is_at_its_end_and_lengths_vmap():
    lengths = jnp.array([0, 0.5, 1])
    assert_allclose(jax.vmap(lambda f: jv.Linear(1, 0.2, f)(jv.Progress(0.0)))(lengths), [0.2, 1, 1])
    assert_allclose(jax.vmap(lambda f: jv.Linear(1, 0.2, f)(jv.Progress(0.5)))(lengths), [0.2, 0.2, 0.6])


@pytest.mark.parametrize("decay, episodes, wanted", [(0.995, 200, 0.37), (0.995, 920, 0.01), (0.997, 500, 0.22)])
def test_decay_per_episode(decay, episodes, wanted):
    assert jv.PerEpisode(1, decay, 0.01)(jv.Progress(episodes=episodes)) == pytest.approx(wanted, rel=0.015)


@given(st.integers(0, 2**62), st.integers(0, 2**32 - 1))
def test_counts_are_exact(start, more):
    after = Count.of(start) + np.uint32(more)
    assert (int(after), int(after - Count.of(start))) == (start + more, more)


def test_work_that_is_not_due_is_not_hoisted_out_of_its_condition():
    program = jax.jit(lambda flag, x: when(flag, lambda old: old + jnp.sin(x), x)).lower(True, jnp.ones(999)).compile()
    entry = program.as_text().split("ENTRY")[1]
    assert "sin" in program.as_text() and "sin" not in entry


def test_a_lone_run_never_chooses_between_new_and_old():
    def double(count, x):
        return repeat(count, lambda i, x: (2 * x, ()), x)[0]

    assert " select(" not in jax.jit(double).lower(3, jnp.ones(9)).compile().as_text()
    assert jax.vmap(double, (None, 0))(3, jnp.arange(2)).tolist() == [0, 8]
    assert jax.vmap(lambda n: jax.vmap(double, (None, 0))(n, jnp.arange(2)))(jnp.arange(2)).tolist() == [[0, 1], [0, 2]]


def test_under_vmap_each_run_gets_its_own_count_and_idle_work_is_skipped():
    counted = jax.vmap(jax.vmap(lambda n: repeat(n, lambda i, x: (x, 1), 0)[1]))(jnp.array([[0, 3], [1, 2]]))
    assert_array_equal(counted, [[0, 3], [1, 2]])
    calls = []

    def change(x):
        jax.debug.callback(lambda: calls.append(1))
        return x + 1

    maybe = jax.jit(jax.vmap(lambda flag: when(flag, change, 0)))
    assert maybe(jnp.array([False, False])).tolist() == [0, 0] and not calls
    assert maybe(jnp.array([False, True])).tolist() == [0, 1]
