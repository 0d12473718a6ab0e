"""Refusing an override or a grid that other settings would leave without effect.

This cannot be part of `Agent.check`, which does not know who set a field: a preset that serves many environments may
hold a value that one of them has no use for.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_value.agents.base import Agent, is_known
from jaxrl_value.agents.deep import DeepAgent
from jaxrl_value.agents.dqn import DQN
from jaxrl_value.agents.fields import all_fields, as_traced
from jaxrl_value.agents.optimizers import ignores_rate
from jaxrl_value.agents.pqn import PQN
from jaxrl_value.errors import InputError
from jaxrl_value.networks.torsos import MLP
from jaxrl_value.parts.backups import Munchausen
from jaxrl_value.parts.schedules import Linear, PerEpisode, PerVisit
from jaxrl_value.parts.transition import Spec
from jaxrl_value.replay.ring import PrioritizedReplay

Reasons = Iterator[tuple[str, str]]  # a field, which stands for those inside it too, and why it has no effect


def check_overrides(agent: Agent, names: Iterable[str], spec: Spec) -> None:
    """Refuse a field among `names` that asks for something that will not happen. Turning it off is never refused."""
    values = all_fields(agent)
    for name in names:
        if not _is(values[name], 0) and (reason := _reason(name, _unread(agent, spec))):
            raise InputError(f"{name} would have no effect: {reason}. Leave it out.")


def check_grid(names: Iterable[str], settings: Sequence[tuple[Mapping[str, Any], Agent, Spec]]) -> None:
    """Refuse to vary the agent's fields `names` where that compares nothing.

    Each setting is the grid's values there, the agent that has them, and its environment's spec.
    """
    first = settings[0][0]
    for name in names:
        # The settings that differ from the first in this field alone. Values are told apart as the grid lists them.
        line = [a for values, a, _ in settings if all(values[k] is x for k, x in first.items() if k != name)]
        if len(line) < 2:
            continue
        if name == "name":
            raise InputError("A grid over name compares nothing: it is only the label in reports.")
        if len({_identity(a) for a in line}) < len(line):
            raise InputError(
                f"grid[{name!r}] repeats a value, in float32 or once the grid's other fields are set. Equal runs would "
                "count twice in the statistics."
            )
        reasons = (_reason(name, _unread(a, spec)) or _reason(name, _out_of_reach(a)) for _, a, spec in settings)
        if (reason := next(reasons)) and all(reasons):
            raise InputError(f"A grid over {name} compares nothing: {reason}.")


def _identity(agent: Agent) -> Any:
    leaves, structure = jax.tree.flatten(as_traced(agent))
    return structure, tuple(np.asarray(x).tobytes() for x in leaves)


def _reason(name: str, reasons: Reasons) -> str | None:
    return next((reason for field, reason in reasons if f"{name}.".startswith(f"{field}.")), None)


def _is(value: Any, number: Any) -> bool:
    return is_known(value, number) and value == number


def _unread(agent: Agent, spec: Spec) -> Reasons:
    """The fields that no run of any length would use."""
    for name, part in all_fields(agent).items():
        yield from ((f"{name}.{field}", reason) for field, reason in _unread_in(part, name))
    if isinstance(agent, DeepAgent):
        if not jax.tree.leaves(jax.eval_shape(lambda: agent.first_moments(spec))):
            yield "normalize_observations", "this environment's observations are not of a kind that is standardized"
        if ignores_rate(agent.optimizer):
            yield "learning_rate", "the optimizer does not use the rate that it is called with"
    if type(agent) is DQN and not agent.memory:
        yield from ((name, "it is for an agent with memory") for name in ("sequence_length", "burn_in"))
    if type(agent) is DQN and not (agent.memory and isinstance(agent.replay, PrioritizedReplay)):
        yield "priority_mix", "it needs a memory and prioritized replay"
    if isinstance(agent, PQN) and agent.rollout_steps == 1:
        yield "trace_decay", "with rollout_steps=1 every target has one step"


def _unread_in(part: Any, name: str) -> Reasons:
    kind = type(part)  # a user's subclass may read what ours does not
    if kind is Linear and _is(part.fraction, 0):
        yield "start", f"{name}.fraction is 0"
    if kind is Linear and _is(part.start, part.end):
        yield "fraction", f"{name} starts where it ends"
    if kind in (PerEpisode, PerVisit):
        pace, still = ("decay", 1) if kind is PerEpisode else ("power", 0)
        if _is(part.start, part.floor):
            yield pace, f"{name} starts at its floor"
        if _is(getattr(part, pace), still):
            yield "floor", f"{name}.{pace} is {still}"
    if kind is MLP and not part.hidden:
        for field in "layer_norm", "dtype":
            yield field, f"{name}.hidden has no layers"
    if kind is Munchausen and _is(part.scale, 0):
        yield "floor", f"{name}.scale is 0"
    if kind is Munchausen and _is(part.floor, 0):
        yield "scale", f"{name}.floor is 0"
    if kind is PrioritizedReplay and _is(part.alpha, 0):
        yield "beta", f"with {name}.alpha=0 all weights are equal"


def _out_of_reach(agent: Agent) -> Reasons:
    """The fields that this run's length or discount makes idle. One such value is harmless, as in a trial run."""
    if _is(agent.gamma, 0):
        for name in "n_step", "trace_decay":
            yield name, "with gamma=0 a target is its first reward"
    if not isinstance(agent, DQN) or not is_known(agent.total_steps, agent.warmup_steps, agent.updates_per_step):
        return
    steps = agent.total_steps // agent.num_envs - math.ceil(agent.warmup_steps / agent.num_envs)
    updates = max(math.floor(steps * agent.updates_per_step + 1e-4), 0)
    if not updates:
        for name in all_fields(agent).keys() - {"total_steps", "num_envs"}:
            yield name, "the run ends before its first update"
    if is_known(agent.target_period) and agent.target_period >= updates:
        for name in "target_period", "target_rate":
            yield name, f"a run's {updates:,} updates end before the target network first moves"
    if _is(agent.gamma, 0) and type(agent.backup) is not Munchausen:
        for name in "target_period", "target_rate", "backup":
            yield name, "with gamma=0 a target is its first reward"
    if type(agent.replay) is not PrioritizedReplay and agent.replay.capacity >= agent.total_steps:
        yield "replay.capacity", "each capacity holds all the steps of a run"
    for name, part in all_fields(agent).items():
        if type(part) is Linear and is_known(part.fraction) and part.fraction * agent.total_steps <= agent.warmup_steps:
            for field in "start", "fraction":
                yield f"{name}.{field}", f"{name} reaches its end during warmup_steps"
