"""What is left of a group of runs when it has finished."""

from typing import NamedTuple

import numpy as np

from jaxrl_value.parts.policies import Policy


class Result(NamedTuple):
    """Every array has a row for each of `runs`."""

    runs: np.ndarray  # their indices in the sweep
    policy: Policy
    diverged: np.ndarray
    metrics: dict[str, np.ndarray]  # [runs, log points]
    scores: dict[str, np.ndarray] | None = None
