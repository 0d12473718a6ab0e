"""Random network distillation (Burda et al. 2019): a bonus where a predictor has not yet learned a random network."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxrl_value as jv

NETWORK = nn.Sequential([jv.MLP((64,)), nn.Dense(16)])


@jv.register
class RND(jv.Addition):
    scale: float = 1.0

    def init(self, context, inputs, features):
        return tuple(NETWORK.init(key, inputs) for key in jax.random.split(context.key))  # trained, and fixed

    def novelty(self, context, obs):
        inputs = context.inputs(obs)
        return jnp.square(NETWORK.apply(context.params, inputs) - NETWORK.apply(context.state, inputs)).sum(-1)

    def observe(self, context, step):
        return context.state, step._replace(reward=step.reward + self.scale * self.novelty(context, step.next_obs))

    def loss(self, context, batch, outputs):
        error = self.novelty(context, batch.obs).mean()
        return error, {"novelty": error}


if __name__ == "__main__":
    env = jv.make_env("MountainCar-v0")
    agent = jv.make_agent("pqn", env, additions=[RND()], epsilon=0.05)
    print(jv.train(agent, env, seeds=4, grid={"additions.RND.scale": [0, 1]}).summary())
