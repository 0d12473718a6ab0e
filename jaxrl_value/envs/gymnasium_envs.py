"""Gymnasium environments, from an id or a function that makes one."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jaxrl_value.envs.host import HostEnv
from jaxrl_value.errors import InputError, check_count


@dataclasses.dataclass(frozen=True)
class Copies:
    """Makes a vector env of `factory`'s environments."""

    factory: Callable[[], Any]
    max_steps: int | None
    frame_stack: int
    processes: bool

    def one(self) -> Any:
        import gymnasium

        env = self.factory()
        if not isinstance(env, gymnasium.Env):
            raise InputError(f"An environment factory must return one gymnasium.Env, not {type(env).__name__}.")
        if self.max_steps is not None:
            env = gymnasium.wrappers.TimeLimit(env, self.max_steps)
        return gymnasium.wrappers.FrameStackObservation(env, self.frame_stack) if self.frame_stack > 1 else env

    def __call__(self, num_envs: int) -> Any:
        from gymnasium import vector

        make = functools.partial(vector.AsyncVectorEnv, context="spawn") if self.processes else vector.SyncVectorEnv
        return make([self.one] * num_envs, autoreset_mode=vector.AutoresetMode.SAME_STEP)


def from_factory(
    factory: Callable[..., Any], max_steps: int | None, frame_stack: int = 1, processes: bool = False, **options: Any
) -> HostEnv:
    """`options` go to `factory`. With `processes`, each env of a run steps in a process of its own."""
    from gymnasium.wrappers import FrameStackObservation

    check_count("frame_stack", frame_stack, high=255)
    copies = Copies(functools.partial(factory, **options), max_steps, frame_stack, processes)
    try:
        env = copies.one()
    except TypeError as error:
        raise InputError(f"The environment could not be made with the options {options}: {error}") from error
    limit = max_steps or getattr(env.spec, "max_episode_steps", None)
    stack = {}
    if isinstance(env, FrameStackObservation) and env.padding_type in ("reset", "zero") and env.observation_space.shape:
        stack = {"frame_stack": env.stack_size, "zero_padded": env.padding_type == "zero"}
    env.close()
    return HostEnv.of(copies, max_steps=limit, **stack)


def from_id(name: str, max_steps: int | None, **options: Any) -> HostEnv:
    import gymnasium

    limit: dict[str, Any] = {} if max_steps is None else {"max_episode_steps": max_steps}
    try:
        return from_factory(functools.partial(gymnasium.make, name, **limit), None, **options)
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"Gymnasium could not make {name}: {error}") from error
