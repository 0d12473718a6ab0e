import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_value as jv
from jaxrl_value.backend.trees import size_in_bytes
from jaxrl_value.replay import sum_tree
from tests.support import KEY, step

KINDS = [jv.UniformReplay, jv.PrioritizedReplay]
SPEC = jv.Spec.of(0, 2)
add = jax.jit(lambda replay, ring, transition: replay.add(ring, transition))
sample = jax.jit(lambda replay, ring, gamma=1.0: replay.sample(ring, KEY, 2000, gamma))


def filled(replay, steps, n_step=1, spec=SPEC):
    ring = replay.init(spec, len(steps[0].action), n_step)
    for transition in steps:
        ring = add(replay, ring, transition)
    return ring


def counting(count):
    return [step(i, i + 1) for i in range(count)]


@pytest.mark.parametrize("kind", KINDS)
def test_windows_never_cross_the_cursor(kind):
    batch = sample(kind(5), filled(kind(5), counting(7), n_step=3))
    assert set(batch.obs.tolist()) == {2, 3, 4}
    assert_array_equal(batch.next_obs, batch.obs + 3)


@pytest.mark.parametrize("count, size", [(3, 3), (5, 5), (6, 5)])
def test_size(count, size):
    assert filled(jv.UniformReplay(5), counting(count)).size == size


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ending, first, second", [("truncated", 3.5, 5), ("terminated", 1.5, 1), (None, 3.5, 5)])
def test_n_step_keeps_an_episodes_last_steps(kind, ending, first, second):
    """With no flag, the caller has reset without saying so."""
    steps = [
        step(0, 1, 1),
        step(1, 2, 1, **{ending: True} if ending else {}),
        *(step(i, i + 1, 1) for i in (10, 11, 12)),
    ]
    batch = sample(kind(9), filled(kind(9), steps, n_step=3), 0.5)
    seen = set(
        zip(batch.obs.tolist(), batch.next_obs.tolist(), (batch.reward + 8 * batch.discount).tolist(), strict=True)
    )
    assert seen == {(0, 2, first), (1, 2, second), (10, 13, 2.75)}


def test_priorities_and_weights():
    replay = jv.PrioritizedReplay(7, alpha=1.0, beta=1.0)
    batch = sample(replay, replay.reprioritize(filled(replay, counting(2)), jnp.arange(2), jnp.array([1.0, 3])))
    assert_allclose(np.bincount(batch.obs) / 2000, [0.25, 0.75], atol=1e-3)
    assert_allclose(batch.weight, np.where(batch.obs == 0, 1, 1 / 3), rtol=1e-5)


def test_beta_anneals():
    replay = jv.PrioritizedReplay(7, alpha=1.0)
    ring = replay.reprioritize(filled(replay, counting(2)), jnp.arange(2), jnp.array([1.0, 4]))
    lightest = [replay.sample(ring, KEY, 64, progress=jv.Progress(at)).weight.min() for at in (0.0, 1.0)]
    assert_allclose(lightest, [4**-0.4, 1 / 4], rtol=1e-5)


@pytest.mark.parametrize("alpha", [1.0, 0.5])
def test_a_new_item_gets_the_top_priority(alpha):
    replay = jv.PrioritizedReplay(7, alpha=alpha)
    ring = replay.reprioritize(filled(replay, counting(2)), jnp.arange(2), jnp.array([2.5, 0.1]))
    ring = add(replay, ring, step(2, 3))
    assert_allclose(sum_tree.get(ring.priorities.tree, jnp.arange(3)), np.array([2.5, 0.1, 2.5]) ** alpha, rtol=1e-5)


@pytest.mark.parametrize("capacity", [3, 16, 17, 1000])
def test_priorities_do_not_drift(capacity):
    replay = jv.PrioritizedReplay(capacity, alpha=1.0)
    ring = filled(replay, counting(3))
    for priority in 1e8, 1.0:
        ring = replay.reprioritize(ring, jnp.array([0, 1, 2, 1, 1]), jnp.full(5, priority))
    assert sum_tree.total(ring.priorities.tree) == 3
    assert set(sample(replay, ring).index.tolist()) == {0, 1, 2}


