"""A side's end of the protocol. It needs only the standard library, so it runs in any virtualenv.

Each line on standard input is a JSON request, answered by one JSON line on standard output:
`{"do": "greet"}`, `{"do": "prepare", "task": ..., "settings": {...}}`, `{"do": "run"}`, `{"do": "inspect"}`.
"""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from types import SimpleNamespace as Settings
from typing import Any


@dataclass(frozen=True)
class Trial:
    """One side's version of a workload."""

    work: int  # what one run does, in the workload's unit
    run: Callable[[], Any]  # the timed call; it must block until done
    inspect: Callable[[Any], dict[str, Any]]  # a run's result -> any of "updates", "scores" (one a seed), "values_file"
    warm_up: Callable[[], Any] | None = None  # compiles what `run` needs, where that is cheaper than a whole run


def serve(packages: list[str], **tasks: Callable[[Settings], Trial]) -> None:
    """Answer requests until standard input closes. `packages` are those whose versions belong in the results."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must not pass for a reply
    for line in sys.stdin:
        match json.loads(line):
            case {"do": "greet"}:
                reply: dict[str, Any] = {"versions": {name: metadata.version(name) for name in packages}}
            case {"do": "prepare", "task": task, "settings": settings}:
                trial = tasks[task](Settings(**settings))
                reply = {"work": trial.work, "first_call": _timed(trial.warm_up or trial.run)[0]}
                if trial.warm_up:
                    reply["warm_call"] = _timed(trial.warm_up)[0]
            case {"do": "run"}:
                result = None  # two results at once would inflate the peak
                seconds, result = _timed(trial.run)
                reply = {"seconds": seconds}
            case {"do": "inspect"}:
                reply = {"peak_bytes": _peak_bytes(), **trial.inspect(result)}
            case request:
                raise ValueError(f"unknown request: {request}")
        print(json.dumps(reply), file=replies, flush=True)


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def _peak_bytes() -> int:
    """The accelerator's peak where JAX uses one, else the process's, imports and compilation included."""
    if "jax" in sys.modules and (stats := sys.modules["jax"].local_devices()[0].memory_stats()):
        return stats["peak_bytes_in_use"]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
