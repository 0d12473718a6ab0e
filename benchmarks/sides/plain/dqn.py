"""DQN with a squared loss and one update a step."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

from benchmarks.sides.jitted import training_trial
from benchmarks.sides.plain.acting import Envs, Step, chosen, epsilon_schedule
from benchmarks.worker import Settings, Trial


def dqn(s: Settings) -> Trial:
    envs, epsilon = Envs(s.env, s.num_envs), epsilon_schedule(s)
    hidden = [layer for width in s.hidden for layer in (nn.Dense(width), nn.relu)]
    network = nn.Sequential([*hidden, nn.Dense(envs.num_actions)])
    rows, warmup = s.capacity // s.num_envs, s.warmup_steps // s.num_envs

    def loss(params: Any, target: Any, batch: Step) -> jax.Array:
        backup = batch.reward + s.gamma * ~batch.terminated * network.apply(target, batch.next_obs).max(-1)
        return jnp.mean((chosen(network.apply(params, batch.obs), batch.action) - backup) ** 2)

    def collect(i: jax.Array, carry: tuple) -> tuple:
        learner, target, ring, obs, state, key = carry
        key, step_key = jax.random.split(key)
        q = network.apply(learner.params, obs)
        obs, state, step = envs.step(step_key, obs, state, q, jnp.where(i < warmup, 1.0, epsilon(i * s.num_envs)))
        ring = jax.tree.map(lambda store, new: store.at[i % rows].set(new), ring, step)
        return learner, target, ring, obs, state, key

    def collect_and_learn(i: jax.Array, carry: tuple) -> tuple:
        learner, target, ring, obs, state, key = collect(i, carry)
        key, sample_key = jax.random.split(key)
        index = jax.random.randint(sample_key, (s.batch_size,), 0, jnp.minimum(i + 1, rows) * s.num_envs)
        batch = jax.tree.map(lambda store: store[index // s.num_envs, index % s.num_envs], ring)
        learner = learner.apply_gradients(grads=jax.grad(loss)(learner.params, target, batch))
        target = optax.periodic_update(learner.params, target, i + 1 - warmup, s.target_period)
        return learner, target, ring, obs, state, key

    def train(key: jax.Array) -> tuple[Any, jax.Array]:
        key, reset_key, init_key = jax.random.split(key, 3)
        obs, state = envs.reset(reset_key)
        params = network.init(init_key, obs)
        learner = TrainState.create(apply_fn=network.apply, params=params, tx=optax.adam(s.learning_rate))
        example = jax.eval_shape(envs.step, key, obs, state, network.apply(params, obs), 1.0)[2]
        ring = jax.tree.map(lambda leaf: jnp.zeros((rows, *leaf.shape), leaf.dtype), example)
        carry = jax.lax.fori_loop(0, warmup, collect, (learner, params, ring, obs, state, key))
        learner = jax.lax.fori_loop(warmup, s.total_steps // s.num_envs, collect_and_learn, carry)[0]
        return learner.params, learner.step

    return training_trial(s, s.env, train, network.apply)
