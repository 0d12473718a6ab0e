"""An auxiliary loss with its own weights and metric: the torso's features must also predict the reward."""

import jax.numpy as jnp

import jaxrl_value as jv


@jv.register
class RewardModel(jv.Addition):
    scale: float = 1.0

    def init(self, context, inputs, features):
        return jnp.zeros((context.spec.num_actions, features.shape[1])), None  # weights, and no state

    def loss(self, context, batch, outputs):
        predicted = (outputs.features * context.params[batch.action]).sum(-1)
        error = jnp.square(predicted - batch.reward).mean()
        return self.scale * error, {"reward_error": error}


if __name__ == "__main__":
    env = jv.make_env("Catch-bsuite")
    agent = jv.make_agent("pqn", env, additions=[RewardModel()])
    runs = jv.train(agent, env, seeds=4, grid={"additions.RewardModel.scale": [0.1, 1.0]})
    print(runs.summary(), runs.metrics["reward_error"][:, -1], sep="\n")
