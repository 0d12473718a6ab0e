"""Atari games from ale-py, whose vector env does the standard preprocessing."""

import functools
import inspect
import re
from typing import Any

from jaxrl_value.envs.host import HostEnv
from jaxrl_value.errors import InputError, NoEffect, check_count, check_flag, check_number, unknown

# Ours to set. Rewards are clipped by the agent, so that logged returns are the game's score.
_FIXED = {
    "autoreset_mode": "SameStep",
    "reward_clipping": False,
    "batch_size": 0,
    "continuous": False,
    "continuous_action_threshold": 0.5,
}
# Both ask that a lost life cut the target. Left to ale-py, the first restarts the game and the second splits its score.
_LIVES = "episodic_life", "life_loss_info"
_LIMIT = "max_num_frames_per_episode"


def is_id(name: str) -> bool:
    """Whether `name` asks for a game with the standard preprocessing."""
    return name.startswith("ALE/") or bool(re.fullmatch(r"\w+NoFrameskip-v\d", name))


def from_id(name: str, max_steps: int | None, **options: Any) -> HostEnv:
    """`options` go to `ale_py.vector_env.AtariVectorEnv`, over those that the id registers."""
    import gymnasium

    try:
        from ale_py.vector_env import AtariVectorEnv
    except ImportError:
        raise InputError(
            f"{name} needs the atari extra. In the project's folder, run: pip install '.[atari]' "
            "(or: pip install ale-py)"
        ) from None
    if name not in gymnasium.registry:
        raise unknown("environment", name, filter(is_id, gymnasium.registry))
    defaults = {key: p.default for key, p in inspect.signature(AtariVectorEnv).parameters.items() if key != "num_envs"}
    for key, value in options.items():
        if key in _FIXED and key in defaults:
            raise NoEffect(key, "here, since the library sets it")
        if key not in defaults:
            raise unknown("environment option", key, defaults.keys() - _FIXED, {"frame_stack": "stack_num"}.get(key))
        _check(key, value, defaults[key])
    # The frame skip of a NoFrameskip id is left to the preprocessing.
    registered = {key: value for key, value in gymnasium.spec(name).kwargs.items() if key != "frameskip"}
    settings: dict[str, Any] = defaults | registered | options | _FIXED
    lives = any(settings[key] for key in _LIVES)
    settings |= dict.fromkeys(_LIVES, False)
    if max_steps is not None:
        if _LIMIT in options:
            raise NoEffect(_LIMIT, "beside max_steps")
        settings[_LIMIT] = max_steps * settings["frameskip"]
    limit = -(-settings[_LIMIT] // settings["frameskip"])
    vector = functools.partial(AtariVectorEnv, settings.pop("game"), **settings)
    return HostEnv.of(vector, max_steps=limit, frame_stack=settings["stack_num"], zero_padded=True).replace(lives=lives)


def _check(name: str, value: Any, default: Any) -> None:
    if isinstance(default, bool):
        check_flag(name, value)
    elif isinstance(default, int):
        check_count(name, value, 0 if name == "noop_max" else min(default, 1))
    elif isinstance(default, float):
        check_number(name, value, 0, 1)
