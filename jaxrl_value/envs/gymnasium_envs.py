"""Gymnasium environments, from an id or a function that makes one."""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import signal
from collections.abc import Callable
from typing import Any

from jaxrl_value.envs.host import HostEnv
from jaxrl_value.envs.independence import check_distinct, check_independent, check_seeded, generator_states
from jaxrl_value.envs.trials import check_limit, check_precision
from jaxrl_value.envs.wrappers import with_stacked_mask
from jaxrl_value.errors import InputError, NoEffect, check_flag, check_flags

_VECTOR: dict[str, Any] = {"autoreset_mode": "SameStep", "copy": False}
_GRACE_SECONDS = 60


@dataclasses.dataclass(frozen=True)
class Copies:
    """Makes a vector env of `factory`'s environments."""

    factory: Callable[[], Any]
    max_steps: int | None
    frame_stack: int
    processes: bool
    legacy_masks: bool = False

    def adapted(self) -> Any:
        import gymnasium

        from jaxrl_value.envs.gymnasium_wrappers import Adapter

        env = self.factory()
        if not isinstance(env, gymnasium.Env):
            raise InputError(f"An environment factory must return one gymnasium.Env, not {type(env).__name__}.")
        return Adapter(env, self.max_steps, self.legacy_masks)

    def one(self) -> Any:
        from gymnasium import wrappers

        env = self.adapted() if self.max_steps is None else wrappers.TimeLimit(self.adapted(), int(self.max_steps))
        return wrappers.FrameStackObservation(env, self.frame_stack) if self.frame_stack > 1 else env

    def here(self, num_envs: int) -> Any:
        """A vector env in this process."""
        from gymnasium import vector

        envs = vector.SyncVectorEnv([self.one] * num_envs, **_VECTOR)
        check_distinct(envs.envs)
        return envs

    def _in_worker(self, parent: int) -> Any:
        """Ctrl-C and a scheduler's SIGTERM reach the workers too, which must last until the run is saved."""
        if os.getpid() != parent:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_GRACE_SECONDS))
        return self.one()

    def __call__(self, num_envs: int) -> Any:
        from gymnasium import vector

        if not self.processes:
            return self.here(num_envs)
        if getattr(multiprocessing.current_process(), "_inheriting", False):
            os._exit(1)  # a worker that is importing the main script has come this far; its parent says why
        try:
            return vector.AsyncVectorEnv(
                [functools.partial(self._in_worker, os.getpid())] * num_envs, context="spawn", **_VECTOR
            )
        except (EOFError, ConnectionError):
            raise InputError(
                "An environment's process ended as it started. With processes=True, each imports your script again, "
                'so put the calls of make_env and train under `if __name__ == "__main__":`.'
            ) from None


def from_factory(
    factory: Callable[..., Any], max_steps: int | None, frame_stack: int = 1, processes: bool = False, **options: Any
) -> HostEnv:
    """`options` go to `factory`. With `processes`, each env of a run steps in a process of its own."""
    from gymnasium.wrappers import FrameStackObservation

    check_flag("processes", processes)
    check_flags(factory, options)
    copies = Copies(functools.partial(factory, **options), max_steps, frame_stack, processes)
    try:
        env = copies.adapted()
    except TypeError as error:
        raise InputError(f"The environment could not be made with the options {options}: {error}") from error
    with contextlib.closing(env):
        check_limit(env, max_steps)
        has_generators = bool(generator_states(env))
        if not processes:
            _check_copies(env, copies)
        check_precision(env)
        if is_ambiguous := env.actions.has_ambiguous_masks:
            env.reset(seed=0)
    if has_generators:
        check_seeded(copies.adapted)
    stack, own = {}, env.env
    if frame_stack > 1 and own.observation_space.shape is not None:
        stack = {"frame_stack": frame_stack}
    elif (
        isinstance(own, FrameStackObservation) and own.padding_type in ("reset", "zero") and own.observation_space.shape
    ):
        stack = {"frame_stack": own.stack_size, "zero_padded": own.padding_type == "zero"}
    made = HostEnv.of(copies, env.actions, max_steps=max_steps or getattr(own.spec, "max_episode_steps", None), **stack)
    spec = made.spec.with_spaces(
        mask_path=next(iter(env.mask_paths), None), joined_masks=is_ambiguous and env.joined_masks
    )
    return made.replace(spec=with_stacked_mask(spec) if frame_stack > 1 else spec)


def _check_copies(first: Any, copies: Copies) -> None:
    try:
        second = copies.adapted()
    except Exception:  # a simulator may allow one instance at a time, and then none shares its state
        return
    with contextlib.closing(second):
        check_distinct([first, second])
        check_independent(first, second)


def from_id(name: str, max_steps: int | None, **options: Any) -> HostEnv:
    import gymnasium

    if max_steps is not None and "max_episode_steps" in options:
        raise NoEffect("max_episode_steps", "beside max_steps")
    limit: dict[str, Any] = {} if max_steps is None else {"max_episode_steps": int(max_steps)}
    try:
        if name in gymnasium.registry and (made := gymnasium.spec(name).entry_point):
            check_flags(made if callable(made) else gymnasium.envs.registration.load_env_creator(made), options)
        env = from_factory(functools.partial(gymnasium.make, name, **limit), None, **options)
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"Gymnasium could not make {name}: {error}") from error
    if limit:
        with contextlib.closing(env.vector.adapted()) as one:  # type: ignore[attr-defined]
            check_limit(one, max_steps)
    return env
