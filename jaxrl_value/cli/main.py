"""The `jaxrl-value` command. Modules here import JAX only inside a command, so that --help is quick."""

import atexit
import gc
import importlib
import os
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from jaxrl_value import __version__
from jaxrl_value.cli import listing, report, solve, train, tune
from jaxrl_value.errors import InputError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(train.train)
app.command()(tune.tune)
app.command()(solve.solve)
app.command()(report.report)
app.command()(report.play)
app.command("list")(listing.list_names)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"jaxrl-value {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
    modules: Annotated[
        list[str] | None,
        typer.Option("--import", metavar="MODULE", help="Import your module first, for what it registers."),
    ] = None,
) -> None:
    """Value-based reinforcement learning in JAX."""
    for name in modules or ():
        file = Path(name).resolve()
        sys.path.append(str(file.parent))
        try:
            importlib.import_module(file.stem if file.suffix == ".py" else name)
        except ModuleNotFoundError as error:
            raise InputError(f"--import {name}: {error}.") from None


def _configure() -> None:
    """Show warnings plainly, and keep compiled programs between commands unless the user has set otherwise."""
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxrl_value"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def main() -> None:
    _configure()
    gc.set_threshold(100_000, 50, 100)  # importing and tracing make millions of small objects that last
    atexit.register(gc.freeze)  # the system frees them sooner than a last collection would
    try:
        app()
    except (InputError, OSError, MemoryError) as error:
        print(f"Error: {error or 'out of memory'}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
