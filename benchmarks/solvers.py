"""Time the exact solvers on families of models, first call and repeated, beside the best of the other solvers."""

import argparse
import json
import math
import statistics
import sys
from pathlib import Path
from typing import Any

from benchmarks.lineup import OURS, line_up
from benchmarks.measure import measure
from benchmarks.table import markdown
from benchmarks.workloads import Workload

FAMILIES = ("random", "inventory", "queue", "grid", "replacement", "dense_row")
SIZES = (1_000, 30_000, 1_000_000)
COLUMNS = ["Model", "States", "Ours", "Fastest other", "Ratio", "Our first call", "Ratio", "Our peak"]


def rivals(family: str, states: int) -> dict[str, list[str]]:
    """The methods of each peer, without those that are far behind at this size, which can take hours."""
    if family == "computed":
        return {"mdpax": ["vi"]}
    factors = states < 5_000 or (family != "random" and states < 100_000) or family in FAMILIES[-2:]
    methods = {"quantecon": ["mpi", *["pi"] * factors, *["vi"] * (states < 5_000)]}
    return methods | ({"mdpsolver": ["mpi"]} if states < 100_000 else {})


def commands(family: str, states: int, peers: Path | None) -> tuple[dict[str, list[str]], list[str]]:
    """Ours and one for each method of each peer, and the peers that have no virtualenv."""
    methods = rivals(family, states)
    found, absent = line_up(tuple(methods), peers)
    ours = {OURS: found.pop(OURS)}
    return ours | {f"{name} {method}": [*found[name], method] for name in found for method in methods[name]}, absent


def compare(family: str, states: int, args: argparse.Namespace) -> dict[str, Any]:
    sides_commands, absent = commands(family, states, args.peers)
    settings = {"family": family, "states": states, "seed": args.seed, "gamma": args.gamma, "tol": args.tol}
    if family == "computed":
        settings |= {"gamma": 0.9, "tol": 1e-2}  # or mdpax would sweep for an hour
    repeats = 15 if states < 5_000 else 3 if states < 100_000 else 1
    workload = Workload("computed" if family == "computed" else "family", settings, (), repeats=repeats)
    sides, errors = measure(workload, sides_commands, args.out / "logs" / f"{family}-{states}")
    for name, side in sides.items():
        if side.get("value_gap", 0) > 10 * settings["tol"]:
            errors[name] = f"its values differ from ours by {side['value_gap']:.2g}"
    for note in [f"{name} has no virtualenv" for name in absent] + [f"{name}: {why}" for name, why in errors.items()]:
        print(f"{family}, {states:,}: {note}", file=sys.stderr)
    return settings | {"sides": sides}


def ratio(case: dict[str, Any], measure: str) -> tuple[str, float]:
    others = {name: side[measure] for name, side in case["sides"].items() if name != OURS}
    fastest = min(others, key=others.__getitem__)
    return fastest, others[fastest] / case["sides"][OURS][measure]


def report(cases: list[dict[str, Any]]) -> str:
    cases, rows = [case for case in cases if OURS in case["sides"] and len(case["sides"]) > 1], []
    for case in cases:
        ours, (fastest, repeated), (_, first) = (
            case["sides"][OURS],
            ratio(case, "median_seconds"),
            ratio(case, "first_call"),
        )
        first = first if case["family"] in FAMILIES else math.nan  # mdpax's first call is a single sweep
        cells = f"{ours['median_seconds']:.3g} s", fastest, f"{repeated:.2f}×", f"{ours['first_call']:.3g} s"
        rows.append(
            [case["family"], f"{case['states']:,}", *cells, f"{first:.2f}×", f"{ours['peak_bytes'] / 1e6:,.0f} MB"]
        )
    lines = [markdown(COLUMNS, rows), ""]
    for title, name in ("Repeated", "median_seconds"), ("First call", "first_call"):
        if ratios := [ratio(case, name)[1] for case in cases if case["family"] in FAMILIES]:
            lines.append(f"{title}: geometric mean {statistics.geometric_mean(ratios):.2f}×, worst {min(ratios):.2f}×")
    return "\n".join(lines) + "\n"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.solvers", description=__doc__)
    add = parser.add_argument
    add("--families", nargs="+", choices=[*FAMILIES, "computed"], default=FAMILIES)
    add("--sizes", nargs="+", type=int, default=SIZES, metavar="STATES")
    add("--seed", type=int, default=0, help="draws each model's numbers")
    add("--gamma", type=float, default=0.99)
    add("--tol", type=float, default=1e-6)
    add("--peers", type=Path, required=True, metavar="DIR", help="holds a virtualenv DIR/NAME for each peer")
    add("--out", type=Path, default=Path("benchmark-results"), metavar="DIR")
    args, cases = parser.parse_args(argv), []
    for states in args.sizes:
        for family in args.families:
            cases.append(compare(family, states, args))
            (args.out / "solvers.json").write_text(json.dumps(cases, indent=1))
            (args.out / "solvers.md").write_text(report(cases), encoding="utf-8")
    print(report(cases), end="")


if __name__ == "__main__":
    main()
