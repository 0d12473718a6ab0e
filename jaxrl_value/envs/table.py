"""A finite model as an environment that steps by table look-up."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.backend.control_flow import select
from jaxrl_value.backend.fusion import VALID, stored
from jaxrl_value.backend.random import uniform, words
from jaxrl_value.backend.reductions import choose
from jaxrl_value.envs.base import Env, Outcome, TimeStep
from jaxrl_value.mdp.model import MDP
from jaxrl_value.parts.transition import Spec

DEFAULT_LIMIT = 1_000


class TableEnv(Env, kw_only=True):
    """Observations are state indices. Rows are state × actions + action."""

    limits: jax.Array  # [rows, outcomes]: the probability that lies before each outcome, infinite for padding
    successor: jax.Array  # [rows × outcomes]: twice the next state, plus 1 if the episode ends
    reward: jax.Array  # [rows × outcomes]
    legal: jax.Array | None  # [states, actions]
    starts: jax.Array  # the states that an episode can start in
    start_limits: jax.Array  # the probability that lies before each but the first, times 2³²

    @classmethod
    def of(cls, mdp: MDP, max_steps: int | None) -> "TableEnv":
        chance = np.asarray(mdp.probability, np.float32).reshape(-1, mdp.probability.shape[-1])
        limits = np.where(chance > 0, np.cumsum(chance, -1) - chance, np.float32(np.inf))
        starts, masked = np.flatnonzero(mdp.start), not mdp.legal.all()
        limit = max_steps or mdp.max_steps or DEFAULT_LIMIT
        spec = Spec.of(np.int32(0), mdp.num_actions, mdp.num_states, masked, limit, in_range=True)
        return cls(
            spec=spec.with_spaces(legal=np.packbits(mdp.legal).tobytes().hex()) if masked else spec,
            limits=jnp.asarray(limits),
            successor=jnp.asarray((2 * mdp.next_state + mdp.terminal).ravel(), jnp.int32),
            reward=jnp.asarray(mdp.reward.ravel(), jnp.float32),
            legal=jnp.asarray(mdp.legal) if masked else None,
            starts=jnp.asarray(starts, jnp.int32),
            start_limits=jnp.asarray((np.cumsum(mdp.start[starts])[:-1] * 2**32).clip(0, 2**32 - 1).astype(np.uint32)),
        )

    def _timestep(self, state: jax.Array) -> TimeStep:
        return TimeStep(state, None if self.legal is None else self.legal[state], None)

    def reset(self, key: jax.Array, num_envs: int) -> TimeStep:
        if len(self.starts) == 1:
            return self._timestep(jnp.broadcast_to(self.starts, num_envs))
        drawn = jnp.searchsorted(self.start_limits, words(key, (num_envs,)), "right", method="scan_unrolled")
        return self._timestep(self.starts[drawn])

    def step(self, key: jax.Array, timestep: TimeStep, action: jax.Array) -> Outcome:
        row = timestep.obs * self.num_actions + action
        outcome = choose(self.limits.at[row].get(**VALID), uniform(key, action.shape))
        cell = stored(row * self.limits.shape[1] + outcome)
        successor, reward = (table.at[cell].get(**VALID) for table in (self.successor, self.reward))
        return Outcome(self._timestep(successor >> 1), reward, successor & 1 == 1, jnp.zeros(action.shape, bool))

    def auto_reset(self, key: jax.Array, timestep: TimeStep, done: jax.Array) -> TimeStep:
        if len(self.starts) == 1:  # cheaper than asking whether any episode has ended
            return select(done, self.reset(key, len(done)), timestep)
        return super().auto_reset(key, timestep, done)
