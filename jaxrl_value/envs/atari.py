"""Atari games from ale-py, whose vector env does the standard preprocessing."""

import functools
import inspect
from typing import Any

from jaxrl_value.envs.host import HostEnv
from jaxrl_value.errors import InputError, unknown

# Ours to set: rewards are clipped by the agent, so that logged returns are the game's score.
_FIXED = {"autoreset_mode": "SameStep", "reward_clipping": False, "batch_size": 0, "continuous": False}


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
        raise unknown("environment", name, (known for known in gymnasium.registry if known.startswith("ALE/")))
    defaults = {key: p.default for key, p in inspect.signature(AtariVectorEnv).parameters.items() if key != "num_envs"}
    for key in options.keys() - (defaults.keys() - _FIXED.keys()):
        raise unknown("environment option", key, defaults.keys() - _FIXED.keys())
    settings: dict[str, Any] = defaults | gymnasium.spec(name).kwargs | options | _FIXED
    if max_steps is not None:
        settings["max_num_frames_per_episode"] = max_steps * settings["frameskip"]
    limit = settings["max_num_frames_per_episode"] // settings["frameskip"]
    vector = functools.partial(AtariVectorEnv, settings.pop("game"), **settings)
    return HostEnv.of(vector, max_steps=limit, frame_stack=settings["stack_num"], zero_padded=True)
