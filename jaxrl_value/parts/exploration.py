"""Policies made from action values, and the exploration slot.

Actions lie on the last axis; a mask is True for the legal ones.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.backend.random import uniform
from jaxrl_value.backend.reductions import draw, largest, total
from jaxrl_value.backend.trees import PyTree
from jaxrl_value.errors import InputError, check_number
from jaxrl_value.parts.registry import BUILT_IN, register
from jaxrl_value.parts.schedules import Component
from jaxrl_value.parts.spaces import is_traced
from jaxrl_value.parts.transition import Spec, Transition


def legal(q: jax.Array, mask: jax.Array | None) -> jax.Array:
    """`q`, with −∞ for illegal actions. Where none is legal, as in some final states, all count."""
    if mask is None:
        return q
    return jnp.where(mask | ~largest(mask)[..., None], q, -jnp.inf)


def best_value(q: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    """maxₐ q(a) over the legal actions."""
    return largest(legal(q, mask))


def _best(q: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Which legal actions tie for the best. With NaN values all of them do, so a diverged run stays legal."""
    best = ~(q < best_value(q, mask)[..., None])
    return best if mask is None else best & (legal(jnp.zeros_like(q), mask) == 0)


def greedy_action(q: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    """The first of the best legal actions."""
    return -largest(jnp.where(_best(q, mask), -np.arange(q.shape[-1], dtype=np.int32), -q.shape[-1]))


def one_hot(action: jax.Array, num_actions: int) -> jax.Array:
    """The policy that always takes `action`."""
    return (action[..., None] == np.arange(num_actions, dtype=np.int32)).astype(jnp.float32)


def epsilon_greedy(q: jax.Array, epsilon: jax.Array | float, mask: jax.Array | None = None) -> jax.Array:
    """Action probabilities: ε spread over the legal actions, and the rest over those that tie for the best."""
    best = _best(q, mask).astype(jnp.float32)
    allowed = (legal(jnp.zeros_like(q), mask) == 0).astype(jnp.float32)
    return (1 - epsilon) * best / total(best)[..., None] + epsilon * allowed / total(allowed)[..., None]


def sample_action(key: jax.Array, probabilities: jax.Array) -> jax.Array:
    """One action for each row of `probabilities`."""
    return draw(probabilities, uniform(key, probabilities.shape[:-1]))


class Exploration(Component):
    """The base of the exploration slot: how a training agent turns action values into probabilities.

    It may carry state for each env from step to step, which `update` moves on.

    Example:
        >>> class Boltzmann(jv.Exploration):
        ...     def __call__(self, carry, q, epsilon, mask):
        ...         return jax.nn.softmax(q / epsilon, where=mask)
        >>> agent = jv.QLearning(exploration=Boltzmann())
    """

    def init(self, spec: Spec, num_envs: int) -> PyTree:
        """The carry before the first step, with an axis for the envs; None if there is none."""
        return None

    def __call__(self, carry: PyTree, q: jax.Array, epsilon: jax.Array, mask: jax.Array | None) -> jax.Array:
        """Probabilities [envs, actions]. `epsilon` is the present value of the agent's field.

        Illegal actions are then left out, and the rest scaled to sum to 1.
        """
        raise NotImplementedError

    def update(self, carry: PyTree, key: jax.Array, transition: Transition, epsilon: jax.Array) -> PyTree:
        """The carry for the step after `transition`."""
        return carry

    def check(self) -> None:
        """Raise InputError for a field out of range."""


@register
class EpsilonGreedy(Exploration):
    """A random legal action with probability ε, and else the best.

    Example:
        >>> agent = jv.DQN(exploration=jv.EpsilonGreedy(), epsilon=0.1)
    """

    def __call__(self, carry: None, q: jax.Array, epsilon: jax.Array, mask: jax.Array | None) -> jax.Array:
        return epsilon_greedy(q, epsilon, mask)


@register
class EzGreedy(Exploration):
    """εz-greedy: with probability ε, repeat one random action for n steps, with P(n) ∝ n^−μ (Dabney et al. 2021).

    A repeat stops with its episode. Where its action is illegal, it goes on with another random one.

    Args:
        mu: μ, above 1. The lower, the longer the repeats.

    Example:
        >>> agent = jv.QLearning(exploration=jv.EzGreedy(), epsilon=0.05)
    """

    mu: float = 2.0

    def init(self, spec: Spec, num_envs: int) -> tuple[jax.Array, jax.Array]:
        """Which step of a repeat comes next, or 0; and its action, or −1 if that is still to be drawn."""
        return jnp.zeros(num_envs, jnp.int32), jnp.full(num_envs, -1, jnp.int32)

    def __call__(self, carry: PyTree, q: jax.Array, epsilon: jax.Array, mask: jax.Array | None) -> jax.Array:
        step, action = carry
        repeated = one_hot(action, q.shape[-1]) * (1 if mask is None else mask)
        return jnp.where(
            total(repeated)[:, None] > 0, repeated, epsilon_greedy(q, jnp.float32(step > 0)[:, None], mask)
        )

    def update(self, carry: PyTree, key: jax.Array, transition: Transition, epsilon: jax.Array) -> PyTree:
        step, (to_stop, to_start) = carry[0], uniform(key, (2, len(carry[0])))
        n, mu = jnp.float32(jnp.maximum(step, 1)), jnp.float32(self.mu)
        goes_on = (step > 0) & ~transition.done & (to_stop >= n**-mu / jax.lax.zeta(mu, n))  # P(n) over P(n or more)
        return jnp.where(goes_on, step + 1, to_start < epsilon), jnp.where(goes_on, jnp.int32(transition.action), -1)

    def check(self) -> None:
        check_number("exploration.mu", self.mu, 1, 10, above=True)


def probabilities(
    exploration: Exploration, carry: PyTree, q: jax.Array, epsilon: jax.Array, mask: jax.Array | None
) -> jax.Array:
    """`exploration(...)`. A user's own is kept to the legal actions, and scaled to sum to 1."""
    weights = exploration(carry, q, epsilon, mask)
    if type(exploration) in BUILT_IN.values():
        return weights
    allowed = epsilon_greedy(q, 1.0, mask)
    weights = jnp.where(allowed > 0, weights, 0)
    return jnp.where((whole := total(weights)[..., None]) > 0, weights / whole, allowed)


def check_probabilities(exploration: Exploration, spec: Spec) -> None:
    """Try a user's own on values of the right shape."""
    if type(exploration) in BUILT_IN.values() or any(
        map(jnp.ndim, jax.tree.leaves(exploration))
    ):  # or one for each run
        return
    q = jnp.sin(jnp.arange(3.0 * spec.num_actions, dtype=jnp.float32)).reshape(3, -1)
    weights = exploration(exploration.init(spec, 3), q, jnp.float32(0.5), spec.blank(3).mask)
    if jnp.shape(weights) != q.shape or not (is_traced(weights) or ((weights >= 0).all() and weights.any(-1).all())):
        raise InputError(f"{type(exploration).__name__} must give probabilities [envs, actions], not {weights}.")
