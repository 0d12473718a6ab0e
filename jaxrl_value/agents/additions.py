"""Additions: stateful parts that join the learner of any deep agent."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct

from jaxrl_value.agents.base import Info
from jaxrl_value.agents.optimizers import following_params
from jaxrl_value.backend.trees import PyTree
from jaxrl_value.parts.schedules import Component, Progress
from jaxrl_value.parts.transition import Batch, Spec, Transition


class Learner(struct.PyTreeNode):
    """What a gradient update changes.

    Args:
        params: The network's weights under "params", and those of any additions under "additions".
        optimizer: The optimiser's state.
        updates: How many have been made.
        level: The largest mean size of the values in any batch so far.
        additions: Each addition's state, by its class's name.
        average: The running average of the network's weights, or None.

    Example:
        >>> state = jv.DQN().init(jax.random.key(0), jv.Spec.of(0.0, num_actions=2))
        >>> sorted(state.learner.params["params"])
        ['actions_0', 'torso']
    """

    params: PyTree
    optimizer: optax.OptState
    updates: jax.Array
    level: jax.Array
    additions: dict[str, PyTree]
    average: PyTree = None

    def following(self, before: PyTree) -> "Learner":
        """This, after something other than the optimiser has made its `params` from those `before`.

        A weight that was changed, as by a reset, starts its average anew.
        """

        def renewed(mean: jax.Array, now: jax.Array, old: jax.Array) -> jax.Array:
            return mean if now is old else jnp.where(now == old, mean, now)

        average = self.average and jax.tree.map(renewed, self.average, self.params["params"], before["params"])
        return self.replace(optimizer=following_params(self.optimizer, self.params), average=average)


class Outputs(NamedTuple):
    """What a loss has worked out about a batch. Gradients flow through it, and values are in the network's units.

    Args:
        features: What the head reads, [batch, features].
        next_features: The same for `next_obs`. With a memory they pass no gradient, and PQN then has none.
        q: The action values, [batch, actions].
        taken: Those of the actions taken, [batch].
        priority: Each sample's new replay priority.
        metrics: Numbers to log. Each is averaged over the updates.

    Example:
        >>> class Watched(jv.DQN):
        ...     def loss(self, params, state, key, batch):
        ...         loss, out = super().loss(params, state, key, batch)
        ...         return loss, out._replace(metrics=out.metrics | {"mean_q": out.taken.mean()})
    """

    features: jax.Array
    next_features: jax.Array | None
    q: jax.Array
    taken: jax.Array
    priority: jax.Array
    metrics: Info


class Context(NamedTuple):
    """What each method of an `Addition` is given.

    Args:
        params: The addition's own weights.
        state: Its own state.
        key: A fresh random key.
        progress: For schedules, by `jv.value_at`.
        spec: The environment's.
        inputs: A function from a batch of observations to what the agent's torso gets: standardized, or one-hot.
        new_learner: A function from a key to a freshly initialized `Learner`.

    Example:
        >>> class Fading(jv.Addition):
        ...     def observe(self, context, transition):
        ...         return context.state, transition._replace(reward=transition.reward + 1 - context.progress.fraction)
    """

    params: PyTree
    state: PyTree
    key: jax.Array
    progress: Progress
    spec: Spec
    inputs: Callable[[PyTree], PyTree]
    new_learner: Callable[[jax.Array], Learner]


class Addition(Component):
    """The base of what goes in a deep agent's `additions`. Define only the methods that you need.

    Example:
        >>> class SmallFeatures(jv.Addition):
        ...     scale: float = 0.01
        ...
        ...     def loss(self, context, batch, outputs):
        ...         size = jnp.square(outputs.features).mean()
        ...         return self.scale * size, {"feature_size": size}
        >>> agent = jv.PQN(additions=[SmallFeatures()])  # a grid names "additions.SmallFeatures.scale"
    """

    def init(self, context: Context, inputs: PyTree, features: jax.Array) -> tuple[PyTree, PyTree]:
        """Its weights, which the agent's optimiser trains, and its state. The arguments are an example batch's."""
        return None, None

    def observe(self, context: Context, transition: Transition) -> tuple[PyTree, Transition]:
        """Its next state, and a step as it is to be learned from: with another reward, or with `extras`."""
        return context.state, transition

    def loss(self, context: Context, batch: Batch, outputs: Outputs) -> tuple[jax.Array | float, Info]:
        """A term to add to the loss, and metrics."""
        return 0.0, {}

    def after_update(self, context: Context, learner: Learner) -> tuple[PyTree, Learner]:
        """Its next state and the learner, after each gradient update."""
        return context.state, learner

    def check(self) -> None:
        """Raise InputError for a field out of range."""
