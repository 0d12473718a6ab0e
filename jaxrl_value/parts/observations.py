"""Reading the observations that a caller hands to a policy: one or a batch, in the environment's own form."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.errors import InputError, unknown
from jaxrl_value.parts.spaces import (
    Bins,
    Discrete,
    Path,
    Spaces,
    as_array,
    bin_index,
    is_traced,
    nested,
    part_at,
    paths_of,
    place,
)

_FAR = 100  # no observation lies this many times the width of its bounds beyond them
_USE_A_LIST = " Pass a batch of observations as a list, not as a tuple."


def read(obs: Any, spaces: Spaces, shapes: Sequence[tuple[int, ...]] = ((),)) -> tuple[Any, Any]:
    """`obs` as agents get it, and for each observation whether it is possible at all. Only traced ones may not be.

    `shapes` are those of one observation's arrays as agents get them.
    """
    if states := spaces.positions["state"]:
        obs = _by_position(obs, states)
    if _is_tuple_of_observations(obs) and all(space and not space.shape for space in spaces.discrete):
        _refuse_rows(obs, spaces.paths)
    rank = len(first.shape if (first := spaces.discrete[0]) else shapes[0])
    parts, possible = parts_of(obs, spaces.paths, rank), np.True_
    if spaces.bins:
        parts = [_binned(parts[0], spaces.bins)]
    encoded = []
    for x, space, path in zip(parts, spaces.discrete, spaces.paths, strict=True):
        if space and not _is_one_hot(x, space, path):
            if x.shape[x.ndim - len(space.shape) :] != space.shape:
                raise InputError(f"The {place(path)} must have shape {space.shape}, not {x.shape}.")
            x = exactly(x, np.int32, path)
            if not is_traced(x):
                space.check(x, f"The {place(path)}")
            possible = possible & ~space.outside(x).any(tuple(range(-len(space.shape), 0)))
            x = space.encode(space.clip(x), one_hot=bool(path))
        encoded.append(x)
    same_form = not isinstance(obs, list) and paths_of(obs) == spaces.paths
    return jax.tree.unflatten(jax.tree.structure(obs), encoded) if same_form else nested(
        spaces.paths, encoded
    ), possible


def parts_of(obs: Any, paths: Sequence[Path], rank: int) -> list[Any]:
    """The arrays at `paths`, of which the first has `rank` axes.

    A batch is an observation whose arrays have more axes, or a list of observations.
    """
    in_a_row = list(paths) == [(i,) for i in range(len(paths))]
    if in_a_row and (hasattr(obs, "shape") or (isinstance(obs, list) and not _holds_observations(obs))):
        obs = _as_tuple(obs, len(paths), rank)
    try:
        if paths[0] and not isinstance(obs, list) and paths_of(obs) == tuple(paths):
            return [as_array(x) for x in jax.tree.leaves(obs)]
        if paths[0] and isinstance(obs, list) and _holds_observations(obs):
            return [as_array(column) for column in zip(*(parts_of(one, paths, rank) for one in obs), strict=True)]
        parts = [as_array(part_at(obs, path)) for path in paths]
        if (not in_a_row or (isinstance(obs, tuple) and len(obs) == len(paths))) and all(
            x.dtype.kind not in "OSU" for x in parts
        ):
            return parts
    except (LookupError, AttributeError, TypeError, ValueError):
        pass
    wanted = "numbers for " + ", ".join(map(place, paths)) if paths[0] else "a number or an array of numbers"
    raise InputError(f"This policy takes {wanted}, not {obs!r:.200}.{_USE_A_LIST * _is_tuple_of_observations(obs)}")


def _holds_observations(obs: list[Any]) -> bool:
    return bool(obs) and isinstance(obs[0], tuple | Mapping)


def _as_tuple(obs: Any, count: int, rank: int) -> Any:
    """The `count` parts of a tuple that has become an array or lists, as in JSON, alone or in a batch."""
    try:
        numbers = as_array(obs)
    except ValueError:  # the parts differ in shape
        return tuple(obs)
    axis = numbers.ndim - 1 - rank
    fits = axis >= 0 and numbers.shape[axis] == count
    if isinstance(obs, list) and len(obs) == count and hasattr(obs[0], "shape"):
        if fits and axis:
            raise InputError(
                f"These {count} arrays may be the parts of a batch, or {count} observations. Pass the parts as a "
                "tuple, or the observations as one array."
            )
        return tuple(obs)
    return tuple(numbers.take(i, axis) for i in range(count)) if fits else obs


def _is_tuple_of_observations(obs: Any) -> bool:
    """Whether it looks like one. It may be a single observation with nested parts."""
    return type(obs) is tuple and bool(obs) and all(isinstance(one, tuple | Mapping) for one in obs)


def _refuse_rows(obs: tuple[Any, ...], paths: Sequence[Path]) -> None:
    """Where each part is one number, n tuples of n would be read as columns, though they may be observations."""
    if paths[0] and all(paths_of(one) == tuple(paths) for one in obs):
        raise InputError(f"This policy takes a tuple as one observation, which {obs!r:.200} is not.{_USE_A_LIST}")


def _by_position(obs: Any, states: Mapping[str, int]) -> Any:
    """`obs` with each state's name replaced by its position. Numbers are positions already."""
    if isinstance(obs, str):
        if obs not in states:
            raise unknown("state", str(obs), states)
        return states[obs]
    if hasattr(obs, "dtype") and not is_traced(obs) and np.asarray(obs).dtype.kind in "OU":
        obs = np.asarray(obs).tolist()
        return _by_position(obs, states) if isinstance(obs, str | list) else obs
    return [_by_position(one, states) for one in obs] if isinstance(obs, list | tuple) else obs


