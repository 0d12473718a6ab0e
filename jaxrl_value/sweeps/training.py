"""`train`: plan a sweep, compile it, and share its groups of runs among cores, devices and hosts."""

import concurrent.futures
import contextlib
import os
import signal
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from rich.filesize import decimal

from jaxrl_value.agents.base import Agent
from jaxrl_value.envs.base import Env
from jaxrl_value.errors import InputError, check_number
from jaxrl_value.parts.devices import local_devices
from jaxrl_value.parts.transition import size_in_bytes
from jaxrl_value.sweeps import capacity, hosts, migrations
from jaxrl_value.sweeps.encoding import pack, unpack
from jaxrl_value.sweeps.engines import Engine, engine_for, state_shapes
from jaxrl_value.sweeps.folder import Folder
from jaxrl_value.sweeps.plan import Setting, Sweep
from jaxrl_value.sweeps.programs import Layout, signature
from jaxrl_value.sweeps.progress import show_progress
from jaxrl_value.sweeps.results import Result
from jaxrl_value.sweeps.runs import Runs
from jaxrl_value.sweeps.worker import Callback, Worker


def train(
    agent: Agent,
    env: Env,
    seeds: int | Iterable[int] = 1,
    grid: Mapping[str, Iterable[Any]] | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    callback: Callback | None = None,
    checkpoint_seconds: float = 60,
) -> Runs:
    """Train every seed in every setting of the grid.

    Args:
        seeds: A count, for the seeds 0 to n − 1, or a list.
        grid: Values to try for each field: "gamma", "replay.capacity", or "env.gravity" for the environment's.
        out: A folder for results and checkpoints. The same call again resumes it.
        progress: Whether to show progress on standard error.
        callback: Called as `callback(run, metrics)` each time a run logs, one call at a time.
        checkpoint_seconds: The least time between checkpoints. At 0, every log point has one.
    """
    check_number("checkpoint_seconds", checkpoint_seconds, 0)
    folder = None if out is None else Folder(out)
    sweep = folder.sweep_of(agent, env, seeds, grid) if folder else Sweep.of(agent, env, seeds, grid)
    programs = _programs(sweep)
    _check_results_fit(programs)
    steps = np.repeat([s.marks[-1] * s.agent.num_envs for s in sweep.settings], len(sweep.seeds)).tolist()
    with contextlib.ExitStack() as held:

        def propose() -> list[list[int]]:
            return [group for program in programs for group in program.groups()]

        def claim() -> list[list[int]]:
            if folder is None:
                return propose()
            held.enter_context(folder.claim(sweep))
            return folder.groups(sweep, propose)

        title = f"{agent.name or type(agent).__name__} on {env.name}"
        advanced = held.enter_context(show_progress(title, sum(steps), progress))
        if jax.process_count() > 1:
            propose()  # so that the hosts compile side by side
        groups = dict(enumerate(hosts.decided_by_first(claim)))
        mine = {i: runs for i, runs in groups.items() if i % jax.process_count() == jax.process_index()}
        results = {i: result for i in mine if folder and (result := folder.read(i))}
        left = {i: runs for i, runs in mine.items() if i not in results}
        advanced(sum(steps) - sum(steps[run] for runs in left.values() for run in runs))
        worker = Worker(sweep, folder, checkpoint_seconds, callback, advanced)
        for program in programs:
            results |= program.train(worker, groups, left)
        runs = Runs.of(sweep, _from_all_hosts(list(results.values())))
    if sweep.format == 1:
        for old in {id(setting.env): setting.env for setting in sweep.settings}.values():
            migrations.warn_if_changed(old)
    _warn_of_clipping(runs)
    return runs


