"""`load`: the runs of a folder."""

import functools
import os
import warnings
from typing import Any

from jaxrl_value.agents.base import Agent
from jaxrl_value.agents.fields import all_fields
from jaxrl_value.envs.base import Env
from jaxrl_value.errors import InputError
from jaxrl_value.experiments import fingerprints, format_1, identity
from jaxrl_value.experiments.identity import Identity
from jaxrl_value.experiments.labels import label
from jaxrl_value.experiments.plan import ENV_PREFIX, Evaluation, Grid, Setting, Sweep, Values, agent_in, points_of
from jaxrl_value.networks.policies import OwnPolicy
from jaxrl_value.parts.archive import decode, has_foreign
from jaxrl_value.parts.node import fields_of
from jaxrl_value.reports.cells import Catalogue
from jaxrl_value.storage.descriptions import describe_env, difference, is_stored_model
from jaxrl_value.storage.folder import SETTINGS, Folder
from jaxrl_value.storage.ledger import Ledger
from jaxrl_value.storage.own_code import needs_code, revived, with_spaces
from jaxrl_value.storage.results import Result, renumbered
from jaxrl_value.storage.searches import SearchFolder
from jaxrl_value.sweeps.runs import Runs


def load(path: str | os.PathLike[str], agent: Agent | None = None, env: Env | None = None, grid: Grid = None) -> Runs:
    """The finished runs of a folder. Its `unfinished` lists the others.

    Reports need nothing more. Acting needs your own code again, unless its classes are registered.

    Args:
        path: The folder that `train` was given as `out`. That of a search gives its winner's held-out runs.
        agent: The agent, if it had parts of your own.
        env: The environment, if it was your own.
        grid: The grid, if it held objects of your own.

    Example:
        >>> _ = jv.train(jv.QLearning(total_steps=1_000), jv.make_env("TwoCell"), out="runs")
        >>> len(jv.load("runs"))
        1
    """
    runs = open_folder(path, agent, env, grid)
    if runs.unfinished:
        state = f"{path} has finished {len(runs)} of {len(runs) + len(runs.unfinished)} runs."
        if not len(runs):
            raise InputError(f"{state} Run the same command again to resume it.")
        warnings.warn(f"{state} These are the finished ones; run the same command again for the rest.", stacklevel=2)
    return runs


def open_folder(path: Any, agent: Agent | None = None, env: Env | None = None, grid: Grid = None) -> Runs:
    """As `load`, however few of the runs have finished."""
    folder = Folder(next(iter(SearchFolder(path).held_out_runs()), path))
    if (ledger := folder.ledger()) is None:
        raise InputError(f"{folder.path} is not a run folder: it has no {SETTINGS}.")
    stored = Stored(folder, ledger, agent, env, grid)
    found = [result for group in range(len(ledger.groups)) if (result := folder.read(group))]
    results = [result.with_policy(functools.partial(stored.usable, result)) for result in found]
    finished = {run for result in results for run in result.runs.tolist()}
    order = sorted(finished, key=lambda run: (ledger.runs[run][0], run))
    keys = [(setting, seed) for setting, seed in ledger.runs]
    unfinished = [key for run, key in enumerate(keys) if run not in finished]
    return Runs(stored.catalogue(), [keys[run] for run in order], renumbered(results, order), unfinished)


