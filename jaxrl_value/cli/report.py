"""`jaxrl-value report` and `jaxrl-value play`, which read run folders."""

from pathlib import Path
from typing import Annotated

import typer

from jaxrl_value.cli import output
from jaxrl_value.errors import check_count


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders, or folders of them.")],
    out: Annotated[Path | None, typer.Option(help="Where to write; by default report/ in the first folder.")] = None,
    threshold: output.Threshold = None,
    as_json: output.Json = False,
) -> None:
    """Print the table of results, and write it with the metrics as CSV and the figures as PNG."""
    import jaxrl_value as jv

    combined = jv.Report(*folders)
    output.print_report(combined, threshold, as_json)
    written = combined.write(out or folders[0] / "report", threshold)
    typer.echo(f"Wrote {', '.join(path.name for path in written)} in {written[0].parent}", err=True)


def play(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")],
    run: Annotated[int | None, typer.Option(help="The run's index; by default the best run.")] = None,
    out: Annotated[Path | None, typer.Option(help="The GIF; by default play.gif in the folder.")] = None,
    seed: Annotated[int, typer.Option(help="The episode's seed.")] = 0,
    frames: Annotated[int, typer.Option(help="Stop after this many steps.")] = 500,
) -> None:
    """Write a GIF of a trained policy playing one episode."""
    import jaxrl_value as jv
    from jaxrl_value.reports.movies import write_gif

    check_count("--frames", frames, high=10_000)
    check_count("--seed", seed, 0, 2**30)
    runs = jv.load(folder)
    run = runs.best_index() if run is None else run
    check_count("--run", run, 0, len(runs) - 1)
    steps, gained = write_gif(runs[run].policy, runs.env(run), out := out or folder / "play.gif", seed, frames)
    print(f"Run {run} gained {gained:g} in {steps} steps: {out}")
