"""What DQN and PQN share: a Q-network, exploration, and a step of gradient descent."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from jaxrl_value.agents.base import Agent, AgentState, Info, check_spaces, static, unfit
from jaxrl_value.agents.optimizers import ADVICE, Factory, Optimizer
from jaxrl_value.backend.arithmetic import sum_of_squares
from jaxrl_value.backend.random import key_of, split, words
from jaxrl_value.backend.trees import PyTree, shapes, size_in_bytes
from jaxrl_value.errors import InputError, check_flag, check_number
from jaxrl_value.networks.heads import Head, QNetwork
from jaxrl_value.networks.policies import NetworkPolicy, Policy
from jaxrl_value.networks.scaling import Moments
from jaxrl_value.networks.torsos import MLP, Torso
from jaxrl_value.parts.archive import encode
from jaxrl_value.parts.counters import Clock
from jaxrl_value.parts.exploration import epsilon_greedy, sample_action
from jaxrl_value.parts.precision import widened
from jaxrl_value.parts.returns import ReturnRange, horizon
from jaxrl_value.parts.schedules import Linear, Schedule, check_schedule, value_at
from jaxrl_value.parts.transition import Spec, Transition
from jaxrl_value.parts.values import Value


class Learner(struct.PyTreeNode):
    """What a gradient update changes."""

    params: PyTree
    optimizer: optax.OptState
    updates: jax.Array
    level: jax.Array  # the largest mean size of the values in any batch so far


class DeepState(AgentState):
    learner: Learner
    seen: ReturnRange
    inputs: Moments | None
    seed: jax.Array  # of held noise
    spec: Spec = struct.field(pytree_node=False)


class DeepAgent(Agent, kw_only=True):
    """An agent whose action values come from a network.

    Attributes:
        network: The torso: any flax.linen module from a batch of observations to a batch of features.
        head: The layers on top of it.
        optimizer: A function from the learning rate to an optax optimiser, such as `optax.adam`.
        max_grad_norm: Gradients are scaled down to this global norm; None leaves them.
        reward_clip: Learn from rewards clipped to ±this; None leaves them. Logged returns are never clipped.
        normalize_returns: Learn in units of a tenth of the largest return seen, so that the reward's scale does not
            matter. Action values are reported in the reward's own units.
        normalize_observations: Standardize observations by the mean and variance of all seen so far. A user's own
            network gets integers as they are.
    """

    epsilon: float | Schedule = Linear(1.0, 0.05, 0.1)
    network: nn.Module = static(MLP())
    head: Head = static(Head())
    optimizer: Factory = static(optax.adam)
    max_grad_norm: float | None = 10.0
    reward_clip: float | None = None
    normalize_returns: bool = static(False)
    normalize_observations: bool = static(False)

    @property
    def _value(self) -> Value:
        raise NotImplementedError

    def check(self, spec: Spec) -> None:
        super().check(spec)
        check_schedule("learning_rate", self.learning_rate)
        check_flag("normalize_returns", self.normalize_returns)
        check_flag("normalize_observations", self.normalize_observations)
        for name in "max_grad_norm", "reward_clip":
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 0, above=True)
        check_slot("network", self.network, nn.Module, "a flax.linen module such as MLP((64, 64))")
        check_slot("head", self.head, Head, "a Head")
        self.head.check()
        if isinstance(self.network, Torso):
            self.network.check()
        try:
            hash(self.network)
        except TypeError as error:
            raise InputError(f"The network's attributes must be hashable (use tuples, not lists): {error}") from None
        if not callable(self.optimizer):
            raise InputError(ADVICE)

    def act(self, state: DeepState, key: jax.Array, obs: PyTree, mask: jax.Array | None = None) -> jax.Array:
        noise, choice = split(key)
        if self.head.hold > 1:
            stretch = state.clock.steps.low // self.num_envs // self.head.hold
            noise = key_of(state.seed, stretch)
        q = self._q_values(state, state.learner.params, obs, noise)
        return sample_action(choice, epsilon_greedy(q, self._epsilon(state), mask))

    def policy(self, state: DeepState) -> NetworkPolicy:
        spec = state.spec
        sizes, dtypes = tuple(x.shape for x in spec.leaves), tuple(x.dtype.name for x in spec.leaves)
        numbers = state.learner.params, self._fitted(state), self._unit(state), state.inputs
        return NetworkPolicy(*numbers, self._network(spec), sizes, dtypes, self.normalize_returns, spaces=spec.spaces)

    def inheritance(self, policy: Policy, spec: Spec) -> tuple[PyTree, Moments | None, Any]:
        """The weights, the observations' moments, and the bounds on returns under which outputs keep their meaning."""
        network = self._network(spec)
        if not isinstance(policy, NetworkPolicy):
            raise unfit("it has no network")
        check_spaces(policy, spec)
        pairs = {
            "network": (policy.network.torso, network.torso),
            "head": (dataclasses.replace(policy.network.head, hold=1), dataclasses.replace(self.head, hold=1)),
            "value": (type(policy.value).__name__, type(self._value).__name__),
            "normalize_observations": (policy.inputs is not None, self.normalize_observations),
            "normalize_returns": (
                self.normalize_returns if policy.normalize_returns is None else policy.normalize_returns,
                self.normalize_returns,
            ),
            "shape of observations": (policy.shapes, tuple(x.shape for x in spec.leaves)),
            "number of actions": (policy.network.num_actions, spec.num_actions),
        }
        for name, (there, here) in pairs.items():
            if encode(there) != encode(here):
                raise unfit(
                    f"its {name} is {' '.join(str(there).split())}, and this agent's is {' '.join(str(here).split())}"
                )
        inputs = self.first_moments(spec) if self.normalize_observations else None
        wanted = _parameter_shapes(network, spec, self._value.fractions(None) is not None), inputs
        inputs = inputs and policy.inputs and policy.inputs.replace(constant=inputs.constant)
        if shapes((policy.params, inputs)) != shapes(wanted):
            raise unfit("its weights have other shapes or types than this agent's")
        bound = self._value.bound_of(policy.value, policy.unit, 10 * policy.unit if self.normalize_returns else None)
        seen = ReturnRange.start(1).replace(bound=bound)
        unit = seen.size / 10 if self.normalize_returns else jnp.float32(1)
        if not np.isclose(unit, policy.unit, 1e-4, 0):
            raise unfit("its outputs are scaled, as under normalize_returns, and this agent's would be otherwise")
        if not self._value.fitted(seen, unit).reads_like(policy.value):
            raise unfit("its value has another range than this agent's")
        return policy.params, inputs, bound

    def inherit(self, state: Any, inheritance: tuple[PyTree, Moments | None, jax.Array]) -> Any:
        params, inputs, bound = inheritance
        learner = state.learner.replace(params=params, optimizer=self._optimizer.init(params))
        return state.replace(learner=learner, inputs=inputs, seen=state.seen.replace(bound=bound))

    def diverged(self, state: DeepState) -> jax.Array:
        """Whether a weight is not finite, or the values reached 10,000 times what the rewards seen could add up to."""
        finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(state.learner.params)]).all()
        limit = 1e4 * horizon(self.gamma) * jnp.maximum(state.seen.reward.max() / self._unit(state), 1)
        return ~(finite & (state.learner.level < limit))

    def report(self, state: DeepState) -> Info:
        return {"epsilon": self._epsilon(state), "updates": state.learner.updates}

    def work(self, state: DeepState) -> int:
        return self.num_envs * sum(x.size for x in jax.tree.leaves(state.learner.params))

    def memory(self, state: DeepState) -> dict[str, int]:
        return {"the network's size": 2 * size_in_bytes(state.learner)}

    def first_moments(self, spec: Spec) -> Moments:
        """What `normalize_observations` starts from. A user's own network may look integers up, so it gets them raw."""
        return Moments.start(spec, integers=type(self.network).__module__ == Torso.__module__)

    def _epsilon(self, state: DeepState) -> jax.Array:
        return value_at(self.epsilon, self.progress(state))

    def _q_values(self, state: DeepState, params: PyTree, obs: PyTree, key: jax.Array) -> jax.Array:
        """The action values [batch, actions] on which choices rest. `key` draws the head's noise."""
        return self._fitted(state).mean(self._predict(state, params, obs, key))

    def _unit(self, state: DeepState) -> jax.Array:
        return state.seen.size / 10 if self.normalize_returns else jnp.float32(1)

    def _fitted(self, state: DeepState) -> Value:
        return self._value.fitted(state.seen, self._unit(state))

    def _network(self, spec: Spec) -> QNetwork:
        return QNetwork(self.network, self.head, spec.num_actions, spec.num_states, self._value.outputs, spec.channels)

    def _predict(self, state: DeepState, params: PyTree, obs: PyTree, key: jax.Array | None) -> Any:
        """Predictions [batch, actions, K]. `key` draws the noise and the fractions; without it there is no chance."""
        obs = state.spec.cast(obs)
        obs = obs if state.inputs is None else state.inputs.standardize(obs)
        return self._network(state.spec).apply(params, obs, key, self._value.fractions(key))

    def _start(self, key: jax.Array, spec: Spec) -> dict[str, Any]:
        """The fields of a new `DeepState`."""
        self.check(spec)
        network, example = self._network(spec), (spec.zeros(2), None, self._value.fractions(None))
        params = network.init(key, *example)
        if extra := sorted(set(params) - {"params"}):
            raise InputError(
                f"The network keeps state outside its parameters ({', '.join(extra)}), as BatchNorm does, and agents "
                "do not carry such state. Use LayerNorm or GroupNorm."
            )
        try:
            jax.eval_shape(network.apply, params, *example)
        except flax.errors.InvalidRngError as error:
            raise InputError("The network draws random numbers, as Dropout does. Make it deterministic.") from error
        learner = Learner(params, self._optimizer.init(params), jnp.int32(0), jnp.float32(0))
        inputs = self.first_moments(spec) if self.normalize_observations else None
        seen, seed = ReturnRange.start(self.num_envs), words(key, ())
        return {"clock": Clock.start(), "learner": learner, "seen": seen, "inputs": inputs, "seed": seed, "spec": spec}

    def _observe(self, state: Any, transition: Transition) -> tuple[Any, Transition]:
        """Count a step, and give its rewards as they are learned from."""
        transition = state.spec.guard(transition)
        reward = jnp.asarray(transition.reward, jnp.float32)
        if self.reward_clip is not None:
            reward = jnp.clip(reward, -self.reward_clip, self.reward_clip)
        seen = state.seen.observe(reward, transition.terminated, self.gamma)
        clock = state.clock.tick(transition.done)
        # Inherited moments weigh as much as the whole of the new run.
        observed = clock.steps.value + self.total_steps if state.spec.warm_start else clock.steps.value
        inputs = state.inputs and state.inputs.observe(transition.obs, self.num_envs / observed)
        return state.replace(clock=clock, seen=seen, inputs=inputs), transition._replace(reward=reward)

    @property
    def _optimizer(self) -> Optimizer:
        return Optimizer(self.optimizer, self.learning_rate)

    def _descend(
        self, state: DeepState, learner: Learner, loss: Callable[[PyTree], tuple[jax.Array, Info]]
    ) -> tuple[Learner, jax.Array, Info]:
        """One gradient update on `loss`, and what that gave: its value, and details with the batch's values as "q"."""
        (error, details), gradient = jax.value_and_grad(loss, has_aux=True)(learner.params)
        gradient = widened(gradient)
        if self.max_grad_norm is not None:
            norm = jnp.sqrt(sum(map(sum_of_squares, jax.tree.leaves(gradient))))
            shrink = self.max_grad_norm / jnp.maximum(norm, self.max_grad_norm)
            gradient = optax.tree.scale(shrink, gradient)
        params, moments = self._optimizer.update(
            learner.optimizer, learner.params, gradient, self.progress(state), error, lambda tried: loss(tried)[0]
        )
        level = jnp.maximum(learner.level, jnp.abs(details["q"]).mean())
        return Learner(params, moments, learner.updates + 1, level), error, details


@functools.lru_cache(maxsize=64)
def _parameter_shapes(network: QNetwork, spec: Spec, takes_fractions: bool) -> PyTree:
    example = jnp.zeros(2) if takes_fractions else None
    return jax.eval_shape(lambda: network.init(jax.random.key(0), spec.zeros(2), None, example))


def check_slot(name: str, value: Any, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        raise InputError(f"{name} must be {example}, not {value!r}.")