def exactly(x: Any, dtype: Any, path: Path = ()) -> Any:
    """`x` in `dtype`. Whole numbers must stay what they are."""
    if x.dtype == dtype or is_traced(x) or jnp.issubdtype(dtype, jnp.floating):
        return x.astype(dtype, copy=False)
    with np.errstate(invalid="ignore"):
        cast = x.astype(dtype)
    if (changed := cast != x).any():
        raise InputError(f"The {place(path)} holds {np.dtype(dtype)} values, and {x[changed][0]} is not one.")
    return cast


def _is_one_hot(x: Any, space: Discrete, path: Path) -> bool:
    """Whether a category comes as agents get it, as it does from a replay ring."""
    if not path or space.shape or jnp.issubdtype(x.dtype, jnp.integer) or x.shape[-1:] != (space.n,):
        return False
    return is_traced(x) or bool((((x == 1).sum(-1) == 1) & (x.sum(-1) == 1)).all())


def _binned(x: Any, bins: Bins) -> Any:
    """Raw vectors become their cells. Integers may be cells already."""
    fits = x.shape[-1:] == (len(bins.counts),)
    if jnp.issubdtype(x.dtype, jnp.integer) and not (fits and _is_raw(x, bins)):
        return x
    if not fits:
        raise InputError(f"This policy takes vectors of {len(bins.counts)} numbers, not of shape {x.shape}.")
    return as_array(bin_index(x, bins.counts, bins.low, bins.high))


def _is_raw(x: Any, bins: Bins) -> bool:
    """Whether integers in the shape of raw vectors are such vectors, and not a batch of cells."""
    if jnp.issubdtype(bins.dtype, jnp.integer):
        return True
    if not is_traced(x):
        if ((x < 0) | (x >= math.prod(bins.counts))).any():
            return True
        if (np.abs(x - np.clip(x, bins.low, bins.high)) > _FAR * np.subtract(bins.high, bins.low)).any():
            return False
    raise InputError(
        f"These {len(bins.counts)} integers may be one observation, or a batch of states' indices. Pass an observation "
        "as floats, and indices one at a time or under jax.vmap."
    )
