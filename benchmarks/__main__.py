"""Time jaxrl_value beside other implementations of the same work, and save a table, JSON and a plot."""

import argparse
import json
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.lineup import line_up
from benchmarks.machine import describe_machine
from benchmarks.measure import measure
from benchmarks.plot import plot_ratios
from benchmarks.table import format_results
from benchmarks.verdict import judge
from benchmarks.workloads import WORKLOADS, Workload

QUICK_LENGTH = 0.25


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"any of: {', '.join(WORKLOADS)}")
    add("--quick", action="store_true", help="fewer workloads, short runs, one repeat and one other side")
    add("--repeats", type=int, metavar="N", help="timed runs per side (default: each workload's own)")
    add("--length", type=float, default=1.0, metavar="X", help="multiplies the steps of each training run")
    add("--out", type=Path, default=Path("benchmark-results"), metavar="DIR", help="default: %(default)s")
    add("--peers", type=Path, metavar="DIR", help="holds a virtualenv DIR/NAME for each peer")
    add("--external", type=Path, metavar="FILE", help="more sides, as JSON: workload -> name -> command as a list")
    args = parser.parse_args(argv)
    try:
        args.external = json.loads(args.external.read_text()) if args.external else {}
    except (OSError, ValueError) as error:
        parser.error(f"--external: {error}")
    if unknown := [name for name in (*args.workloads, *args.external) if name not in WORKLOADS]:
        parser.error(f"unknown workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    if args.length <= 0 or (args.repeats is not None and args.repeats < 1):
        parser.error("--repeats and --length must be positive")
    if args.peers and not args.peers.is_dir():
        parser.error(f"--peers: {args.peers} is not a folder")
    return args


def choose(args: argparse.Namespace, gpu: bool) -> dict[str, Workload]:
    """The workloads to run, at the size that the options and the hardware call for."""
    fitting = [name for name, w in WORKLOADS.items() if (w.quick or not args.quick) and (w.gpu is not None or not gpu)]
    chosen = {}
    for name in args.workloads or fitting:
        workload = WORKLOADS[name].on_gpu() if gpu else WORKLOADS[name]
        workload = workload.stretched(args.length * (QUICK_LENGTH if args.quick else 1))
        chosen[name] = replace(workload, repeats=args.repeats or (1 if args.quick else workload.repeats))
    return chosen


def run(name: str, workload: Workload, args: argparse.Namespace, jax_version: str) -> dict[str, Any]:
    commands, absent = line_up(workload.others, args.peers)
    commands |= args.external.get(name, {})
    if args.quick:
        commands = dict(list(commands.items())[:2])
    print(f"{name}: {', '.join(commands)}", end=" ", file=sys.stderr, flush=True)
    start = time.perf_counter()
    sides, errors = measure(workload, commands, args.out / "logs" / name)
    print(f"({time.perf_counter() - start:.0f} s)", file=sys.stderr)
    notes = [f"{side} was skipped: no virtualenv of that name under --peers" for side in absent]
    notes += [f"{side} failed: {error}" for side, error in errors.items()]
    described = {"settings": workload.settings, "unit": workload.unit, "notes": notes, "failed": list(errors)}
    return described | judge(workload, sides, jax_version)


def main(argv: list[str] | None = None) -> int:
    """Returns 1 if a side failed. A missed target is a result, not an error."""
    args = parse(argv)
    machine = describe_machine()
    results: dict[str, Any] = {"machine": machine, "quick": args.quick, "workloads": {}}
    for name, workload in choose(args, gpu=machine["platform"] == "gpu").items():
        results["workloads"][name] = run(name, workload, args, machine["jax"])
        (args.out / "results.json").write_text(json.dumps(results, indent=1))
        (args.out / "results.md").write_text(format_results(results), encoding="utf-8")
    print(format_results(results), end="")
    plot_ratios(results, args.out / "ratios.png")
    return int(any(result["failed"] for result in results["workloads"].values()))


if __name__ == "__main__":
    sys.exit(main())
