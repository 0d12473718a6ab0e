"""The head slot, and the Q-network that joins a torso to a head."""

import dataclasses
import math
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl_value.backend.dense import Dense, affine, feature_axis, turned
from jaxrl_value.backend.fusion import stored
from jaxrl_value.backend.random import fold_in, normal
from jaxrl_value.backend.trees import PyTree
from jaxrl_value.errors import InputError, check_count, check_flag
from jaxrl_value.networks.memory import Memory
from jaxrl_value.networks.torsos import MLP, ConvNet, NatureCNN, widths
from jaxrl_value.parts.fractions import cosines, is_grid
from jaxrl_value.parts.registry import register
from jaxrl_value.parts.transition import Carry


@register
@dataclasses.dataclass(frozen=True)
class Head:
    """The layers from a torso's features to the actions.

    Args:
        dueling: Separate streams for the state's value and the actions' advantages (Wang et al. 2016).
        noisy: Learned noise on the head's weights, for exploration (Fortunato et al. 2018). Evaluation has none.
        hidden: Sizes of the hidden layers of each stream.
        hold: While acting, keep one draw of the noise for this many steps, so that exploration holds a course.

    Example:
        >>> agent = jv.DQN(head=jv.Head(dueling=True, hidden=(64,)))
    """

    dueling: bool = False
    noisy: bool = False
    hidden: Sequence[int] = ()
    hold: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "hidden", widths(self.hidden))

    def check(self) -> None:
        check_flag("head.dueling", self.dueling)
        check_flag("head.noisy", self.noisy)
        check_count("head.hold", self.hold)
        if self.hold > 1 and not self.noisy:
            raise InputError("head.hold keeps a noisy head's noise. Set it to 1, or head.noisy to true.")
        for width in self.hidden:
            check_count("head.hidden", width)


def dueling(value: jax.Array, advantage: jax.Array, axis: int = -1) -> jax.Array:
    """Q = V + A − meanₐ A, with the actions on `axis`."""
    return value + advantage - advantage.mean(axis, keepdims=True)


class NoisyDense(nn.Module):
    """A dense layer with factorized Gaussian noise on its weights; without a key, their means."""

    width: int
    axis: int = 1

    @nn.compact
    def __call__(self, x: jax.Array, key: jax.Array | None) -> jax.Array:
        inputs = x.shape[self.axis]
        shape, spread = (inputs, self.width), nn.initializers.constant(0.5 / math.sqrt(inputs))
        mean = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        kernel = self.param("kernel", mean, shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, shape[1:], jnp.float32)
        kernel_spread = self.param("kernel_spread", spread, shape, jnp.float32)
        bias_spread = self.param("bias_spread", spread, shape[1:], jnp.float32)
        if key is not None:
            draws = normal(key, (inputs + self.width,))
            noise = stored(jnp.sign(draws) * jnp.sqrt(jnp.abs(draws)))
            kernel = kernel + kernel_spread * jnp.outer(noise[:inputs], noise[inputs:])
            bias = bias + bias_spread * noise[inputs:]
        return affine(x, kernel, bias, self.axis)


class QNetwork(nn.Module):
    """A torso, perhaps a memory, and a head: observations [batch, ...] to predictions [batch, actions, K]."""

    torso: nn.Module
    head: Head
    num_actions: int
    num_states: int | None = None
    outputs: int = 1
    channels: tuple[int, ...] | None = None
    memory: Memory | None = None
    memory_inputs: int = 0  # how many numbers it takes in at a step

    def __call__(self, obs: PyTree, noise: jax.Array | None = None, fractions: jax.Array | None = None) -> jax.Array:
        size = sum(x[0].size for x in jax.tree.leaves(self.inputs(obs)))
        return self.predict(self.first_features(obs), size, noise, fractions)

    def first_features(self, obs: PyTree) -> jax.Array:
        """What the head reads on an episode's first step."""
        features = self.encode(obs)
        if self.memory is None:
            return features
        hidden, *last = self.first_carry((len(features),))
        return self.remember(features[None], Carry(hidden, *(x[None] for x in last)))[0][0]

    @nn.nowrap
    def inputs(self, obs: PyTree) -> PyTree:
        """A state's index reaches the torso as a one-hot vector, and booleans as floats; all else as it is."""
        if self.num_states is not None:
            obs = jax.nn.one_hot(obs, self.num_states, dtype=jnp.float32)
        return jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == bool else x, obs)

    def encode(self, obs: PyTree) -> jax.Array:
        """The torso's features, [batch, features]."""
        inputs, batch = self.inputs(obs), len(jax.tree.leaves(obs)[0])
        features = self.torso(inputs, self.channels) if type(self.torso) in (ConvNet, NatureCNN) else self.torso(inputs)
        if not isinstance(features, jax.Array) or features.shape[:1] != (batch,):
            raise InputError("A network must map a batch of observations to one array of features, batch axis first.")
        return features.reshape(batch, -1).astype(jnp.float32)

    @nn.nowrap
    def first_carry(self, batch: tuple[int, ...]) -> Carry:
        assert self.memory is not None
        hidden = jax.tree.map(lambda x: jnp.broadcast_to(x, batch + x.shape), self.memory.blank(self.memory_inputs))
        return Carry(hidden, jnp.full(batch, -1, jnp.int32), jnp.zeros(batch, jnp.float32))

    def remember(self, features: jax.Array, carry: Carry) -> tuple[jax.Array, PyTree]:
        """The memory's outputs and states [time, batch, ...]. Only `carry.hidden` has no axis for time."""
        assert self.memory is not None
        return self.memory(carry.hidden, self.memory.inputs(features, carry, self.num_actions), carry.last_action < 0)

    @nn.compact
    def predict(
        self, features: jax.Array, size: int, noise: jax.Array | None, fractions: jax.Array | None
    ) -> jax.Array:
        """The head. An observation's `size` tells how an MLP has laid the features out, and they are left so."""
        batch, follows_mlp = len(features), isinstance(self.torso, MLP) and self.memory is None
        if fractions is not None:
            gates = nn.relu(nn.Dense(features.shape[-1], name="levels")(cosines(fractions)))
            if is_grid(fractions) and not self.head.hidden:  # the head is linear, so one pass gives the mean of all
                gates = gates.mean(0, keepdims=True)
            features = (features[:, None] * gates).reshape(-1, features.shape[-1])
        axis = feature_axis(batch, size, self.torso.hidden) if follows_mlp else 1
        features = turned(features, axis)
        prediction = self._stream(0, features, axis, self.num_actions, noise)
        if self.head.dueling:
            prediction = dueling(self._stream(1, features, axis, 1, noise), prediction, axis=1)
        return prediction if fractions is None else prediction.reshape(batch, len(gates), -1).swapaxes(1, 2)

    @nn.nowrap
    def _stream(self, stream: int, x: jax.Array, axis: int, actions: int, noise: jax.Array | None) -> jax.Array:
        for depth, width in enumerate((*self.head.hidden, actions * self.outputs)):
            x, name = nn.relu(x) if depth else x, f"{('actions', 'state')[stream]}_{depth}"
            if self.head.noisy:
                key = None if noise is None else fold_in(noise, 2 * depth + stream)
                x = NoisyDense(width, axis, name=name)(x, key)
            else:
                x = Dense(width, axis, name=name)(x)
        return turned(x, axis).reshape(-1, actions, self.outputs)
