"""The `name=value` arguments of --set, --env-set, --grid and --space."""

from collections.abc import Iterator
from typing import Any

from jaxrl_value.errors import InputError


def _pairs(items: list[str] | None) -> Iterator[tuple[str, str]]:
    seen = set()
    for item in items or ():
        name, _, text = (part.strip() for part in item.partition("="))
        name = name.replace("-", "_")
        if not name or not text:
            raise InputError(f"Expected name=value, not {item!r}.")
        if name in seen:
            raise InputError(f"{name} is given twice.")
        seen.add(name)
        yield name, text


def parse_settings(items: list[str] | None) -> dict[str, Any]:
    from jaxrl_value.agents.components import parse

    return {name: parse(text) for name, text in _pairs(items)}


def parse_grid(items: list[str] | None) -> dict[str, list[Any]]:
    from jaxrl_value.agents.components import parse

    return {name: [parse(value) for value in split(text)] for name, text in _pairs(items)}


def parse_space(items: list[str]) -> dict[str, Any]:
    """LOW:HIGH and LOW:HIGH:SCALE give a tuple, and choices a list."""
    from jaxrl_value.agents.components import parse

    def dimension(name: str, text: str) -> Any:
        if ":" not in text or set(text) & set(",([{'\""):
            return [parse(value) for value in split(text)]
        low, high, *scale = text.split(":")
        if len(scale) > 1 or not all(isinstance(parse(end), int | float) for end in (low, high)):
            raise InputError(f"The range of {name} must be LOW:HIGH or LOW:HIGH:SCALE, with numbers, not {text!r}.")
        return parse(low), parse(high), *scale

    return {name: dimension(name, text) for name, text in _pairs(items)}


def split(text: str) -> list[str]:
    """The parts between the commas that no bracket encloses."""
    parts, depth = [""], 0
    for char in text:
        depth += (char in "([") - (char in ")]")
        if char == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += char
    if not all(part.strip() for part in parts):
        raise InputError(f"{text!r} has an empty value between its commas.")
    return [part.strip() for part in parts]


def parse_seeds(text: str, option: str = "--seeds") -> int | range | list[int]:
    """A count, a range with both ends, or a list."""
    try:
        if "," in text:
            return [int(seed) for seed in text.split(",") if seed.strip()]
        first, _, last = text.partition("-")
        return range(int(first), int(last) + 1) if first and last else int(text)
    except ValueError:
        raise InputError(f"{option} takes a count (8), a range (100-131) or a list (3,5,8), not {text!r}.") from None
