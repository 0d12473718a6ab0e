"""The backup slot: which next action a target follows, and what it adds to the reward."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_value.backend.reductions import total
from jaxrl_value.errors import check_number
from jaxrl_value.parts.exploration import greedy_action, legal, one_hot
from jaxrl_value.parts.registry import register
from jaxrl_value.parts.schedules import Component
from jaxrl_value.parts.transition import Batch


class Estimates(NamedTuple):
    """Action values [batch, actions] that a backup may read. The compiler drops the passes behind the unread ones."""

    target_next: jax.Array
    online_next: jax.Array
    target_now: jax.Array


class Backup(Component):
    """The base of DQN's backup slot: which next action a target follows, and what it adds to the reward.

    Example:
        >>> class Softmax(jv.Backup):
        ...     temperature: float = 0.1
        ...
        ...     def __call__(self, q, batch):
        ...         return jax.nn.softmax(q.target_next / self.temperature, where=batch.next_mask), 0.0
        >>> agent = jv.DQN(backup=Softmax())
    """

    def __call__(self, q: Estimates, batch: Batch) -> tuple[jax.Array, jax.Array | float]:
        """The next action's probabilities [batch, actions], and a bonus to the reward [batch]."""
        raise NotImplementedError

    def check(self) -> None:
        """Raise InputError for a field out of range."""


@register
class Greedy(Backup):
    """Follow the action that the target network likes best (Mnih et al. 2015).

    Example:
        >>> agent = jv.DQN(backup=jv.Greedy())
    """

    def __call__(self, q: Estimates, batch: Batch) -> tuple[jax.Array, float]:
        return one_hot(greedy_action(q.target_next, batch.next_mask), q.target_next.shape[-1]), 0.0


@register
class Double(Backup):
    """Follow the action that the online network likes best (van Hasselt et al. 2016).

    Example:
        >>> agent = jv.DQN(backup=jv.Double())
    """

    def __call__(self, q: Estimates, batch: Batch) -> tuple[jax.Array, float]:
        return one_hot(greedy_action(q.online_next, batch.next_mask), q.online_next.shape[-1]), 0.0


@register
class Munchausen(Backup):
    """Follow the softmax policy π, with the bonus α·max(τ ln π(a|s), floor) + γτ·entropy (Vieillard et al. 2020).

    Args:
        temperature: τ.
        scale: α.
        floor: The lowest value of τ ln π.

    Example:
        >>> agent = jv.DQN(backup=jv.Munchausen(temperature=0.01))
    """

    temperature: float = 0.03
    scale: float = 0.9
    floor: float = -1.0

    def _log_policy(self, q: jax.Array, mask: jax.Array | None) -> jax.Array:
        return jnp.maximum(jax.nn.log_softmax(legal(q, mask) / self.temperature), -1e30)

    def __call__(self, q: Estimates, batch: Batch) -> tuple[jax.Array, jax.Array]:
        log_now, log_next = self._log_policy(q.target_now, batch.mask), self._log_policy(q.target_next, batch.next_mask)
        taken = total(one_hot(batch.action, log_now.shape[-1]) * log_now)
        policy = jnp.exp(log_next)
        soft = -self.temperature * total(policy * log_next)
        return policy, self.scale * jnp.maximum(self.temperature * taken, self.floor) + batch.discount * soft

    def check(self) -> None:
        check_number("backup.temperature", self.temperature, 0, above=True)
        check_number("backup.scale", self.scale, 0, 1)
        check_number("backup.floor", self.floor, high=0)
