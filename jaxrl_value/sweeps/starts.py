"""`start_from`: which trained policy each new run goes on from."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jaxrl_value.agents.base import Agent
from jaxrl_value.agents.fields import all_fields
from jaxrl_value.envs.base import Env
from jaxrl_value.errors import InputError
from jaxrl_value.experiments import fingerprints
from jaxrl_value.experiments.labels import label
from jaxrl_value.experiments.plan import ENV_PREFIX, Start, Values
from jaxrl_value.networks.policies import OwnPolicy, Policy
from jaxrl_value.storage.own_code import load_policy, revived
from jaxrl_value.sweeps.loading import load
from jaxrl_value.sweeps.runs import Run, Runs


def starts_of(source: Any) -> Callable[[Values, Agent, Env], Start]:
    """From a policy, a run, runs, or the path of a saved policy or a folder."""
    if isinstance(source, str | os.PathLike):
        if not (path := Path(source).expanduser()).exists():
            raise InputError(f"start_from names {source}, which does not exist.")
        source = load(path) if path.is_dir() else load_policy(path)
    if isinstance(source, Runs) and len(source) == 1 and not source.unfinished:
        source = source[0]
    source = source.policy if isinstance(source, Run) else source
    if isinstance(source, Runs):
        return functools.partial(_from_runs, source, {key: run for run, key in enumerate(source.keys)}, source.labels())
    if not isinstance(source, Policy):
        raise InputError(f"start_from takes a policy, a run, runs, or the path of one, not a {type(source).__name__}.")
    identity = {"start_from": "policy", "start_from.weights": {"of": fingerprints.digest(jax.tree.leaves(source))}}
    return lambda values, agent, env: Start(identity, functools.partial(_constant, _usable(source, agent, env)))


def _constant(policy: Policy, seed: int) -> Policy:
    return policy


def _usable(policy: Policy, agent: Agent, env: Env) -> Policy:
    return revived(policy, agent, lambda: env.spec) if isinstance(policy, OwnPolicy) else policy


def _from_runs(
    source: Runs, runs: dict[tuple[int, int], int], labels: list[Values], values: Values, agent: Agent, env: Env
) -> Start:
    """A run goes on from the one with its seed, in the only setting or in the one whose values it shares."""
    options = {ENV_PREFIX + name: x for name, x in (env.origin.options if env.origin else {}).items()}
    here = all_fields(agent) | options | values
    here = {name: label(here[name]) for name in {name for own in labels for name in own} & here.keys()}
    fitting = [i for i, own in enumerate(labels) if len(labels) == 1 or own.items() <= here.items()]
    fitting = fitting or [
        i for i, own in enumerate(labels) if own.items() - here.items() == {("total_steps", own.get("total_steps"))}
    ]
    most = max((len(labels[i]) for i in fitting), default=0)
    if len(fitting := [i for i in fitting if len(labels[i]) == most]) != 1:
        raise InputError(
            f"start_from has {len(labels)} settings, such as {labels[0]}, and {len(fitting)} of them fit the setting "
            f"{here or values}. Give the same grid, or one run, such as runs.best()."
        )

    def policy(seed: int) -> Policy:
        if (fitting[0], seed) not in runs:
            raise InputError(
                f"start_from has no finished run with the seed {seed} in the setting {labels[fitting[0]]}. Use its "
                "seeds, or start all from one run, such as runs.best()."
            )
        return _usable(source.policy(runs[fitting[0], seed]), agent, env)

    identity = {f"start_from.{name}": x for name, x in source.identity(fitting[0]).items() if name != "agent.name"}
    return Start({"start_from": "runs"} | identity, policy)
