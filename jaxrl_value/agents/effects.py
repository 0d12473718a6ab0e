"""Refusing an override or a grid that other settings would leave without effect.

This cannot be part of `Agent.check`, which does not know who set a field: a preset that serves many environments may
hold a value that one of them has no use for.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_value.agents.base import Agent, is_known
from jaxrl_value.agents.deep import DeepAgent
from jaxrl_value.agents.dqn import DQN
from jaxrl_value.agents.fields import all_fields, as_traced
from jaxrl_value.agents.optimizers import ignores_rate
from jaxrl_value.agents.pqn import PQN
from jaxrl_value.backend.dataflow import computation
from jaxrl_value.errors import InputError
from jaxrl_value.networks.torsos import MLP
from jaxrl_value.parts.archive import is_built_in
from jaxrl_value.parts.backups import Munchausen
from jaxrl_value.parts.exploration import EpsilonGreedy, EzGreedy
from jaxrl_value.parts.schedules import Linear, PerEpisode, PerVisit
from jaxrl_value.parts.transition import Spec
from jaxrl_value.parts.values import Categorical
from jaxrl_value.replay.ring import PrioritizedReplay

Reasons = Iterator[tuple[str, str]]  # a field, which stands for those inside it too, and why it has no effect


def check_overrides(agent: Agent, names: Iterable[str], spec: Spec) -> None:
    """Refuse a field among `names` that asks for something that will not happen. Turning it off is never refused."""
    values = all_fields(agent)
    for name in names:
        if not _is(values[name], 0) and (reason := _reason(name, _unread(agent, spec, name))):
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
        reasons = (_reason(name, _unread(a, spec, name)) or _reason(name, _out_of_reach(a)) for _, a, spec in settings)
        if (reason := next(reasons)) and all(reasons):
            raise InputError(f"A grid over {name} compares nothing: {reason}.")


def check_reach(settings: Sequence[Agent], is_usual: Callable[[str, Any], bool]) -> None:
    """Refuse a value that no run of a sweep gets to use. A default or a preset's `is_usual`, and suits a trial run.

    Only a sweep knows how long its runs are: a caller's own loop need not stop at `total_steps`.
    """
    never = (dict(_never_reached(agent)) for agent in settings)
    idle = next(never)
    for others in never if idle else ():
        idle = {name: reason for name, reason in idle.items() if name in others}
    for name, reason in idle.items():
        for value in (all_fields(agent)[name] for agent in settings):
            if not is_usual(name, value):
                raise InputError(f"{name}={value!r} would have no effect: {reason}.")


def _identity(agent: Agent) -> Any:
    leaves, structure = jax.tree.flatten(as_traced(agent))
    return structure, tuple(np.asarray(x).tobytes() for x in leaves)


def _reason(name: str, reasons: Reasons) -> str | None:
    return next((reason for field, reason in reasons if f"{name}.".startswith(f"{field}.")), None)


def _is(value: Any, number: Any) -> bool:
    return is_known(value, number) and value == number


def _unread(agent: Agent, spec: Spec, asked: str) -> Reasons:
    """The fields that no run of any length would use. Where it takes a tracing to tell, only the one `asked` for."""
    for name, part in all_fields(agent).items():
        yield from ((f"{name}.{field}", reason) for field, reason in _unread_in(part, name))
    yield from _never_starts(agent)
    if isinstance(agent, DeepAgent):
        if not jax.tree.leaves(jax.eval_shape(lambda: agent.first_moments(spec))):
            yield "normalize_observations", "this environment's observations are not of a kind that is standardized"
        if not agent.normalize_returns:
            yield "return_units", "normalize_returns is off"
        if type(agent.value) is Categorical and _reads_only_order(agent):
            yield "return_units", "a Categorical value learns probabilities, which have no unit"
        if ignores_rate(agent.optimizer):
            yield "learning_rate", "the optimizer does not use the rate that it is called with"
    if isinstance(agent, DQN):
        for name, reason in _for_sequences(agent):
            if name == asked and (is_built_in(agent) or not _reads(agent, name, spec)):
                yield name, reason
    if isinstance(agent, PQN) and agent.rollout_steps == 1:
        yield "trace_decay", "with rollout_steps=1 every target has one step"


def _reads_only_order(agent: DeepAgent) -> bool:
    """Whether acting and backing up ask only which action's value is the largest."""
    is_soft = isinstance(getattr(agent, "backup", None), Munchausen)
    return type(agent) in (DQN, PQN) and is_built_in(agent) and not is_soft


def _for_sequences(agent: DQN) -> Reasons:
    if not agent.memory:
        yield from ((name, "it is for an agent with memory") for name in ("sequence_length", "burn_in"))
    if not (agent.memory and isinstance(agent.replay, PrioritizedReplay)):
        yield "priority_mix", "it needs a memory and prioritized replay"


