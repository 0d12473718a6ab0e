"""Talk between the processes of `jax.distributed`. With one process, all of it is free."""

import concurrent.futures
import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxrl_value.errors import InputError

_BEAT_SECONDS = 0.25


def gather(content: bytes) -> list[bytes]:
    """Every process's `content`, on every process."""
    if jax.process_count() == 1:
        return [content]
    sizes = _from_each(np.int32(len(content))).ravel()
    rows = _from_each(np.frombuffer(content.ljust(max(sizes.max(), 1)), np.uint8))
    return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]


def _from_each(x: Any) -> np.ndarray:
    from jax.experimental.multihost_utils import process_allgather

    return np.asarray(process_allgather(x))


def decided_by_first(decide: Callable[[], Any]) -> Any:
    """The JSON data that `decide` returns on the first process. If it refuses, all of them do."""
    if jax.process_count() == 1:
        return decide()
    try:
        with in_step(threading.Event()):
            message = {"value": decide()} if jax.process_index() == 0 else {}
    except (InputError, OSError) as error:
        message = {"error": str(error)}
    message = json.loads(gather(json.dumps(message).encode())[0])
    if "error" in message:
        raise InputError(message["error"])
    return message["value"]


@contextlib.contextmanager
def in_step(stop: threading.Event) -> Iterator[None]:
    """No host leaves this block before all have come to its end, and `stop` on one host is set on all.

    They ask each other several times a second, since a single long wait would time out. And a host that left early
    could take the coordinator from one that is still saving.
    """
    if jax.process_count() == 1:
        yield
        return
    arrived = threading.Event()

    def beat() -> None:
        try:
            while True:
                there, stopping = _from_each(np.array([arrived.is_set(), stop.is_set()])).T
                if stopping.any():
                    stop.set()
                if there.all():
                    return
                time.sleep(_BEAT_SECONDS)
        except BaseException:  # a host is gone: save what there is
            stop.set()
            raise

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        beating = pool.submit(beat)
        try:
            yield
        except BaseException:
            stop.set()
            raise
        finally:
            arrived.set()
        beating.result()
