"""Cutting the runs that share a compilation into groups that fit, and training those on the cores."""

import concurrent.futures
from collections.abc import Sequence
from typing import Any

import jax
from rich.filesize import decimal

from jaxrl_value.errors import InputError
from jaxrl_value.parts.devices import local_devices
from jaxrl_value.parts.transition import size_in_bytes
from jaxrl_value.sweeps import capacity
from jaxrl_value.sweeps.engines import Engine, engine_for, policy_shapes, state_shapes
from jaxrl_value.sweeps.plan import Setting
from jaxrl_value.sweeps.programs import Layout
from jaxrl_value.sweeps.results import Result
from jaxrl_value.sweeps.worker import Group, Worker

_WAKE_SECONDS = 0.5


class Program:
    """The settings of a sweep that share a compilation."""

    def __init__(self, key: Any, settings: list[Setting]) -> None:
        self.settings, self.first = settings, settings[0]
        self.state = state_shapes(*key, jax.config.jax_enable_x64)  # type: ignore[attr-defined]
        self.policy = policy_shapes(*key, jax.config.jax_enable_x64)  # type: ignore[attr-defined]
        self.devices = local_devices()[: 1 if self.first.env.on_host else None]
        self.room = capacity.device_memory(self.devices)
        self.bytes = capacity.run_bytes(self.first.agent, self.state, self.room)

    def groups(self, runs_of_settings: list[list[int]]) -> list[list[int]]:
        """Runs of equal length, cut into groups that fit. Only compiling shows the scratch memory of a step."""
        by_length: dict[int, list[int]] = {}
        for setting, runs in zip(self.settings, runs_of_settings, strict=True):
            by_length.setdefault(setting.marks[-1], []).extend(runs)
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

    def train(self, worker: Worker, groups: list[list[int]], todo: list[Group]) -> list[Result]:
        """Train `todo` out of this program's `groups`, as many at once as cores and memory allow."""
        if worker.stop.is_set():
            return []
        engine = self._engine(max(map(len, groups)), len(groups))
        if (need := self._need(engine)) > self.room:
            raise InputError(
                f"The folder's runs were started in groups that need about {decimal(need)}, and "
                f"{decimal(self.room)} are free. Resume with more memory, or choose another folder."
            )
        on_cores = self.devices[0].platform == "cpu" and len(self.devices) == 1
        threads = max(1, min(capacity.cores(), self.room // need - bool(worker.folder))) if on_cores else 1
        x64, policy = jax.config.jax_enable_x64, self.policy  # type: ignore[attr-defined]

        def work(group: Group) -> Result | None:
            try:
                with jax.enable_x64(x64):  # a caller's setting may be local to its thread
                    return worker.train(group, engine, policy)
            except BaseException:
                worker.stop.set()
                raise

        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            jobs = [pool.submit(work, group) for group in todo]
            for job in jobs:
                while not concurrent.futures.wait([job], _WAKE_SECONDS).done:  # Windows takes Ctrl-C only between waits
                    pass
        return [result for job in jobs if (result := job.result())]

    def _need(self, engine: Engine) -> int:
        return self.bytes * engine.layout.size // len(engine.layout.devices) + engine.scratch_bytes

    def _engine(self, size: int, groups: int) -> Engine:
        settings = [(setting.agent, setting.env) for setting in self.settings]
        one_core = groups * len(self.devices) > 1 or self.first.agent.work(self.state.agent) < capacity.SHARED_WORK
        layout = Layout.of(settings, size, self.devices, one_core)
        return engine_for(layout, layout.numbers(settings[:1]), self.state)


def programs_of(settings: Sequence[Setting]) -> list[Program]:
    members: dict[Any, list[Setting]] = {}
    for setting in settings:
        members.setdefault(setting.signature, []).append(setting)
    return [Program(key, own) for key, own in members.items()]


def check_results_fit(programs: list[Program], seeds: int) -> None:
    need = sum(size_in_bytes(program.policy) * len(program.settings) * seeds for program in programs)
    if need > (room := capacity.host_memory()):
        raise capacity.too_large("Keeping every trained policy", need, room, "seeds, or split the sweep")
