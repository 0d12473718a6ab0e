"""A user's own code reads closures, globals and objects, which may change once its runs have been trained."""

import dataclasses
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax

from jaxrl_value.agents.base import Agent
from jaxrl_value.envs.base import Env
from jaxrl_value.envs.registry import own_entry
from jaxrl_value.errors import InputError
from jaxrl_value.experiments import fingerprints, identity
from jaxrl_value.experiments.identity import Identity
from jaxrl_value.experiments.plan import Setting
from jaxrl_value.parts.archive import has_foreign

Sources = Mapping[int, str]  # by the id of a host environment, a digest of its Python code and data
Trained = Iterable[tuple[Setting, Identity]]


def sources_of(settings: Sequence[Setting]) -> Sources:
    envs = {id(setting.env): setting.env for setting in settings if setting.env.on_host}
    return {key: _source(env) for key, env in envs.items() if identity.is_own_env(env)}


def settle(settings: Sequence[Setting], before: Sources) -> tuple[dict[int, Identity], Sources]:
    """The identities of the settings with own code, by number, and the sources that training has left as they were.

    Data that an environment changes itself, such as a log, cannot tell of a change; only its probe can.
    """
    identities = {number: _identity(setting) for number, setting in enumerate(settings) if setting.has_own_code}
    return identities, {key: x for key, x in sources_of(settings).items() if before[key] == x}


def check_envs(trained: Trained, sources: Sources) -> None:
    """Refuse environments that are no longer those of their identities."""
    codes: dict[Any, Identity | None] = {}
    for env, then in {id(setting.env): (setting.env, then) for setting, then in trained}.values():
        if id(env) in sources and sources[id(env)] != _source(env):
            raise _changed(f"environment {env.name}", "your own code, or data that it uses, is different")
        program = jax.tree.structure(env.replace(origin=None)), str(then.get("env.code"))
        if program not in codes:
            codes[program] = identity.env_code(env)
        now = identity.of_env(env, codes[program])
        # Steps that do not repeat show nothing, nor does a value that differs from one instance to the next.
        shown = [name for name in now.keys() & then.keys() if name != "env.probe" or then[name]["steps"]]
        if found := identity.difference({name: then[name] for name in shown}, {name: now[name] for name in shown}):
            raise _changed(f"environment {env.name}", found)


def check_agent(setting: Setting, then: Identity) -> None:
    """Refuse an agent whose own code computes something else now."""
    agent, code = setting.agent, then.get("agent.code")
    if not code or type(agent) is Agent or has_foreign(agent) or code["source"] == identity.agent_source(agent):
        return
    now = identity.agent_code(agent, dataclasses.replace(setting.env.spec, warm_start=False))
    if found := identity.difference({"agent.code": code}, {"agent.code": now}):
        raise _changed("agent", found)


def _changed(what: str, how: str) -> InputError:
    return InputError(
        f"The {what} has changed since these runs were trained: {how}. Put back what it reads from closures, globals "
        "or objects, or give such values as options of make_env or fields of the agent, which keep them."
    )


def _identity(setting: Setting) -> Identity:
    try:
        return setting.identity
    except Exception:  # a simulator that cannot be opened again must not lose the runs; it is then like no other
        unknown: Identity = {"env.unknown": {"of": uuid.uuid4().hex}}
        return dataclasses.replace(setting, env_identity=lambda: unknown).identity


def _source(env: Env) -> str:
    factory = getattr(getattr(env, "vector", None), "factory", None)
    name = env.origin.source if env.origin else None
    entry = own_entry(name.rpartition(":")[2]) if isinstance(name, str) else None
    return fingerprints.source((factory, entry), exact=True)
