"""The named algorithms, and `make_agent`, which gives each the settings of presets.toml for an environment."""

import dataclasses
import fnmatch
import functools
import inspect
import math
import re
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any, NamedTuple

import jax

from jaxrl_value.agents.base import Agent, is_known
from jaxrl_value.agents.bootstrapped import BootstrappedDQN
from jaxrl_value.agents.components import parse
from jaxrl_value.agents.deep import DeepAgent
from jaxrl_value.agents.dqn import DQN
from jaxrl_value.agents.effects import check_overrides
from jaxrl_value.agents.fields import all_fields, with_fields
from jaxrl_value.agents.optimizers import finds_own_rate
from jaxrl_value.agents.pqn import PQN
from jaxrl_value.agents.tabular import DoubleQLearning, ExpectedSarsa, QLearning, Sarsa, Tabular
from jaxrl_value.errors import InputError, unknown
from jaxrl_value.networks.memory import GRU, LSTM
from jaxrl_value.networks.torsos import Torso
from jaxrl_value.parts.backups import Double, Munchausen
from jaxrl_value.parts.exploration import EpsilonGreedy, EzGreedy
from jaxrl_value.parts.registry import OWN
from jaxrl_value.parts.schedules import Linear
from jaxrl_value.parts.transition import Spec
from jaxrl_value.parts.values import Categorical, Implicit, Quantile, Rescaled, Scalar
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
    "gru": {"memory": GRU()},
    "r2d2": {"memory": LSTM(), "value": Rescaled(), "replay": PrioritizedReplay(alpha=0.9, beta=0.6)},
}
RAINBOW = "double", "dueling", "prioritized", "n_step", "c51", "noisy"


class Recipe(NamedTuple):
    """A class, the `PARTS` that are set in it, and any fields that win over the presets."""

    kind: type[Agent]
    parts: tuple[str, ...] = ()
    fields: Mapping[str, Any] = {}
    section: str = ""  # of the presets, if not its own name


RECIPES: dict[str, Recipe] = {
    "q_learning": Recipe(QLearning),
    "sarsa": Recipe(Sarsa),
    "expected_sarsa": Recipe(ExpectedSarsa),
    "double_q_learning": Recipe(DoubleQLearning),
    "dqn": Recipe(DQN),
    "double_dqn": Recipe(DQN, ("double",)),
    "dueling_dqn": Recipe(DQN, ("dueling",)),
    "prioritized_dqn": Recipe(DQN, ("prioritized",)),
    "noisy_dqn": Recipe(DQN, ("noisy",)),
    "c51": Recipe(DQN, ("c51",)),
    "qr_dqn": Recipe(DQN, ("quantile",)),
    "iqn": Recipe(DQN, ("implicit",)),
    "munchausen_dqn": Recipe(DQN, ("munchausen",)),
    "rainbow": Recipe(DQN, RAINBOW),
    **{f"rainbow_no_{off}": Recipe(DQN, tuple(x for x in RAINBOW if x != off), section="rainbow") for off in RAINBOW},
    "lean_dqn": Recipe(DQN, ("dueling", "prioritized", "n_step")),
    "r2d2": Recipe(DQN, ("double", "dueling", "prioritized", "n_step", "r2d2")),
    "bootstrapped_dqn": Recipe(BootstrappedDQN),
    "pqn": Recipe(PQN),
    "pqn_rnn": Recipe(PQN, ("gru",)),
}
_BUILT_IN = frozenset(RECIPES)


def register_agent(name: str, base: str | type[Agent], /, **fields: Any) -> None:
    """Name a variant, for `make_agent` and the command line. It has the presets of `base`.

    Args:
        name: A new name.
        base: An agent's name or class.
        **fields: What makes it this variant. They win over the presets.

    Example:
        >>> jv.register_agent("patient_dqn", "double_dqn", n_step=5, **{"replay.capacity": 10_000})
        >>> jv.make_agent("patient_dqn", jv.make_env("TwoCell")).n_step
        5
    """
    if not isinstance(name, str) or not name or name in _BUILT_IN:
        raise InputError(f"register_agent needs a name that the library does not use, not {name!r}.")
    recipe = recipe_of(base)
    RECIPES[name] = recipe._replace(fields={**recipe.fields, **fields})


