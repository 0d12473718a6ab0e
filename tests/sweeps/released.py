"""The calls that left the unfinished folders in `stored/unfinished-1`, as a user of version 0.1.0 wrote them.

Each was stopped about halfway. `expected.json` holds what that version's undisturbed runs ended with.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_value as jv

TINY = {"total_steps": 400, "num_envs": 2, "batch_size": 4, "replay.capacity": 16}


def draw(key):
    return jax.random.randint(key, (), 0, 3)


def guessing(show, **options):
    def reset(key):
        return show(draw(key)), draw(key)

    def step(key, cue, action):
        return *reset(key), action == cue, True

    return jv.make_env((reset, step), num_actions=3, **options)


def indices():
    return jv.QLearning(total_steps=400), guessing(lambda cue: cue, num_states=3), None, [0, 1, 2]


def integers():
    env = guessing(lambda cue: jnp.stack([cue, 5]))
    return jv.make_agent("dqn", env, network=jv.MLP((2,)), **TINY), env, None, [[1, 5]]


def images():
    env = guessing(lambda cue: jnp.zeros((6, 5, 5), int).at[cue].set(1))
    agent = jv.make_agent("dqn", env, network=jv.ConvNet((), convolutions=[(1, 4, 1)]), **TINY)
    return agent, env, None, np.arange(150).reshape(1, 6, 5, 5) % 2


def physics():
    env = jv.make_env("CartPole-v1", bins=3, masspole=2.0)
    grid = {"env.masscart": [1.0, 5.0], "env.bounds": [(-1, 1), (-0.1, 0.1)]}
    return jv.QLearning(total_steps=400), env, grid, [40]


def unread(**options):
    env = jv.make_env("Acrobot-v1", bins=2, max_steps=9, **options)
    return jv.QLearning(total_steps=400), env, None, list(range(64))


def horizon():
    env = jv.make_env("DiscountingChain-bsuite", bins=2, bounds=(-1, 2), max_steps=3)
    return jv.QLearning(total_steps=400), env, None, [0, 1, 2, 3]


def plan():
    return jv.Sarsa(total_steps=400, epsilon=0.5, initial_value=1.0), jv.make_env("FrozenLake-v1"), None, [0, 1, 4]


class Subclass(jv.PQN):
    unread: float = 1.0


def rollout():
    sizes = {"total_steps": 400, "num_envs": 2, "rollout_steps": 4, "minibatches": 2}
    return Subclass(network=jv.MLP((2,)), learning_rate=0.01, **sizes), jv.make_env("FrozenLake-v1"), None, [0, 1, 4]
