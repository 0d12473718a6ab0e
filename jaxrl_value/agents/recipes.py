"""The named algorithms, and `make_agent`, which gives each the settings of presets.toml for an environment."""

import fnmatch
import functools
import math
import re
import tomllib
from importlib import resources
from typing import Any

from jaxrl_value.agents.base import Agent, is_known
from jaxrl_value.agents.components import parse
from jaxrl_value.agents.deep import DeepAgent
from jaxrl_value.agents.dqn import DQN
from jaxrl_value.agents.effects import check_overrides
from jaxrl_value.agents.fields import with_fields
from jaxrl_value.agents.optimizers import finds_own_rate
from jaxrl_value.agents.pqn import PQN
from jaxrl_value.agents.tabular import DoubleQLearning, ExpectedSarsa, QLearning, Sarsa, Tabular
from jaxrl_value.errors import InputError, unknown
from jaxrl_value.parts.backups import Double, Munchausen
from jaxrl_value.parts.schedules import Linear
from jaxrl_value.parts.transition import Spec
from jaxrl_value.parts.values import Categorical, Implicit, Quantile, Scalar
from jaxrl_value.replay.ring import PrioritizedReplay

PARTS: dict[str, dict[str, Any]] = {
    "double": {"backup": Double()},
    "dueling": {"head.dueling": True},
    "prioritized": {"replay": PrioritizedReplay()},
    "n_step": {"n_step": 3},
    "c51": {"value": Categorical()},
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
    agent = from_presets(read_presets("jaxrl_value.agents", "presets.toml"), name, env.name, env.spec, fields)
    agent.check(env.spec)
    check_overrides(agent, fields, env.spec)
    return agent


def from_presets(presets: dict[str, Any], name: str, env_name: str, spec: Spec, fields: dict[str, Any]) -> Agent:
    kind, parts = RECIPES[name]
    agent = kind(name=name)
    for part in parts:
        agent = with_fields(agent, PARTS[part])
    family = "tabular" if issubclass(kind, Tabular) else kind.__name__.lower()
    parts += ("scalar",) * isinstance(getattr(agent, "value", None), Scalar)
    sections = family, *parts, "rainbow" if name.startswith("rainbow") else name
    for table in _tables(presets, env_name, spec):
        for section in dict.fromkeys(sections):
            settings = table.get(section, {})
            agent = with_fields(agent, {k: parse(v) if isinstance(v, str) else v for k, v in settings.items()})
    return _fit(agent, with_fields(agent, fields), fields, spec)


@functools.cache
def read_presets(package: str, file: str) -> dict[str, Any]:
    return tomllib.loads(resources.files(package).joinpath(file).read_text("utf-8"))


def _tables(presets: dict[str, Any], name: str, spec: Spec) -> list[dict[str, Any]]:
    """The preset tables that apply, the most general first."""
    kinds = ["any"]
    shape = spec.leaves[0].shape if len(spec.leaves) == 1 else ()
    sides = [] if spec.channels is None else [size for axis, size in enumerate(shape) if axis not in spec.channels]
    side = min(sides, default=0)
    if spec.num_states is not None:
        kinds.append("finite")
    elif side >= 36:
        kinds.append("pixels")
    elif side >= 5 and len(shape) >= 3:
        kinds.append("grid")
    if not spec.legacy_inputs and sides and (dtype := spec.leaves[0].dtype).kind in "iu" and dtype != "uint8":
        kinds.append("integer_image")
    name = re.sub(r"^(?=\w+NoFrameskip-v\d$)", "ALE/", name).removeprefix("gymnasium:")
    return [table for key, table in presets.items() if key in kinds or fnmatch.fnmatchcase(name, key)]


def _fit(preset: Agent, agent: Any, given: dict[str, Any], spec: Spec) -> Agent:
    """Bend the preset's values, never the caller's, so that they do not contradict what the caller has set."""
    names = "num_envs", "total_steps", "n_step", "batch_size", "rollout_steps"
    if not all(is_known(size := getattr(agent, name, 1)) and 1 <= size < 2**53 for name in names):
        return agent  # `check` will name the field

    def bend(name: str, value: Any) -> None:
        nonlocal agent
        if name not in given and name.split(".")[0] not in given:
            agent = with_fields(agent, {name: value})

    if isinstance(preset, DeepAgent) and finds_own_rate(agent.optimizer):
        bend("learning_rate.start" if isinstance(preset.learning_rate, Linear) else "learning_rate", 1.0)
    # Values spread by about one state a step, however many envs take that step.
    bend("total_steps", max(agent.total_steps, agent.num_envs * min(preset.total_steps // preset.num_envs, 4_000)))
    if isinstance(agent, Tabular):
        bend("total_steps", max(agent.total_steps, 200 * (spec.spaces.num_states or 0)))
    steps = int(agent.total_steps)
    bend("num_envs", min(agent.num_envs, steps))
    if isinstance(preset, PQN):
        bend("rollout_steps", max(min(preset.rollout_steps, steps // agent.num_envs), 1))
        bend("minibatches", math.gcd(preset.minibatches, int(agent.num_envs * agent.rollout_steps)))
    if isinstance(preset, DQN):
        # DQN updates on each step of all envs, so a run that is cut very short learns more with fewer of them.
        rounds = min(preset.total_steps // preset.num_envs, 10_000)
        bend("num_envs", min(agent.num_envs, max(steps // rounds, 8)))
        needed = max(agent.batch_size, 4 * agent.num_envs * agent.n_step)
        bend("warmup_steps", min(preset.warmup_steps, steps // 5))
        bend("replay.capacity", max(min(preset.replay.capacity, steps), needed))
    return agent
