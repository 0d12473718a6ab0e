"""JAX environments that show another's observations in a new form, such as a stack of the last few."""

import jax
import jax.numpy as jnp

from jaxrl_value.backend.control_flow import select
from jaxrl_value.backend.trees import PyTree
from jaxrl_value.envs.base import Env, Outcome, TimeStep
from jaxrl_value.parts.spaces import Discrete, part_at
from jaxrl_value.parts.transition import Spec, Transition


class ObservationWrapper(Env, kw_only=True):
    """Its state is the timestep of `inner`."""

    inner: Env

    @property
    def unwrapped(self) -> Env:
        return self.inner.unwrapped

    def observation(self, raw: PyTree, before: PyTree | None) -> PyTree:
        """What agents see of a batch of `raw` observations, having seen `before`; that is None as episodes start."""
        raise NotImplementedError

    def _timestep(self, raw: TimeStep, before: PyTree | None = None) -> TimeStep:
        return TimeStep(self.observation(raw.obs, before), raw.mask, raw)

    def reset(self, key: jax.Array, num_envs: int) -> TimeStep:
        return self._timestep(self.inner.reset(key, num_envs))

    def reset_each(self, keys: jax.Array) -> TimeStep:
        return self._timestep(self.inner.reset_each(keys))

    def step(self, key: jax.Array, timestep: TimeStep, action: jax.Array) -> Outcome:
        outcome = self.inner.step(key, timestep.state, action)
        if raw := outcome.following:
            first, later = (self.observation(raw.obs, before) for before in (None, timestep.obs))
            obs = select(outcome.terminated | outcome.truncated, first, later)
            outcome = outcome._replace(following=TimeStep(obs, raw.mask, raw))
        return outcome._replace(timestep=self._timestep(outcome.timestep, timestep.obs))


class StackedEnv(ObservationWrapper, kw_only=True):
    """Every array of an observation has a new first axis of frames, the newest last. A state's index is one-hot."""

    @classmethod
    def of(cls, inner: Env, frames: int) -> "StackedEnv":
        own = inner.spec
        frame = own.obs if own.num_states is None else jax.ShapeDtypeStruct((own.num_states,), bool)
        obs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((frames, *x.shape), x.dtype), frame)
        spec = Spec.of(obs, own.num_actions, None, own.masked, own.max_steps, frames, in_range=True)
        spec = spec.with_spaces(action=own.spaces.action, mask_path=own.spaces.mask_path, legal=own.spaces.legal)
        return cls(spec=with_stacked_mask(spec), terminal_limit=inner.terminal_limit, inner=inner)

    def observation(self, raw: PyTree, before: PyTree | None) -> PyTree:
        if states := self.inner.spec.num_states:
            raw = Discrete.of(states).encode(raw, one_hot=True)
        if before is None:
            return jax.tree.map(lambda x: jnp.repeat(x[:, None], self.spec.frame_stack, 1), raw)
        return jax.tree.map(lambda stack, x: jnp.concatenate([stack[:, 1:], x[:, None]], 1), before, raw)

    def reset_each(self, keys: jax.Array) -> TimeStep:
        return self._timestep(self.inner.reset_each(keys))

    def step(self, key: jax.Array, timestep: TimeStep, action: jax.Array) -> Outcome:
        """One-hot, an index out of range would pass unseen, so its reward flags the run as diverged."""
        after, reward, terminated, truncated, *_ = outcome = super().step(key, timestep, action)
        step = Transition(timestep.state.obs, action, reward, after.state.obs, terminated, truncated)
        return outcome._replace(reward=self.inner.spec.guard(step).reward)


def with_stacked_mask(spec: Spec) -> Spec:
    """The spec of a stack, whose policies read the mask in the newest frame."""
    if spec.spaces.mask_path is None:
        return spec
    return spec.with_spaces(mask_frames=-jax.tree.leaves(part_at(spec.obs, spec.spaces.mask_path))[0].ndim)
