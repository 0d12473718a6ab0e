"""`jaxrl-value tune`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from jaxrl_value.cli import output, values
from jaxrl_value.cli.train import Distributed, EnvOptions, join_hosts
from jaxrl_value.errors import InputError

_DEFAULT = "default"
_SPACE = (
    "Search a field: FIELD=LOW:HIGH, with :log or :logit for a scale, or FIELD=A,B for choices. Repeat it for more "
    f"fields. It replaces the agent's default space, unless one is `{_DEFAULT}`."
)


def tune(
    context: typer.Context,
    agent: Annotated[str, typer.Argument(help="An agent's name. See `list`.")],
    env: Annotated[str, typer.Argument(help="An environment's id or a model's file.")],
    trials: Annotated[int, typer.Option(help="How many settings to try.")] = 64,
    space: Annotated[list[str] | None, typer.Option(metavar="FIELD=LOW:HIGH", help=_SPACE)] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="FIELD=VALUE", help="Set a field, and take it out of the default space."),
    ] = None,
    env_set: EnvOptions = None,
    out: Annotated[Path | None, typer.Option(help="A folder, from which the search resumes or is extended.")] = None,
    seeds: Annotated[int, typer.Option(help="Full runs for a trial that is not stopped.")] = 4,
    held_out: Annotated[str, typer.Option(help="The winner's seeds: a count, a range or a list.")] = "16",
    early: Annotated[
        float | None,
        typer.Option(
            help="The share of the steps after which weak trials stop; by default found from the first batch."
        ),
    ] = None,
    batch: Annotated[int | None, typer.Option(help="Trials that train together; by default 16 or more.")] = None,
    seed: Annotated[int, typer.Option(help="Another one gives an independent search.")] = 0,
    eval_episodes: Annotated[int | None, typer.Option(help="Greedy episodes for a run's score.")] = None,
    distributed: Distributed = False,
    as_json: output.Json = False,
) -> None:
    """Search for better settings, score the winner on held-out seeds, and print the command that trains it."""
    import jax

    import jaxrl_value as jv

    began = time.monotonic()
    if distributed:
        join_hosts()
    task = jv.make_env(env, **values.parse_settings(env_set))  # first, as it loads the components that text may name
    fields, unseen = values.parse_settings(settings), values.parse_seeds(held_out, "--held-out")
    searched = values.parse_space([item for item in space or () if item != _DEFAULT])
    given = jv.make_agent(agent, task, **fields)
    if not space or _DEFAULT in space:
        taken = tuple(f"{name}." for name in fields | searched)
        searched |= {name: x for name, x in jv.default_space(given, task).items() if not f"{name}.".startswith(taken)}
        if not searched:
            raise InputError("--set fixes every field of the default space. Name what to search with --space.")
    found = jv.tune(given, task, trials, out, searched, seeds, unseen, early, batch, seed, eval_episodes)
    if jax.process_index() == 0:
        output.print_search(found, found.command_with(context.find_root().params["modules"] or []), as_json)
        written = f"; trials.csv and search.png are in {out}" * bool(out)
        count = len(found.trials)
        typer.echo(f"{count:,} trial{'s' * (count > 1)} in {time.monotonic() - began:.1f} s{written}", err=True)