class Program:
    """The settings of a sweep that share a compilation."""

    def __init__(self, sweep: Sweep, key: Any, indices: list[int]) -> None:
        self.sweep, self.indices = sweep, indices
        self.first: Setting = sweep.settings[indices[0]]
        self.state = state_shapes(*key, jax.config.jax_enable_x64)  # type: ignore[attr-defined]
        self.devices = local_devices()[: 1 if self.first.env.on_host else None]
        self.room = capacity.device_memory(self.devices)
        self.bytes = capacity.run_bytes(self.first.agent, self.state, self.room)

    def groups(self) -> list[list[int]]:
        """Runs of equal length, cut into groups that fit. Only compiling shows the scratch memory of a step."""
        by_length: dict[int, list[int]] = {}
        for i in self.indices:
            runs = range(i * len(self.sweep.seeds), (i + 1) * len(self.sweep.seeds))
            by_length.setdefault(self.sweep.settings[i].marks[-1], []).extend(runs)
        most = max(map(len, by_length.values()))
        size = capacity.group_size(self.first.agent, self.state, most, self.devices, self.room)
        size = 1 if self.first.env.on_host else size
        while True:
            groups = [runs[i : i + size] for runs in by_length.values() for i in range(0, len(runs), size)]
            if (need := self._need(self._engine(size, len(groups)))) <= self.room:
                return groups
            if size <= len(self.devices):
                raise capacity.too_large("A step", need, self.room, "batch_size, num_envs or the network's size")
            size = max(1, int(0.9 * size * self.room / need))

    def train(self, worker: Worker, groups: dict[int, list[int]], left: dict[int, list[int]]) -> dict[int, Result]:
        """Train those of the groups `left` that are this program's, as many at once as cores and memory allow."""
        indices = set(self.indices)
        own = {i: runs for i, runs in groups.items() if runs[0] // len(self.sweep.seeds) in indices}
        if not (todo := {i: runs for i, runs in own.items() if i in left}):
            return {}
        engine = self._engine(max(map(len, own.values())), len(own))
        if (need := self._need(engine)) > self.room:
            raise InputError(
                f"The folder's runs were started in groups that need about {decimal(need)}, and "
                f"{decimal(self.room)} are free. Resume with more memory, or choose another folder."
            )
        on_cores = self.devices[0].platform == "cpu" and len(self.devices) == 1
        threads = max(1, min(capacity.cores(), self.room // need - bool(worker.folder))) if on_cores else 1
        x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

        def work(group: int) -> Result | None:
            try:
                with jax.enable_x64(x64):  # a caller's setting may be local to its thread
                    return worker.train(group, todo[group], engine)
            except BaseException:
                worker.stop.set()
                raise

        with _stop_on_signals(worker.stop), concurrent.futures.ThreadPoolExecutor(threads) as pool:
            jobs = {group: pool.submit(work, group) for group in todo}
        return {group: result for group, job in jobs.items() if (result := job.result())}

    def _need(self, engine: Engine) -> int:
        return self.bytes * engine.layout.size // len(engine.layout.devices) + engine.scratch_bytes

    def _engine(self, size: int, groups: int) -> Engine:
        settings = [(self.sweep.settings[i].agent, self.sweep.settings[i].env) for i in self.indices]
        one_core = groups * len(self.devices) > 1 or self.first.agent.work(self.state.agent) < capacity.SHARED_WORK
        layout = Layout.of(settings, size, self.devices, one_core)
        return engine_for(layout, layout.numbers(settings[:1]), self.state)


def _programs(sweep: Sweep) -> list[Program]:
    indices: dict[Any, list[int]] = {}
    for i, setting in enumerate(sweep.settings):
        indices.setdefault(signature(setting.agent, setting.env), []).append(i)
    return [Program(sweep, key, members) for key, members in indices.items()]


def _check_results_fit(programs: list[Program]) -> None:
    need = sum(
        size_in_bytes(jax.eval_shape(p.first.agent.policy, p.state.agent)) * len(p.indices) * len(p.sweep.seeds)
        for p in programs
    )
    if need > (room := capacity.host_memory()):
        raise capacity.too_large("Keeping every trained policy", need, room, "seeds, or split the sweep")


@contextlib.contextmanager
def _stop_on_signals(stop: threading.Event) -> Iterator[None]:
    """On Ctrl-C or a scheduler's SIGTERM, let the workers save and stop, and only then deliver the signal."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        received.append(number)
        stop.set()
        signal.signal(number, usual[number])  # a second one acts at once

    usual: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        defaults = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
        usual = {number: handler for number, handler in defaults.items() if signal.getsignal(number) == handler}
    for number in usual:
        signal.signal(number, note)
    try:
        yield
    except BaseException:
        stop.set()
        raise
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt


def _from_all_hosts(results: list[Result]) -> list[Result]:
    if jax.process_count() == 1:
        return results
    packed = hosts.gather(pack([result._asdict() for result in results]))
    return [Result(**fields) for content in packed for fields in unpack(content, "A host's results")]


def _warn_of_clipping(runs: Runs) -> None:
    if (clipped := runs.clipped).max() > 0.01:
        warnings.warn(
            f"In {np.sum(clipped > 0.01)} of {len(runs)} runs, up to {clipped.max():.0%} of the targets lay outside "
            "the Categorical value's range and were clipped. Widen it with value.low and value.high; an end that is "
            "None follows the returns.",
            stacklevel=3,
        )
