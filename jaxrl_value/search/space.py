"""A search space: its fields' dimensions, checked against an agent and an environment."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxrl_value.agents.base import Agent
from jaxrl_value.agents.effects import check_grid, check_overrides
from jaxrl_value.agents.fields import all_fields, as_traced, with_fields
from jaxrl_value.envs.base import Env
from jaxrl_value.envs.registry import leniently, recipe, variants
from jaxrl_value.errors import InputError
from jaxrl_value.experiments.plan import ENV_PREFIX, Values, agent_in, env_options, points_of
from jaxrl_value.search.dimensions import dimension

Params = dict[str, Any]

_CONTEXTS = 32  # draws of the other fields, in which a value may do what it does not do in the agent as given
_FIXED = {
    "total_steps": "trials are compared at one length. Set it in the agent",
    "name": "it is only the label in reports",
}


class Space:
    def __init__(self, agent: Agent, env: Env, given: Any) -> None:
        if not isinstance(given, Mapping) or not given or not all(isinstance(name, str) for name in given):
            raise InputError(
                'space must be a dict from at least one field to a range or a list, as in {"gamma": (0.9, 0.999)}.'
            )
        for name in given.keys() & _FIXED.keys():
            raise InputError(f"{name} cannot be searched: {_FIXED[name]}.")
        self.agent, self.env = agent, env
        self.dimensions = {
            name: dimension(name, given[name], functools.partial(self._takes_whole, name)) for name in sorted(given)
        }

    def given_values(self) -> Values:
        """What the agent as given has in the space's fields."""
        options = self.env.origin.options if self.env.origin else {}
        known = all_fields(self.agent) | {ENV_PREFIX + name: x for name, x in options.items()}
        return points_of([{name: known[name] for name in self.dimensions if name in known}], 1)[0]

    def given(self) -> Params:
        """Its parameters, in those fields where it lies inside the space."""
        found = {name: self.dimensions[name].param(x) for name, x in self.given_values().items()}
        return {name: param for name, param in found.items() if param is not None}

    def holds(self, params: Params) -> bool:
        return params.keys() == self.dimensions.keys() and all(x.holds(params[k]) for k, x in self.dimensions.items())

    def draw(self, rng: np.random.Generator) -> Params:
        return {name: own.at(rng.random()) for name, own in self.dimensions.items()}

    def values(self, params: Params) -> Values:
        """A setting. It leaves out a field that the chosen component lacks, as Greedy lacks a temperature."""
        values: Values = {}
        for name in sorted(params):
            is_inner = any(name.startswith(f"{outer}.") for outer in values) and not name.startswith(ENV_PREFIX)
            if not is_inner or name in all_fields(agent_in(self.agent, values)):
                values[name] = self.dimensions[name].value(params[name])
        return values

    def made(self, values: Values) -> tuple[Agent, Env]:
        """Raises InputError if the agent or the environment refuses the setting."""
        options = env_options(values)
        agent, env = agent_in(self.agent, values), leniently(*recipe(self.env, options))[0] if options else self.env
        agent.check(env.spec)
        return agent, env

    def check(self) -> list[Values]:
        """Refuse a value that no trial could have, and a field with no effect. Returns settings at the extremes."""
        return [values for name in self.dimensions for values in self._check_field(name)]

    def _check_field(self, name: str) -> list[Values]:
        own = self.dimensions[name]
        accepted: dict[Any, Values] = {}
        refused: dict[Any, InputError] = {}
        idle: InputError | None = None
        has_effect = False
        for context in self._contexts():
            line = []
            for param in own.extremes:
                try:
                    values = self.values(context | {name: param}) | {name: own.value(param)}
                    agent, env = self.made(values)
                except InputError as error:
                    refused.setdefault(param, error)
                    continue
                accepted.setdefault(param, values)
                line.append(({name: values[name]}, agent, env.spec))
            if len(line) >= min(2, len(own.extremes)) and not has_effect:
                try:
                    self._check_effect(name, line, env_options(self.values(context)))
                    has_effect = True
                except InputError as error:
                    idle = idle or error
            if len(accepted) == len(own.extremes) and (has_effect or not idle):
                return list(accepted.values())
        for param in (param for param in own.extremes if param not in accepted):
            raise InputError(f"space[{name!r}] cannot take {own.value(param)!r:.80}. {refused[param]}")
        raise InputError(str(idle).replace("A grid", "A search").replace("grid[", "space["))

    def _check_effect(self, name: str, line: list[Any], options: Values) -> None:
        if name.startswith(ENV_PREFIX):
            variants(self.env, [options | env_options(values) for values, _, _ in line])
        elif len(line) == 1:
            check_overrides(line[0][1], [name], line[0][2])
        else:
            check_grid([name], line)

    def _contexts(self) -> Iterator[Params]:
        rng = np.random.default_rng(0)
        return itertools.chain([{}], (self.draw(rng) for _ in range(_CONTEXTS * (len(self.dimensions) > 1))))

    def _takes_whole(self, name: str, low: Any, high: Any) -> bool:
        """By the field's type. Where the agent has no such field, as for the environment's, by that of the ends."""
        with contextlib.suppress(InputError):
            agent = with_fields(self.agent, {name: int(low)})
            traced = all_fields(as_traced(agent))[name]
            is_static = type(traced) is int
            return not isinstance(all_fields(self.agent)[name], float) if is_static else isinstance(traced, np.integer)
        return isinstance(low, int) and isinstance(high, int)
