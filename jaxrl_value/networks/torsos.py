"""Torsos: networks from a batch of observations to a batch of features. Any flax.linen module can be one."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl_value.backend.convolution import Convolutions
from jaxrl_value.backend.dense import Dense, feature_axis, transposed, turned
from jaxrl_value.backend.trees import PyTree
from jaxrl_value.errors import InputError, check_count, check_flag
from jaxrl_value.parts.images import plain_channel_axes
from jaxrl_value.parts.registry import register

DTYPES = "float32", "bfloat16"  # float16 would need its losses scaled


def widths(sizes: Any) -> Any:
    """Layer sizes as a tuple, which can be hashed; a lone number is one layer."""
    return tuple(sizes) if isinstance(sizes, list | tuple) else (sizes,)


def _as_float(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) / 255 if x.dtype == jnp.uint8 else x.astype(jnp.float32)


def as_vectors(obs: PyTree) -> jax.Array:
    """[batch, numbers]"""
    return jnp.concatenate([_as_float(x).reshape(len(x), -1) for x in jax.tree.leaves(obs)], -1)


def _as_image(obs: PyTree, channels: tuple[int, ...] | None) -> jax.Array:
    """[batch, height, width, channels], given the axes of one observation that hold frames and channels."""
    x, *others = jax.tree.leaves(obs)
    channels = plain_channel_axes(x.shape[1:]) if channels is None else channels
    if others or channels is None:
        shapes = jax.tree.map(lambda x: x.shape[1:], obs)
        raise InputError(f"A convolutional network needs an image, but observations are {shapes}. Use jv.MLP.")
    x = jnp.moveaxis(x, [axis + 1 for axis in channels], range(3, x.ndim))
    return _as_float(x.reshape(*x.shape[:3], -1))


class Torso(nn.Module):
    """What the built-in torsos share: dense layers of the `hidden` sizes, each with ReLU after optional LayerNorm."""

    hidden: Sequence[int] = (128, 128)
    layer_norm: bool = False
    dtype: Any = dataclasses.field(default="float32", kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "hidden", widths(self.hidden))
        with contextlib.suppress(TypeError, ValueError):  # `check` refuses what is no dtype
            object.__setattr__(self, "dtype", jnp.dtype(self.dtype).name if self.dtype else self.dtype)
        super().__post_init__()

    @nn.nowrap
    def check(self) -> None:
        for width in self.hidden:
            check_count("network.hidden", width)
        check_flag("network.layer_norm", self.layer_norm)
        if self.dtype not in DTYPES:
            raise InputError(f"network.dtype must be {' or '.join(DTYPES)}, not {self.dtype!r}.")

    @nn.nowrap
    def _dense(self, x: jax.Array, layer: Callable[[int], nn.Module], axis: int = 1) -> jax.Array:
        """`axis` holds the features."""
        for width in self.hidden:
            x = layer(width)(x)
            if self.layer_norm:
                x = nn.LayerNorm(dtype=x.dtype, reduction_axes=axis, feature_axes=axis)(x)
            x = nn.relu(x)
        return x


@register
class MLP(Torso):
    """Dense layers. The parts of a dict or tuple observation are flattened and joined; uint8 is scaled to [0, 1].

    Args:
        hidden: The layers' sizes. Each is followed by ReLU.
        layer_norm: Whether LayerNorm comes before each ReLU.
        dtype: What the layers compute in: "float32", or "bfloat16", which halves the size of the activations on an
            accelerator. The weights, LayerNorm's statistics, any memory and the head stay in float32.

    Example:
        >>> agent = jv.DQN(network=jv.MLP((64, 64), layer_norm=True, dtype="bfloat16"))
    """

    @nn.compact
    def __call__(self, obs: PyTree) -> jax.Array:
        x = as_vectors(obs)
        axis = feature_axis(len(x), x.shape[1], self.hidden)
        layer = functools.partial(Dense, axis=axis, dtype=self.dtype)
        return turned(self._dense(x if axis else transposed(x), layer, axis), axis)


@register
class ConvNet(Torso):
    """Unpadded convolutions, then dense layers. The defaults are the usual MinAtar network.

    Args:
        hidden: The dense layers' sizes.
        layer_norm: Whether LayerNorm comes before each ReLU.
        convolutions: For each, (channels, kernel size, stride).
        dtype: What the layers compute in, as in `MLP`.

    Example:
        >>> agent = jv.DQN(network=jv.ConvNet((64,), convolutions=[(16, 3, 1), (32, 3, 2)]))
    """

    hidden: Sequence[int] = (128,)
    layer_norm: bool = True
    convolutions: Sequence[Sequence[int]] = ((16, 3, 1),)

    def __post_init__(self) -> None:
        object.__setattr__(self, "convolutions", tuple(map(widths, widths(self.convolutions))))
        super().__post_init__()

    @nn.nowrap
    def check(self) -> None:
        super().check()
        for layer in self.convolutions:
            if len(layer) != 3:
                raise InputError(f"Each of network.convolutions is (channels, kernel size, stride), not {layer}.")
            for size in layer:
                check_count("network.convolutions", size)

    @nn.compact
    def __call__(self, obs: PyTree, channels: tuple[int, ...] | None = None) -> jax.Array:
        """`channels` are as in a `Spec`. Without them they lie last, unless the first axis has at most four."""
        features = Convolutions(self.convolutions, self.layer_norm)(_as_image(obs, channels).astype(self.dtype))
        # These lie transposed already, which suits the usual gradient.
        return self._dense(features, functools.partial(nn.Dense, dtype=features.dtype))


@register
class NatureCNN(ConvNet):
    """The Atari network of Mnih et al. (2015).

    Args:
        hidden, layer_norm, convolutions, dtype: As in `ConvNet`, with that paper's sizes.

    Example:
        >>> agent = jv.PQN(network=jv.NatureCNN(layer_norm=True))
    """

    hidden: Sequence[int] = (512,)
    layer_norm: bool = False
    convolutions: Sequence[Sequence[int]] = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
