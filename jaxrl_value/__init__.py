"""Value-based reinforcement learning in JAX.

Names load on first use, so importing the package costs nothing and starts no backend.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Solving a model needs none of flax and optax.
_WITHOUT_AGENTS = ("MDP", "InputError", "solve", "evaluate_policy", "Solution")

if TYPE_CHECKING:
    from jaxrl_value.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        if name.startswith("_") and name != "__all__":
            raise AttributeError(name)
        try:
            module = "solvers.solution" if name in _WITHOUT_AGENTS else "api"
            return getattr(importlib.import_module(f"jaxrl_value.{module}"), name)
        except AttributeError:
            raise AttributeError(f"module 'jaxrl_value' has no attribute {name!r}") from None

    def __dir__() -> list[str]:
        return importlib.import_module("jaxrl_value.api").__all__