class Stored:
    """A folder's settings. Each is made only when it is needed, with whatever code the user has passed again."""

    def __init__(self, folder: Folder, ledger: Ledger, agent: Agent | None, env: Env | None, grid: Grid) -> None:
        self._folder, self._ledger, self._given_env = folder, ledger, env
        own = [] if grid is None else points_of(grid, 1)
        self._values = [ledger.values_of(i, own) for i in range(len(ledger.settings))]
        if env is not None:
            self._check_env(env)
        self._agent = decode(ledger.agent) if agent is None else self._checked_agent(agent)
        self._has_code = agent is not None or grid is not None
        self._settings: dict[int, Setting] = {}

    def catalogue(self) -> Catalogue:
        ledger, base = self._ledger, self._ledger.identity or {}
        fields = ledger.agent.get("fields") or (ledger.agent.get("holds") or {}).get("dict", {})
        name = fields.get("name") or ledger.agent.get("class") or ledger.agent["own"]
        options = {name: label(decode(x)) for name, x in ledger.env["options"].items()}
        labels = [entry["labels"] for entry in ledger.settings]
        keep = identity.plain(base.get("keep", "last"))
        warm = bool(identity.plain(base.get("start_from")))
        return Catalogue(
            str(name), ledger.env["name"], options, self._values, labels, keep, warm, self.setting, self.identity
        )

    def setting(self, number: int) -> Setting:
        if number not in self._settings:
            values = self._values[number]
            for name, value in values.items():
                if name.startswith(ENV_PREFIX) and has_foreign(value):
                    raise InputError(
                        f"The grid's {name} is your own, and files hold no code. Pass jv.load(..., grid=)."
                    )
            agent = self._agent_at(values) if isinstance(self._agent, Agent) else Agent()
            env, known = self._sweep.env_at(values), self._ledger.identity_of(number) or {}
            if traces := identity.traces(known.get("agent.code"), known.get("env.code")):
                env = env.replace(traces=traces)
            self._settings[number] = Setting(values, agent, env, Evaluation(), None, None, dict)
        return self._settings[number]

    def _agent_at(self, values: Values) -> Agent:
        """The grid's values for the fields of a user's component wait until that component is known."""
        whole = agent_in(self._agent, {name: x for name, x in values.items() if "." not in name})
        unknown = tuple(f"{name}." for name, x in all_fields(whole).items() if has_foreign(x) and not fields_of(x))
        return agent_in(self._agent, {name: x for name, x in values.items() if not name.startswith(unknown)})

    def identity(self, number: int) -> Identity:
        """In format 1 it is worked out anew. Of a user's code, only the description is known there."""
        if found := self._ledger.identity_of(number):
            return found
        ledger, values = self._ledger, self._ledger.settings[number]["values"]
        rest: Identity = Evaluation().identity | {"start_from": {"default": None}}
        try:
            setting = self.setting(number)
            rest |= identity.of_env(setting.env, identity.env_code(setting.env))
        except InputError:
            options = {name: x for name, x in values.items() if name.startswith(ENV_PREFIX)}
            return (
                rest
                | self._described_agent(number)
                | {"env.source": {"of": fingerprints.digest([ledger.env, options])}}
            )
        if not isinstance(self._agent, Agent) or identity.has_own_parts(setting.agent):
            return rest | self._described_agent(number)
        return rest | identity.of_agent(setting.agent, setting.env.spec, None)

    def _described_agent(self, number: int) -> Identity:
        """Descriptions of own code can be alike by chance, so the settings of one folder stay apart."""
        return {
            "agent": {"of": fingerprints.digest([self._ledger.agent, self._ledger.settings[number]["values"], number])}
        }

    def usable(self, result: Result, policy: Any) -> Any:
        number = self._ledger.runs[result.runs[0]][0]
        if isinstance(self._agent, Agent) and self._has_code and needs_code(policy) and self._is_as_trained(number):
            policy = revived(policy, self._agent_at(self._values[number]), lambda: self.setting(number).env.spec)
        elif not self._has_code:
            policy = policy.by_registry() if isinstance(policy, OwnPolicy) else policy
            if identity.has_own_parts(policy) and not needs_code(policy):
                self._check_registered(number)
        knows_env = self._given_env or is_stored_model(self._ledger.env)
        return with_spaces(policy, lambda: self.setting(number).env.spec) if knows_env else policy

    def _check_registered(self, number: int) -> None:
        """Refuse registered classes that compute something else now, where the environment is at hand to tell."""
        try:
            setting = self.setting(number)
        except InputError:
            return
        there = (self._ledger.identity_of(number) or {}).get("agent.code")
        if (
            there
            and type(setting.agent) is not Agent
            and not has_foreign(setting.agent)
            and not self._computes(there, number)
        ):
            raise InputError(
                f"Your registered classes have changed since the runs of {self._folder.path} were trained."
            )

    def _is_as_trained(self, number: int) -> bool:
        """Whether the grid's own objects compute what they did. A folder keeps the runs of their earlier forms too."""
        entry, values = self._ledger.settings[number], self._values[number]
        there = (self._ledger.identity_of(number) or {}).get("agent.code")
        if there is None or all(label(x) == entry["labels"][name] or has_foreign(x) for name, x in values.items()):
            return True
        return self._computes(there, number)

    def _computes(self, there: Identity, number: int) -> bool:
        setting = self.setting(number)
        return not identity.difference({"code": there}, {"code": identity.agent_code(setting.agent, setting.env.spec)})

    @functools.cached_property
    def _sweep(self) -> Sweep:
        return Sweep(Agent(), self._given_env or self._folder.make_env(self._ledger), [], [], rules=self._ledger.rules)

    def _check_env(self, env: Env) -> None:
        if not isinstance(env, Env):
            raise InputError(f"env must come from jv.make_env, not be a {type(env).__name__}.")
        if self._ledger.identity is None:
            other = difference({"env": self._ledger.env}, {"env": describe_env(env)})
        else:
            env = self._sweep.env_at({})
            here = identity.of_env(env, identity.env_code(env))
            other = identity.difference(identity.part(self._ledger.identity, of_env=True), here)
        if other:
            raise InputError(f"This is not the environment of {self._folder.path}: {other}.")

    def _checked_agent(self, agent: Agent) -> Agent:
        if not isinstance(agent, Agent):
            raise InputError(f"agent must be an agent, as from jv.make_agent, not a {type(agent).__name__}.")
        ledger = self._ledger
        try:
            env = self._sweep.env_at({})
        except InputError:  # a user's own, without which the agent cannot be traced
            env = None
        if ledger.rules == 1:
            agent = format_1.agent_of_format_1(agent, env, ledger.agent)
        if ledger.identity is None:
            other = difference({"agent": ledger.agent}, {"agent": format_1.described(agent, ledger.agent)})
        else:
            there = {name: x for name, x in ledger.identity.items() if name.split(".")[0] == "agent"}
            here = identity.of_fields(agent)
            if env is not None and "agent.code" in there:
                here |= {"agent.code": identity.agent_code(agent, env.spec)}
            other = identity.difference(
                {name: x for name, x in there.items() if name in here or name not in identity.FROM_SPEC}, here
            )
        if other:
            raise InputError(f"This is not the agent of {self._folder.path}: {other}.")
        return agent
