"""Random network distillation (Burda et al. 2019): a bonus where a predictor has not yet learned a random network."""

import flax.linen as nn
import jax

import jaxrl_value as jv

NETWORK = nn.Sequential([jv.MLP((64,)), nn.Dense(16)])


@jv.register
class RND(jv.Addition):
    scale: float = 0.01

    def init(self, context, inputs, features):
        predictor, target = (NETWORK.init(key, inputs) for key in jax.random.split(context.key))
        return predictor, {"target": target, "usual": 1.0}  # the weights that are trained, and the state

    def novelty(self, context, obs):
        predicted, wanted = (NETWORK.apply(x, context.inputs(obs)) for x in (context.params, context.state["target"]))
        return ((predicted - wanted) ** 2).mean(-1)

    def observe(self, context, step):
        novelty = self.novelty(context, step.next_obs)
        usual = 0.99 * context.state["usual"] + 0.01 * novelty.mean() + 1e-6
        return context.state | {"usual": usual}, step._replace(reward=step.reward + self.scale * novelty / usual)

    def loss(self, context, batch, outputs):
        return (error := self.novelty(context, batch.obs).mean()), {"novelty": error}


if __name__ == "__main__":
    env = jv.make_env("DeepSea-bsuite", size=14)
    print(jv.train(jv.make_agent("pqn", env, additions=[RND()]), env, 4, {"additions.RND.scale": [0, 0.01]}).summary())
