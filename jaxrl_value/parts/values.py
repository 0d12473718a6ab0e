"""The value slot: what the network says about an action's return, and the loss that trains it.

A network's prediction is [batch, actions, K]. K is 1 for a plain value, or the number of atoms or quantiles.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl_value.backend.random import uniform
from jaxrl_value.backend.reductions import total
from jaxrl_value.errors import check_count, check_number
from jaxrl_value.parts import losses
from jaxrl_value.parts.fractions import COSINES, grid
from jaxrl_value.parts.node import Node
from jaxrl_value.parts.returns import ReturnRange

_MARGIN = 0.15  # of the largest return, beyond each end that follows the returns


def expectation(policy: jax.Array, prediction: jax.Array) -> jax.Array:
    """Σₐ π(a) prediction(a): [batch, actions] and [batch, actions, K] give [batch, K]."""
    return total(jnp.swapaxes(policy[..., None] * prediction, -1, -2))


class Target(NamedTuple):
    """The return reward + discount · Z(s′, a′), with a′ drawn from `policy` and Z as in `prediction`."""

    reward: jax.Array
    discount: jax.Array
    policy: jax.Array
    prediction: jax.Array

    def of(self, next_returns: jax.Array) -> jax.Array:
        return self.reward[:, None] + self.discount[:, None] * next_returns


class Value(Node):
    """What every member of the slot offers."""

    @property
    def outputs(self) -> int:
        """The network's outputs for each action, and for each fraction if it takes fractions as inputs."""
        return 1

    def fractions(self, key: jax.Array | None) -> jax.Array | None:
        """The quantile fractions that the network takes as inputs, if any. Without a key they are fixed."""
        return None

    def for_choosing(self) -> "Value":
        """The value by whose predictions actions are compared: this one, unless its mean is only a sample."""
        return self

    def fitted(self, seen: ReturnRange, unit: jax.Array) -> "Value":
        """This value for a network whose outputs count in `unit`s of reward."""
        return self

    def bound_of(self, fitted: Any, unit: Any, size: Any) -> np.ndarray:
        """A `ReturnRange`'s bound that this value turns into `fitted`. `size` is its larger entry, if that is known."""
        return np.array([0 if size is None else size, 0], np.float32)

    def reads_like(self, other: Any) -> bool:
        """Whether a prediction means the same to both of these fitted values."""
        return True

    def mean(self, prediction: jax.Array) -> jax.Array:
        """Action values."""
        return prediction.mean(-1)

    def loss(self, prediction: jax.Array, fractions: jax.Array | None, target: Target) -> tuple[jax.Array, jax.Array]:
        """Each sample's loss and replay priority, for the taken actions' predictions [batch, K]."""
        raise NotImplementedError

    def clipped(self, target: Target) -> jax.Array | float:
        """The share of the targets that this value cannot represent."""
        return 0.0

    def check(self) -> None:
        raise NotImplementedError


class Scalar(Value):
    """The expected return, trained by the Huber loss with threshold `huber`, or by the squared error if None."""

    huber: float | None = 1.0

    def loss(self, prediction: jax.Array, fractions: jax.Array | None, target: Target) -> tuple[jax.Array, jax.Array]:
        q, y = prediction[:, 0], target.of(expectation(target.policy, target.prediction))[:, 0]
        return losses.td_loss(q, y, self.huber), jnp.abs(y - q)

    def check(self) -> None:
        _check_huber(self.huber)


