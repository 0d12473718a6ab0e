"""Who takes part in a workload, and the command that starts each of them."""

import sys
from pathlib import Path

OURS = "jaxrl_value"
IN_THIS_PYTHON = {OURS: "library", "unrecorded": "unrecorded", "plain": "plain"}


def line_up(others: tuple[str, ...], peers: Path | None) -> tuple[dict[str, list[str]], list[str]]:
    """The commands of the sides that can run, ours first, and the names of those with no virtualenv under `peers`."""
    commands, absent = {}, []
    for name in (OURS, *others):
        if name in IN_THIS_PYTHON:
            commands[name] = [sys.executable, "-P", "-m", f"benchmarks.sides.{IN_THIS_PYTHON[name]}"]
        elif peers and (python := peers / name / "bin" / "python").exists():
            commands[name] = [str(python), "-P", "-m", f"benchmarks.sides.{name.replace('-', '_')}"]
        else:
            absent.append(name)
    return commands, absent
