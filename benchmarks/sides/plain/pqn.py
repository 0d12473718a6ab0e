"""PQN (Gallici et al., 2024) with the MinAtar network."""

from typing import Any

import flax.linen as nn
import jax
import optax
from flax.training.train_state import TrainState

from benchmarks.sides.jitted import training_trial
from benchmarks.sides.plain.acting import Envs, Step, chosen, epsilon_schedule
from benchmarks.worker import Settings, Trial


class Network(nn.Module):
    num_actions: int

    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        x = nn.relu(nn.LayerNorm()(nn.Conv(16, (3, 3), padding="VALID")(obs)))
        x = nn.relu(nn.LayerNorm()(nn.Dense(128)(x.reshape(len(x), -1))))
        return nn.Dense(self.num_actions)(x)


def lambda_returns(s: Settings, steps: Step, values: jax.Array, last: jax.Array) -> jax.Array:
    def back(later: tuple, now: tuple[Step, jax.Array]) -> tuple[tuple, jax.Array]:
        (next_return, next_value), (step, value) = later, now
        mixed = s.trace_decay * next_return + (1 - s.trace_decay) * next_value
        target = step.reward + s.gamma * ~(step.terminated | step.truncated) * mixed
        return (target, value), target

    return jax.lax.scan(back, (last, last), (steps, values), reverse=True)[1]


def pqn(s: Settings) -> Trial:
    envs, epsilon = Envs(s.env, s.num_envs), epsilon_schedule(s)
    network = Network(envs.num_actions)
    size = s.num_envs * s.rollout_steps

    def loss(params: Any, obs: jax.Array, action: jax.Array, target: jax.Array) -> jax.Array:
        return optax.l2_loss(chosen(network.apply(params, obs), action), target).mean()

    def iteration(i: jax.Array, carry: tuple) -> tuple:
        learner, obs, state, key = carry
        key, act_key, shuffle_key = jax.random.split(key, 3)

        def act(carry: tuple, key: jax.Array) -> tuple[tuple, tuple]:
            q = network.apply(learner.params, carry[0])
            obs, state, step = envs.step(key, *carry, q, epsilon(i * size))
            return (obs, state), (step, q.max(-1))

        (obs, state), (steps, values) = jax.lax.scan(act, (obs, state), jax.random.split(act_key, s.rollout_steps))
        last = network.apply(learner.params, obs).max(-1)
        targets = lambda_returns(s, steps, values, last)
        data = [x.reshape(size, *x.shape[2:]) for x in (steps.obs, steps.action, targets)]

        def learn(learner: TrainState, index: jax.Array) -> tuple[TrainState, None]:
            return learner.apply_gradients(grads=jax.grad(loss)(learner.params, *(x[index] for x in data))), None

        order = jax.vmap(lambda key: jax.random.permutation(key, size))(jax.random.split(shuffle_key, s.epochs))
        return jax.lax.scan(learn, learner, order.reshape(s.epochs * s.minibatches, -1))[0], obs, state, key

    def train(key: jax.Array) -> tuple[Any, jax.Array]:
        key, reset_key, init_key = jax.random.split(key, 3)
        obs, state = envs.reset(reset_key)
        optimizer = optax.chain(optax.clip_by_global_norm(s.max_grad_norm), optax.radam(s.learning_rate))
        learner = TrainState.create(apply_fn=network.apply, params=network.init(init_key, obs), tx=optimizer)
        learner = jax.lax.fori_loop(0, s.total_steps // size, iteration, (learner, obs, state, key))[0]
        return learner.params, learner.step

    # On a CPU, one seed after another is faster than a vmapped convolution.
    return training_trial(s, s.env, train, network.apply, vectorize=jax.default_backend() != "cpu")
