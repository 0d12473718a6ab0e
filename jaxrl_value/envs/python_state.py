"""Refusing JAX functions whose results depend on Python data that they change, which tracing would freeze."""

import collections
import contextlib
import copy
import functools
import itertools
import time
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl_value.envs.independence import JITTED, content, held_by, is_container, names_in, restore
from jaxrl_value.errors import InputError
from jaxrl_value.parts.registry import is_own

_REPEATS, _SECONDS = 4, 0.5  # calls in a row, and the time for the jumps after them
_FAR, _ENTRIES = 100_003, 2_000  # the longest jump, in calls; how much of a dict is looked at
_WHOLE = object()  # the key of a container's contents


class _Place(NamedTuple):
    """An attribute, a dict's entry or a container's contents, with its value at one time."""

    name: str
    holder: Any
    key: Any
    value: Any

    def holds(self, other: "_Place | None") -> bool:
        if other is None or self.key is _WHOLE:
            return other is not None and bool(content(self.value) == content(other.value))
        return self.value is other.value

    def put(self, value: Any) -> None:
        if self.key is _WHOLE:
            restore([(self.holder, value)])
        elif isinstance(self.holder, dict):
            self.holder[self.key] = value
        else:
            with contextlib.suppress(AttributeError):  # a frozen object
                setattr(self.holder, self.key, value)


_Snapshot = dict[tuple[int, Any], _Place]


class PythonState:
    """The data that `code` can reach. Counters, logs and caches may change, as long as no result changes with them."""

    def __init__(self, code: Sequence[Any]) -> None:
        self._code = code
        self._last = self._snapshot()
        self._changed = any(isinstance(x, Iterator) for x in self._held)  # whose position cannot be seen

    def look(self) -> None:
        """Note whether anything has changed. A step may undo what a reset did, so look after each."""
        before, self._last = self._last, self._snapshot()
        self._changed |= bool(_changes(before, self._last))

    def check(self, reset: Callable[[], Any], step: Callable[[], Any]) -> None:
        """Each of the two traces its function anew, and gives what that computes."""
        self.look()
        if not self._changed:
            return
        try:
            self._anew(reset)
            self._check_steady(step)
            self._check_steady(lambda: (reset(), step()))
        finally:
            self._go_back(self._last)
            self._anew(lambda: None)

    def _check_steady(self, function: Callable[[], Any]) -> None:
        call, start = functools.partial(self._anew, function), self._snapshot()
        first, before = call(), self._snapshot()
        is_steady, after = call() == first, self._snapshot()
        is_steady = is_steady and all(call() == first for _ in range(_REPEATS))
        moves = [(before[key].value, after[key]) for key in _changes(before, after) if key in before]
        deadline = time.monotonic() + _SECONDS
        for calls in _jumps(moves, self._numbers(after)) if is_steady else ():
            with contextlib.suppress(Exception):  # the data may never get there
                for old, place in moves:
                    place.put(_ahead(old, place.value, calls))
                is_steady = call() == first == call()
            if not is_steady or time.monotonic() > deadline:
                break
        self._go_back(after)
        if not is_steady:
            raise frozen([after[key].name for key in _changes(start, after) + _changes(before, after)])

    def _anew(self, function: Callable[[], Any]) -> Any:
        for x in self._held:
            if isinstance(x, JITTED) and is_own(x):  # or its Python would not run again
                x.clear_cache()  # type: ignore[attr-defined]
        return function()

    def _go_back(self, then: _Snapshot) -> None:
        for key in _changes(self._snapshot(), then):
            then[key].put(then[key].value)

    def _snapshot(self) -> _Snapshot:
        held = held_by(self._code)
        self._held = [x for _, x in held]
        return {(id(place.holder), place.key): place for pair in held for place in _places(*pair)}

    def _numbers(self, now: _Snapshot) -> set[float]:
        """Those that a counter may be compared with."""
        written = [x.__code__.co_consts for x in self._held if isinstance(x, types.FunctionType) and is_own(x)]
        return {0, *(x for x in itertools.chain(*written, (p.value for p in now.values())) if _is_number(x))}


