"""rejax's DQN. Its virtualenv needs `rejax gymnax==0.0.9`."""

from typing import Any

import jax
from rejax import DQN

from benchmarks.sides.jitted import training_trial
from benchmarks.worker import Settings, Trial, serve


def dqn(s: Settings) -> Trial:
    algorithm = DQN.create(
        env=s.env,
        agent_kwargs={"activation": "relu"},
        total_timesteps=s.total_steps,
        num_envs=s.num_envs,
        buffer_size=s.capacity,
        fill_buffer=s.warmup_steps - 1,
        batch_size=s.batch_size,
        learning_rate=s.learning_rate,
        gamma=s.gamma,
        ddqn=False,
        target_update_freq=s.target_period * s.num_envs,
        polyak=0.0,
        eps_start=s.epsilon_start,
        eps_end=s.epsilon_end,
        exploration_fraction=s.epsilon_fraction,
        eval_freq=s.total_steps,
        skip_initial_evaluation=True,
    )
    network = algorithm.agent.clone(hidden_layer_sizes=tuple(s.hidden))  # `create` fixes the sizes
    algorithm = algorithm.replace(agent=network, eval_callback=lambda *_: ())

    def train(key: jax.Array) -> tuple[Any, jax.Array]:
        learner = algorithm.train(key)[0].q_ts
        return learner.params, learner.step

    return training_trial(s, s.env, train, network.apply)


if __name__ == "__main__":
    serve(["rejax", "jax", "gymnax"], dqn=dqn)
