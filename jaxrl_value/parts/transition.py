"""What an agent is told about its world: the `Spec` once, then one `Transition` a step."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.backend.trees import PyTree, shapes
from jaxrl_value.errors import InputError
from jaxrl_value.parts.images import channel_axes
from jaxrl_value.parts.returns import discount
from jaxrl_value.parts.spaces import Discrete, Spaces, is_traced, paths_of


class Transition(NamedTuple):
    """One step of every environment; each leaf starts with the axis [envs].

    Args:
        obs: The observations acted on.
        action: The actions, by number.
        reward: What they paid.
        next_obs: The true successors, also where an episode ended and the environment has since reset.
        terminated: Whether the task ended, so that nothing more is earned.
        truncated: Whether a time limit cut the episode short. Targets still bootstrap there.
        mask: True for the legal actions, or None where every action is legal.
        next_mask: The same for `next_obs`.
        life_lost: The terminations after which the episode goes on from `next_obs`, as an Atari game does.
        extras: A dict of further arrays, which replay keeps and hands back in `Batch.extras`.

    Example:
        >>> step = jv.Transition(*map(np.array, ([0], [1], [0.5], [3], [False], [True])))
        >>> step.done.tolist()
        [True]
    """

    obs: PyTree
    action: jax.Array
    reward: jax.Array
    next_obs: PyTree
    terminated: jax.Array
    truncated: jax.Array
    mask: jax.Array | None = None
    next_mask: jax.Array | None = None
    life_lost: jax.Array | None = None
    extras: dict[str, PyTree] | None = None

    @property
    def done(self) -> jax.Array:
        """Whether this is the episode's last step, for either reason."""
        done = jnp.logical_or(self.terminated, self.truncated)
        return done if self.life_lost is None else done & ~self.life_lost


class Carry(NamedTuple):
    """What a policy with memory carries into a step. At an episode's start the last action is −1 and the reward 0."""

    hidden: PyTree
    last_action: jax.Array
    last_reward: jax.Array


class Sequences(NamedTuple):
    """Consecutive steps [time, sequences], through which a network with memory is unrolled.

    Attributes:
        obs, carry: What the actor had at each step. Of the hidden states, only the first counts.
        burn_in: The same pair for earlier steps, which only warm the state up.
        last: For each step that is learned from, the last step of its n-step window.
        cut: The steps whose successor is not the next row, as at a time limit.
        successor: Their true next observation, with the action and the reward that led there.
    """

    obs: PyTree
    carry: Carry
    burn_in: tuple[PyTree, Carry] | None = None
    last: jax.Array | None = None
    cut: jax.Array | None = None
    successor: tuple[PyTree, jax.Array, jax.Array] | None = None


class Batch(NamedTuple):
    """Steps to learn from, each with the target reward + discount · V(next_obs). An n-step window is folded into one.

    Args:
        obs: Observations [batch, ...].
        action: The actions taken.
        reward: The discounted sum of the window's rewards.
        discount: γⁿ, or 0 after a termination. Replay does not keep a large `next_obs` there.
        next_obs: The observation after the window.
        mask: The legal actions, or None.
        next_mask: The same for `next_obs`.
        weight: What each loss is multiplied by.
        index: Where in a ring each came from, for `reprioritize`.
        extras: Those of the window's first transition.
        next_value: V(next_obs) in the network's units, if it was worked out beforehand, as for PQN's Q(λ) targets.
        sequences: For a network with memory, the same steps in order; the other fields are then [time × sequences].

    Example:
        >>> logged = jv.Transition(*map(np.array, ([0, 1], [1, 1], [0.0, 1.0], [1, 2], [False, True], [False, False])))
        >>> jv.Batch.of(logged, gamma=0.5).discount.tolist()
        [0.5, 0.0]
    """

    obs: PyTree
    action: jax.Array
    reward: jax.Array
    discount: jax.Array
    next_obs: PyTree
    mask: jax.Array | None
    next_mask: jax.Array | None
    weight: jax.Array
    index: Any  # type: ignore[assignment]
    extras: dict[str, PyTree] | None = None
    next_value: jax.Array | None = None
    sequences: Sequences | None = None

    @classmethod
    def of(cls, steps: Transition, gamma: float | jax.Array) -> "Batch":
        """One-step windows of equal weight, from transitions with one leading axis."""
        t = jax.tree.map(jnp.asarray, steps)
        if t.action.ndim != 1 or {t.reward.shape, t.terminated.shape} != {t.action.shape}:
            given = f"{t.action.shape}, {t.reward.shape} and {t.terminated.shape}"
            raise InputError(f"A batch's action, reward and terminated must each have the shape [batch], not {given}.")
        reward, weight = t.reward.astype(jnp.float32), jnp.ones(t.reward.shape, jnp.float32)
        return cls(
            t.obs,
            t.action,
            reward,
            discount(t.terminated, gamma),
            t.next_obs,
            t.mask,
            t.next_mask,
            weight,
            None,
            t.extras,
        )


