"""HL-Gauss (Farebrother et al. 2024): classify the return, toward a Gaussian around its scalar target."""

import jax
import jax.numpy as jnp

import jaxrl_value as jv


@jv.register
class HLGauss(jv.Categorical):
    sigma: float = 0.75  # in gaps between atoms

    def loss(self, prediction, fractions, target):
        y, gap = target.mean(self), self.support[1] - self.support[0]
        edges = self.support[:-1] + gap / 2
        below = jax.scipy.stats.norm.cdf(edges, y[:, None], self.sigma * gap)
        wanted = jnp.diff(below, prepend=0.0, append=1.0)  # the outermost atoms take the tails
        return jv.losses.cross_entropy(prediction, wanted), abs(y - self.mean(prediction))


jv.register_agent("hl_gauss", "c51", value=HLGauss())

if __name__ == "__main__":
    env = jv.make_env("CartPole-v1")
    print(jv.train(jv.make_agent("hl_gauss", env), env, seeds=4, grid={"value.sigma": [0.5, 1.0]}).summary())
