"""Continuous observations cut into bins, so that a table can learn on them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl_value.envs.base import Env
from jaxrl_value.envs.wrappers import ObservationWrapper
from jaxrl_value.errors import InputError, check_count
from jaxrl_value.parts.spaces import Bins, bin_index
from jaxrl_value.parts.transition import Spec

# Where the declared bounds are infinite, or far wider than what an episode meets.
USUAL_BOUNDS = {"CartPole-v1": ((-2.4, -3.0, -0.21, -3.0), (2.4, 3.0, 0.21, 3.0))}


class BinnedEnv(ObservationWrapper, kw_only=True):
    """Observations are the indices of cells in a grid. Values outside the bounds fall into the outermost bins."""

    low: jax.Array
    high: jax.Array
    bins: tuple[int, ...] = struct.field(pytree_node=False)

    @classmethod
    def of(cls, inner: Env, bins: Any, bounds: Any) -> "BinnedEnv":
        """`bins` is one count or one for each axis; `bounds` is (low, high)."""
        spec = inner.spec
        if inner.on_host or spec.spaces.paths != ((),) or len(spec.leaves[0].shape) != 1:
            raise InputError("bins needs a JAX environment whose observation is one vector.")
        (axes,) = spec.leaves[0].shape
        bins = tuple(bins) if isinstance(bins, list | tuple) else (bins,) * axes
        for count in bins:
            check_count("bins", count)
        if len(bins) != axes or math.prod(bins) >= 2**31:
            raise InputError(f"bins needs one count or {axes}, with a product under 2³¹, not {bins}.")
        try:
            low, high = (np.broadcast_to(np.asarray(end, np.float64), axes) for end in bounds)
        except (TypeError, ValueError):
            low = high = np.zeros(axes)
        if not np.all((low < high) & (high - low < 1e30)):
            raise InputError(f"bins needs finite bounds=(low, high) for the {axes} axes, low < high; got {bounds}.")
        if axes == 2 and isinstance(bounds, list) and all(isinstance(x, tuple) and x[0] < x[-1] for x in bounds):
            raise InputError(f"bounds={bounds} looks like a range for each axis. Pass the tuple (lows, highs).")
        grid = Bins(bins, tuple(low.tolist()), tuple(high.tolist()), spec.leaves[0].dtype.name)
        cells = Spec.of(np.int32(0), spec.num_actions, math.prod(bins), spec.masked, spec.max_steps)
        return cls(
            spec=cells.with_spaces(action=spec.spaces.action, bins=grid),
            terminal_limit=inner.terminal_limit,
            inner=inner,
            low=jnp.float32(low),
            high=jnp.float32(high),
            bins=bins,
        )

    def index(self, obs: jax.Array) -> jax.Array:
        """The state that raw observations [..., axes] fall into."""
        return bin_index(obs, self.bins, self.low, self.high)

    def stray_message(self, index: int) -> str:
        return f"{self.name} gave an observation that holds a NaN, which falls into no bin."

    def observation(self, raw: jax.Array, before: jax.Array | None) -> jax.Array:
        return self.index(raw)
