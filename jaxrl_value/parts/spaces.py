"""An environment's own observations and actions, and how they map to the arrays and indices that agents work on.

The maps work on NumPy and JAX arrays alike. They hold plain values only, so that a saved policy keeps them.
"""

import collections
import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.errors import InputError

Path = tuple[str | int, ...]  # the keys that lead to one array of an observation
MOST_ACTIONS = 2**16  # in a product of choices
MASK, MASKS = "action_mask", "action_masks"  # the second is sb3-contrib's name


def is_traced(tree: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def as_array(x: Any) -> Any:
    """A NumPy array, unless `x` is traced."""
    return jnp.asarray(x) if is_traced(x) else np.asarray(x)


@dataclasses.dataclass(frozen=True)
class Discrete:
    """Whole numbers in an array of `shape`: entry i takes `sizes[i]` values from `starts[i]`.

    Their combinations are numbered from 0, with the last entry changing fastest. With `keys`, the entries are the
    members of a tuple, or of a dict if `is_dict`.
    """

    sizes: tuple[int, ...]
    starts: tuple[int, ...]
    shape: tuple[int, ...] = ()
    keys: Path | None = None
    dtype: str = "int32"  # of the values that it gives
    is_dict: bool = False

    @classmethod
    def of(cls, sizes: Any, starts: Any = 0, keys: Path | None = None) -> "Discrete":
        sizes, starts = np.broadcast_arrays(sizes, starts)
        return cls(tuple(sizes.ravel().tolist()), tuple(starts.ravel().tolist()), sizes.shape, keys)

    def __str__(self) -> str:
        ranges = [f"{start} to {start + size - 1}" for size, start in zip(self.sizes, self.starts, strict=True)]
        if self.keys is not None:
            return ", ".join(f"[{key!r}] {values}" for key, values in zip(self.keys, ranges, strict=True))
        return f"{', '.join(ranges):.200} in the shape {self.shape}" if self.shape else ranges[0]

    @property
    def n(self) -> int:
        return math.prod(self.sizes)

    @property
    def has_ambiguous_masks(self) -> bool:
        """Whether the choices' masks, end to end, are as long as a list of the combinations."""
        return len(self.sizes) > 1 and sum(self.sizes) == self.n

    @functools.cached_property
    def _ends(self) -> tuple[np.ndarray, np.ndarray]:
        first = np.array(self.starts, np.int32).reshape(self.shape)
        return first, np.array(first + np.array(self.sizes, np.int32).reshape(self.shape) - 1)

    @functools.cached_property
    def _strides(self) -> np.ndarray:
        return np.array([math.prod(self.sizes[i + 1 :]) for i in range(len(self.sizes))], np.int32)

    def outside(self, x: Any) -> Any:
        """Which entries are none of their values."""
        return (x < self._ends[0]) | (x > self._ends[1])

    def check(self, x: np.ndarray, name: str) -> None:
        if (outside := self.outside(x)).any():
            low, high = (np.broadcast_to(end, x.shape)[outside][0] for end in self._ends)
            raise InputError(f"{name} is {x[outside][0]}, but must be from {low} to {high}.")

    def clip(self, x: Any) -> Any:
        return x.clip(*self._ends)

    def index(self, x: Any) -> Any:
        """The numbers of values [..., *shape]."""
        x = x.astype(np.int32) - self._ends[0]
        if not self.shape:
            return x
        return (x.reshape(*x.shape[: -len(self.shape)], -1) * self._strides).sum(-1, dtype=np.int32)

    def encode(self, x: Any, one_hot: bool) -> Any:
        """Observed values as agents get them: an array as it is, and a lone number by its index or one-hot."""
        if self.shape:
            return x
        return self.index(x)[..., None] == np.arange(self.n, dtype=np.int32) if one_hot else self.index(x)

    def value(self, index: Any) -> Any:
        """The inverse of `index`."""
        if not self.shape:
            return (index + self.starts[0] if self.starts[0] else index).astype(self.dtype)
        entries = index[..., None] // self._strides % np.array(self.sizes, np.int32)
        x = (entries.reshape(index.shape + self.shape) + self._ends[0]).astype(self.dtype)
        if self.keys is None:
            return x
        members = {key: x[..., i][()] for i, key in enumerate(self.keys)}
        return members if self.is_dict else tuple(members.values())

    def mask(self, mask: Any, batch: tuple[int, ...] = (), joined: bool = False) -> Any:
        """[*batch, n], True for the legal combinations. `mask` has an axis for each entry, or is a mask for each.

        Those may lie end to end. Where that is as long as a list of the combinations, `joined` must say so.
        """
        if self.shape and isinstance(mask, Mapping) and set(mask) == set(self.keys or ()):
            mask = tuple(mask[key] for key in self.keys or ())
        if self.shape and isinstance(mask, tuple | list) and len(mask) == len(self.sizes):
            parts = [_flags(part) for part in mask]
            if [part.shape for part in parts] == [(*batch, size) for size in self.sizes]:
                joint = parts[0]
                for part in parts[1:]:
                    joint = (joint[..., None] & part[..., None, :]).reshape(*batch, -1)
                return joint
        mask = _flags(mask)
        if mask.shape in (batch + self.sizes, self.sizes):
            return mask.reshape(*mask.shape[: -len(self.sizes)], self.n)
        if self.shape and mask.shape == (*batch, len(self.sizes), max(self.sizes)):
            return self.mask(tuple(mask[..., i, :size] for i, size in enumerate(self.sizes)), batch)
        if self.shape and mask.shape == (*batch, sum(self.sizes)) and (joined or not self.has_ambiguous_masks):
            ends = zip(self.sizes, itertools.accumulate(self.sizes), strict=True)
            return self.mask(tuple(mask[..., end - size : end] for size, end in ends), batch)
        each = ", or be a tuple with a mask for each choice" * bool(self.shape)
        raise InputError(f"The action mask must have shape {batch + self.sizes}{each}, not {mask.shape}.")


def _flags(mask: Any) -> Any:
    try:
        mask = as_array(mask)
    except ValueError:
        raise InputError("The parts of the action mask do not have the sizes of the actions.") from None
    if mask.dtype != bool and not is_traced(mask) and not ((mask == 0) | (mask == 1)).all():
        raise InputError(f"An action mask holds 1 or True for each legal action and 0 for each other, not {mask}.")
    return mask.astype(bool)


def action_space(space: Any) -> Discrete:
    """The actions of a Gymnasium or gymnax space."""
    actions, dtype = few_enough(_listed_actions(space)), getattr(space, "dtype", None)
    is_narrow = dtype is not None and np.issubdtype(dtype, np.integer) and np.dtype(dtype).itemsize < 4
    return dataclasses.replace(actions, dtype=np.dtype(dtype).name) if is_narrow else actions


def _listed_actions(space: Any) -> Discrete:
    members = getattr(space, "spaces", None)
    named = dict(members) if isinstance(members, Mapping) else dict(enumerate(members or ()))
    if named and all(hasattr(part, "n") and not getattr(part, "shape", ()) for part in named.values()):
        sizes, starts = zip(*((part.n, getattr(part, "start", 0)) for part in named.values()), strict=True)
        return dataclasses.replace(Discrete.of(sizes, starts, tuple(named)), is_dict=isinstance(members, Mapping))
    if found := discrete_space(space):
        return found
    if hasattr(space, "low") and np.issubdtype(space.dtype, np.integer):
        low, high = (np.broadcast_to(end, space.shape).astype(np.int64) for end in (space.low, space.high))
        return Discrete.of(high - low + 1, low)
    what = "continuous" if hasattr(space, "low") else f"of the kind {type(space).__name__}"
    raise InputError(
        f"The environment's actions are {what}. Value-based agents need Discrete, MultiDiscrete or MultiBinary "
        "actions, or a tuple or dict of Discrete ones."
    )


def discrete_space(space: Any) -> Discrete | None:
    """The values of a Discrete, MultiDiscrete or MultiBinary space."""
    if hasattr(space, "nvec"):
        return Discrete.of(space.nvec, getattr(space, "start", 0))
    if hasattr(space, "n"):
        return Discrete.of(
            np.full(space.shape, 2) if getattr(space, "shape", ()) else space.n, getattr(space, "start", 0)
        )
    return None


def few_enough(actions: Discrete) -> Discrete:
    if actions.shape and actions.n > MOST_ACTIONS:
        raise InputError(
            f"The {len(actions.sizes):,} choices of an action make more than {MOST_ACTIONS:,} combinations, and an "
            "agent needs a value for each. Make the choices in steps of their own."
        )
    return actions


@dataclasses.dataclass(frozen=True)
class Bins:
    """A grid over vectors of `dtype`, with `counts` cells from `low` to `high`."""

    counts: tuple[int, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    dtype: str


def bin_index(obs: Any, counts: tuple[int, ...], low: Any, high: Any) -> jax.Array:
    """The cell of each vector [..., axes]: an outermost one beyond the bounds, and -1 for one that holds a NaN."""
    low, high, bins = jnp.asarray(low, jnp.float32), jnp.asarray(high, jnp.float32), np.array(counts, np.int32)
    place = (jnp.asarray(obs, jnp.float32) - low) / (high - low) * bins
    index = Discrete.of(bins).index(jnp.clip(place.astype(jnp.int32), 0, bins - 1))
    return jnp.where(jnp.isnan(place).any(-1), -1, index)


@dataclasses.dataclass(frozen=True)
class Spaces:
    """What an environment's own observations and actions are.

    Attributes:
        paths: Where each array lies in an observation.
        discrete: For each of those arrays, its values if they can be listed. Agents get a lone `Discrete` number as a
            state's index, and one inside a tuple or dict as a one-hot vector.
        action: The actions. Agents know them by number.
        masked: Whether some actions can be illegal.
        mask_path: Where an observation holds its own mask, if it does.
        mask_frames: In a stack of frames, the axis of that mask's frames, counted from the end.
        legal: The mask of every state, if that is fixed: [states, actions] bits, in hexadecimal.
        bins: The grid that turns raw observations into a state's index.
        joined_masks: Whether a flat mask is the choices' masks end to end, where its length leaves that open.
        names: A model's lists of "state" and "action" names, as JSON, which is quick to hash.
    """

    paths: tuple[Path, ...]
    discrete: tuple[Discrete | None, ...]
    action: Discrete
    masked: bool = False
    mask_path: Path | None = None
    legal: str | None = dataclasses.field(default=None, repr=False)
    bins: Bins | None = None
    mask_frames: int | None = None
    names: str = dataclasses.field(default="{}", repr=False)
    joined_masks: bool = False

    @functools.cached_property
    def positions(self) -> dict[str, dict[str, int]]:
        """For "state" and "action", the position that each name stands for."""
        names = json.loads(self.names)
        return {kind: {name: i for i, name in enumerate(names.get(kind) or ())} for kind in ("state", "action")}

    def differences(self, other: "Spaces") -> Iterator[tuple[str, Any, Any]]:
        """Where an observation or an action means something else in `other`: what that is, and both sides."""
        if dataclasses.replace(self.action, dtype=other.action.dtype) != other.action:
            yield "actions are", self.action, other.action
        if self.bins and other.bins and self.bins != other.bins:
            yield "bins are", self.bins, other.bins
        if self.paths != other.paths:
            yield "observations are", ", ".join(map(place, self.paths)), ", ".join(map(place, other.paths))
            return
        for path, ours, theirs in zip(self.paths, self.discrete, other.discrete, strict=True):
            if ours and theirs:
                same = (ours.sizes, ours.starts, ours.shape) == (theirs.sizes, theirs.starts, theirs.shape)
            else:  # agents get a lone number less its start, and anything unlisted as it is
                same = not any(side and not path and not side.shape and side.starts[0] for side in (ours, theirs))
            if not same:
                yield f"values of the {place(path)} are", ours or "any numbers", theirs or "any numbers"
        for kind, positions in self.positions.items() if self.names != other.names else ():
            for name, position in positions.items():
                if (elsewhere := other.positions[kind].get(name, position)) != position:
                    yield f"{kind} {name!r} is", f"at position {position}", f"at position {elsewhere}"

    @property
    def num_states(self) -> int | None:
        """The number of observations, if they can be listed."""
        return None if None in self.discrete else math.prod(space.n for space in self.discrete if space)

    @functools.cached_property
    def _legal_table(self) -> np.ndarray:
        assert self.legal is not None
        bits = np.unpackbits(np.frombuffer(bytes.fromhex(self.legal), np.uint8))
        return bits[: len(bits) - len(bits) % self.action.n].reshape(-1, self.action.n).astype(bool)

    def mask_in(self, encoded: Any) -> Any:
        """The action mask that goes with encoded observations, or None if every action is legal."""
        if self.legal is not None:
            state = encoded if self.num_states else encoded[..., -1, :].argmax(-1)  # or a stack of one-hot states
            return (jnp.asarray(self._legal_table) if is_traced(state) else self._legal_table)[state]
        if self.mask_path is not None:
            mask, axis = part_at(encoded, self.mask_path), self.mask_frames
            return mask if axis is None else jax.tree.map(lambda x: x.take(-1, axis), mask)
        if self.masked:
            raise InputError(
                "This policy's environment has illegal actions, whose values were never learned, and an observation "
                "does not say which. Pass them as in policy(obs, mask), or allow all with mask=True."
            )
        return None

    def index(self, encoded: Any) -> Any:
        """The state's index, for encoded observations that can be listed."""
        state = None
        for x, space, path in zip(jax.tree.leaves(encoded), self.discrete, self.paths, strict=True):
            assert space is not None
            part = space.index(x) if space.shape else x.argmax(-1).astype(np.int32) if path else x
            state = part if state is None else state * space.n + part
        return state


def paths_of(tree: Any) -> tuple[Path, ...]:
    def key(entry: Any) -> str | int:
        name = next(getattr(entry, field) for field in ("key", "idx", "name") if hasattr(entry, field))
        return name if type(name) is int else str(name)

    return tuple(tuple(map(key, path)) for path, _ in jax.tree.leaves_with_path(tree))


def mask_paths(paths: Sequence[Path]) -> list[Path]:
    """Where an observation with arrays at `paths` holds action masks, the outermost first."""
    found = {path[: i + 1]: None for path in paths for i, key in enumerate(path) if key in (MASK, MASKS)}
    return sorted(found, key=len)


def part_at(obs: Any, path: Path) -> Any:
    for key in path:
        obs = obs[key] if isinstance(obs, Mapping) or isinstance(key, int) else getattr(obs, key)
    return obs


def nested(paths: Sequence[Path], parts: Sequence[Any]) -> Any:
    """A tree that holds `parts` at `paths`, in that order."""
    if paths[0] == ():
        return parts[0]
    tree: dict[str | int, Any] = collections.OrderedDict()
    for key in dict.fromkeys(path[0] for path in paths):
        inner = [(path[1:], x) for path, x in zip(paths, parts, strict=True) if path[0] == key]
        tree[key] = nested(*zip(*inner, strict=True))
    return tuple(tree.values()) if list(tree) == list(range(len(tree))) else tree


def place(path: Path) -> str:
    """How a message names a part of an observation."""
    return "observation" + "".join(f"[{key!r}]" for key in path)
