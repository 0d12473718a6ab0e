"""What an agent is told about its world: the `Spec` once, then one `Transition` a step."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.backend.trees import PyTree
from jaxrl_value.parts.images import channel_axes
from jaxrl_value.parts.spaces import Discrete, Spaces, is_traced, paths_of


class Transition(NamedTuple):
    """One step of every environment; each leaf starts with the axis [envs].

    `next_obs` is the true successor, also when the episode ended and the environment has since reset.
    `terminated` ends the task, after which nothing is earned. `truncated` is a time limit, which is no ending.
    The masks are True for legal actions, or None where every action is legal.
    `life_lost` marks the terminations after which the episode goes on from `next_obs`, as an Atari game does.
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

    @property
    def done(self) -> jax.Array:
        """Whether this is the episode's last step, for either reason."""
        done = jnp.logical_or(self.terminated, self.truncated)
        return done if self.life_lost is None else done & ~self.life_lost


class Batch(NamedTuple):
    """Sampled windows, each folded into one step whose target is reward + discount · V(next_obs).

    Where `discount` is 0 the episode ended, and a large `next_obs` is not kept. Multiply each loss by `weight`.
    """

    obs: PyTree
    action: jax.Array
    reward: jax.Array
    discount: jax.Array
    next_obs: PyTree
    mask: jax.Array | None
    next_mask: jax.Array | None
    weight: jax.Array
    index: jax.Array  # type: ignore[assignment]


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

    @classmethod
    def of(
        cls,
        obs: PyTree,
        num_actions: int,
        num_states: int | None = None,
        masked: bool = False,
        max_steps: int | None = None,
        frame_stack: int = 1,
        **options: Any,
    ) -> "Spec":
        """The spec of an environment that gives observations like `obs` (one, without an axis for envs)."""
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
        )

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
