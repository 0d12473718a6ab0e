"""Sharing NumPy and SciPy work among the cores. The plain form is `map`."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

MOST = 8  # past this, memory is the limit


def allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count() -> int:
    return min(allowed_cores(), MOST)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads, so each has a pool of its own."""
    return ThreadPoolExecutor(MOST, "jaxrl_value")


def map_in_threads(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """The results in order. The caller's thread takes a share, and each thread keeps to the same items."""

    def work(share: Sequence[T]) -> list[R]:
        return [function(item) for item in share]

    threads = min(count(), len(items))
    shares = [items[len(items) * i // threads : len(items) * (i + 1) // threads] for i in range(threads)]
    others = [_pool(os.getpid()).submit(work, share) for share in shares[1:]]
    return [*work(shares[0]), *(result for other in others for result in other.result())]