def make_agent(name: str | type[Agent], env: Any, /, **fields: Any) -> Agent:
    """An algorithm with settings that suit an environment.

    Args:
        name: Such as "q_learning", "dqn", "rainbow", "r2d2" or "pqn"; `jaxrl-value list` has all. A class of your own
            gets the presets of the agent that it subclasses, except for the fields that it declares.
        env: From `make_env`.
        **fields: Any of the agent's. A nested one has a dotted name, as in `**{"replay.capacity": 10_000}`.

    Example:
        >>> agent = jv.make_agent("rainbow", jv.make_env("FrozenLake-v1"), gamma=0.95)
        >>> agent.gamma, agent.n_step
        (0.95, 3)
    """
    recipe = recipe_of(name)
    if not isinstance(getattr(env, "spec", None), Spec):
        raise InputError(f"make_agent needs an environment from jv.make_env, not {env!r}.")
    presets, label = read_presets("jaxrl_value.agents", "presets.toml"), getattr(name, "__name__", name)
    agent = from_presets(presets, recipe, env.name, env.spec, {"name": label} | fields)
    agent.check(env.spec)
    check_overrides(agent, fields, env.spec)
    return agent


def is_usual(kind: type[Agent], env: Any, name: str, value: Any) -> bool:
    """Whether a field has its default, or a value that the presets give some agent in this environment."""
    tables = _tables(read_presets("jaxrl_value.agents", "presets.toml"), env.name, env.spec, None)
    sections = [*PARTS.values(), *(section for table in tables for section in table.values())]
    for base in kind.__mro__:
        for field in dataclasses.fields(base) if dataclasses.is_dataclass(base) else ():
            sections.append({field.name: field.default} | all_fields(field.default, f"{field.name}."))
    usuals = [parse(usual) if isinstance(usual := x.get(name), str) else usual for x in sections]
    return is_known(*jax.tree.leaves(value)) and value in usuals


def agent_names() -> list[str]:
    return [*RECIPES, *(name for name, kind in OWN.items() if issubclass(kind, Agent))]


def recipe_of(name: Any) -> Recipe:
    if isinstance(name, str) and name in RECIPES:
        return RECIPES[name]._replace(section=RECIPES[name].section or name)
    kind = OWN.get(name) if isinstance(name, str) else name
    if not (isinstance(kind, type) and issubclass(kind, Agent)):
        raise unknown("agent", name, agent_names())
    own = [base for base in kind.__mro__ if not base.__module__.startswith("jaxrl_value.") and issubclass(base, Agent)]
    declared = {field for base in own for field in inspect.get_annotations(base)}
    defaults = {f.name: f.default for f in dataclasses.fields(kind) if f.default is not dataclasses.MISSING}
    section = next((key for base in kind.__mro__ for key, x in RECIPES.items() if x == Recipe(base)), "")
    return Recipe(kind, (), {field: x for field, x in defaults.items() if field in declared}, section)


def from_presets(presets: dict[str, Any], recipe: Recipe, env_name: str, spec: Spec, fields: dict[str, Any]) -> Agent:
    kind, parts = recipe.kind, recipe.parts
    replaced = tuple(f"{name}." for name in fields)
    fields = {name: x for name, x in recipe.fields.items() if not name.startswith(replaced)} | fields
    try:
        agent = kind(
            **{f.name: fields[f.name] for f in dataclasses.fields(kind) if f.name in fields and _is_required(f)}
        )
    except TypeError as error:
        raise InputError(f"{error}. Pass it to make_agent.") from None
    # Presets reach into the library's own components. Those that a subclass declares come in with `fields`.
    base = next(base for base in kind.__mro__ if base.__module__.startswith("jaxrl_value."))
    agent = agent.replace(**{f.name: f.default for f in dataclasses.fields(base) if f.name in recipe.fields})
    for part in parts:
        agent = with_fields(agent, PARTS[part])
    has_memory = bool(fields.get("memory", getattr(agent, "memory", None)))
    for table in _tables(presets, env_name, spec, fields.get("network")):
        for section in _sections(agent, recipe, has_memory, table is presets["any"]):
            settings = table.get(section, {})
            agent = with_fields(agent, {k: parse(v) if isinstance(v, str) else v for k, v in settings.items()})
    return _fit(agent, with_fields(agent, fields), fields, spec)


