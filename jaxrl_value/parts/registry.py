"""The classes that text and files may name."""

import dataclasses
import sys
import sysconfig
import types
from typing import Any, TypeVar

import flax.linen as nn

from jaxrl_value.errors import InputError

Kind = TypeVar("Kind", bound=type)

BUILT_IN: dict[str, type] = {}
# Other code than the library's: the user's, and flax's recurrent cells.
OWN: dict[str, type] = {
    kind.__name__: kind for kind in (nn.GRUCell, nn.LSTMCell, nn.OptimizedLSTMCell, nn.MGUCell, nn.SimpleCell)
}
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})


def register(kind: Kind) -> Kind:
    """Make an agent's or a component's class known by its name.

    Any class of your own trains, sweeps and saves without this. Once registered, it can also be written as text, as in
    `--set value=HLGauss(51)`, and files that name it open without `agent=`.

    Args:
        kind: A subclass of one of the library's base classes, or a flax.linen module.

    Example:
        >>> @jv.register
        ... class Patient(jv.QLearning):
        ...     gamma: float = 0.999
        >>> jv.make_agent("Patient", jv.make_env("TwoCell")).gamma
        0.999
    """
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        raise InputError(f"register takes the class of an agent, a component or a flax.linen module, not {kind!r}.")
    if kind.__module__.startswith("jaxrl_value."):
        BUILT_IN[kind.__name__] = kind
    elif kind.__name__.lower() in map(str.lower, BUILT_IN):
        raise InputError(f"The library has a {kind.__name__} already. Give your class another name.")
    else:
        OWN[kind.__name__] = kind
    return kind


def is_own(kind: Any) -> bool:
    """Whether a class, function or module is the user's, and not part of an installed library."""
    name = kind.__name__ if isinstance(kind, types.ModuleType) else getattr(kind, "__module__", None) or "builtins"
    module = sys.modules.get(name)
    if name.split(".")[0] == "jaxrl_value" or name in sys.builtin_module_names:
        return False
    return not (getattr(module, "__file__", None) or "").startswith(_LIBRARIES)
