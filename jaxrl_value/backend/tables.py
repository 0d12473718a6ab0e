"""Reading and writing a table of action values for many envs, at a cost that is flat in the table's size."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.backend import reductions
from jaxrl_value.backend.devices import is_one_kernel, is_plain, tuned_for_cpu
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
    if is_one_kernel() and len(table) >= len(rows):
        given = table.at[rows].get(**VALID), *per_env
        return stored(reductions.draw(policy(*(stored(given) if len(rows) > 2 else given)), uniform(key, rows.shape)))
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
    count, cells = jnp.ones_like(targets), stored(cells) if is_one_kernel() else cells
    if scratch is not None:
        scratch = _add_at(scratch, cells, count)
        count = stored(take_cells(scratch, cells))
        scratch = _add_at(scratch, cells, -jnp.sign(count))  # reads `count`, so that it cannot come first
    now = None if visits is None else stored(take_cells(visits, cells) + 1)
    shares = stored(step(take_cells(table, cells), targets, now) / count)
    visits = None if now is None else _add_at(visits, cells, now, replace=True)
    return _add_at(table, cells, shares), visits, scratch


def _add_at(table: Any, cells: tuple[jax.Array, ...], values: jax.Array, replace: bool = False) -> jax.Array:
    """`table.at[cells].add(values)`, or `.set`."""
    if is_one_kernel():
        return _in_turn(replace)(table, cells, values)
    return (table.at[cells].set if replace else table.at[cells].add)(values, **VALID)


@functools.cache
def _in_turn(replace: bool) -> Callable[..., jax.Array]:
    """A scatter as a loop. Under `vmap`, the run is one more index of each cell."""
    scatter = jax.custom_batching.custom_vmap(functools.partial(_one_by_one, replace))

    @scatter.def_vmap
    def _(size: int, batched: Any, *given: Any) -> tuple[jax.Array, bool]:
        whole = jax.tree.map(
            lambda x, varies: x if varies else jnp.broadcast_to(x, (size, *x.shape)), given, tuple(batched)
        )
        table, cells, values = whole
        run = jnp.arange(size, dtype=cells[0].dtype).repeat(values.shape[1])
        return scatter(table, (run, *map(jnp.ravel, cells)), values.ravel()), True

    return scatter


def _one_by_one(replace: bool, table: jax.Array, cells: tuple[jax.Array, ...], values: jax.Array) -> jax.Array:
    def one(i: Any, table: jax.Array) -> jax.Array:
        value, *cell = (
            jax.lax.dynamic_index_in_dim(x, i, 0, False, allow_negative_indices=False) for x in (values, *cells)
        )
        old = jax.lax.dynamic_slice(table, cell, (1,) * table.ndim, allow_negative_indices=False)
        new = value.reshape(old.shape) if replace else old + value
        return jax.lax.dynamic_update_slice(table, new, cell, allow_negative_indices=False)

    return one(0, table) if len(values) == 1 else jax.lax.fori_loop(np.int32(0), np.int32(len(values)), one, table)


def _sum_and_count(values: jax.Array, segment: jax.Array, segments: int) -> tuple[jax.Array, jax.Array]:
    if is_one_kernel():
        segment, zeros = stored(segment), jnp.zeros(segments, values.dtype)
        return _add_at(zeros, (segment,), stored(values)), _add_at(zeros, (segment,), jnp.ones_like(values))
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


def take_cells(table: jax.Array, cells: Cells) -> jax.Array:
    """Those entries, which are known to be in range."""
    return table.at[cells].get(**VALID)
