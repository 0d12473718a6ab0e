"""`Report`: tables and figures over runs and run folders."""

import os
from pathlib import Path

from jaxrl_value.errors import InputError
from jaxrl_value.reports.tables import Pathlike, Tables
from jaxrl_value.storage.folder import SETTINGS
from jaxrl_value.storage.searches import SearchFolder
from jaxrl_value.sweeps.loading import open_folder
from jaxrl_value.sweeps.runs import Runs


class Report(Tables):
    """Compares the agents, settings and environments of the given sweeps.

    Equal settings are pooled, with each seed once. Every figure rests on `Runs.scores`. A diverged seed is counted,
    and scored as its policy plays: never dropped. Unfinished runs are counted apart.

    Args:
        *sweeps: Each is `Runs`, a run folder, a folder of them, or a search's folder.

    Example:
        >>> env = jv.make_env("TwoCell")
        >>> report = jv.Report(*(jv.train(jv.QLearning(total_steps=1_000, name=name), env) for name in "ab"))
        >>> report.summary()["agent"].tolist()
        ['a', 'b']
    """

    def __init__(self, *sweeps: Runs | Pathlike) -> None:
        if not sweeps or not all(isinstance(runs, Runs | str | os.PathLike) for runs in sweeps):
            raise InputError("A report takes one or more results of jv.train or jv.load, or folders: Report(*sweeps).")
        super().__init__(*(runs for given in sweeps for runs in ([given] if isinstance(given, Runs) else _open(given))))


def _open(path: Pathlike) -> list[Runs]:
    folder = Path(path).expanduser()
    found = sorted(file.parent for pattern in (SETTINGS, f"*/{SETTINGS}") for file in folder.glob(pattern))
    return [open_folder(each) for each in SearchFolder(folder).held_out_runs() or found or [folder]]
