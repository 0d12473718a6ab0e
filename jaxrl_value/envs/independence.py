"""Checking that the environments from a factory share neither their state nor their chance."""

import collections
import contextlib
import copy
import functools
import inspect
import itertools
import pickle
import random
import sys
import time
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_value.backend.trees import is_key
from jaxrl_value.envs.trials import EPISODES, STEPS, episode, global_draws_undone
from jaxrl_value.errors import InputError
from jaxrl_value.parts.registry import is_own

_ROUNDS = 10  # an environment that ignores its seed passes for a shared one at most once in 4¹⁰ times
_LONG, _SECONDS = 256, 0.1  # the search for a shared container's effect: an episode's steps, and the time for all
_OBJECTS, _ITEMS, _SIZE = 2_000, 64, 100_000  # how much of an environment's data is looked at
_FRAME = 2_000_000  # likewise, the cells of a pandas table
_CONTAINERS = list, dict, set, collections.deque, bytearray
JITTED = type(jax.jit(abs))
_WAY_OUT = "The function must make a new environment, with a simulator of its own, each time it is called."


def check_distinct(envs: Sequence[Any]) -> None:
    if len({id(env.unwrapped) for env in envs}) < len(envs):
        raise InputError(f"The environment's function returned the same instance twice. {_WAY_OUT}")


def check_independent(first: Any, second: Any) -> None:
    """Refuse two adapted environments if using one changes what the other does within an episode."""
    ours, theirs = _held(first), _held(second)
    shared = [pair for key, pair in ours.items() if key in theirs and is_container(pair[1])]
    names = None
    with contextlib.suppress(Exception), global_draws_undone():  # training reports an environment's errors
        names = shared and _culprits(first, second, shared)
    if names:
        raise InputError(
            f"Two environments from this function share their state: both change {names}, so stepping one moves the "
            "other. Make that data anew in __init__ or reset."
        )
    lengths = dict.fromkeys((STEPS, _affordable_steps(first)))  # a shared counter may only show at an episode's end
    if any(_is_disturbed(functools.partial(_in_turns, first, second, steps)) for steps in lengths):
        raise InputError(
            f"Two environments from this function share their state: stepping one moves the other. {_WAY_OUT}"
        )