@given(st.lists(st.sampled_from([0, 0, 1e-9, 1, 3, 1e9]), min_size=300, max_size=300).filter(any))
@example([0] * 213 + [1e-9] * 42 + [0] * 37 + [1e-9] * 8)  # where rounding once led to a leaf of no weight
def test_the_tree_finds_what_a_cumulative_sum_does(weights):
    weights, shares = np.array(weights, np.float32), np.linspace(0, 1, 101, dtype=np.float32)
    found, _ = jax.jit(sum_tree.find)(jax.jit(sum_tree.put)(sum_tree.init(300), np.arange(300), weights), shares)
    after = np.cumsum(weights, dtype=float) / weights.sum(dtype=float)
    assert (weights[found] > 0).all()
    assert (np.r_[0, after][found] <= shares + 1e-5).all() and (shares <= after[found] + 1e-5).all()


def episodes(rng, stack, zero_padded, cut_chance):
    """Random steps of one env whose frames have many bytes; the action names the step."""
    history, age = [], 0
    for t in range(150):
        if not history:
            first = rng.integers(1, 255, (7, 9), np.uint8)
            history, age = [first * (not zero_padded)] * (stack - 1) + [first], 0
        history.append(rng.integers(1, 255, (7, 9), np.uint8))
        age += 1
        obs, next_obs = (np.stack(x).squeeze()[None] for x in (history[-stack - 1 : -1], history[-stack:]))
        flags = {"terminated": rng.random() < 0.15, "truncated": age == 5 or rng.random() < cut_chance}
        yield step(obs, next_obs, action=t, **flags)
        history = [] if any(flags.values()) else history


@pytest.mark.parametrize("stack, zero_padded", [(1, False), (4, False), (4, True)])
@pytest.mark.parametrize("cut_chance", [0, 0.8])
def test_frames_come_back_as_they_went_in(stack, zero_padded, cut_chance):
    """Also when episodes are cut more often than the spec says: a step whose frames are gone then has no weight."""
    steps = list(episodes(np.random.default_rng(stack), stack, zero_padded, cut_chance))
    spec = jv.Spec.of(steps[0].obs[0], 150, frame_stack=stack, zero_padded=zero_padded, max_steps=5)
    batch = jax.device_get(sample(jv.UniformReplay(40), filled(jv.UniformReplay(40), steps, 2, spec)))
    assert set(batch.action) == set(range(110, 149))
    assert batch.weight.all() == (cut_chance == 0) and batch.weight.mean() > 0.5
    for t, i in zip(*np.unique(batch.action, return_index=True), strict=True):
        if batch.weight[i]:
            last = steps[t if steps[t].done else t + 1]
            assert_array_equal(batch.obs[i], steps[t].obs[0])
            assert last.terminated or np.array_equal(batch.next_obs[i], last.next_obs[0])


def test_dicts_booleans_and_masks_come_back_for_each_env():
    rng = np.random.default_rng(0)
    obs = {"screen": rng.random((9, 3, 5, 5)) < 0.5, "x": rng.normal(size=(9, 3, 2)).astype(np.float32)}
    masks, zeros = rng.random((9, 3, 11)) < 0.5, np.zeros(3, bool)
    at = [jax.tree.map(lambda x, t=t: x[t], obs) for t in range(9)]
    steps = [
        jv.Transition(at[t], 3 * t + np.arange(3), zeros, at[t + 1], zeros, zeros, *masks[t : t + 2]) for t in range(8)
    ]
    spec = jv.Spec.of(jax.tree.map(lambda x: x[0], at[0]), 11, masked=True)
    batch = sample(jv.UniformReplay(12), filled(jv.UniformReplay(12), steps, spec=spec))
    t, env = np.divmod(np.asarray(batch.action), 3)
    assert set(batch.action.tolist()) == set(range(12, 24))
    for ours, later in ((batch.obs, batch.mask), 0), ((batch.next_obs, batch.next_mask), 1):
        jax.tree.map(lambda got, all_, later=later: assert_array_equal(got, all_[t + later, env]), ours, (obs, masks))


@pytest.mark.parametrize("name, limit", [("Breakout-MinAtar", 100), ("ALE/Pong-v5", 7_500)])
def test_bytes_per_transition(name, limit):
    spec = jv.make_env(name).spec
    assert size_in_bytes(jax.eval_shape(lambda: jv.PrioritizedReplay(10**6).init(spec, 16, 3))) <= limit * 10**6
