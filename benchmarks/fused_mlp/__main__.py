"""Check the fused MLP against the plain form, and time the three DQN workloads with it. It needs an H100 or H200."""

import argparse
import json
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.lineup import OURS, line_up
from benchmarks.machine import describe_machine
from benchmarks.measure import measure
from benchmarks.process import ROOT
from benchmarks.verdict import judge
from benchmarks.workloads import WORKLOADS

NAMES = "dqn-sweep", "dqn-single", "dqn-wide"
OLDEST_JAX = 0, 11, 2  # Pallas changes with each release
VARIANTS = "fused", "bfloat16"


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fused_mlp", description=__doc__)
    add = parser.add_argument
    add("--interpret", action="store_true", help="only check, in Pallas's interpreter, which needs no GPU")
    add("--seconds", type=int, default=470, metavar="N", help="stop after this long (default: %(default)s)")
    add("--out", type=Path, default=Path("benchmark-results/fused-mlp"), metavar="DIR", help="default: %(default)s")
    args = parser.parse_args(argv)
    if args.seconds < 1:
        parser.error("--seconds must be positive")
    return args


def is_supported(jax_version: str) -> bool:
    return tuple(map(int, re.findall(r"\d+", jax_version))) >= OLDEST_JAX


def check(interpret: bool) -> list[dict[str, Any]]:
    """In a process of its own, so that this one holds no GPU, and outlives a kernel that hangs."""
    command = [sys.executable, "-m", "benchmarks.fused_mlp.check", *["--interpret"] * interpret]
    return list(map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines()))


def timed(name: str, jax_version: str, logs: Path) -> dict[str, Any]:
    """Each variant's rate, and its ratio to plain JAX and to the library as it is."""
    workload = WORKLOADS[name].on_gpu()
    commands = line_up(workload.others, None)[0]
    commands |= {variant: [sys.executable, "-P", "-m", "benchmarks.fused_mlp.side", variant] for variant in VARIANTS}
    sides, errors = measure(workload, commands, logs / name)
    ratios = {
        f"{side} over {other}": sides[side]["rate"] / sides[other]["rate"]
        for side in (OURS, *VARIANTS)
        for other in ("plain", OURS)
        if side != other and {side, other} <= sides.keys()
    }
    flags = judge(workload, sides, jax_version)["flags"] + [f"{side} failed: {error}" for side, error in errors.items()]
    return {"ratios": ratios, "flags": flags, "sides": sides}


def objections(results: dict[str, Any]) -> list[str]:
    """What keeps the kernels from becoming the default."""
    found = [f"they differ from the plain form on {x['case']}" for x in results["checks"] if not x["matches"]]
    for name, result in results["workloads"].items():
        found += [f"{name}: {flag}" for flag in result["flags"] if not flag.startswith("bfloat16")]
        if result["ratios"].get(f"fused over {OURS}", 0) <= 1:
            found.append(f"{name}: they are no quicker than the library")
    return found + ([results["stopped"]] if "stopped" in results else [])


def _out_of_time(*_: Any) -> None:
    raise TimeoutError("the time ran out")


def main(argv: list[str] | None = None) -> int:
    """Returns 1 if there are `objections`. Results are saved as they come."""
    args, machine = parse(argv), describe_machine()
    if not is_supported(machine["jax"]):
        sys.exit(f"The kernels need JAX {'.'.join(map(str, OLDEST_JAX))} or later, not {machine['jax']}.")
    if machine["platform"] != "gpu" and not args.interpret:
        sys.exit("JAX finds no GPU here. With --interpret, the kernels are checked without one.")
    results: dict[str, Any] = {"machine": machine, "interpreted": args.interpret, "checks": [], "workloads": {}}
    args.out.mkdir(parents=True, exist_ok=True)

    def save(*lines: Any) -> None:
        (args.out / "results.json").write_text(json.dumps(results, indent=1))
        print(*lines, sep="\n", flush=True)

    before = signal.signal(signal.SIGALRM, _out_of_time)
    signal.alarm(args.seconds)
    try:
        results["checks"] = check(args.interpret)
        save(*results["checks"])
        for name in () if args.interpret else NAMES:
            result = results["workloads"][name] = timed(name, machine["jax"], args.out / "logs")
            save(*(f"{name}: {pair}, {ratio:.2f}×" for pair, ratio in result["ratios"].items()), *result["flags"])
    except (TimeoutError, subprocess.CalledProcessError) as error:
        results["stopped"] = str(error)
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)
    passed = "The kernels match in the interpreter. Nothing was timed." if args.interpret else "They match and win."
    save(*[f"Not yet: {reason}" for reason in objections(results)] or [passed])
    return int(bool(objections(results)))


if __name__ == "__main__":
    sys.exit(main())
