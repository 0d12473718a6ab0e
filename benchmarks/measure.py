"""Times one workload: every side compiles alone, then they take turns."""

import contextlib
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.lineup import OURS
from benchmarks.process import Worker, WorkerError
from benchmarks.workloads import Workload

Sides = dict[str, dict[str, Any]]


def measure(workload: Workload, commands: dict[str, list[str]], logs: Path) -> tuple[Sides, dict[str, str]]:
    """The measurements of each side that finished, and the error of each that did not."""
    sides: Sides = {name: {"seconds": []} for name in commands}
    errors: dict[str, str] = {}
    workers: dict[str, Worker] = {}

    @contextlib.contextmanager
    def dropped_on_failure(name: str) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            errors[name] = str(error)
            del sides[name]

    def ask_each(do: str, **details: Any) -> None:
        for name, side in list(sides.items()):
            with dropped_on_failure(name):
                reply = workers[name].ask(do, **details)
                if "seconds" in reply:
                    side["seconds"].append(reply.pop("seconds"))
                side.update(reply)

    logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as cleanup:
        for name, command in commands.items():
            with dropped_on_failure(name):
                workers[name] = Worker(command, logs / f"{name}.log")
                cleanup.callback(workers[name].close)
        ask_each("greet")  # nothing is timed until all have finished importing
        ask_each("prepare", task=workload.task, settings=workload.settings | {"scratch": scratch})
        for _ in range(workload.repeats):
            ask_each("run")
        ask_each("inspect")
        _compare_values(sides)
    return {name: _with_statistics(side) for name, side in sides.items()}, errors


def _compare_values(sides: Sides) -> None:
    """Replace each solver's file of values by their largest distance from ours."""
    values = {name: np.load(side.pop("values_file")) for name, side in sides.items() if "values_file" in side}
    if (ours := values.pop(OURS, None)) is not None:
        for name, theirs in values.items():
            sides[name]["value_gap"] = float(np.abs(theirs - ours).max())


def _with_statistics(side: dict[str, Any]) -> dict[str, Any]:
    median = statistics.median(side["seconds"])
    return side | {
        "median_seconds": median,
        "spread": (max(side["seconds"]) - min(side["seconds"])) / median if len(side["seconds"]) > 1 else None,
        "rate": side["work"] / median,
        "compile_seconds": max(0.0, side["first_call"] - side.get("warm_call", median)),
    }
