"""Cutting the runs that share a compilation into groups that fit, and training those on the cores."""

import concurrent.futures
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from rich.filesize import decimal

from jaxrl_value.agents.fields import all_fields
from jaxrl_value.backend.devices import Mode, local_devices
from jaxrl_value.backend.layout import Layout
from jaxrl_value.backend.trees import size_in_bytes
from jaxrl_value.errors import InputError
from jaxrl_value.experiments.plan import Series, Setting
from jaxrl_value.storage.results import Result
from jaxrl_value.sweeps import capacity
from jaxrl_value.sweeps.programs import Program, shapes_of
from jaxrl_value.sweeps.worker import Group, Worker

_WAKE_SECONDS = 0.5


def by_signature(settings: Iterable[Setting]) -> list[list[Setting]]:
    """The settings that share a program. The functions below take one such list."""
    members: dict[Any, list[Setting]] = {}
    for setting in settings:
        members.setdefault(setting.signature, []).append(setting)
    return list(members.values())


def cut_into_groups(
    settings: list[Setting], runs_of_settings: list[list[int]], series: Series | None
) -> list[list[int]]:
    """Runs of equal length, in groups that fit."""
    by_length: dict[int, list[int]] = {}
    for setting, runs in zip(settings, runs_of_settings, strict=True):
        by_length.setdefault(setting.log_steps[-1], []).extend(runs)
    size = _fitting_size(settings, [series.runs] if series else list(map(len, by_length.values())), series)
    return [runs[i : i + size] for runs in by_length.values() for i in range(0, len(runs), size)]


def _fitting_size(settings: list[Setting], counts: list[int], series: Series | None) -> int:
    """For so many runs of each length. Only compiling shows the scratch memory of a step."""
    first, most = settings[0], max(counts)
    devices, room = _room(first)
    size = 1 if first.env.on_host else capacity.group_size(first.agent, shapes_of(first)[0], most, devices, room)
    while True:
        groups = sum(math.ceil(count / size) for count in counts)
        if (need := _program(settings, size, groups, devices, room, series)[1]) <= room:
            return size
        if size <= len(devices):
            raise capacity.too_large("A step", need, room, "batch_size, num_envs or the network's size")
        size = max(1, int(0.9 * size * room / need))


def train_groups(
    settings: list[Setting], groups: list[list[int]], todo: list[Group], worker: Worker, series: Series | None
) -> list[Result]:
    """Train `todo` out of the settings' `groups`, as many at once as cores and memory allow."""
    if worker.stop.is_set():
        return []
    (devices, room), mode = _room(settings[0]), Mode.now()
    size, count = max(map(len, groups)), len(groups)
    if series:
        size = max(size, _fitting_size(settings, [series.runs], series))
        count = math.ceil(series.runs / size)
    program, need = _program(settings, size, count, devices, room, series)
    if need > room:
        raise InputError(
            f"The folder's runs were started in groups that need about {decimal(need)}, and {decimal(room)} are "
            "free. Resume with more memory, or choose another folder."
        )
    on_cores = devices[0].platform == "cpu" and len(devices) == 1
    threads = max(1, min(capacity.cores(), room // need - bool(worker.folder))) if on_cores else 1

    def work(group: Group) -> Result | None:
        try:
            with mode.applied():
                return worker.train(group, program)
        except BaseException:
            worker.stop.set()
            raise

    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        jobs = [pool.submit(work, group) for group in todo]
        for job in jobs:
            while not concurrent.futures.wait([job], _WAKE_SECONDS).done:  # Windows takes Ctrl-C only between waits
                pass
    return [result for job in jobs if (result := job.result())]


def check_fits(settings: Sequence[Setting], seeds: int) -> None:
    """Refuse a sweep of which one run, or all the trained policies, would not fit in memory."""
    need = 0
    for first, *rest in by_signature(settings):
        state, policy = shapes_of(first)
        capacity.run_bytes(first.agent, state, _room(first)[1])
        need += size_in_bytes(policy) * (1 + len(rest)) * seeds
    if need > (room := capacity.host_memory()):
        raise capacity.too_large("Keeping every trained policy", need, room, "seeds, or split the sweep")


def _room(setting: Setting) -> tuple[list[Any], int]:
    devices = local_devices()[: 1 if setting.env.on_host else None]
    return devices, capacity.device_memory(devices)


def _program(
    settings: list[Setting], size: int, groups: int, devices: list[Any], room: int, series: Series | None
) -> tuple[Program, int]:
    """With the bytes that a group needs on each device."""
    agent, state = settings[0].agent, shapes_of(settings[0])[0]
    one_core = groups * len(devices) > 1 or agent.work(state.agent) < capacity.SHARED_WORK
    layout = Layout.of([setting.traced for setting in settings], size, devices, one_core)
    if series and layout.size > 1:
        fields = all_fields(settings[0].traced[0])
        own = {id(x) for name in series.fields for x in jax.tree.leaves(fields.get(name))}
        leaves = zip(layout.varies, jax.tree.leaves(settings[0].traced), strict=True)
        layout = dataclasses.replace(layout, varies=tuple(varies or id(x) in own for varies, x in leaves))
    program = Program(settings, layout)
    return program, capacity.run_bytes(agent, state, room) * layout.size // len(layout.devices) + program.scratch_bytes
