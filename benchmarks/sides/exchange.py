"""Arrays that pass between solvers through the workload's scratch folder: the model one way, values the other."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.worker import Settings

OUTCOME_FIELDS = ("next_state", "probability", "reward", "terminal")  # each [states, actions, outcomes]


def save_model(s: Settings, mdp: Any) -> None:
    for name in (*OUTCOME_FIELDS, "start"):
        np.save(Path(s.scratch, f"{name}.npy"), getattr(mdp, name))


def load_model(s: Settings, *more: str) -> list[np.ndarray]:
    return [np.load(Path(s.scratch, f"{name}.npy")) for name in (*OUTCOME_FIELDS, *more)]


def report_values(s: Settings, values: Any) -> dict[str, str]:
    path = Path(s.scratch, f"values-{os.getpid()}.npy")
    np.save(path, values)
    return {"values_file": str(path)}
