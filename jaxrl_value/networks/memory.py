"""The memory slot: a recurrent layer between the torso and the head."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.backend.control_flow import select
from jaxrl_value.backend.recurrence import unroll
from jaxrl_value.backend.trees import PyTree
from jaxrl_value.errors import InputError, check_count, check_flag
from jaxrl_value.parts.exploration import one_hot
from jaxrl_value.parts.registry import register
from jaxrl_value.parts.transition import Carry


class Memory(nn.Module):
    """Features [time, batch, ...] to outputs and hidden states, each after its step. An episode starts a blank one."""

    if TYPE_CHECKING:  # each subclass lists these after its own
        last_action: bool
        last_reward: bool

    @nn.nowrap
    def blank(self, inputs: int) -> PyTree:
        """The hidden state of one episode, without a batch axis."""
        raise NotImplementedError

    @nn.nowrap
    def inputs(self, features: jax.Array, carry: Carry, num_actions: int) -> jax.Array:
        """The reward, in the network's units, is squashed by a signed logarithm."""
        action, reward = one_hot(carry.last_action, num_actions), carry.last_reward[..., None]
        parts = [action] * self.last_action + [jnp.sign(reward) * jnp.log1p(jnp.abs(reward))] * self.last_reward
        return jnp.concatenate([features, *parts], -1)

    @nn.nowrap
    def check(self) -> None:
        check_flag("memory.last_action", self.last_action)
        check_flag("memory.last_reward", self.last_reward)


class _Gated(Memory):
    """The inputs' share of the gates is one product for all steps, so that each step has only the hidden state's."""

    size: int = 128
    last_action: bool = False
    last_reward: bool = False

    @nn.nowrap
    def check(self) -> None:
        super().check()
        check_count("memory.size", self.size)

    @nn.nowrap
    def _unroll(self, cell: Callable[..., Any], gates: int, hidden: PyTree, x: jax.Array, first: jax.Array) -> Any:
        # The first gate keeps the state. Its biases spread the units' memories from 2 to 150 steps.
        keep = np.pad(np.linspace(0, 5, self.size, dtype=np.float32), (0, (gates - 1) * self.size))
        driven = nn.Dense(gates * self.size, bias_init=lambda *_: jnp.asarray(keep), name="input")(x)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (self.size, gates * self.size), jnp.float32)
        hiddens = unroll(cell, kernel, hidden, driven, first)
        return hiddens[0], hiddens


def _gru(hidden: tuple[jax.Array], driven: jax.Array, recurrent: jax.Array) -> tuple[jax.Array]:
    (x_keep, x_reset, x_new), (h_keep, h_reset, h_new) = jnp.split(driven, 3, -1), jnp.split(recurrent, 3, -1)
    keep, new = jax.nn.sigmoid(x_keep + h_keep), jnp.tanh(x_new + jax.nn.sigmoid(x_reset + h_reset) * h_new)
    return (new + keep * (hidden[0] - new),)


def _lstm(hidden: tuple[jax.Array, jax.Array], driven: jax.Array, recurrent: jax.Array) -> tuple[jax.Array, jax.Array]:
    keep, write, read, new = jnp.split(driven + recurrent, 4, -1)
    cell = jax.nn.sigmoid(keep) * hidden[1] + jax.nn.sigmoid(write) * jnp.tanh(new)
    return jax.nn.sigmoid(read) * jnp.tanh(cell), cell


@register
class GRU(_Gated):
    """A gated recurrent unit (Cho et al. 2014).

    Args:
        size: The hidden state's.
        last_action: Whether the action before is an input too.
        last_reward: Whether the reward before is.

    Example:
        >>> agent = jv.PQN(memory=jv.GRU(64, last_action=True))
    """

    @nn.nowrap
    def blank(self, inputs: int) -> tuple[jax.Array]:
        return (jnp.zeros(self.size, jnp.float32),)

    @nn.compact
    def __call__(self, hidden: PyTree, x: jax.Array, first: jax.Array) -> tuple[jax.Array, PyTree]:
        return self._unroll(_gru, 3, hidden, x, first)


@register
class LSTM(_Gated):
    """Long short-term memory (Hochreiter and Schmidhuber 1997), with a forget gate.

    Args:
        size: The hidden state's.
        last_action: Whether the action before is an input too.
        last_reward: Whether the reward before is.

    Example:
        >>> agent = jv.DQN(memory=jv.LSTM(64), sequence_length=20, burn_in=4)
    """

    @nn.nowrap
    def blank(self, inputs: int) -> tuple[jax.Array, jax.Array]:
        return jnp.zeros(self.size, jnp.float32), jnp.zeros(self.size, jnp.float32)

    @nn.compact
    def __call__(self, hidden: PyTree, x: jax.Array, first: jax.Array) -> tuple[jax.Array, PyTree]:
        return self._unroll(_lstm, 4, hidden, x, first)


@register
class Recurrent(Memory):
    """Any flax recurrent cell as a memory. A cell that is given bare is put in one of these.

    Args:
        cell: A module with `initialize_carry(key, input_shape)` and `__call__(carry, x) -> (carry, y)`.
        last_action: Whether the action before is an input too.
        last_reward: Whether the reward before is.

    Example:
        >>> import flax.linen as nn
        >>> agent = jv.PQN(memory=jv.Recurrent(nn.MGUCell(32), last_reward=True))
    """

    cell: Any = None
    last_action: bool = False
    last_reward: bool = False

    @nn.nowrap
    def blank(self, inputs: int) -> PyTree:
        state = self.cell.initialize_carry(jax.random.key(0), (1, inputs))
        if any(jnp.shape(x)[:1] != (1,) for x in jax.tree.leaves(state)):
            raise InputError("Each array of a recurrent cell's carry must have the batch as its first axis.")
        return jax.tree.map(lambda x: x[0], state)

    @nn.compact
    def __call__(self, hidden: PyTree, x: jax.Array, first: jax.Array) -> tuple[jax.Array, PyTree]:
        blank = self.blank(x.shape[-1])

        def step(cell: nn.Module, hidden: PyTree, given: tuple[jax.Array, jax.Array]) -> Any:
            after, output = cell(select(given[1], blank, hidden), given[0])
            after = jax.tree.map(lambda new, old: new.astype(old.dtype), after, hidden)
            return after, (output.reshape(len(output), -1).astype(jnp.float32), after)

        return nn.scan(step, variable_broadcast="params", split_rngs={"params": False})(self.cell, hidden, (x, first))[
            1
        ]

    @nn.nowrap
    def check(self) -> None:
        super().check()
        if not (isinstance(self.cell, nn.Module) and hasattr(self.cell, "initialize_carry")):
            raise InputError(f"memory must be GRU(), LSTM() or a flax.linen recurrent cell, not {self.cell!r}.")
