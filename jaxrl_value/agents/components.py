"""The built-in components by name, and settings written as text: "1e5", "true", "(64, 64)", "Linear(1, 0.1, 0.5)"."""

import ast
from typing import Any

from jaxrl_value.agents.optimizers import OPTIMIZERS, named_optimizer
from jaxrl_value.errors import InputError, unknown
from jaxrl_value.networks.heads import Head
from jaxrl_value.networks.torsos import MLP, ConvNet, NatureCNN
from jaxrl_value.parts.backups import Double, Greedy, Munchausen
from jaxrl_value.parts.schedules import Linear, PerEpisode, PerVisit
from jaxrl_value.parts.values import Categorical, Implicit, Quantile, Scalar
from jaxrl_value.replay.ring import PrioritizedReplay, UniformReplay

COMPONENTS: dict[str, type] = {
    kind.__name__: kind
    for slot in (
        (MLP, ConvNet, NatureCNN, Head),
        (Scalar, Categorical, Quantile, Implicit),
        (Greedy, Double, Munchausen),
        (UniformReplay, PrioritizedReplay),
        (Linear, PerEpisode, PerVisit),
    )
    for kind in slot
}
_BY_LOWER = {name.lower(): kind for name, kind in COMPONENTS.items()}
_WORDS = {"true": True, "false": False, "none": None, "null": None}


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
    if isinstance(node, ast.Tuple | ast.List):
        return tuple(map(_value, node.elts))
    if isinstance(node, ast.Name):
        word = node.id.lower()
        return _BY_LOWER[word]() if word in _BY_LOWER else _WORDS.get(word, node.id)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        keywords = {str(keyword.arg): _value(keyword.value) for keyword in node.keywords}
        if node.func.id.lower() in OPTIMIZERS:
            if node.args:
                raise InputError(f"{ast.unparse(node)} takes only keywords. Set the rate with learning_rate.")
            return named_optimizer(node.func.id.lower(), **keywords)
        if node.func.id.lower() not in _BY_LOWER:
            raise unknown("component", node.func.id, [*COMPONENTS, *OPTIMIZERS])
        try:
            return _BY_LOWER[node.func.id.lower()](*map(_value, node.args), **keywords)
        except TypeError as error:
            raise InputError(f"{ast.unparse(node)} is not valid: {error}.") from None
    value = ast.literal_eval(node)
    return int(value) if isinstance(value, float) and value.is_integer() and 1e3 <= value < 2**63 else value
