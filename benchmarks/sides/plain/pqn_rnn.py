"""Recurrent PQN with flax's GRU. A minibatch is the whole rollouts of some envs."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

from benchmarks.sides.jitted import training_trial
from benchmarks.sides.plain.acting import Envs, chosen, epsilon_schedule
from benchmarks.sides.plain.pqn import lambda_returns
from benchmarks.worker import Settings, Trial


class Network(nn.Module):
    num_actions: int
    width: int

    @nn.compact
    def __call__(self, hidden: jax.Array, obs: jax.Array, first: jax.Array) -> tuple[jax.Array, jax.Array]:
        def step(cell: nn.GRUCell, hidden: jax.Array, given: tuple) -> tuple:
            return cell(jnp.where(given[1][:, None], 0, hidden), given[0])

        x = nn.relu(nn.LayerNorm()(nn.Dense(self.width)(obs)))
        unroll = nn.scan(step, variable_broadcast="params", split_rngs={"params": False})
        # Orthogonal weights for several seeds at once can deadlock jaxlib's LAPACK calls on two cores.
        cell = nn.GRUCell(self.width, recurrent_kernel_init=nn.initializers.lecun_normal())
        hidden, x = unroll(cell, hidden, (x, first))
        return hidden, nn.Dense(self.num_actions)(x)


def pqn_rnn(s: Settings) -> Trial:
    envs, epsilon = Envs(s.env, s.num_envs), epsilon_schedule(s)
    network, size = Network(envs.num_actions, s.width), s.num_envs * s.rollout_steps

    def q_values(params: Any, obs: jax.Array, hidden: jax.Array, first: Any = False) -> tuple[jax.Array, jax.Array]:
        hidden, q = network.apply(params, hidden, obs[None], jnp.broadcast_to(first, (1, len(obs))))
        return q[0], hidden

    def loss(params: Any, hidden: jax.Array, obs: jax.Array, first: jax.Array, action: Any, target: Any) -> jax.Array:
        q = network.apply(params, hidden, obs, first)[1]
        return optax.l2_loss(chosen(q.reshape(action.size, -1), action.ravel()), target.ravel()).mean()

    def iteration(i: jax.Array, carry: tuple) -> tuple:
        learner, start, key = carry
        key, act_key, shuffle_key = jax.random.split(key, 3)

        def act(now: tuple, key: jax.Array) -> tuple[tuple, tuple]:
            obs, hidden, first, state = now
            q, hidden = q_values(learner.params, obs, hidden, first)
            obs, state, step = envs.step(key, obs, state, q, epsilon(i * size))
            return (obs, hidden, step.terminated | step.truncated, state), (step, first, q.max(-1))

        end, (steps, firsts, values) = jax.lax.scan(act, start, jax.random.split(act_key, s.rollout_steps))
        targets = lambda_returns(s, steps, values, q_values(learner.params, *end[:3])[0].max(-1))

        def learn(learner: TrainState, index: jax.Array) -> tuple[TrainState, None]:
            batch = (x[:, index] for x in (steps.obs, firsts, steps.action, targets))
            return learner.apply_gradients(grads=jax.grad(loss)(learner.params, start[1][index], *batch)), None

        order = jax.vmap(lambda key: jax.random.permutation(key, s.num_envs))(jax.random.split(shuffle_key, s.epochs))
        return jax.lax.scan(learn, learner, order.reshape(s.epochs * s.minibatches, -1))[0], end, key

    def train(key: jax.Array) -> tuple[Any, jax.Array]:
        key, reset_key, init_key = jax.random.split(key, 3)
        (obs, state), hidden, first = (
            envs.reset(reset_key),
            jnp.zeros((s.num_envs, s.width)),
            jnp.ones(s.num_envs, bool),
        )
        optimizer = optax.chain(optax.clip_by_global_norm(s.max_grad_norm), optax.radam(s.learning_rate))
        params = network.init(init_key, hidden, obs[None], first[None])
        learner = TrainState.create(apply_fn=network.apply, params=params, tx=optimizer)
        learner = jax.lax.fori_loop(0, s.total_steps // size, iteration, (learner, (obs, hidden, first, state), key))[0]
        return learner.params, learner.step

    vectorize = jax.default_backend() != "cpu"  # there, one seed after another is faster
    return training_trial(s, s.env, train, q_values, vectorize, jnp.zeros((s.episodes, s.width)))
