import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import jaxrl_value as jv
from jaxrl_value.replay.ring import Steps
from tests.support import KEY, loop_world, small, step

TINY = {"network": jv.MLP((8,)), "warmup_steps": 0, "batch_size": 4, "replay": jv.UniformReplay(64)}


def same(a, b):
    return jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, a, b))).all()


@pytest.mark.parametrize("num_envs, rate", [(1, 1.0), (3, 0.25), (7, 0.1)])
def test_the_target_starts_equal_and_syncs_on_its_period(num_envs, rate):
    env, agent = loop_world(), jv.DQN(**TINY, num_envs=num_envs, updates_per_step=rate, target_period=3)

    def watch(state, _):
        state, metrics = jv.train_step(agent, env, state)
        return state, (metrics["updates"], same(state.agent.target, state.agent.learner.params))

    _, (updates, equal) = jax.lax.scan(watch, jv.init(agent, env, KEY), length=100)
    assert updates.tolist() == [int(t * rate + 1e-9) for t in range(1, 101)]
    assert equal.tolist() == (updates % 3 == 0).tolist()


def test_runs_under_vmap_keep_their_own_update_rates_and_warm_ups():
    env, agent = loop_world(), jv.DQN(**TINY | {"replay": jv.PrioritizedReplay(64)}, num_envs=2, target_period=4)

    def run(rate, warmup):
        mine = agent.replace(updates_per_step=rate, warmup_steps=warmup)
        state, metrics = jv.train_step(mine, env, jv.init(mine, env, KEY), 20)
        return metrics["updates"], (state.agent.target, state.agent.ring.priorities)

    updates, together = jax.jit(jax.vmap(run))(jnp.array([0.5, 3.0]), jnp.array([0, 20]))
    assert updates.tolist() == [10, 30]
    jax.tree.map(lambda both, alone: assert_allclose(both[0], alone, atol=1e-5), together, jax.jit(run)(0.5, 0)[1])


def loss_inputs(agent, weight):
    state = agent.init(KEY, jv.Spec.of(0, 2, num_states=3))
    ones = jnp.ones(2)
    return state, jv.Batch(jnp.arange(2), jnp.arange(2), ones, ones / 2, jnp.arange(1, 3), None, None, weight, None)


@pytest.mark.parametrize("backup", [jv.Double(), jv.Munchausen()])
def test_the_target_network_gets_no_gradient_and_weights_count(backup):
    agent = jv.DQN(**TINY, backup=backup, value=jv.Scalar(None))
    state, batch = loss_inputs(agent, jnp.array([1, 0.25]))
    (loss, details), gradient = jax.value_and_grad(
        lambda target: agent.loss(state.learner.params, state.replace(target=target), KEY, batch), has_aux=True
    )(state.target)
    assert optax.tree.norm(gradient) == 0
    assert loss == pytest.approx(float(np.mean(batch.weight * details.priority**2)), rel=1e-5)


def test_targets_come_from_the_target_network():
    agent = jv.DQN(**TINY)
    state, batch = loss_inputs(agent, jnp.ones(2))
    silent = state.replace(target=optax.tree.zeros_like(state.target))
    details = agent.loss(state.learner.params, silent, KEY, batch)[1]
    assert_allclose(details.priority, abs(batch.reward - details.taken), rtol=1e-6)


def test_online_and_target_noise_differ():
    agent = jv.DQN(**TINY, head=jv.Head(noisy=True))
    state, batch = loss_inputs(agent, jnp.ones(2))
    greedy = agent.policy(state)(batch.obs)  # so with equal noise, Q(s, a) would equal its own target
    batch = batch._replace(action=greedy, next_obs=batch.obs, reward=jnp.zeros(2), discount=jnp.ones(2))
    errors = jax.vmap(lambda key: agent.loss(state.target, state, key, batch)[1].priority)(jax.random.split(KEY, 50))
    assert errors.min() > 0


