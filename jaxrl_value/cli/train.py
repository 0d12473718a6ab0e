"""`jaxrl-value train`."""

import re
import time
from pathlib import Path
from typing import Annotated

import typer

from jaxrl_value.cli import output, values
from jaxrl_value.errors import InputError

EnvOptions = Annotated[list[str] | None, typer.Option(metavar="OPTION=VALUE", help="Set an env option.")]
Distributed = Annotated[bool, typer.Option("--distributed", help="Join the other hosts of a cluster job.")]


def join_hosts() -> None:
    import jax

    try:
        jax.distributed.initialize()
    except ValueError as error:
        raise InputError(f"--distributed found no Slurm, Open MPI or TPU job to join: {error}") from error


def train(
    agent: Annotated[str, typer.Argument(help="An agent's name, or several with commas. See `list`.")],
    env: Annotated[str, typer.Argument(help="An environment's id or a model's file, or several with commas.")],
    seeds: Annotated[str, typer.Option(help="A count, a range such as 100-131, or a list such as 3,5,8.")] = "1",
    settings: Annotated[list[str] | None, typer.Option("--set", metavar="FIELD=VALUE", help="Set a field.")] = None,
    grid: Annotated[list[str] | None, typer.Option(metavar="FIELD=A,B", help="Sweep a field, or env.OPTION.")] = None,
    setting: Annotated[list[str] | None, typer.Option(metavar="FIELD=A,FIELD=B", help="One setting of a list.")] = None,
    env_set: EnvOptions = None,
    out: Annotated[Path | None, typer.Option(help="A run folder. Only the runs that it lacks are trained.")] = None,
    start_from: Annotated[Path | None, typer.Option(help="A saved policy or a run folder to go on from.")] = None,
    keep: Annotated[str, typer.Option(help="Each run's policy to keep: last, or best by greedy return.")] = "last",
    eval_episodes: Annotated[int | None, typer.Option(help="Greedy episodes for a run's score.")] = None,
    eval_points: Annotated[int | None, typer.Option(help="Log points that get a greedy return.")] = None,
    threshold: output.Threshold = None,
    distributed: Distributed = False,
    as_json: output.Json = False,
) -> None:
    """Train every seed in every setting, and print the greedy policies' scores."""
    import jax

    import jaxrl_value as jv
    from jaxrl_value.experiments.plan import combinations
    from jaxrl_value.storage.folder import Folder
    from jaxrl_value.sweeps import training

    began = time.monotonic()
    if distributed:
        join_hosts()
    fields, axes, listed = values.parse_settings(settings), values.parse_grid(grid), values.parse_seeds(seeds)
    points = [values.parse_settings(values.split(text)) for text in setting or ()]
    given = {"--set": fields.keys(), "--grid": axes.keys(), "--setting": {name for point in points for name in point}}
    for first, second in ("--set", "--grid"), ("--grid", "--setting"):
        if both := given[first] & given[second]:
            raise InputError(f"{min(both)} is given in both {first} and {second}.")
    settings_grid = [point | crossed for point in points for crossed in combinations(axes)] or axes
    sources = [env] if Path(env).is_file() else values.split(env)
    envs = [jv.make_env(source, **values.parse_settings(env_set)) for source in sources]
    pairs = [(jv.make_agent(name, e, **fields), e) for e in envs for name in values.split(agent)]
    names = [re.sub(r"[^\w.-]", "_", f"{a.name}-{e.name}") for a, e in pairs]
    if len(set(names)) < len(names):
        raise InputError("An agent or an environment is given twice.")
    folders = [Folder(out / name if len(pairs) > 1 else out) if out else None for name in names]
    starts = [start_from / name if start_from and (start_from / name).is_dir() else start_from for name in names]
    sweeps = [
        training.request(*pair, listed, settings_grid, folder, eval_episodes, eval_points, keep, start)
        for pair, folder, start in zip(pairs, folders, starts, strict=True)
    ]
    trained = list(map(training.carry_out, sweeps, folders))
    if jax.process_index() == 0:
        output.print_report(jv.Report(*trained), threshold, as_json)
        count = sum(map(len, trained))
        typer.echo(f"{count:,} run{'s' * (count > 1)} in {time.monotonic() - began:.1f} s", err=True)
