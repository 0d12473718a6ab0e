"""Search folders: search.json, a run folder for all trials, and one for each that was scored on held-out seeds."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from jaxrl_value.errors import InputError
from jaxrl_value.experiments import identity
from jaxrl_value.experiments.identity import Identity
from jaxrl_value.parts.archive import FORMAT, Damaged, check_format, write_whole
from jaxrl_value.storage.folder import SEARCH, Folder


@dataclasses.dataclass
class Record:
    """What a search's runs do not tell. All fields are JSON data.

    Attributes:
        identity: That of the agent and the environment, with the space and the options.
        batch: The trials in a batch.
        proposals: Those of each batch: for each field a number, or the index of a choice.
        winner: The trial that won when the search last finished.
    """

    identity: Identity
    batch: int
    proposals: list[list[dict[str, Any]]] = dataclasses.field(default_factory=list)
    winner: int | None = None


class SearchFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.root = Folder(path)
        self.path, self.trials = self.root.path, Folder(self.root.path / "trials")

    def held_out(self, trial: int) -> Folder:
        return Folder(self.path / "held_out" / f"trial-{trial:d}")

    def read(self) -> Record | None:
        """None if no search has been started here."""
        try:
            stored = json.loads((self.path / SEARCH).read_bytes())
            check_format(stored["format"], self.path)
            proposals = [[dict(params) for params in batch] for batch in stored["proposals"]]
            winner = None if stored["winner"] is None else int(stored["winner"])
            return Record(dict(stored["identity"]), int(stored["batch"]), proposals, winner)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except InputError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise Damaged(self.path / SEARCH) from error

    def admit(self, new: Record, batch: int | None) -> Record:
        """The folder's record, or `new` if it has none. `batch` is the size that was asked for. Nothing is written."""
        if (stored := self.read()) is None:
            self.root.check_unused()
            return new
        there, here = stored.identity | {"batch": stored.batch}, new.identity | {"batch": batch or stored.batch}
        if other := identity.difference(there, here):
            raise InputError(f"{self.path} holds another search: {other}. Choose another folder.")
        return stored

    def write(self, record: Record) -> None:
        write_whole(self.path / SEARCH, json.dumps({"format": FORMAT, **vars(record)}, indent=1).encode())

    def held_out_runs(self) -> list[Path]:
        """The run folders of the winner and of the agent as given. There are none if this is no search."""
        if (record := self.read()) is None:
            return []
        if record.winner is None:
            raise InputError(
                f"The search in {self.path} has no winner yet. Run the same command again to resume it, or open its "
                f"trials so far in {self.trials.path}."
            )
        return [self.held_out(trial).path for trial in dict.fromkeys((record.winner, 0))]
