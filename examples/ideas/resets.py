"""Periodic resets (Nikishin et al. 2022): fresh weights and optimiser state, while the replay ring stays."""

import jax

import jaxrl_value as jv


@jv.register
class Resets(jv.Addition):
    period: int = 5_000  # gradient updates
    keep: float = 0.0  # of the old weights; above 0, this is shrink and perturb

    def after_update(self, context, learner):
        def reset(old):
            new = context.new_learner(context.key)
            params = jax.tree.map(lambda a, b: self.keep * a + (1 - self.keep) * b, old.params, new.params)
            return old.replace(params=params, optimizer=new.optimizer)

        is_due = (learner.updates % self.period == 0) & (context.progress.fraction < 0.8)  # leave time to recover
        return context.state, jv.when(is_due, reset, learner)


if __name__ == "__main__":
    env = jv.make_env("CartPole-v1")
    agent = jv.make_agent("dqn", env, additions=[Resets(period=3_000)])
    print(jv.train(agent, env, seeds=4, grid={"additions.Resets.keep": [0.0, 0.5]}).summary())
