"""A function of each of many rows, in blocks that fit the cache, shared among the devices. The plain form is `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.backend.devices import local_devices, on_cpu

CPU_BLOCK, ACCELERATOR_BLOCK = 2**18, 2**24  # numbers


def map_rows(function: Callable[..., Any], count: int, size: int, shared: Any, tables: Any) -> Any:
    """`function(shared, i, row i of each table)` for each i below `count`, where one call makes `size` numbers.

    The results go on past `count` with copies of the last, which the caller can cut off on the host without a copy.
    """
    devices = local_devices()
    blocks = -(-count * size // ((CPU_BLOCK if on_cpu() else ACCELERATOR_BLOCK) * len(devices)))
    blocks = min(blocks, -(-count // len(devices))) * len(devices)
    rows = -(-count // blocks)

    def share(firsts: jax.Array, shared: Any, tables: Any) -> Any:
        def block(first: jax.Array) -> Any:
            index = jnp.minimum(first + jnp.arange(rows), count - 1)
            return jax.vmap(function, (None, 0, 0))(shared, index, jax.tree.map(lambda table: table[index], tables))

        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), jax.lax.map(block, firsts))

    if len(devices) > 1:
        mesh, split = jax.sharding.Mesh(np.array(devices), "rows"), jax.P("rows")
        share = jax.shard_map(share, mesh=mesh, in_specs=(split, jax.P(), jax.P()), out_specs=split, check_vma=False)
    return share(jnp.arange(blocks) * rows, shared, tables)
