"""Use the replay ring alone: prioritized three-step windows over four envs."""

import jax
import jax.numpy as jnp

import jaxrl_value as jv

replay = jv.PrioritizedReplay(capacity=1_000, alpha=1.0)
ring = replay.init(jv.Spec.of(jnp.zeros(2), num_actions=3), num_envs=4, n_step=3)


def add(ring, time):
    """Episodes of five steps that pay 1 each, cut by a time limit."""
    obs, ones = jnp.full((4, 2), time % 5, float), jnp.ones(4, int)
    step = jv.Transition(obs, ones, reward=ones, next_obs=obs + 1, terminated=ones == 0, truncated=obs[:, 0] == 4)
    return replay.add(ring, step), None


ring, _ = jax.lax.scan(add, ring, jnp.arange(100))
batch = replay.sample(ring, jax.random.key(0), batch_size=64, gamma=0.5)
target = batch.reward + batch.discount * 8.0  # put your own value of batch.next_obs here
ring = replay.reprioritize(ring, batch.index, target - 3.0)
print("Targets:", sorted(set(target.tolist())))
