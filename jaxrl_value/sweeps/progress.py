"""Progress on standard error: a bar in a terminal, and an occasional line in a log."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

_LINE_SECONDS = 30


@contextlib.contextmanager
def show_progress(title: str, total: int, enabled: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function that any thread may call with further environment steps done."""
    if not enabled:
        yield lambda steps: None
        return
    from rich import progress
    from rich.console import Console

    console, lock, last_line = Console(stderr=True), threading.Lock(), time.monotonic()
    columns = progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn()
    name = progress.TextColumn("{task.description}", markup=False)
    options = {"transient": True, "redirect_stdout": False, "disable": not console.is_terminal}
    with progress.Progress(name, *columns, console=console, refresh_per_second=4, **options) as bar:  # type: ignore[arg-type]
        task = bar.add_task(title, total=total)

        def add(steps: int) -> None:
            nonlocal last_line
            with lock:
                bar.advance(task, steps)
                if not console.is_terminal and time.monotonic() - last_line > _LINE_SECONDS:
                    last_line = time.monotonic()
                    console.print(f"{title}: {bar.tasks[0].percentage:.0f}%", markup=False, highlight=False)

        yield add
