"""`jaxrl-value list`."""

import json
import textwrap
from typing import Annotated

import typer

from jaxrl_value.cli import output
from jaxrl_value.errors import InputError

_OTHERS = "Also: a model's .csv or .txt file, any Gymnasium id (gymnasium:ID forces it), and ALE/ ids for Atari."


def list_names(
    agent: Annotated[str | None, typer.Argument(help="Show this agent's fields.")] = None,
    env: Annotated[str | None, typer.Argument(help="With its settings for this environment.")] = None,
    as_json: output.Json = False,
) -> None:
    """List the agents and environments, or the fields of one agent."""
    import jaxrl_value as jv
    from jaxrl_value.agents.fields import all_fields
    from jaxrl_value.agents.recipes import agent_names
    from jaxrl_value.envs import gymnax_envs
    from jaxrl_value.experiments.labels import label
    from jaxrl_value.mdp.catalog import MODELS

    if agent is None:
        names = {"agents": agent_names(), "finite models": list(MODELS), "gymnax": gymnax_envs.discrete_names()}
        blocks = (f"{kind}:\n{_wrapped(', '.join(members))}" for kind, members in names.items())
        print(json.dumps(names, indent=1) if as_json else "\n".join([*blocks, _OTHERS]))
        return
    if env is None:
        raise InputError(f"Settings depend on the environment. Name one: jaxrl-value list {agent} FrozenLake-v1")
    fields = {name: label(value) for name, value in all_fields(jv.make_agent(agent, jv.make_env(env))).items()}
    print(json.dumps(fields, indent=1) if as_json else "\n".join(f"{name} = {x}" for name, x in fields.items()))


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