def frozen(names: Sequence[str] = ()) -> InputError:
    listed = f" ({', '.join(list(dict.fromkeys(names))[:5])})" if names else ""
    return InputError(
        f"The environment's reset, step or mask changes Python-side state{listed}, and its results depend on that. JAX "
        "runs that code only to trace it, so the state would stay frozen. Keep all that changes in the state that "
        "reset and step return, or write a Gymnasium environment."
    )


def _places(name: str, x: Any) -> Iterator[_Place]:
    if isinstance(x, dict):
        for key, value in itertools.islice(x.items(), _ENTRIES):
            yield _Place(key if isinstance(key, str) else name, x, key, value)
    elif is_container(x):
        yield _Place(name, x, _WHOLE, copy.copy(x))
    elif isinstance(x, types.FunctionType):
        for free, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
            if cell != types.CellType():
                yield _Place(free, cell, "cell_contents", cell.cell_contents)
        used = names_in(x.__code__)
        modules = [vars(m) for m in map(x.__globals__.get, used) if isinstance(m, types.ModuleType) and is_own(m)]
        for scope in x.__globals__, vars(x), *modules:
            yield from (_Place(key, scope, key, scope[key]) for key in used if key in scope)
    elif is_own(kind := x if isinstance(x, type) else type(x)):
        for key, member in vars(kind).items():
            if x is kind and not key.startswith("__"):
                yield _Place(key, x, key, member)
            elif x is not kind and isinstance(member, types.MemberDescriptorType):
                yield _Place(key, x, key, getattr(x, key, None))


def _changes(before: _Snapshot, after: _Snapshot) -> list[tuple[int, Any]]:
    return [key for key, place in after.items() if not place.holds(before.get(key))]


def _is_number(x: Any) -> bool:
    is_real = isinstance(x, int | float | np.integer | np.floating) and not isinstance(x, bool)
    return is_real and bool(-(2**53) < x < 2**53)


def _ahead(old: Any, new: Any, calls: int) -> Any:
    """What would follow `new` after this many more calls, if each changed it as the last one did."""
    if _is_number(old) and _is_number(new):
        return new + calls * (new - old)
    if type(old) is type(new) is np.ndarray and old.shape == new.shape and new.dtype.kind in "iuf":
        return (new + calls * (new.astype(float) - old)).astype(new.dtype)
    if isinstance(new, list | collections.deque) and type(old) is type(new) and new:
        if len(old) == len(new):
            return [_ahead(a, b, calls) for a, b in zip(old, new, strict=True)]
        length = min(max(_ahead(len(old), len(new), calls), 1), 2 * _FAR)
        return [*new, *[new[-1]] * (length - len(new))][:length]
    return new


def _jumps(moves: list[tuple[Any, _Place]], numbers: set[float]) -> list[int]:
    """Counts of calls: very many, and those that take a counter to just before one of `numbers`."""
    found = set()
    for old, new in (pair for was, place in moves for pair in _counters(was, place.value)):
        found |= {round(np.clip((float(x) - new) / (new - old), -_FAR, _FAR)) - 1 for x in numbers}
    return [_FAR, *sorted(found, key=abs)] if moves else []


def _counters(old: Any, new: Any) -> Iterator[tuple[float, float]]:
    """The first few numbers and lengths that differ."""
    if _is_number(old) and _is_number(new) and old != new:
        yield float(old), float(new)
    elif type(old) is type(new) is np.ndarray and old.shape == new.shape:
        yield from _counters(list(old[old != new]), list(new[old != new]))
    elif isinstance(new, list | collections.deque) and type(old) is type(new):
        pairs = zip(old, new, strict=True) if len(old) == len(new) else [(len(old), len(new))]
        yield from itertools.islice((pair for a, b in pairs if a is not b for pair in _counters(a, b)), _REPEATS)