def test_held_noise_lasts_its_steps():
    agent = jv.DQN(**TINY, head=jv.Head(noisy=True, hold=3), epsilon=0.0, learning_rate=0.0)
    state, seen = agent.init(KEY, jv.Spec.of(0, 20, num_states=30)), []
    act, advance = jax.jit(agent.act), jax.jit(agent.advance)
    for key in jax.random.split(KEY, 9):
        seen.append(tuple(act(state, key, jnp.arange(30)).tolist()))
        state = advance(state, key, step(0, 1))
    assert [seen.index(actions) for actions in seen] == [0, 0, 0, 3, 3, 3, 6, 6, 6]


def test_observations_are_standardized_by_all_seen():
    agent = jv.DQN(**TINY, num_envs=4, normalize_observations=True)
    obs = np.random.default_rng(0).normal([1000, 0, 7], [1, 1e-3, 0], (20, 4, 3)).astype(np.float32)
    state, update = agent.init(KEY, jv.Spec.of(obs[0, 0], 2)), jax.jit(agent.update)
    for batch in obs:
        state, _ = update(state, KEY, step(batch, batch))
    scaled = state.inputs.standardize(obs).reshape(-1, 3)
    assert_allclose([scaled.mean(0), scaled.std(0)], [[0, 0, 0], [1, 1, 0]], atol=0.01)


def test_updates_set_priorities():
    env, agent = loop_world(), jv.DQN(**TINY | {"replay": jv.PrioritizedReplay(64)})
    ring = jv.train_step(agent, env, jv.init(agent, env, KEY), 50)[0].agent.ring
    assert len(np.unique(ring.priorities.tree[0])) > 10


def test_warm_up_is_random_and_learns_nothing():
    env, agent = loop_world(), jv.DQN(num_envs=100, epsilon=0.0, warmup_steps=500)
    start = jv.init(agent, env, KEY)
    state, metrics = jv.train_step(agent, env, start, 5)
    assert same(start.agent.learner, state.agent.learner) and np.isnan(metrics["loss"])
    assert Steps.unpacked(state.agent.ring.words).action[:5].mean() == pytest.approx(0.5, abs=0.07)


def test_clipping_of_gradients_and_rewards():
    agent = jv.DQN(**TINY, optimizer=optax.sgd, learning_rate=1.0, max_grad_norm=0.01, reward_clip=1.0)
    before = agent.init(KEY, jv.Spec.of(0, 2, num_states=3))
    after, _ = agent.update(before, KEY, step(0, 1, reward=-50))
    assert optax.tree.norm(optax.tree.sub(after.learner.params, before.learner.params)) == pytest.approx(0.01, rel=1e-3)
    assert Steps.unpacked(after.ring.words).reward[0, 0] == -1


def test_a_large_gradient_is_clipped_to_the_same_norm():
    fields = TINY | {"network": jv.MLP((512, 512))}  # large enough for its squares to be summed in slices
    agent = jv.DQN(**fields, optimizer=optax.sgd, learning_rate=1.0, max_grad_norm=0.01)
    before = agent.init(KEY, jv.Spec.of(0, 2, num_states=3))
    after, _ = jax.jit(agent.update)(before, KEY, step(0, 1, reward=-50))
    assert optax.tree.norm(optax.tree.sub(after.learner.params, before.learner.params)) == pytest.approx(0.01, rel=1e-3)


def test_returns_are_logged_unclipped_and_unscaled():
    env = jv.make_env(jv.MDP.from_arrays(np.ones((1, 1, 1)), [[50.0]]), max_steps=4)
    agent = jv.DQN(**TINY, reward_clip=1.0, normalize_returns=True)
    state, early = jv.train_step(agent, env, jv.init(agent, env, KEY), 3)
    assert early["episodes"] == 0 and np.isnan(early["episode_return"])
    later = jv.train_step(agent, env, state, 3)[1]
    assert (later["episode_return"], later["episode_length"]) == (200, 4)