@dataclasses.dataclass(frozen=True)
class Spec:
    """The shapes of an environment. Make one with `Spec.of`.

    Attributes:
        num_states: Set when an observation is a state's index, so that a table fits.
        masked: Whether transitions carry legal-action masks.
        max_steps: The time limit, if there is one.
        frame_stack: Above 1, an observation's first axis holds that many frames, the newest last.
        zero_padded: Whether an episode's first stacks are filled up with zeros, not with its first frame.
        spaces: The environment's own observations and actions, which policies take and give.
        channels: The axes of an image that are not its height and width, if they are known.
        in_range: Whether state indices and actions are known to be in range, so that agents need not look.
        legacy_inputs: Whether `normalize_observations` leaves integers raw and makes a constant 0, as in format 1.
        warm_start: Whether the agent goes on from a trained policy.
        extras: The structure and shapes of one transition's `extras`.

    Example:
        >>> spec = jv.Spec.of(np.zeros(4, np.float32), num_actions=2)
        >>> spec.zeros(3).shape
        (3, 4)
    """

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    num_actions: int
    spaces: Spaces
    num_states: int | None = None
    masked: bool = False
    max_steps: int | None = None
    frame_stack: int = 1
    zero_padded: bool = False
    channels: tuple[int, ...] | None = None
    in_range: bool = False
    legacy_inputs: bool = False
    warm_start: bool = False
    extras: tuple[Any, tuple[jax.ShapeDtypeStruct, ...]] | None = None

    @classmethod
    def of(
        cls,
        obs: PyTree,
        num_actions: int,
        num_states: int | None = None,
        masked: bool = False,
        max_steps: int | None = None,
        frame_stack: int = 1,
        extras: dict[str, PyTree] | None = None,
        **options: Any,
    ) -> "Spec":
        """The spec of an environment that gives observations like `obs` and `extras` (without an axis for envs)."""
        leaves, structure = jax.tree.flatten(jax.eval_shape(lambda x: x, obs))
        states = (None,) * len(leaves) if num_states is None else (Discrete.of(num_states),)
        channels = channel_axes(leaves[0].shape, frame_stack) if len(leaves) == 1 else None
        spaces = Spaces(paths_of(jax.tree.unflatten(structure, leaves)), states, Discrete.of(int(num_actions)), masked)
        like = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
        return cls(
            structure,
            like,
            int(num_actions),
            spaces,
            num_states,
            masked,
            max_steps,
            frame_stack,
            channels=channels,
            **options,
        ).with_extras(extras)

    def with_extras(self, example: dict[str, PyTree] | None) -> "Spec":
        """A copy whose transitions have extras like these, which have no axis for envs."""
        leaves, structure = jax.tree.flatten(shapes(jax.eval_shape(lambda x: x, example)) if example else None)
        return dataclasses.replace(self, extras=(structure, tuple(leaves)) if leaves else None)

    def with_spaces(self, **fields: Any) -> "Spec":
        """A copy with other fields in `spaces`."""
        return dataclasses.replace(self, spaces=dataclasses.replace(self.spaces, **fields))

    @property
    def obs(self) -> PyTree:
        """One observation's shapes and dtypes."""
        return jax.tree.unflatten(self.structure, self.leaves)

    def zeros(self, *batch: int) -> PyTree:
        """A batch of all-zero observations."""
        return jax.tree.map(lambda x: jnp.zeros(batch + x.shape, x.dtype), self.obs)

    def blank(self, *batch: int) -> Transition:
        """A batch of all-zero transitions, in which every action is legal."""
        obs, flags = self.zeros(*batch), jnp.zeros(batch, bool)
        mask = jnp.ones((*batch, self.num_actions), bool) if self.masked else None
        extras = self.extras and self.extras[0].unflatten([jnp.zeros(batch + x.shape, x.dtype) for x in self.extras[1]])
        return Transition(
            obs, flags.astype(jnp.int32), flags.astype(jnp.float32), obs, flags, flags, mask, mask, None, extras
        )

    def cast(self, obs: PyTree) -> PyTree:
        """`obs` in this spec's dtypes."""
        return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), obs, self.obs)

    def stray_state(self, step: Transition) -> jax.Array:
        """For each env, a state index of `step` that is out of range, or else 0. None follows a termination."""
        assert self.num_states is not None
        states = Discrete.of(self.num_states)
        after = jnp.where(states.outside(step.next_obs) & ~jnp.asarray(step.terminated, bool), step.next_obs, 0)
        return jnp.where(states.outside(step.obs), step.obs, after).astype(jnp.int32)

    def guard(self, step: Transition) -> Transition:
        """`step` with its indices in range. Where one was not, the reward is NaN, which flags the run as diverged."""
        if self.in_range:
            return step
        actions, stray = Discrete.of(self.num_actions), 0 if self.num_states is None else self.stray_state(step)
        if not is_traced((step.action, stray)):
            actions.check(np.asarray(step.action), "An action")
            Discrete.of(self.num_states or 1).check(np.asarray(stray), "A state's index")
        reward = jnp.where(actions.outside(step.action) | (stray != 0), jnp.nan, step.reward)
        step = step._replace(action=actions.clip(step.action), reward=reward)
        if self.num_states is None:
            return step
        states = Discrete.of(self.num_states)
        return step._replace(obs=states.clip(step.obs), next_obs=states.clip(step.next_obs))
