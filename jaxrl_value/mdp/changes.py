"""Putting other arrays into a model, in whichever form it is stored."""

from typing import Any

import numpy as np

from jaxrl_value.mdp import checks
from jaxrl_value.mdp.computed import Computed
from jaxrl_value.mdp.outcomes import Array, Padded, Stored, bar_actions, with_columns
from jaxrl_value.mdp.precision import is_traced


def changed(
    outcomes: Stored | Computed, legal: Array, arrays: dict[str, Any], place: checks.Place
) -> tuple[Any, Array]:
    """The outcomes and legal actions with `arrays` in them. The model is padded only if they need it to be."""
    arrays = {name: x if is_traced(x) else checks.sealed(checks.numbers(name, x).copy()) for name, x in arrays.items()}
    widens = False
    if "legal" in arrays:
        given = checks.legal_mask(arrays.pop("legal"), outcomes.pairs)
        legal, widens = given, is_traced((legal, given)) or (given > legal).any()
    if isinstance(outcomes, Computed) and not widens and all(n == "reward" and x.ndim < 3 for n, x in arrays.items()):
        if arrays:
            reward = checks.numbers("reward", arrays["reward"], outcomes.pairs)
            barred = reward == -np.inf
            outcomes, legal = outcomes.paying(reward.__array_namespace__().where(barred, 0, reward)), legal & ~barred
    else:
        if widens or isinstance(outcomes, Computed) or arrays.keys() & {"next_state", "probability"}:
            outcomes = checks.sealed(outcomes.padded())
        if "next_state" in arrays:  # it alone may change the shape
            outcomes = with_columns(outcomes, next_state=arrays.pop("next_state"))
        outcomes = with_columns(outcomes, **{name: _column(outcomes, name, x) for name, x in arrays.items()})
        if "reward" in arrays and (is_traced(arrays["reward"]) or (arrays["reward"] == -np.inf).any()):
            outcomes, legal = bar_actions(outcomes, legal)
    if not is_traced(legal):
        checks.check_choice(legal, place)
    return checks.sealed((outcomes, legal))


def _column(outcomes: Stored, name: str, value: Array) -> Array:
    """`value`, which may leave out trailing axes, for each outcome."""
    shape = (*outcomes.pairs, outcomes.width)
    if value.ndim > 3 and value.shape[-3:] == shape and isinstance(outcomes, Padded):  # a batch, for vmap
        return value
    return outcomes.fit((checks.mask if name == "terminal" else checks.numbers)(name, value, shape))