def _reads(agent: DQN, name: str, spec: Spec) -> bool:
    """Whether a user's subclass computes anything else with this value, its own default, DQN's, or one beside that."""
    usual = getattr(DQN, name)
    try:
        values = {getattr(agent, name), getattr(type(agent), name), usual, usual / 2 if usual % 1 else usual + 1}
        variants = (agent.replace(**{name: x}) for x in values)
        first, *others = ((a.cycle, computation(functools.partial(life, spec, a))) for a in variants)
    except Exception:  # a user's code can raise anything, perhaps because of the value
        return True
    return any(other != first for other in others)


def life(spec: Spec, agent: Agent) -> Any:
    """All that an agent computes, from its start through one step to its policy, for tracing."""
    key, step = jax.random.key(0), spec.blank(agent.num_envs)
    state = agent.init(key, spec)
    state, info = agent.update(state, key, step._replace(action=agent.act(state, key, step.obs, step.mask)))
    policy = agent.policy(state)
    return state, info, agent.report(state), policy.recur(policy.initial_carry(agent.num_envs), step.obs)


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


def _is_greedy(agent: Agent) -> bool:
    rate = agent.epsilon
    if type(rate) is Linear:
        return _is(rate.end, 0) and (_is(rate.start, 0) or _is(rate.fraction, 0))
    return _is(rate.start if type(rate) is PerEpisode else rate, 0)


def _never_starts(agent: Agent) -> Reasons:
    if type(agent.exploration) is EzGreedy and _is_greedy(agent):
        yield "exploration", "EzGreedy starts a repeat with the chance epsilon, which is 0 while this agent learns"


def _updates(agent: DQN) -> int | None:
    """The gradient updates of a run, if they are known."""
    if not is_known(agent.total_steps, agent.warmup_steps, agent.updates_per_step):
        return None
    steps = agent.total_steps // agent.num_envs - max(math.ceil(agent.warmup_steps / agent.num_envs), agent.window - 1)
    return max(math.floor(steps * agent.updates_per_step + 1e-4), 0)


def _never_reached(agent: Agent) -> Reasons:
    """The periods and thresholds that lie beyond the end of a run."""
    yield from _never_starts(agent)
    if not isinstance(agent, DeepAgent) or not is_known(agent.total_steps):
        return
    steps = int(agent.total_steps // agent.num_envs)
    if (hold := getattr(agent.head, "hold", 1)) > 1 and hold >= steps:
        yield "head.hold", f"it counts the steps of one env, and a run's {steps:,} end before the noise is drawn anew"
    if not isinstance(agent, DQN) or (updates := _updates(agent)) is None:
        return
    if agent.n_step > steps:
        yield "n_step", f"a run takes {steps:,} steps in each env, so it ends before its first update"
    if not updates and agent.updates_per_step < 1:
        yield "updates_per_step", "the run ends before its first update"
    if is_known(agent.target_period) and agent.target_period >= max(updates, 2):
        reason = f"a run's {updates:,} updates end before the target network first moves"
        each = agent.num_envs / agent.updates_per_step
        yield "target_period", f"{reason}. The period counts gradient updates, here one for every {each:g} env steps"


def _out_of_reach(agent: Agent) -> Reasons:
    """The fields that this run's length or discount makes idle. One such value is harmless, as in a trial run."""
    if _is(agent.gamma, 0):
        for name in "n_step", "trace_decay":
            yield name, "with gamma=0 a target is its first reward"
    if type(agent.exploration) is EpsilonGreedy and _is_greedy(agent):
        yield "exploration", "epsilon is 0"
    for name, reason in _never_reached(agent):
        yield name, reason
        if name == "target_period":
            yield "target_rate", reason
    if not isinstance(agent, DQN) or (updates := _updates(agent)) is None:
        return
    if not updates:
        for name in all_fields(agent).keys() - {"total_steps", "num_envs"}:
            yield name, "the run ends before its first update"
    if _is(agent.gamma, 0) and type(agent.backup) is not Munchausen:
        for name in "target_period", "target_rate", "backup":
            yield name, "with gamma=0 a target is its first reward"
    if type(agent.replay) is not PrioritizedReplay and agent.replay.capacity >= agent.total_steps:
        yield "replay.capacity", "each capacity holds all the steps of a run"
    for name, part in all_fields(agent).items():
        if type(part) is Linear and is_known(part.fraction) and part.fraction * agent.total_steps <= agent.warmup_steps:
            for field in "start", "fraction":
                yield f"{name}.{field}", f"{name} reaches its end during warmup_steps"