def _is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING


def _sections(agent: Agent, recipe: Recipe, has_memory: bool, is_general: bool) -> list[str]:
    """Those of presets.toml that apply, the most general first. A memory needs other sizes, so it has its own."""
    if not isinstance(agent, DQN | PQN):
        return ["tabular", recipe.section] * isinstance(agent, Tabular)
    family, recurrent = ("dqn", "r2d2") if isinstance(agent, DQN) else ("pqn", "pqn_rnn")
    parts = [*recipe.parts, *["scalar"] * (family == "dqn" and isinstance(agent.value, Scalar))]
    return (
        ["deep", *parts * is_general, recurrent]
        if has_memory
        else list(dict.fromkeys(["deep", family, *parts, recipe.section]))
    )


@functools.cache
def read_presets(package: str, file: str) -> dict[str, Any]:
    return tomllib.loads(resources.files(package).joinpath(file).read_text("utf-8"))


def _tables(presets: dict[str, Any], name: str, spec: Spec, network: Any) -> list[dict[str, Any]]:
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
    unscaled = "iuf" if network is None or isinstance(network, Torso) else "iu"  # a user's own may scale floats itself
    if not spec.legacy_inputs and sides and (dtype := spec.leaves[0].dtype).kind in unscaled and dtype != "uint8":
        kinds.append("unscaled_image")
    name = re.sub(r"^(?=\w+NoFrameskip-v\d$)", "ALE/", name).removeprefix("gymnasium:")
    return [table for key, table in presets.items() if key in kinds or fnmatch.fnmatchcase(name, key)]


def _fit(preset: Agent, agent: Any, given: dict[str, Any], spec: Spec) -> Agent:
    """Bend the preset's values, never the caller's, so that they do not contradict what the caller has set."""
    names = "num_envs", "total_steps", "n_step", "batch_size", "rollout_steps", "sequence_length"
    if not all(is_known(size := getattr(agent, name, 1)) and 1 <= size < 2**53 for name in names):
        return agent  # `check` will name the field

    def bend(name: str, value: Any) -> None:
        nonlocal agent
        if name not in given and name.split(".")[0] not in given:
            agent = with_fields(agent, {name: value})

    if isinstance(preset, DeepAgent) and finds_own_rate(agent.optimizer):
        bend("learning_rate.start" if isinstance(preset.learning_rate, Linear) else "learning_rate", 1.0)
    if (
        given.keys() & {"epsilon", "epsilon.end"}
        and "exploration.mu" not in given
        and type(preset.exploration) is EzGreedy
    ):
        bend("exploration", EpsilonGreedy())  # a caller's ε is meant as a share of steps, and repeats would multiply it
    # Values spread by about one state a step, however many envs take that step.
    bend("total_steps", max(agent.total_steps, agent.num_envs * min(preset.total_steps // preset.num_envs, 4_000)))
    if isinstance(agent, Tabular):
        bend("total_steps", max(agent.total_steps, 200 * (spec.spaces.num_states or 0)))
    steps = int(agent.total_steps)
    bend("num_envs", min(agent.num_envs, steps))
    if isinstance(preset, PQN):
        bend("rollout_steps", max(min(preset.rollout_steps, steps // agent.num_envs), 1))
        bend(
            "minibatches",
            math.gcd(preset.minibatches, int(agent.num_envs * (1 if agent.memory else agent.rollout_steps))),
        )
    if isinstance(preset, DQN):
        # DQN updates on each step of all envs, so a run that is cut very short learns more with fewer of them.
        rounds = min(preset.total_steps // preset.num_envs, 10_000)
        bend("num_envs", min(agent.num_envs, max(steps // rounds, 8)))
        needed = max(agent.batch_size, 4 * agent.num_envs * agent.window)
        bend("burn_in", min(preset.burn_in, agent.sequence_length // 2))
        if is_known(agent.target_rate) and agent.target_rate < preset.target_rate:
            bend("target_period", 1)  # a rate alone means Polyak averaging after every update
        bend("warmup_steps", min(preset.warmup_steps, steps // 5))
        bend("replay.capacity", max(min(preset.replay.capacity, steps), needed))
    return agent
