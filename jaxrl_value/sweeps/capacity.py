"""What fits: how many runs go in a group, and how many groups run at once."""

import contextlib
import functools
import math
from pathlib import Path
from typing import Any

import jax
import psutil
from rich.filesize import decimal

from jaxrl_value.agents.base import Agent
from jaxrl_value.backend.threads import allowed_cores
from jaxrl_value.backend.trees import size_in_bytes
from jaxrl_value.errors import InputError
from jaxrl_value.loop.core import TrainState

# On a CPU, `vmap` pays only while a step is too small to cover the cost of its calls. In `Agent.work`'s units:
_GROUP_WORK = 2**18
_LARGEST_CPU_GROUP = 512
_GROUP_BYTES = 2**26
SHARED_WORK = 2**24  # from here on, a lone run gains from splitting each operation across the cores
_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cores() -> int:
    """The cores that this process may use, within any container's quota."""
    quotas = _limits("", "cpu.max") + _limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([allowed_cores(), *(math.ceil(quota / period) for quota, period in quotas)])


def host_memory() -> int:
    """The bytes that this process can still take, within any container's limit and `ulimit -v`."""
    process = psutil.Process()
    room = [psutil.virtual_memory().available]
    if hasattr(process, "rlimit") and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        room.append(cap - process.memory_info().vms)
    for (limit,) in _limits("", "memory.max") + _limits("memory", "memory.limit_in_bytes"):
        room.append(limit - process.memory_info().rss)
    return max(min(room), 0)


@functools.cache
def _limits(controller: str, *names: str) -> list[list[int]]:
    """The numbers in these files of this process's cgroup and of each above it. Version 2 has no named controllers."""
    found = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            for level in (Path(group), *Path(group).parents):
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    folder = _CGROUPS / controller / level.relative_to("/")
                    words = [word for name in names for word in (folder / name).read_text().split()]
                    found += [list(map(int, words))] if all(word.isdigit() for word in words) else []
    return found


def device_memory(devices: list[Any]) -> int:
    """The bytes that training may take on each of the devices."""
    if devices[0].platform != "cpu" and (stats := devices[0].memory_stats()):
        return int(0.9 * (stats["bytes_limit"] - stats["bytes_in_use"]))
    return int(0.9 * host_memory()) // len(devices)


def run_bytes(agent: Agent, state: TrainState, room: int) -> int:
    """One run's memory, estimated from its state's shapes. Raises InputError if it exceeds `room`."""
    parts = {"num_envs": 3 * size_in_bytes(state.replace(agent=None)), **agent.footprint(state.agent)}
    if sum(parts.values()) > room:
        raise too_large("One run", sum(parts.values()), room, max(parts, key=lambda name: parts[name]))
    return sum(parts.values())


def too_large(what: str, need: int, room: int, field: str) -> InputError:
    return InputError(f"{what} needs about {decimal(need)}, and {decimal(room)} are free. Lower {field}.")


def group_size(agent: Agent, state: TrainState, runs: int, devices: list[Any], room: int) -> int:
    """How many of `runs` to train in one program. The groups come out even, and there is one for each core."""
    each = run_bytes(agent, state, room)
    lanes, most = jax.process_count(), room // each
    if devices[0].platform == "cpu":
        lanes *= cores() if len(devices) == 1 else 1
        most = min(most // cores(), _GROUP_WORK // agent.work(state.agent), _GROUP_BYTES // each, _LARGEST_CPU_GROUP)
    waves = math.ceil(runs / (lanes * max(most, 1) * len(devices)))
    return math.ceil(runs / (lanes * waves))
