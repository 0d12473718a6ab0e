"""Settings written as text: "1e5", "true", "(64, 64)", "Linear(1, 0.1, 0.5)"."""

import ast
from typing import Any

from jaxrl_value.agents.base import Agent
from jaxrl_value.agents.optimizers import OPTIMIZERS, named_optimizer
from jaxrl_value.errors import InputError, unknown
from jaxrl_value.parts.registry import BUILT_IN, OWN

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def components() -> dict[str, type]:
    """The registered classes that are no agents."""
    return {name: kind for name, kind in (BUILT_IN | OWN).items() if not issubclass(kind, Agent)}


def parse(text: str) -> Any:
    """A number, flag, tuple, component or optimiser. Other text stays text. Nothing is evaluated as code."""
    text = text.strip()
    try:
        return _value(ast.parse(text, mode="eval").body)
    except InputError:
        raise
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return text


def _value(node: ast.expr) -> Any:
    by_lower = {name.lower(): kind for name, kind in components().items()}
    if isinstance(node, ast.Tuple | ast.List):
        return tuple(map(_value, node.elts))
    if isinstance(node, ast.Name):
        word = node.id.lower()
        return by_lower[word]() if word in by_lower else _WORDS.get(word, node.id)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        keywords = {str(keyword.arg): _value(keyword.value) for keyword in node.keywords}
        if node.func.id.lower() in OPTIMIZERS:
            if node.args:
                raise InputError(f"{ast.unparse(node)} takes only keywords. Set the rate with learning_rate.")
            return named_optimizer(node.func.id.lower(), **keywords)
        if node.func.id.lower() not in by_lower:
            raise unknown("component", node.func.id, [*components(), *OPTIMIZERS])
        try:
            return by_lower[node.func.id.lower()](*map(_value, node.args), **keywords)
        except TypeError as error:
            raise InputError(f"{ast.unparse(node)} is not valid: {error}.") from None
    value = ast.literal_eval(node)
    return int(value) if isinstance(value, float) and value.is_integer() and 1e3 <= value < 2**63 else value