class Categorical(Value):
    """C51: probabilities on `atoms` evenly spaced returns from `low` to `high` (Bellemare et al. 2017).

    An end that is None follows the returns that the agent has seen, with a margin.
    """

    atoms: int = struct.field(pytree_node=False, default=51)
    low: float | jax.Array | None = None
    high: float | jax.Array | None = None

    @property
    def outputs(self) -> int:
        return self.atoms

    @property
    def support(self) -> jax.Array:
        assert self.low is not None and self.high is not None, "call fitted() first"
        return self.low + (self.high - self.low) * jnp.asarray(np.linspace(0, 1, self.atoms), jnp.float32)

    def fitted(self, seen: ReturnRange, unit: jax.Array) -> "Categorical":
        margin = _MARGIN * seen.size
        low = -seen.bound[1] - margin if self.low is None else self.low
        high = seen.bound[0] + margin if self.high is None else self.high
        if self.low is None and self.high is not None:  # the given end may lie beyond all returns seen so far
            low = jnp.minimum(low, high - margin - 0.01 * jnp.abs(high))
        if self.high is None and self.low is not None:
            high = jnp.maximum(high, low + margin + 0.01 * jnp.abs(low))
        return self.replace(low=low / unit, high=high / unit)

    def bound_of(self, fitted: Any, unit: Any, size: Any) -> np.ndarray:
        ends, follows = np.array([fitted.high, -fitted.low]) * np.asarray(unit), np.equal([self.high, self.low], None)  # type: ignore[call-overload]
        size = ends.max(where=follows, initial=0) / (1 + _MARGIN) if size is None else float(size)
        return np.where(follows, np.maximum(ends - _MARGIN * size, 0), size).astype(np.float32)

    def reads_like(self, other: Any) -> bool:
        return bool(np.allclose(self.support, other.support, 0, 1e-4 * (other.high - other.low)))

    def mean(self, prediction: jax.Array) -> jax.Array:
        return (jax.nn.softmax(prediction) * self.support).sum(-1)

    def loss(self, prediction: jax.Array, fractions: jax.Array | None, target: Target) -> tuple[jax.Array, jax.Array]:
        mass = expectation(target.policy, jax.nn.softmax(target.prediction))
        wanted = losses.project(target.of(self.support), mass, self.support)
        loss = losses.cross_entropy(prediction, wanted)
        return loss, loss + (wanted * jnp.log(wanted + 1e-20)).sum(-1)  # Rainbow ranks by the KL divergence

    def clipped(self, target: Target) -> jax.Array:
        mean = target.of(total(target.policy * self.mean(target.prediction))[:, None])
        low, high = self.support[0], self.support[-1]
        slack = 1e-5 * (abs(low) + abs(high))  # a range that just holds the returns is left only by rounding
        return jnp.mean((mean < low - slack) | (mean > high + slack), dtype=jnp.float32)

    def check(self) -> None:
        check_count("value.atoms", self.atoms, 2)
        for name, end in ("value.low", self.low), ("value.high", self.high):
            if end is not None:
                check_number(name, end)
        if self.low is not None and self.high is not None:
            check_number("value.high - value.low", self.high - self.low, 0, above=True)


class Quantile(Value):
    """QR-DQN: the return at `quantiles` evenly spaced fractions (Dabney et al. 2018).

    `huber` is the threshold of the paper's loss. With None, the quantiles' mean is trained by the squared error, so
    that it is the expected return however rare an outcome is.
    """

    quantiles: int = struct.field(pytree_node=False, default=32)
    huber: float | None = 1.0

    @property
    def outputs(self) -> int:
        return self.quantiles

    def _spread(self, offset: jax.Array | float = 0.5) -> jax.Array:
        return (jnp.arange(self.quantiles, dtype=jnp.float32) + offset) / self.quantiles

    def loss(self, prediction: jax.Array, fractions: jax.Array | None, target: Target) -> tuple[jax.Array, jax.Array]:
        samples = target.of(expectation(target.policy, target.prediction))
        fractions = self._spread() if fractions is None else fractions
        if self.huber is None:
            loss = losses.mean_preserving_quantile_loss(prediction, fractions, samples)
        else:
            loss = losses.quantile_loss(prediction, fractions, samples, self.huber)
        return loss, loss

    def check(self) -> None:
        check_count("value.quantiles", self.quantiles)
        _check_huber(self.huber)


class Implicit(Quantile):
    """IQN: the network takes the fraction as an input (Dabney et al. 2018).

    The loss draws one fraction from each of `quantiles` equal stretches of [0, 1], which the batch shares. So few would
    miss a tail, so action values are the mean over a fine grid of fractions.
    """

    quantiles: int = struct.field(pytree_node=False, default=8)

    @property
    def outputs(self) -> int:
        return 1

    def fractions(self, key: jax.Array | None) -> Any:
        return grid(self.quantiles) if key is None else self._spread(uniform(key, (self.quantiles,)))

    def for_choosing(self) -> Value:
        return _AtFixedLevels(self._finer())

    def fitted(self, seen: ReturnRange, unit: jax.Array) -> "Implicit":
        return self._finer()  # so a saved policy holds the size of its own grid

    def _finer(self) -> "Implicit":
        """With at least as many fractions as there are cosines, which bound the detail that the network can learn."""
        return self.replace(quantiles=max(self.quantiles, COSINES))


class _AtFixedLevels(Value):
    """`value` at its fixed fractions, also where a key draws the head's noise."""

    value: Value

    def fractions(self, key: jax.Array | None) -> jax.Array | None:
        return self.value.fractions(None)

    def mean(self, prediction: jax.Array) -> jax.Array:
        return self.value.mean(prediction)


def _check_huber(threshold: float | None) -> None:
    if threshold is not None:
        check_number("value.huber", threshold, 0, above=True)
