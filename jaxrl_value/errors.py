"""The one error that reports a user's mistake, and the checks that raise it."""

import difflib
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any


class InputError(ValueError):
    """A mistake in what the caller gave us. The command line prints it without a traceback.

    Example:
        >>> try:
        ...     jv.make_agent("dqm", jv.make_env("TwoCell"))
        ... except jv.InputError as error:
        ...     print(error)
        Unknown agent 'dqm'. Did you mean 'dqn'?
    """


class NoEffect(InputError):
    """An environment's option that would change nothing."""

    def __init__(self, option: str, reason: str) -> None:
        super().__init__(option, reason)
        self.option, self.reason = option, reason

    def __str__(self) -> str:
        return f"{self.option} would have no effect {self.reason}."


def unknown(kind: str, name: object, known: Iterable[str], meant: str | None = None) -> InputError:
    """The error for a name that is not among `known`, with the nearest one."""
    by_lower = {option.lower(): option for option in known}
    near = difflib.get_close_matches(str(name).lower(), by_lower, n=1, cutoff=0.55)
    if meant or near:
        return InputError(f"Unknown {kind} {name!r}. Did you mean {meant or by_lower[near[0]]!r}?")
    choices = ", ".join(list(by_lower.values())[:40]) or "none"
    return InputError(f"Unknown {kind} {name!r}. Choices: {choices}.")


def check_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf, above: bool = False) -> None:
    """Require a finite number in [low, high], or in (low, high] if `above`. Traced values pass unchecked."""
    import jax

    if isinstance(value, jax.core.Tracer):
        return
    if getattr(value, "shape", ()) != ():  # one value per run, for the caller's own vmap
        for item in value.ravel().tolist():
            check_number(name, item, low, high, above)
        return
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not abs(float(value)) <= 3e38:
        raise InputError(f"{name} must be a finite number, not {value!r}.")
    if not low <= float(value) <= high or (above and value == low):
        bounds = [f"{'above' if above else 'at least'} {low:g}"] * (low > -math.inf)
        bounds += [f"at most {high:g}"] * (high < math.inf)
        raise InputError(f"{name} must be {' and '.join(bounds)}, not {value!r}.")


def check_count(name: str, value: Any, low: int = 1, high: int = 2**31 - 1) -> None:
    """Require a whole number in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}.")


def check_flags(function: Callable[..., Any], options: Mapping[str, Any]) -> None:
    """Refuse text for a parameter of `function` whose default is a flag. Any text would count as true."""
    for name, parameter in inspect.signature(function).parameters.items():
        if isinstance(parameter.default, bool) and isinstance(options.get(name), str):
            check_flag(name, options[name])


def check_flag(name: str, value: Any) -> None:
    """Require True or False."""
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, not {value!r}.")