@global_draws_undone()
def check_seeded(make: Callable[[], Any]) -> None:
    """Refuse environments whose episodes vary by a generator of their own, but alike in all, whatever the seed."""

    def trial(seeds: range, steps: int) -> tuple[list[Any], list[set[bytes]]]:
        with contextlib.closing(make()) as env:
            seen = [(list(episode(env, seed, steps, 0)), generator_states(env)) for seed in seeds]
        return [played for played, _ in seen], [states for _, states in seen]

    if not trial(range(1), 0)[1][0] & trial(range(1, 2), 0)[1][0]:  # the seed reaches every generator
        return
    (episodes, states), (again, others) = (trial(range(i, i + EPISODES), _LONG // 8) for i in (0, EPISODES))
    # The first episode may draw what then stays fixed, such as a map.
    varies = not all(_same(episodes[1], later) for later in episodes[2:])
    if varies and _same(episodes, again) and (states[-1] & others[-1]) - states[1]:
        raise InputError(
            "This environment seeds a random generator of its own and ignores reset's seed, so all copies and all "
            "seeds would play the same episodes. Call super().reset(seed=seed), and draw from self.np_random."
        )


def generator_states(env: Any) -> set[bytes]:
    """The states of the random generators and JAX keys that an environment holds."""
    states = set()
    for _, x in _held(env).values():
        if _is_generator(x):
            states.add(pickle.dumps(x))
        elif isinstance(x, jax.Array) and (is_key(x) or (x.shape, x.dtype) == ((2,), np.uint32)):
            states.add(np.asarray(jax.random.key_data(x)).tobytes())
    return states


def without_frozen_draws(trace: Callable[[], Any], code: Sequence[Any]) -> Any:
    """The result of `trace`, which traces `code`. It is refused if each tracing draws from a generator on the host."""
    held = [x for _, x in held_by(code) if _is_generator(x)]

    def states() -> bytes:
        return pickle.dumps((np.random.get_state(legacy=False), random.getstate(), held))

    for _ in range(2):  # the first may draw what then stays fixed, such as a map
        before, result = states(), trace()
        if states() == before:
            return result
        jax.clear_caches()  # or a jitted function would not run again
    raise InputError(
        "The environment's reset, step or mask draws from np.random or Python's random. JAX runs that code only to "
        "trace it, so every step would get the same draw. Draw from the key with jax.random, and make fixed tables "
        "outside these functions."
    )


def held_by(code: Sequence[Any]) -> list[tuple[str, Any]]:
    """The name and value of what these functions and objects can reach."""
    roots = [inspect.unwrap(getattr(x, "func", x)) for x in code if hasattr(x, "__module__")]
    return list(_reachable([*roots, *code], roots).values())


def names_in(code: types.CodeType) -> list[str]:
    """The globals and attributes that a function names, in its inner functions too."""
    inner = (names_in(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return list(dict.fromkeys(itertools.chain(code.co_names, *inner)))


def _is_generator(x: Any) -> bool:
    return isinstance(x, np.random.Generator | np.random.RandomState) or type(x) is random.Random


def _is_disturbed(trace: Callable[[bool], Any]) -> bool:
    """Whether `trace(False)` repeats itself and `trace(True)` differs, too often for chance."""
    for _ in range(_ROUNDS):
        alone = trace(False)
        if _same(alone, trace(True)) or not all(_same(alone, trace(False)) for _ in range(2)):
            return False
    return True


def _same(first: Any, second: Any) -> bool:
    a, b = jax.tree.leaves(first), jax.tree.leaves(second)
    return len(a) == len(b) and all(np.array_equal(x, y, equal_nan=True) for x, y in zip(a, b, strict=True))


@global_draws_undone()
def _affordable_steps(env: Any) -> int:
    """How many steps of an episode fit into a part of the time for trials."""
    deadline, steps = time.monotonic() + _SECONDS / 4, 0
    with contextlib.suppress(Exception):  # training reports an environment's errors
        for _ in itertools.takewhile(lambda _: time.monotonic() < deadline, episode(env, 0, _LONG)):
            steps += 1
        return max(steps - 1, STEPS)
    return STEPS


@global_draws_undone()
def _in_turns(env: Any, other: Any, steps: int, disturbed: bool) -> list[Any]:
    """The first steps of a seeded episode; if `disturbed`, with those of `other` in between."""
    seen, disturbance = [], episode(other, 1, steps) if disturbed else iter(())
    with contextlib.suppress(*[Exception] * (steps > STEPS)):
        for step in episode(env, 0, steps):
            seen.append(step)
            with global_draws_undone():
                next(disturbance, None)
    return seen


def _culprits(first: Any, second: Any, shared: list[tuple[str, Any]]) -> str | None:
    """The names of the `shared` containers that steps change, if that changes what another environment does.

    Logs and caches change too, so the test is to play an episode from the same contents with and without another.
    """

    @global_draws_undone()
    def trace(seed: int, length: int, contents: list[tuple[Any, Any]], disturbed: bool) -> list[Any]:
        restore(contents)
        seen = []
        for step in episode(first, seed, length, seed):
            seen.append(step)
            if disturbed and len(seen) in (1, length - 1):  # before its first step, and before its last
                with global_draws_undone():
                    list(episode(second, seed + len(seen), length, seed + len(seen)))
        return seen

    deadline = time.monotonic() + _SECONDS
    for seed in range(EPISODES):
        steps = episode(first, seed, _LONG, seed)
        next(steps)
        before = [(name, x, copy.copy(x)) for name, x in shared]
        length = 1 + sum(1 for _ in itertools.takewhile(lambda _: time.monotonic() < deadline, steps))
        if changed := [(name, x, old) for name, x, old in before if content(x) != content(old)]:
            contents, now = [(x, old) for _, x, old in changed], [(x, copy.copy(x)) for _, x, _ in changed]
            try:
                if _is_disturbed(functools.partial(trace, seed, length, contents)):
                    now = contents  # so that the next call finds it too
                    return " and ".join(sorted({name for name, _, _ in changed}))
            finally:
                restore(now)
        if time.monotonic() > deadline:
            break
    return None


def is_container(x: Any) -> bool:
    if type(x) is np.ndarray:
        return x.flags.writeable and x.size <= _SIZE
    if _is_frame(x):
        return x.size <= _FRAME
    return isinstance(x, _CONTAINERS) and len(x) <= _SIZE


def _is_frame(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def content(x: Any) -> Any:
    if _is_frame(x):
        columns = ((name, column.to_numpy()) for name, column in x.items())
        return [(name, column.tobytes()) for name, column in columns if column.dtype != object]
    if isinstance(x, np.ndarray):
        return x.tobytes()
    return x if isinstance(x, set) else list(map(id, [*x, *x.values()] if isinstance(x, dict) else x))


def restore(contents: list[tuple[Any, Any]]) -> None:
    for x, old in contents:
        if isinstance(x, np.ndarray):
            x[...] = old
        elif _is_frame(x):
            x.drop(index=x.index.difference(old.index), columns=x.columns.difference(old.columns), inplace=True)
            x[list(old.columns)] = old
        else:
            x.clear()
            (x.update if isinstance(x, dict | set) else x.extend)(old)


def _held(env: Any) -> dict[int, tuple[str, Any]]:
    """By id, the name and value of what an environment's own code can reach. No other library's object is entered."""
    layers = [env]
    while layers[-1] is not env.unwrapped:
        layers.append(layers[-1].env)
    return _reachable(layers, map(type, layers))


def _reachable(roots: Iterable[Any], code: Iterable[Any]) -> dict[int, tuple[str, Any]]:
    """By id, the name and value of what `roots` reach within the packages of `code`, and the user's own."""
    packages = {"__main__", *map(_package, code)} - {"gymnasium", "jaxrl_value"}
    queue = collections.deque(("self", root) for root in roots)
    found: dict[int, tuple[str, Any]] = {}
    while queue and len(found) < _OBJECTS:
        name, x = queue.popleft()
        if id(x) not in found and name != "metadata" and not isinstance(x, int | float | str | None):
            found[id(x)] = name, x
            queue.extend(_parts(name, x, packages))
    return found


def _package(x: Any) -> str:
    return str(x.__module__).partition(".")[0]


def _parts(name: str, x: Any, packages: set[str]) -> Iterable[tuple[str, Any]]:
    if isinstance(x, (tuple, *_CONTAINERS)):
        return [(name, item) for item in itertools.islice(x.values() if isinstance(x, dict) else x, _ITEMS)]
    if isinstance(x, types.MethodType | classmethod | staticmethod):
        return [(name, x.__func__), (name, getattr(x, "__self__", None))]
    if isinstance(x, functools.partial):
        return [(name, x.func), (name, x.args), (name, x.keywords)]
    if isinstance(x, JITTED):
        return [(name, getattr(x, "__wrapped__", None))]
    code = x if isinstance(x, type | types.FunctionType) else type(x)
    if _package(code) not in packages and code is not types.SimpleNamespace and not is_own(code):
        return []
    if isinstance(x, types.FunctionType):
        cells = zip(x.__code__.co_freevars, x.__closure__ or (), strict=True)
        closed = [(free, cell.cell_contents) for free, cell in cells if cell != types.CellType()]
        return [*closed, *((used, x.__globals__.get(used)) for used in names_in(x.__code__)), (name, x.__defaults__)]
    members = getattr(x, "__dict__", {})
    named = [pair for pair in members.items() if not pair[0].startswith("__")]
    return [*named, (name, x.__bases__ if isinstance(x, type) else (members, type(x)))]
