"""The named algorithms, and `make_agent`, which gives each the settings of presets.toml for an environment."""

import fnmatch
import functools
import tomllib
from importlib import resources
from typing import Any

from jaxrl_value.agents.base import Agent, is_known
from jaxrl_value.agents.components import parse
from jaxrl_value.agents.dqn import DQN
from jaxrl_value.agents.fields import with_fields
from jaxrl_value.agents.pqn import PQN
from jaxrl_value.agents.tabular import DoubleQLearning, ExpectedSarsa, QLearning, Sarsa, Tabular
from jaxrl_value.errors import InputError, unknown
from jaxrl_value.parts.backups import Double, Munchausen
from jaxrl_value.parts.replay import PrioritizedReplay
from jaxrl_value.parts.transition import Spec
from jaxrl_value.parts.values import Categorical, Implicit, Quantile

PARTS: dict[str, dict[str, Any]] = {
    "double": {"backup": Double()},
    "dueling": {"head.dueling": True},
    "prioritized": {"replay": PrioritizedReplay()},
    "n_step": {"n_step": 3},
    "c51": {"value": Categorical(51, None, None)},
    "noisy": {"head.noisy": True},
    "quantile": {"value": Quantile()},
    "implicit": {"value": Implicit()},
    "munchausen": {"backup": Munchausen()},
}
RAINBOW = "double", "dueling", "prioritized", "n_step", "c51", "noisy"

RECIPES: dict[str, tuple[type[Agent], tuple[str, ...]]] = {
    "q_learning": (QLearning, ()),
    "sarsa": (Sarsa, ()),
    "expected_sarsa": (ExpectedSarsa, ()),
    "double_q_learning": (DoubleQLearning, ()),
    "dqn": (DQN, ()),
    "double_dqn": (DQN, ("double",)),
    "dueling_dqn": (DQN, ("dueling",)),
    "prioritized_dqn": (DQN, ("prioritized",)),
    "noisy_dqn": (DQN, ("noisy",)),
    "c51": (DQN, ("c51",)),
    "qr_dqn": (DQN, ("quantile",)),
    "iqn": (DQN, ("implicit",)),
    "munchausen_dqn": (DQN, ("munchausen",)),
    "rainbow": (DQN, RAINBOW),
    **{f"rainbow_no_{off}": (DQN, tuple(part for part in RAINBOW if part != off)) for off in RAINBOW},
    "pqn": (PQN, ()),
}


def make_agent(name: str, env: Any, /, **fields: Any) -> Agent:
    """The algorithm `name` with settings that suit `env`.

    Any field can be overridden; a nested one by its dotted name, as in `**{"replay.capacity": 10_000}`.
    """
    if not isinstance(name, str) or name not in RECIPES:
        raise unknown("agent", name, RECIPES)
    if not isinstance(getattr(env, "spec", None), Spec):
        raise InputError(f"make_agent needs an environment from jv.make_env, not {env!r}.")
    kind, parts = RECIPES[name]
    agent = kind(name=name)
    for part in parts:
        agent = with_fields(agent, PARTS[part])
    family = "tabular" if issubclass(kind, Tabular) else kind.__name__.lower()
    sections = family, *parts, "rainbow" if name.startswith("rainbow") else name
    for table in _tables(env.name, env.spec):
        for section in dict.fromkeys(sections):
            settings = table.get(section, {})
            agent = with_fields(agent, {k: parse(v) if isinstance(v, str) else v for k, v in settings.items()})
    agent = _fit(agent, with_fields(agent, fields), fields, env.spec)
    agent.check(env.spec)
    return agent


@functools.cache
def _presets() -> dict[str, Any]:
    return tomllib.loads(resources.files("jaxrl_value.agents").joinpath("presets.toml").read_text("utf-8"))


def _tables(name: str, spec: Spec) -> list[dict[str, Any]]:
    """The preset tables that apply, the most general first."""
    kinds = ["any"]
    shape = spec.leaves[0].shape if len(spec.leaves) == 1 else ()
    side = sorted(shape)[-2] if len(shape) >= 2 else 0
    if spec.num_states is not None:
        kinds.append("finite")
    elif side >= 36:
        kinds.append("pixels")
    elif side >= 5 and len(shape) == 3:
        kinds.append("grid")
    name = name.removeprefix("gymnasium:")
    return [table for key, table in _presets().items() if key in kinds or fnmatch.fnmatchcase(name, key)]


def _fit(preset: Agent, agent: Any, given: dict[str, Any], spec: Spec) -> Agent:
    """Bend the preset's sizes, never the caller's, so that they do not contradict what the caller has set."""
    if not is_known(agent.num_envs, agent.total_steps) or not (agent.num_envs >= 1 and 1 <= agent.total_steps < 2**53):
        return agent
    bent: dict[str, Any] = {}
    if isinstance(agent, Tabular) and "total_steps" not in given:  # values spread by one state a step
        bent["total_steps"] = max(preset.total_steps, 4_000 * agent.num_envs, 200 * (spec.num_states or 0))
    if isinstance(agent, DQN) and is_known(agent.warmup_steps, agent.n_step, agent.batch_size):
        bent["warmup_steps"] = min(agent.warmup_steps, int(agent.total_steps) // 5)
        if "replay" not in given and "replay.capacity" not in given:
            needed = max(agent.batch_size, 4 * agent.num_envs * agent.n_step)
            bent["replay.capacity"] = max(min(agent.replay.capacity, int(agent.total_steps)), needed)
    return with_fields(agent, {name: value for name, value in bent.items() if name not in given})