@pytest.mark.parametrize("ending, shape", [({}, 0), ({"terminated": True}, 1), ({"truncated": True}, 2)])
def test_pqn_targets_use_the_true_successor(ending, shape):
    agent = jv.PQN(num_envs=1, rollout_steps=3, minibatches=1, gamma=0.5, trace_decay=0.5, learning_rate=0.0)
    state = agent.init(KEY, jv.Spec.of(0, 2, num_states=6))
    for transition in step(0, 1, 1), step(1, 2, 1, **ending), step(4 if ending else 2, 5, 1):
        state, _ = jax.jit(agent.update)(state, KEY, transition)
    v = agent.policy(state).q_values(jnp.arange(6)).max(1)
    last = 1 + v[5] / 2
    middle = [1 + (v[2] + last) / 4, 1, 1 + v[2] / 2][shape]
    assert_allclose(agent.targets(state)[:, 0], [1 + (v[1] + middle) / 4, middle, last], atol=1e-5)


def test_double_overestimates_less():
    """Every action pays noise of mean 0, so Q* is 0."""
    states, actions = 4, 10
    successor = np.broadcast_to((np.arange(states)[:, None, None] + 1) % states, (states, actions, 2))
    noisy = jv.MDP.from_outcomes(successor, np.full(successor.shape, 0.5), np.broadcast_to([-1.0, 1], successor.shape))
    agent = jv.DQN(network=jv.MLP((32,)), gamma=0.9, learning_rate=1e-2, epsilon=1.0, target_period=50, num_envs=16)
    runs = jv.train(agent.replace(total_steps=50_000), jv.make_env(noisy), 6, {"backup": [jv.Greedy(), jv.Double()]})
    greedy, double = runs.against_exact()["overestimation"].reshape(2, -1).mean(1)
    assert double < 0.7 * greedy and greedy > 0.5


@pytest.mark.parametrize("name", ["dqn", "c51", "pqn"])
def test_general_settings_learn_at_any_reward_scale(name):
    for scale in 1e-3, 1e4:
        env = loop_world(scale=scale)
        runs = jv.train(small(name, env), env)
        assert runs.scores["q_error"][0] < 0.08 * scale
        assert runs.scores["exact_return"][0] == pytest.approx(1.5 * scale)  # once round the loop


def test_a_value_range_that_clips_is_reported():
    env = loop_world(scale=100)
    with pytest.warns(UserWarning, match="outside the Categorical value's range"):
        runs = jv.train(small("c51", env, value=jv.Categorical(11, -10, 10), total_steps=4000), env)
    assert runs.summary()["clipped"][0] > 0.3


class Own(nn.Module):
    layer: type | None = None

    @nn.compact
    def __call__(self, x):
        x = nn.tanh(nn.Dense(24)(x))
        if self.layer is nn.BatchNorm:
            return nn.BatchNorm(use_running_average=False)(x)
        return nn.Dropout(0.5, deterministic=False)(x) if self.layer else x


class OwnNNX(nnx.Module):
    def __init__(self, rngs):
        self.layer = nnx.Linear(3, 24, rngs=rngs)

    def __call__(self, x):
        return nnx.tanh(self.layer(x))


@pytest.mark.parametrize("network", [Own(), nnx.bridge.to_linen(OwnNNX)], ids=["linen", "nnx"])
def test_an_own_torso_gets_every_head_and_reloads(network, tmp_path):
    env = loop_world()
    agent = small("rainbow_no_n_step", env, network=network)
    runs = jv.train(agent, env, out=tmp_path / "runs")
    assert runs.scores["q_error"][0] < 0.1
    assert jv.load(tmp_path / "runs").summary()["iqm"][0] == runs.summary()["iqm"][0]
    with pytest.raises(jv.InputError, match="files hold no code"):
        jv.load(tmp_path / "runs").q_values([0])
    assert_allclose(jv.load(tmp_path / "runs", agent=agent).q_values([0, 1]), runs.q_values([0, 1]))
    runs[0].save(tmp_path / "policy.npz")
    assert jv.load_policy(tmp_path / "policy.npz", network=network)(2) == runs[0].policy(2)


@pytest.mark.parametrize("layer", [nn.BatchNorm, nn.Dropout])
def test_layers_with_state_are_refused(layer):
    with pytest.raises(jv.InputError, match=layer.__name__):
        jv.train(jv.DQN(network=Own(layer)), loop_world())
