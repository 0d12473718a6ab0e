"""The one learner under DQN and PQN: a Q-network, its loss, and a step of gradient descent."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct

from jaxrl_value.agents.additions import Addition, Context, Learner, Outputs
from jaxrl_value.agents.base import Agent, AgentState, Info, check_slot, key_for
from jaxrl_value.agents.fields import as_traced
from jaxrl_value.agents.optimizers import ADVICE, Factory, Optimizer, master_weights
from jaxrl_value.agents.warm_starts import taken_over
from jaxrl_value.backend.arithmetic import global_norm
from jaxrl_value.backend.control_flow import select
from jaxrl_value.backend.random import key_of, split, words
from jaxrl_value.backend.trees import PyTree, size_in_bytes, strongly_typed
from jaxrl_value.errors import InputError, check_flag, check_number
from jaxrl_value.networks.building import feature_count, first_weights, q_network
from jaxrl_value.networks.heads import Head, QNetwork
from jaxrl_value.networks.memory import Memory, Recurrent
from jaxrl_value.networks.network_policies import NetworkPolicy
from jaxrl_value.networks.policies import Policy
from jaxrl_value.networks.scaling import Moments
from jaxrl_value.networks.torsos import MLP, Torso
from jaxrl_value.parts.archive import Foreign
from jaxrl_value.parts.counters import Clock
from jaxrl_value.parts.exploration import one_hot, probabilities, sample_action
from jaxrl_value.parts.losses import weighted_mean
from jaxrl_value.parts.node import static
from jaxrl_value.parts.precision import cast_like, kept_like, widened
from jaxrl_value.parts.registry import BUILT_IN
from jaxrl_value.parts.returns import ReturnRange, horizon
from jaxrl_value.parts.schedules import Linear, Progress, Scheduled, check_schedule
from jaxrl_value.parts.transition import Batch, Carry, Spec, Transition
from jaxrl_value.parts.values import Scalar, Target, Value, expectation
from jaxrl_value.replay.sequences import MEMORY


class DeepState(AgentState):
    learner: Learner
    seen: ReturnRange
    inputs: Moments | None
    given: jax.Array  # how many samples came through `learn`, and not from steps
    spec: Spec = struct.field(pytree_node=False)


class DeepAgent(Agent, kw_only=True):
    """An agent whose action values come from a network. A subclass says where batches and targets come from.

    Args:
        network: The torso: any flax.linen module from a batch of observations to a batch of features.
        memory: A recurrent layer after it: `GRU`, `LSTM`, any flax recurrent cell, or None.
        head: The layers on top.
        value: What is predicted: `Scalar`, `Rescaled`, `Categorical`, `Quantile`, `Implicit` or your own.
        additions: Any `Addition`s, which may add losses and metrics, and change rewards or weights.
        optimizer: A function from the learning rate to an optax optimiser, such as `optax.adam`.
        max_grad_norm: Gradients are scaled down to this global norm; None leaves them.
        reward_clip: Learn from rewards clipped to ±this; None leaves them. Logged returns are never clipped.
        weight_average: The policy has a running average of the weights, over about this last share of the updates so
            far. Training acts and learns with the latest weights, which with None are the policy's too.
        normalize_returns: Learn in units of a share of the largest return seen, so that the reward's scale does not
            matter. Action values are reported in the reward's own units.
        return_units: How many units that return makes. With more, values start nearer to 0 and move in finer steps.
        normalize_observations: Standardize observations by the mean and variance of all seen so far. A user's own
            network gets integers as they are.
    """

    epsilon: Scheduled = Linear(1.0, 0.05, 0.1)
    network: nn.Module = static(MLP())
    memory: Any = static(None)
    head: Head = static(Head())
    value: Value = Scalar()
    additions: Sequence[Addition] = ()
    optimizer: Factory = static(optax.adam)
    max_grad_norm: float | None = 10.0
    reward_clip: float | None = None
    weight_average: float | None = None
    normalize_returns: bool = static(False)
    return_units: float = 10.0
    normalize_observations: bool = static(False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.additions, list | Addition):
            object.__setattr__(
                self, "additions", tuple(self.additions) if isinstance(self.additions, list) else (self.additions,)
            )
        if isinstance(self.memory, nn.Module) and not isinstance(self.memory, Memory | Foreign):
            object.__setattr__(self, "memory", Recurrent(cell=self.memory))

    # Learning

    def loss(self, params: PyTree, state: Any, key: jax.Array, batch: Batch) -> tuple[jax.Array, Outputs]:
        """The weighted distance from Q(s,a) to its `target`."""
        network, keys = self.q_function(state, params), split(key, 4)
        features, next_features = network.batch_features(batch)
        next_q = None if next_features is None else network.action_values(next_features, keys[1])
        target = jax.lax.stop_gradient(self.target(state, key, batch, next_q))
        fractions = self.value.fractions(keys[3])
        prediction = network.predict(features, keys[3], fractions)
        taken = expectation(one_hot(batch.action, state.spec.num_actions), prediction)
        losses, priority = (value := network.value).loss(taken, fractions, target)
        q, metrics = value.mean(prediction), {"clipped": jnp.float32(value.clipped(target))}
        now, after = map(network.trained, (features, next_features))
        return weighted_mean(losses, batch.weight), Outputs(now, after, q, value.mean(taken), priority, metrics)

    def target(self, state: Any, key: jax.Array, batch: Batch, next_q: Any) -> Target:
        """What each Q(s,a) moves toward. `next_q` are the online network's values of `batch.next_obs`."""
        raise NotImplementedError

    def learn(self, state: Any, key: jax.Array, batch: Batch) -> tuple[Any, Info]:
        """One gradient update on a batch of your own, such as `Batch.of(transitions, gamma)`. It needs no environment.

        The batch counts toward the scales of observations and returns. Until the agent has taken steps, schedules
        stretch over `total_steps` of these updates.

        Returns:
            The next state, and "loss", the metrics and each sample's "priority".
        """
        batch = jax.tree.map(jnp.asarray, batch)
        checked = dataclasses.replace(state.spec, in_range=False).guard(
            Transition(batch.obs, batch.action, batch.reward, batch.next_obs, *[batch.discount == 0] * 2)
        )
        reward, given = self._clipped(checked.reward), state.given + len(batch.action)
        batch = batch._replace(obs=checked.obs, action=checked.action, reward=reward, next_obs=checked.next_obs)
        inputs = state.inputs and state.inputs.observe(
            batch.obs, len(reward) / self._observed(state.replace(given=given))
        )
        state = state.replace(seen=state.seen.cover(reward, batch.discount, self.gamma), inputs=inputs, given=given)
        state, metrics, priority = self._gradient_step(state, key, batch)
        return state, metrics | {"priority": priority}

    def _objective(self, params: PyTree, state: Any, key: jax.Array, batch: Batch) -> tuple[jax.Array, Outputs]:
        """`loss`, with the additions' terms."""
        total, outputs = self.loss(params, state, key, batch)
        metrics = {"loss": total} | outputs.metrics
        for addition in self.additions:
            term, more = addition.loss(self._context(addition, state, key, params), batch, outputs)
            if twice := more.keys() & {"updates", "priority", *metrics}:
                raise InputError(
                    f"There is a metric called {min(twice)!r} already. Rename {type(addition).__name__}'s."
                )
            total, metrics = total + term, metrics | more
        if jnp.shape(total):
            raise InputError(f"A loss must be one number, not an array of shape {jnp.shape(total)}. Take its mean.")
        return total, outputs._replace(metrics={name: jnp.mean(x, dtype=jnp.float32) for name, x in metrics.items()})

    def _gradient_step(self, state: Any, key: jax.Array, batch: Batch) -> tuple[Any, Info, jax.Array]:
        """The next state, the metrics, and the samples' priorities."""

        def objective(params: PyTree) -> tuple[jax.Array, Outputs]:
            return self._objective(params, state, key, batch)

        old = state.learner
        (loss, outputs), gradient = jax.value_and_grad(objective, has_aux=True)(old.params)
        gradient = widened(gradient)
        if self.max_grad_norm is not None:
            norm = global_norm(gradient)
            gradient = optax.tree.scale(self.max_grad_norm / jnp.maximum(norm, self.max_grad_norm), gradient)
        params, optimizer = self._optimizer.update(
            old.optimizer, old.params, gradient, self.progress(state), loss, lambda tried: objective(tried)[0]
        )
        level = jnp.maximum(old.level, jnp.abs(outputs.taken).mean())
        average = self._averaged(old, master_weights(optimizer, params))
        state = state.replace(learner=Learner(params, optimizer, old.updates + 1, level, old.additions, average))
        for addition in self.additions:
            own, learner = addition.after_update(self._context(addition, state, key_for("after", key)), state.learner)
            state = state.replace(learner=_with_state(learner.following(state.learner.params), addition, own))
        return state, outputs.metrics, outputs.priority

    def _averaged(self, old: Learner, params: PyTree) -> PyTree:
        """Polynomial-decay averaging (Shamir and Zhang 2013), which needs no horizon."""
        if self.weight_average is None:
            return None
        return optax.incremental_update(
            params["params"], old.average, 1 / jnp.float32(1 + self.weight_average * old.updates)
        )

    def _observe(self, state: Any, key: jax.Array, transition: Transition) -> tuple[Any, Transition]:
        """Take a step in, and give it as it is learned from."""
        t = state.spec.guard(transition)
        t = t._replace(reward=jnp.asarray(t.reward, jnp.float32))
        remembered = {MEMORY: (state.carry[MEMORY], t.reward)} if self.memory else {}
        state, t = self.advance(state, key, t), t._replace(reward=self._clipped(t.reward))
        inputs = state.inputs and state.inputs.observe(t.obs, self.num_envs / self._observed(state))
        state = state.replace(inputs=inputs)
        for addition in self.additions:
            given = jax.tree.map(jnp.asarray, t._replace(extras=t.extras or {}))
            own, t = addition.observe(self._context(addition, state, key), given)
            if jnp.shape(t.reward) != jnp.shape(t.action):
                raise InputError(f"{type(addition).__name__} gave rewards of shape {jnp.shape(t.reward)}, not [envs].")
            if t.obs is not given.obs or t.next_obs is not given.next_obs:
                raise InputError(f"{type(addition).__name__} changes observations, which acting would not see.")
            state = state.replace(learner=_with_state(state.learner, addition, own))
        if remembered.keys() & (t.extras or {}):
            raise InputError(f"The extra {MEMORY!r} is the agent's own. Give yours another name.")
        t = t._replace(reward=jnp.float32(t.reward), extras=(t.extras or {}) | remembered or None)
        if self.normalize_returns or type(self.value).fitted is not Value.fitted:  # nothing else reads the returns
            return state.replace(seen=state.seen.observe(t.reward, t.terminated, self.gamma)), t
        return state.replace(seen=state.seen.observe_rewards(t.reward)), t

    # Acting

    def act(self, state: Any, key: jax.Array, obs: PyTree, mask: jax.Array | None = None) -> jax.Array:
        noise, choice = split(key)
        if (held := state.carry.get("noise")) is not None:
            noise = key_of(held, held)
        q = self._acting_values(state, obs, noise)
        return sample_action(
            choice, probabilities(self.exploration, state.carry["exploration"], q, self.present_epsilon(state), mask)
        )

    def _acting_values(self, state: Any, obs: PyTree, noise: jax.Array) -> jax.Array:
        network = self._acting(state)
        return network.action_values(network.features(state.carry.get(MEMORY), obs)[0], noise)

    def initial_carry(self, key: jax.Array, spec: Spec) -> dict[str, PyTree]:
        """Also the seed of held noise, and the memory's state."""
        noise = words(key, ()) if self.head.hold > 1 else None
        memory = self._network(spec).first_carry((self.num_envs,)) if self.memory else None
        return super().initial_carry(key, spec) | {"noise": noise, MEMORY: memory}

    def next_carry(self, state: Any, key: jax.Array, transition: Transition) -> dict[str, PyTree]:
        carry = super().next_carry(state, key, transition)
        if self.head.hold > 1:
            is_over = state.clock.steps.low // self.num_envs % self.head.hold == 0
            carry["noise"] = jnp.where(is_over, words(key_for("noise", key), ()), carry["noise"])
        if self.memory:
            blank = self._network(state.spec).first_carry((self.num_envs,))
            carry[MEMORY] = select(transition.done, blank, self._carried_on(state, transition))
        return carry

    def _carried_on(self, state: Any, t: Transition) -> Carry:
        """The memory as if the episode went on. Compiled together with `act`, this shares its pass."""
        hidden = self._acting(state).features(state.carry[MEMORY], t.obs)[1]
        return Carry(hidden, jnp.asarray(t.action, jnp.int32), jnp.asarray(t.reward, jnp.float32))

    def policy(self, state: Any) -> NetworkPolicy:
        if self.weight_average is None:
            return self.q_function(state, state.learner.params)
        return self.q_function(state, {"params": cast_like(state.learner.average, state.learner.params["params"])})

    def _acting(self, state: Any) -> NetworkPolicy:
        """The policy with the latest weights."""
        return self.policy(state.replace(learner=state.learner.replace(average=state.learner.params["params"])))

    def q_function(self, state: Any, params: PyTree) -> NetworkPolicy:
        """The policy with these weights. Its `q_values` are differentiable in them."""
        spec, unit = state.spec, self._unit(state)
        sizes, dtypes = tuple(x.shape for x in spec.leaves), tuple(x.dtype.name for x in spec.leaves)
        numbers = {"params": params["params"]}, self.value.fitted(state.seen, unit), unit, state.inputs
        return NetworkPolicy(*numbers, self._network(spec), sizes, dtypes, self.normalize_returns, spaces=spec.spaces)

    # Starting

    def _start(self, key: jax.Array, spec: Spec) -> DeepState:
        self.check(spec)
        inputs = self.first_moments(spec) if self.normalize_observations else None
        numbers = self._new_learner(key, spec), ReturnRange.start(self.num_envs), inputs, jnp.float32(0)
        return DeepState(Clock.start(), *numbers, spec, carry=self.initial_carry(key, spec))

    def _stored_spec(self, state: DeepState) -> Spec:
        """With the extras that `_observe` attaches."""

        def extras() -> PyTree:
            step = self._observe(state, jax.random.key(0), state.spec.blank(self.num_envs))[1]
            if odd := [
                x.shape for x in map(jnp.asarray, jax.tree.leaves(step.extras)) if x.shape[:1] != (self.num_envs,)
            ]:
                raise InputError(f"Each of a transition's extras needs a first axis for the envs, not shape {odd[0]}.")
            return jax.tree.map(lambda x: x[0], step.extras)

        return state.spec.with_extras(jax.eval_shape(extras))

    def _new_weights(self, key: jax.Array, spec: Spec) -> PyTree:
        return first_weights(self._network(spec), key, spec, self.value.fractions(None))

    def _new_learner(self, key: jax.Array, spec: Spec) -> Learner:
        params, own, states = self._new_weights(key, spec), {}, {}
        for addition in self.additions:
            network, name = self._network(spec), type(addition).__name__
            context = Context(
                None,
                None,
                key_for(name, key),
                Progress(),
                spec,
                network.inputs,
                functools.partial(self._new_learner, spec=spec),
            )
            features = jnp.zeros((2, feature_count(network, spec)), jnp.float32)
            own[name], states[name] = strongly_typed(addition.init(context, network.inputs(spec.zeros(2)), features))
        params = params | {"additions": own} if jax.tree.leaves(own) else params
        return Learner(
            params, self._optimizer.init(params), jnp.int32(0), jnp.float32(0), states, self._first_average(params)
        )

    def _first_average(self, params: PyTree) -> PyTree:
        return None if self.weight_average is None else jax.tree.map(jnp.copy, widened(params["params"]))

    def inheritance(self, policy: Policy, spec: Spec) -> tuple[Any, ...]:
        policy.check_suits(spec)
        blank = _first_policy.eval_shape(as_traced(self.replace(name="")), spec)
        return taken_over(policy, blank, self.value, self.return_units)

    def inherit(self, state: Any, inheritance: tuple[Any, ...]) -> Any:
        params, inputs, bound = state.learner.params | inheritance[0], *inheritance[1:3]
        learner = state.learner.replace(
            params=params, optimizer=self._optimizer.init(params), average=self._first_average(params)
        )
        return state.replace(learner=learner, inputs=inputs, seen=state.seen.replace(bound=bound))

    def first_moments(self, spec: Spec) -> Moments:
        """What `normalize_observations` starts from. A user's own network may look integers up, so it gets them raw."""
        return Moments.start(spec, integers=type(self.network).__module__ == Torso.__module__)

    def check(self, spec: Spec) -> None:
        super().check(spec)
        check_schedule("learning_rate", self.learning_rate)
        check_flag("normalize_returns", self.normalize_returns)
        check_number("return_units", self.return_units, 0, above=True)
        check_flag("normalize_observations", self.normalize_observations)
        for name in "max_grad_norm", "reward_clip":
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 0, above=True)
        if self.weight_average is not None:
            check_number("weight_average", self.weight_average, 0, 1)
        check_slot("network", self.network, nn.Module, "a flax.linen module such as MLP((64, 64))")
        if isinstance(self.network, Memory | nn.RNNCellBase):
            raise InputError("A recurrent layer goes in memory=, and network= is the torso before it.")
        check_slot("memory", self.memory, Memory | None, "GRU(), LSTM(), a flax.linen recurrent cell or None")
        check_slot("head", self.head, Head, "a Head")
        check_slot("value", self.value, Value, "Scalar(), Categorical(), Quantile() or Implicit()")
        check_slot("additions", self.additions, tuple, "a list of Additions")
        for addition in self.additions:
            check_slot("Each of additions", addition, Addition, "an instance of a subclass of jv.Addition")
        if len({type(addition).__name__ for addition in self.additions}) < len(self.additions):
            raise InputError("additions are known by their classes' names, so each may be given once.")
        for part in (
            self.network if isinstance(self.network, Torso) else None,
            self.memory,
            self.head,
            self.value,
            *self.additions,
        ):
            if part is not None:
                part.check()
        try:
            hash((self.network, self.memory))
        except TypeError as error:
            raise InputError(f"The network's attributes must be hashable (use tuples, not lists): {error}") from None
        if not callable(self.optimizer):
            raise InputError(ADVICE)

    # Watching

    def progress(self, state: Any) -> Progress:
        progress, updates = super().progress(state), state.learner.updates
        fraction = jnp.where(progress.fraction > 0, progress.fraction, updates / self.total_steps)
        return progress._replace(fraction=fraction, updates=updates)

    def diverged(self, state: DeepState) -> jax.Array:
        """Whether a weight is not finite, or the values reached 10,000 times what the rewards seen could add up to."""
        finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(state.learner.params)]).all()
        limit = 1e4 * horizon(self.gamma) * jnp.maximum(state.seen.reward.max() / self._unit(state), 1)
        return ~(finite & (state.learner.level < limit))

    def info_names(self, state: Any, spec: Spec) -> Iterable[str]:
        """Without a user's code they are known, which spares every start a trace of the update."""
        is_built_in = type(self) in BUILT_IN.values() and not self.additions
        return ("updates", "loss", "clipped") if is_built_in else super().info_names(state, spec)

    def report(self, state: DeepState) -> Info:
        return super().report(state) | {"updates": state.learner.updates}

    def work(self, state: DeepState) -> int:
        return self.num_envs * sum(x.size for x in jax.tree.leaves(state.learner.params))

    def footprint(self, state: DeepState) -> dict[str, int]:
        return {"the network's size": 2 * size_in_bytes(state.learner)}

    def _unit(self, state: DeepState) -> jax.Array:
        return state.seen.size / self.return_units if self.normalize_returns else jnp.float32(1)

    def _clipped(self, reward: jax.Array) -> jax.Array:
        return reward if self.reward_clip is None else jnp.clip(reward, -self.reward_clip, self.reward_clip)

    def _observed(self, state: DeepState) -> jax.Array:
        """How many observations the moments stand for. Inherited ones weigh as much as the whole of the new run."""
        return state.clock.steps.value + state.given + (self.total_steps if state.spec.warm_start else 0)

    def _network(self, spec: Spec) -> QNetwork:
        return q_network(self.network, self.memory, self.head, self.value.outputs, spec)

    @property
    def _optimizer(self) -> Optimizer:
        return Optimizer(self.optimizer, self.learning_rate)

    def _context(self, addition: Addition, state: Any, key: jax.Array, params: PyTree = None) -> Context:
        name, network = type(addition).__name__, DeepAgent.q_function(self, state, state.learner.params)
        return Context(
            (params or state.learner.params).get("additions", {}).get(name),
            state.learner.additions[name],
            key_for(name, key),
            self.progress(state),
            state.spec,
            lambda obs: network.network.inputs(network.standardized(obs)),
            functools.partial(self._new_learner, spec=state.spec),
        )


def _with_state(learner: Learner, addition: Addition, state: PyTree) -> Learner:
    name = type(addition).__name__
    state = kept_like(state, learner.additions[name], f"{name}'s state, which its methods return first,")
    return learner.replace(additions=learner.additions | {name: state})


@functools.partial(jax.jit, static_argnums=1)
def _first_policy(agent: DeepAgent, spec: Spec) -> NetworkPolicy:
    return agent.policy(agent.init(jax.random.key(0), spec))
