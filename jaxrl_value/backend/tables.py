"""Reading and writing a table of action values for many envs, at a cost that is flat in the table's size."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_value.backend import reductions
from jaxrl_value.backend.devices import is_plain, tuned_for_cpu
from jaxrl_value.backend.fusion import VALID, stored
from jaxrl_value.backend.random import uniform

Cells = tuple[jax.Array, jax.Array]
_SLOTS = 2**16


def at_rows(rule: Callable[..., jax.Array], table: jax.Array, rows: jax.Array, *per_env: Any) -> jax.Array:
    """`rule(table[rows], *per_env)`. If those are all None and the envs outnumber the rows, once for each row."""
    if not jax.tree.leaves(per_env) and len(table) < len(rows) and not is_plain():
        return stored(rule(table, *per_env)).at[rows].get(**VALID)
    return rule(table.at[rows].get(**VALID), *per_env)


def draw_at_rows(
    key: jax.Array, policy: Callable[..., jax.Array], table: jax.Array, rows: jax.Array, *per_env: Any
) -> jax.Array:
    """For each env, an action from the probabilities `at_rows(policy, ...)`."""
    limits = at_rows(lambda *given: reductions.thresholds(policy(*given)), table, rows, *per_env)
    return stored(reductions.choose(limits, uniform(key, rows.shape)))


def scratch_for(table: jax.Array, num_envs: int) -> jax.Array | None:
    """Zeros in which `move_cells` counts the envs that meet in a cell of a large table."""
    return jnp.zeros_like(table) if 1 < num_envs < table.size else None


def move_cells(
    table: jax.Array,
    visits: jax.Array | None,
    scratch: jax.Array | None,
    cells: Cells,
    targets: jax.Array,
    step: Callable[[jax.Array, jax.Array, jax.Array | None], jax.Array],
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """Add `step(value, mean target, visits)` to each visited cell, and count its visit. It is linear in the target."""
    if table.size <= len(targets) or is_plain():
        sums, count = _sum_and_count(targets, cells[0] * table.shape[1] + cells[1], table.size)
        sums, count = sums.reshape(table.shape), count.reshape(table.shape)
        visits = None if visits is None else visits + (count > 0)
        return table + jnp.where(count > 0, step(table, sums / count, visits), 0), visits, scratch
    count = jnp.ones_like(targets)
    if scratch is not None:
        scratch = scratch.at[cells].add(count, **VALID)
        count = stored(scratch[cells])
        scratch = scratch.at[cells].add(-jnp.sign(count), **VALID)  # reads `count`, so that it cannot come first
    visits = None if visits is None else visits.at[cells].set(stored(visits[cells] + 1), **VALID)
    shares = step(table[cells], targets, None if visits is None else visits[cells]) / count
    return table.at[cells].add(stored(shares), **VALID), visits, scratch


def _sum_and_count(values: jax.Array, segment: jax.Array, segments: int) -> tuple[jax.Array, jax.Array]:
    if tuned_for_cpu():  # one pass adds both
        pairs = jax.lax.complex(stored(values), jnp.ones_like(values))
        sums = jnp.zeros(segments, jnp.complex64).at[segment].add(pairs, **VALID)
        return sums.real, sums.imag
    # On an accelerator, additions to one address wait for each other, so they are spread over copies of it.
    lanes = 1 if is_plain() else max(1, min(_SLOTS // segments, len(values) // 64))
    lane = jnp.arange(len(values), dtype=jnp.int32) % lanes
    pairs = jnp.stack([values, jnp.ones_like(values)], -1)
    sums = jnp.zeros((lanes, segments, 2), values.dtype).at[lane, segment].add(pairs, **VALID).sum(0)
    return sums[:, 0], sums[:, 1]


def take_rows(tree: Any, rows: jax.Array, axis: int = 0) -> Any:
    """Those rows of each array, which are known to be in range."""
    return jax.tree.map(lambda x: x.at[(slice(None),) * axis + (rows,)].get(**VALID), tree)


def put_row(tree: Any, row: Any, index: jax.Array) -> Any:
    """Each array with that row replaced."""
    return jax.tree.map(
        lambda x, new: jax.lax.dynamic_update_index_in_dim(x, jnp.asarray(new, x.dtype), index, 0), tree, row
    )
