"""What gymnax's own tasks need beyond what their code says."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxrl_value.parts.spaces import is_traced

# Tasks of a fixed length, whose observations tell the time.
FINITE_HORIZON = {"DiscountingChain-bsuite", "BernoulliBandit-misc", "GaussianBandit-misc", "MetaMaze-misc"}


class Derived(NamedTuple):
    """A parameter that gymnax stores apart from the `sources` that it follows from."""

    name: str
    sources: tuple[str, ...]
    formula: Callable[..., Any]


def _long_enough(steps: Callable[[Any], Any], source: str) -> tuple[Derived]:
    """A time limit that leaves room for the step that is paid."""
    limit = "max_steps_in_episode"
    return (
        Derived(limit, (source, limit), lambda length, old: old if is_traced(length) else max(old, int(steps(length)))),
    )


DERIVED: dict[str, tuple[Derived, ...]] = {
    "CartPole-v1": (
        Derived("total_mass", ("masscart", "masspole"), lambda cart, pole: cart + pole),
        Derived("polemass_length", ("masspole", "length"), lambda mass, length: mass * length),
    ),
    "MemoryChain-bsuite": _long_enough(lambda length: length + 1, "memory_length"),
    "UmbrellaChain-bsuite": _long_enough(lambda length: length, "chain_length"),
    "DiscountingChain-bsuite": _long_enough(max, "reward_timestep"),
}
