"""What the wrappers of a Gymnasium environment do to its table."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

from jaxrl_value.errors import InputError

# Their steps and resets leave the table as it is. A one-hot observation still shows its state's number.
_HARMLESS = (
    gymnasium.Wrapper,
    wrappers.FlattenObservation,
    wrappers.HumanRendering,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
    wrappers.TimeLimit,
)


def apply_wrappers(env: Any, reward: np.ndarray) -> tuple[np.ndarray, int | None]:
    """The rewards as `env` pays them, and its time limit. A wrapper whose effect no table can show is refused."""
    if not isinstance(env, gymnasium.Wrapper):
        return reward, None
    wrapper: Any = env
    reward, limit = apply_wrappers(wrapper.env, reward)
    if _acts_as(wrapper, wrappers.TransformReward):
        return _transform(wrapper, reward), limit
    if not any(_acts_as(wrapper, kind) for kind in _HARMLESS):
        raise _refusal(wrapper, "may change rewards, actions, observations or endings")
    if isinstance(env, wrappers.TimeLimit):
        limit = min(wrapper._max_episode_steps, limit or wrapper._max_episode_steps)
    return reward, limit


def _acts_as(wrapper: Any, kind: type) -> bool:
    hooks = [hook for hook in ("step", "reset", "reward", "observation") if hasattr(kind, hook)]
    return isinstance(wrapper, kind) and all(getattr(type(wrapper), hook) is getattr(kind, hook) for hook in hooks)


def _transform(wrapper: Any, reward: np.ndarray) -> np.ndarray:
    values, index = np.unique(reward, return_inverse=True)
    paid, again = (np.array([wrapper.reward(value) for value in values.tolist()]) for _ in range(2))
    if not np.array_equal(paid, again, equal_nan=True):
        raise _refusal(wrapper, "turns one reward into different ones")
    return paid[index]


def _refusal(wrapper: Any, reason: str) -> InputError:
    return InputError(
        f"The wrapper {type(wrapper).__name__} {reason}, which the table P does not show. "
        "Pass env.unwrapped for the model without it, and give other rewards with mdp.replace(reward=...)."
    )
