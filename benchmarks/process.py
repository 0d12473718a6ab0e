"""The runner's end of the protocol: a worker in a child process."""

import contextlib
import json
import os
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = {
    "JAX_ENABLE_COMPILATION_CACHE": "false",  # compile times are cold
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # the sides share one GPU
    "TTY_COMPATIBLE": "1",  # a progress bar is drawn as on a terminal, though it goes to the log
}


class WorkerError(Exception):
    """A side did not start, or ended without answering."""


class Worker:
    """Runs `command` with its standard error in `log`."""

    def __init__(self, command: list[str], log: Path) -> None:
        self.log = log
        # A peer's virtualenv finds its driver without installing this project.
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        with log.open("w") as errors:
            try:
                self.process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    text=True,
                    env=os.environ | ENVIRONMENT | {"PYTHONPATH": path},
                )
            except OSError as error:
                raise WorkerError(str(error)) from error

    def ask(self, do: str, **details: Any) -> dict[str, Any]:
        try:
            print(json.dumps({"do": do, **details}), file=self.process.stdin, flush=True)
            return json.loads(self.process.stdout.readline())
        except (BrokenPipeError, json.JSONDecodeError) as error:
            last_line = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise WorkerError(f"{last_line or 'no answer'} (see {self.log})") from error

    def close(self) -> None:
        self.process.kill()
        with contextlib.suppress(BrokenPipeError):
            self.process.communicate()
