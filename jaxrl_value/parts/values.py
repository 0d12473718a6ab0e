"""The value slot: what the network says about an action's return, and the loss that trains it.

A network's prediction is [batch, actions, K]. K is 1 for a plain value, or the number of atoms or quantiles.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.backend.random import uniform
from jaxrl_value.backend.reductions import total
from jaxrl_value.errors import check_count, check_number
from jaxrl_value.parts import losses
from jaxrl_value.parts.fractions import COSINES, grid
from jaxrl_value.parts.node import static
from jaxrl_value.parts.registry import register
from jaxrl_value.parts.returns import ReturnRange
from jaxrl_value.parts.schedules import Component

_MARGIN = 0.15  # of the largest return, beyond each end that follows the returns


def expectation(policy: jax.Array, prediction: jax.Array) -> jax.Array:
    """Σₐ π(a) prediction(a): [batch, actions] and [batch, actions, K] give [batch, K]."""
    return total(jnp.swapaxes(policy[..., None] * prediction, -1, -2))


class Target(NamedTuple):
    """What a value is trained toward: the return reward + discount · Z(s′, a′), in the network's units.

    Args:
        reward: [batch]
        discount: [batch]
        policy: The probabilities of a′, [batch, actions].
        prediction: The target network's Z(s′, ·), [batch, actions, K].

    Example:
        >>> target = jv.Target(jnp.ones(1), jnp.full(1, 0.5), jnp.array([[0.0, 1.0]]), jnp.array([[[2.0], [4.0]]]))
        >>> target.mean(jv.Scalar()).tolist()
        [3.0]
    """

    reward: jax.Array
    discount: jax.Array
    policy: jax.Array
    prediction: jax.Array

    @classmethod
    def known(cls, returns: jax.Array, value: "Value") -> "Target":
        """Returns that need no further bootstrapping."""
        zeros = jnp.zeros_like(returns)
        return cls(returns, zeros, zeros[:, None] + 1, jnp.zeros((len(returns), 1, value.outputs), returns.dtype))

    def of(self, next_returns: jax.Array) -> jax.Array:
        """The returns [batch, K] that follow from those of the next state."""
        return self.reward[:, None] + self.discount[:, None] * next_returns

    def mean(self, value: "Value") -> jax.Array:
        """The expected return [batch], with the prediction as `value` reads it."""
        return self.reward + self.discount * total(self.policy * value.mean(self.prediction))


class Value(Component):
    """The base of the value slot: what the network says about an action's return, and the loss that trains it.

    A subclass defines `loss`, and `outputs` and `mean` if it needs several numbers for an action.

    Example:
        >>> class Absolute(jv.Value):
        ...     def loss(self, prediction, fractions, target):
        ...         error = abs(target.mean(self) - prediction[:, 0])
        ...         return error, error
        >>> agent = jv.DQN(value=Absolute())
    """

    @property
    def outputs(self) -> int:
        """The network's outputs for each action, and for each fraction if it takes fractions as inputs."""
        return 1

    def fractions(self, key: jax.Array | None) -> jax.Array | None:
        """The quantile fractions that the network takes as inputs, if any. Without a key they are fixed."""
        return None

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
        """Raise InputError for a field out of range."""


@register
class Scalar(Value):
    """The expected return.

    Args:
        huber: The threshold of the Huber loss, or None for the squared error.

    Example:
        >>> agent = jv.DQN(value=jv.Scalar(huber=None))
    """

    huber: float | None = 1.0

    def loss(self, prediction: jax.Array, fractions: jax.Array | None, target: Target) -> tuple[jax.Array, jax.Array]:
        q, y = prediction[:, 0], target.of(expectation(target.policy, target.prediction))[:, 0]
        return losses.td_loss(q, y, self.huber), jnp.abs(y - q)

    def check(self) -> None:
        _check_huber(self.huber)


@register
class Rescaled(Scalar):
    """The network predicts h(Q), where h(x) = sign(x)(√(|x| + 1) − 1) + εx (Pohlen et al. 2018).

    Large returns then need no clipping. Where they are random, the values fall short of their expectation.

    Args:
        epsilon: ε.

    Example:
        >>> agent = jv.DQN(value=jv.Rescaled())
    """

    huber: float | None = None
    epsilon: float = 1e-3

    def squash(self, x: jax.Array) -> jax.Array:
        return x / (jnp.sqrt(jnp.abs(x) + 1) + 1) + self.epsilon * x

    def mean(self, prediction: jax.Array) -> jax.Array:
        """h⁻¹, in a form that loses no digits in float32."""
        y, b = prediction[..., 0], 1 + 2 * self.epsilon
        slope = 2 / (b + jnp.sqrt(b**2 + 4 * self.epsilon * jnp.abs(y)))  # (√(|x| + 1) − 1) / |y|
        return y * slope * (jnp.abs(y) * slope + 2)

    def loss(self, prediction: jax.Array, fractions: jax.Array | None, target: Target) -> tuple[jax.Array, jax.Array]:
        q, y = prediction[:, 0], self.squash(target.mean(self))
        return losses.td_loss(q, y, self.huber), jnp.abs(y - q)

    def reads_like(self, other: Any) -> bool:
        return bool(np.allclose(self.epsilon, other.epsilon))

    def check(self) -> None:
        super().check()
        check_number("value.epsilon", self.epsilon, 0)


@register
class Categorical(Value):
    """C51: probabilities on evenly spaced returns (Bellemare et al. 2017).

    Args:
        atoms: How many returns.
        low: The lowest, in units of reward. None follows the returns that the agent has seen, with a margin.
        high: Likewise, the highest.

    Example:
        >>> jv.Categorical(3, -1.0, 1.0).support.tolist()
        [-1.0, 0.0, 1.0]
    """

    atoms: int = static(51)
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
        mean = target.mean(self)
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


@register
class Quantile(Value):
    """QR-DQN: the return at evenly spaced quantile fractions (Dabney et al. 2018).

    Args:
        quantiles: How many fractions.
        huber: The threshold of the paper's loss. With None, the quantiles' mean is trained by the squared error, so
            that it is the expected return however rare an outcome is.

    Example:
        >>> agent = jv.DQN(value=jv.Quantile(16))
    """

    quantiles: int = static(32)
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


@register
class Implicit(Quantile):
    """IQN: the network takes the fraction as an input (Dabney et al. 2018).

    The loss draws one fraction from each of `quantiles` equal stretches of [0, 1], which the batch shares. So few would
    miss a tail, so action values are the mean over a fine grid of fractions.

    Example:
        >>> agent = jv.DQN(value=jv.Implicit(8))
    """

    quantiles: int = static(8)

    @property
    def outputs(self) -> int:
        return 1

    def fractions(self, key: jax.Array | None) -> Any:
        return grid(self.quantiles) if key is None else self._spread(uniform(key, (self.quantiles,)))

    def fitted(self, seen: ReturnRange, unit: jax.Array) -> "Implicit":
        """With at least as many fractions as there are cosines, which bound the detail that the network can learn."""
        return self.replace(quantiles=max(self.quantiles, COSINES))


def _check_huber(threshold: float | None) -> None:
    if threshold is not None:
        check_number("value.huber", threshold, 0, above=True)
