"""Talk between the processes of `jax.distributed`. With one process, all of it is free."""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl_value.errors import InputError


def gather(content: bytes) -> list[bytes]:
    """Every process's `content`, on every process."""
    if jax.process_count() == 1:
        return [content]
    from jax.experimental.multihost_utils import process_allgather

    sizes = process_allgather(np.int32(len(content))).ravel()
    rows = process_allgather(np.frombuffer(content.ljust(max(sizes.max(), 1)), np.uint8))
    return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]


def decided_by_first(decide: Callable[[], Any]) -> Any:
    """The JSON data that `decide` returns on the first process. If it refuses, all of them do."""
    if jax.process_count() == 1:
        return decide()
    try:
        message = {"value": decide()} if jax.process_index() == 0 else {}
    except (InputError, OSError) as error:
        message = {"error": str(error)}
    message = json.loads(gather(json.dumps(message).encode())[0])
    if "error" in message:
        raise InputError(message["error"])
    return message["value"]
