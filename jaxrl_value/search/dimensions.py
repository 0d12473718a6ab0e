"""What one field of a search may be: a range of numbers, or a list of choices.

A trial's parameter is a number of the range, or the index of a choice.
"""

import dataclasses
import json
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import numpy as np

from jaxrl_value.errors import InputError, check_number, unknown
from jaxrl_value.experiments.labels import label
from jaxrl_value.experiments.plan import points_of

# Each scale's map to where draws are uniform, its inverse, and the open interval on which it is defined.
SCALES: dict[str, tuple[Callable[[float], float], Callable[[float], float], float, float]] = {
    "linear": (float, float, -math.inf, math.inf),
    "log": (math.log, math.exp, 0, math.inf),
    "logit": (lambda x: math.log(x / (1 - x)), lambda y: 1 / (1 + math.exp(-y)), 0, 1),
}


@dataclasses.dataclass(frozen=True)
class Range:
    low: float
    high: float
    scale: str = "linear"
    whole: bool = False

    @property
    def extremes(self) -> list[Any]:
        return [self.low, self.high]

    @property
    def description(self) -> Any:
        return [self.low, self.high, self.scale]

    def value(self, param: Any) -> Any:
        return param

    def param(self, value: Any) -> Any:
        """None for a value outside the range."""
        return value if self.holds(value) else None

    def holds(self, param: Any) -> bool:
        return is_number(param) and self.low <= param <= self.high

    def at(self, share: float) -> Any:
        """The number that lies this share of the way along the scale, in three digits for people to read."""
        (_, inverse, bottom, top), (start, end) = SCALES[self.scale], self._ends
        x = inverse(start + share * (end - start))
        size = min((self.high - self.low) / 2, x - bottom, top - x)
        x = round(x) if self.whole else round(x, 2 - math.floor(math.log10(size)))
        return min(max(x, self.low), self.high)

    def share(self, param: Any) -> float:
        """The inverse of `at`."""
        start, end = self._ends
        return min(max((SCALES[self.scale][0](param) - start) / (end - start), 0.0), 1.0)

    @property
    def _ends(self) -> tuple[float, float]:
        forward, margin = SCALES[self.scale][0], 0.5 * self.whole  # which gives the ends their full chance
        return forward(self.low - margin), forward(self.high + margin)


@dataclasses.dataclass(frozen=True)
class Choice:
    options: list[Any]

    @property
    def extremes(self) -> list[Any]:
        return list(range(len(self.options)))

    @property
    def description(self) -> Any:
        return {"choices": list(map(label, self.options))}

    def value(self, param: Any) -> Any:
        return self.options[param]

    def param(self, value: Any) -> Any:
        labels = self.description["choices"]
        return labels.index(label(value)) if label(value) in labels else None

    def holds(self, param: Any) -> bool:
        return type(param) is int and param in self.extremes

    def at(self, share: float) -> Any:
        return int(share * len(self.options))


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def dimension(name: str, given: Any, takes_whole: Callable[[Any, Any], bool]) -> Range | Choice:
    """From a tuple (low, high) or (low, high, scale), or a list. `takes_whole(low, high)` tells a count."""
    where = f"space[{name!r}]"
    if not isinstance(given, tuple):
        if isinstance(given, str | Mapping | Set) or not isinstance(given, Iterable):
            raise InputError(f"{where} must be a range (low, high) or a list of choices, not {given!r}.")
        try:
            choice = Choice([point[name] for point in points_of({name: given}, 1)])
        except InputError as error:
            raise InputError(str(error).replace("grid[", "space[")) from None
        if len(set(map(json.dumps, choice.description["choices"]))) < len(choice.options):
            raise InputError(f"{where} repeats a value.")
        return choice
    parts: Any = (*given, "linear") if len(given) == 2 else given
    if len(parts) != 3 or not (is_number(parts[0]) and is_number(parts[1]) and isinstance(parts[2], str)):
        raise InputError(
            f"{where} must be a range of numbers, (low, high) or (low, high, scale), not {given!r}. Give choices as a "
            "list."
        )
    low, high, scale = (x.item() if isinstance(x, np.generic) else x for x in parts)
    for end in low, high:
        check_number(f"Each end of {where}", end)
    if scale not in SCALES:
        raise unknown(f"scale of {where}", scale, SCALES)
    if np.float32(low) >= np.float32(high):
        fault = "reversed" if low > high else "empty"
        raise InputError(
            f"The range of {where} is {fault}: its low end, {low:g}, must be below its high end, {high:g}."
        )
    if low <= SCALES[scale][2] or high >= SCALES[scale][3]:
        inside = "above 0" + " and below 1" * (scale == "logit")
        raise InputError(f"{where} has a {scale} scale, so its ends must be {inside}, not {low:g} and {high:g}.")
    if low % 1 == high % 1 == 0 and takes_whole(low, high):
        return Range(int(low), int(high), scale, whole=True)
    return Range(float(low), float(high), scale)
