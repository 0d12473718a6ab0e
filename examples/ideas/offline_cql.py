"""Conservative Q-learning (Kumar et al. 2020) from logged transitions, with no environment."""

import jax
import jax.numpy as jnp

import jaxrl_value as jv


class CQL(jv.Addition):
    alpha: float = 1.0

    def loss(self, context, batch, outputs):
        gap = (jax.nn.logsumexp(outputs.q, -1) - outputs.taken).mean()
        return self.alpha * gap, {"gap": gap}


def fit(agent, logged, spec, key):
    def update(state, key):
        rows = jax.random.randint(jax.random.fold_in(key, 0), (agent.batch_size,), 0, len(logged.action))
        return agent.learn(state, key, jv.Batch.of(jax.tree.map(lambda x: x[rows], logged), agent.gamma))[0], None

    return agent.policy(jax.lax.scan(update, agent.init(key, spec), jax.random.split(key, agent.total_steps))[0])


if __name__ == "__main__":  # A corridor in which each step costs 1. Of four actions, the log has only left and right.
    at, right = jnp.arange(200) // 2 % 8, jnp.arange(200) % 2
    after = jnp.maximum(at + 2 * right - 1, 0)
    logged = jv.Transition(at, right, -jnp.ones(200), after, after == 8, jnp.zeros(200, bool))
    for additions in [], [CQL()]:
        agent = jv.DQN(network=jv.MLP((32,)), additions=additions, target_period=50, total_steps=3_000)
        policy = fit(agent, logged, jv.Spec.of(0, num_actions=4, num_states=9), jax.random.key(0))
        print("CQL" if additions else "DQN", "takes", policy(jnp.arange(8)))
