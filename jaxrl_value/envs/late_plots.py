"""Importing gymnax without the plotting libraries that its `render` methods use, which take most of two seconds."""

import functools
import importlib
import sys
import types
from typing import Any

_PLOTTING = ("matplotlib", "matplotlib.pyplot", "matplotlib.colors", "seaborn")


class _Later(types.ModuleType):
    """Stands for a module, and imports it when it is first used."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        _withdraw()
        return getattr(importlib.import_module(self.__name__), name)


def _withdraw() -> None:
    for name in _PLOTTING:
        if isinstance(sys.modules.get(name), _Later):
            del sys.modules[name]


@functools.cache
def import_gymnax() -> Any:
    """This starts the JAX backend. Only gymnax's own modules keep the stand-ins."""
    if "matplotlib" not in sys.modules:
        plotting, pyplot, colors, _ = standing = [_Later(name) for name in _PLOTTING]
        vars(plotting).update(pyplot=pyplot, colors=colors)
        sys.modules.update(zip(_PLOTTING, standing, strict=True))
    try:
        return importlib.import_module("gymnax")
    finally:
        _withdraw()
