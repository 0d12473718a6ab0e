"""Stable-Baselines3's DQN. Its virtualenv needs `stable-baselines3 ale-py opencv-python-headless`."""

from typing import Any

import ale_py
import gymnasium
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

from benchmarks.worker import Settings, Trial, serve


def dqn(s: Settings) -> Trial:
    pixels = s.hidden is None
    steps_per_update = round(1 / s.updates_per_step)
    if not pixels:
        torch.set_num_threads(1)  # more only slow a small network down

    def make_envs() -> VecEnv:
        if pixels:
            return VecFrameStack(make_atari_env(s.env, s.num_envs, env_kwargs={"frameskip": 1}), 4)
        return make_vec_env(s.env.removeprefix("gymnasium:"), s.num_envs)

    def train(steps: int) -> DQN:
        return DQN(
            "CnnPolicy" if pixels else "MlpPolicy",
            make_envs(),
            policy_kwargs=None if pixels else {"net_arch": s.hidden},
            learning_rate=s.learning_rate,
            buffer_size=s.capacity,
            learning_starts=s.warmup_steps,
            batch_size=s.batch_size,
            gamma=s.gamma,
            train_freq=steps_per_update,
            target_update_interval=s.target_period * steps_per_update * s.num_envs,
            exploration_initial_eps=s.epsilon_start,
            exploration_final_eps=s.epsilon_end,
            exploration_fraction=s.epsilon_fraction,
            max_grad_norm=s.max_grad_norm,
            seed=0,
        ).learn(steps)

    def inspect(model: DQN) -> dict[str, Any]:
        scores = [float(evaluate_policy(model, make_envs(), s.episodes)[0])] if s.episodes else []
        return {"updates": model._n_updates, "scores": scores}

    return Trial(s.total_steps, lambda: train(s.total_steps), inspect, lambda: train(s.warmup_steps + steps_per_update))


if __name__ == "__main__":
    gymnasium.register_envs(ale_py)
    serve(["stable-baselines3", "torch", "gymnasium", "ale-py"], dqn=dqn)
