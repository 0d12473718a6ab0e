"""`jaxrl-value solve`: the exact values and policy of a finite model."""

import io
import json
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from jaxrl_value.mdp.model import MDP
    from jaxrl_value.solvers.questions import Solution

POLICIES = ("optimal", "uniform")
METHOD_HELP = (
    "auto, value_iteration, policy_iteration or modified_policy_iteration. With --policy uniform: auto, linear or "
    "iterative."
)


def solve(
    source: Annotated[
        str, typer.Argument(metavar="ENV_OR_FILE", help="A finite environment, a table of transitions or a map.")
    ],
    gamma: Annotated[float | None, typer.Option(help="The discount, from 0 to 1; 0.99 unless given.")] = None,
    criterion: Annotated[str, typer.Option(help="discounted, or average for the reward per step.")] = "discounted",
    policy: Annotated[str, typer.Option(help="The policy whose values you want: optimal or uniform.")] = "optimal",
    horizon: Annotated[int | None, typer.Option(help="Count only this many steps.")] = None,
    method: Annotated[str, typer.Option(help=METHOD_HELP)] = "auto",
    tol: Annotated[float, typer.Option(help="The largest error allowed in any value.")] = 1e-6,
    equations: Annotated[bool, typer.Option("--equations", help="Also print the Bellman equations.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the values to a .png, .svg or .pdf.")] = None,
    env_set: Annotated[
        list[str] | None, typer.Option(metavar="OPTION=VALUE", help="An option of the model. May be repeated.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every number, as JSON.")] = False,
) -> None:
    """Solve a finite model exactly, and print its values and policy."""
    from jaxrl_value.cli.values import parse_settings
    from jaxrl_value.errors import InputError, unknown
    from jaxrl_value.mdp.catalog import make_model
    from jaxrl_value.reports import solution_text
    from jaxrl_value.solvers import solution as solvers

    if policy not in POLICIES:
        raise unknown("policy", policy, POLICIES)
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot needs a file that ends in .png, .svg or .pdf, not {str(plot)!r}.")
    if equations and horizon is not None:
        raise InputError("--equations writes those of an unlimited horizon. Leave out --horizon.")
    average = criterion == "average"
    if equations and average:
        raise InputError("--equations writes those of discounted values. Leave out --criterion.")
    gamma = solvers.DEFAULT_GAMMA if gamma is None and not average else gamma
    mdp = make_model(source, **parse_settings(env_set or []))
    options: dict[str, Any] = {"gamma": gamma, "criterion": criterion, "tol": tol, "horizon": horizon, "method": method}
    optimal = policy == "optimal"
    solution = solvers.solve(mdp, **options) if optimal else solvers.evaluate_policy(mdp, policy, **options)
    lines = solution_text.equations(mdp, options["gamma"], None if optimal else solution.policy) if equations else []

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal's encoding has arrows
    if as_json:
        asked = {"model": mdp.name, "criterion": criterion, "gamma": gamma, "horizon": horizon}
        print(json.dumps(asked | _record(mdp, solution) | ({"equations": lines} if lines else {}), allow_nan=False))
    else:
        steps = "" if horizon is None else f", {horizon:,} steps to go"
        measure = "average reward; the values are its bias" if average else f"gamma {gamma}{steps}"
        title = f"{solution_text.printable(mdp.name)}: the {policy} policy, {measure}"
        name, value = ("Gain per step", solution.gain) if average else ("Value at the start", mdp.start @ solution.v)
        summary = f"{name}: {value:z.6f}\nError bound: {solution.error_bound:.1e}"
        written = ["\n  ".join(["Bellman equations", *lines])] if lines else []
        print(title, *written, solution_text.describe(mdp, solution), summary, sep="\n\n")
    if not solution.converged:
        typer.echo(f"Not converged: the error bound, {solution.error_bound:.1e}, is above --tol {tol:g}.", err=True)
    if plot:
        _save_plot(mdp, solution, plot)


def _record(mdp: "MDP", solution: "Solution") -> dict[str, Any]:
    """A solution in JSON's types. The q of an illegal action, and a bound that could not be proved, are null."""
    return {
        "states": mdp.state_names,
        "actions": mdp.action_names,
        "start_value": float(mdp.start @ solution.v),
        **({} if solution.bias_bound is None else {"gain": solution.gain, "bias_bound": _finite(solution.bias_bound)}),
        "error_bound": _finite(solution.error_bound),
        "converged": solution.converged,
        "iterations": solution.iterations,
        "v": solution.v.tolist(),
        "q": [[_finite(value) for value in row] for row in solution.q.tolist()],
        "policy": solution.policy.tolist(),
    }


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _save_plot(mdp: "MDP", solution: "Solution", path: Path) -> None:
    from jaxrl_value.reports.solution_plots import draw_values

    path.parent.mkdir(parents=True, exist_ok=True)
    draw_values(mdp, solution).savefig(path, bbox_inches="tight")
    typer.echo(f"Wrote {path}", err=True)
