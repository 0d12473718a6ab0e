"""Each agent's default space, from spaces.toml and from what its class declares."""

import contextlib
from typing import Any

from jaxrl_value.agents.base import Agent
from jaxrl_value.agents.deep import DeepAgent
from jaxrl_value.agents.fields import all_fields
from jaxrl_value.agents.optimizers import finds_own_rate
from jaxrl_value.agents.recipes import read_presets
from jaxrl_value.envs.base import Env
from jaxrl_value.errors import InputError
from jaxrl_value.loop.core import check_pair
from jaxrl_value.search.dimensions import SCALES, is_number
from jaxrl_value.search.space import Space


def default_space(agent: Agent, env: Env) -> dict[str, Any]:
    """The space that `tune` searches unless it is given one, as a dict to change or add to.

    It has the agent's rates, discount and exploration, where those have an effect, in ranges that are widened to hold
    the agent's own values. Your own class of agent or component adds fields with an attribute `search_space`.

    Args:
        agent: From `make_agent`, or made from its class.
        env: From `make_env`.

    Example:
        >>> space = jv.default_space(jv.QLearning(), jv.make_env("TwoCell")) | {"initial_value": [0, 10]}
        >>> space["learning_rate"]
        (0.01, 1, 'log')
    """
    check_pair("default_space", agent, env)
    agent.check(env.spec)
    tables, fields = read_presets("jaxrl_value.search", "spaces.toml"), all_fields(agent)
    ranges: dict[str, Any] = {}
    for kind in reversed(type(agent).__mro__):
        if kind.__module__.startswith("jaxrl_value."):
            ranges |= tables.get(kind.__name__, {})
    if isinstance(agent, DeepAgent) and finds_own_rate(agent.optimizer):
        ranges = {name: x for name, x in ranges.items() if not name.startswith("learning_rate")}
    space = {name: _fitted(agent, env, name, *x) for name, x in ranges.items() if x and is_number(fields.get(name))}
    for prefix, part in ({f"{name}.": part for name, part in fields.items()} | {"": agent}).items():
        for kind in reversed(type(part).__mro__):
            space |= {prefix + name: x for name, x in vars(kind).get("search_space", {}).items()}
    return {name: x for name, x in space.items() if x is not None}


def _fitted(agent: Agent, env: Env, name: str, low: float, high: float, scale: str) -> tuple[Any, ...] | None:
    """The range with the agent's own value in it, cut there if an end is refused. None if the field has no effect."""
    own = all_fields(agent)[name]
    if SCALES[scale][2] < own < SCALES[scale][3]:
        low, high = min(low, own), max(high, own)
    for ends in (low, high), (own, high), (low, own):
        with contextlib.suppress(InputError):
            Space(agent, env, {name: (*ends, scale)}).check()
            return *ends, scale
    return None
