"""The loop: act, step, learn. Everything here is pure, and works under jit, vmap, scan and shard_map."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl_value.agents.base import Agent, Info
from jaxrl_value.agents.tabular import Tabular
from jaxrl_value.backend.control_flow import fixed_counts, loop
from jaxrl_value.backend.fusion import settled
from jaxrl_value.backend.kernels import in_one_kernel
from jaxrl_value.backend.random import key_of, split
from jaxrl_value.envs.base import Env, TimeStep
from jaxrl_value.errors import InputError, check_count
from jaxrl_value.parts.counters import Clock, Count
from jaxrl_value.parts.spaces import is_traced
from jaxrl_value.parts.transition import Spec, Transition

_KEYS_PER_STEP = 4
_OWN_METRICS = "steps", "episodes", "episode_return", "episode_length", "greedy_return", "seconds", "seed", "diverged"


class MetricSums(struct.PyTreeNode):
    """Sums since metrics were last taken. They stay per env until then, so a step makes no reduction for them."""

    since: Clock
    steps_before: jax.Array  # what the running episodes had already taken by then
    returns: jax.Array  # [envs]
    info: Info

    def add(self, returns: jax.Array, info: Info) -> "MetricSums":
        count = info.get("updates", 1)
        terms = {
            name: count * (1 if name == "updates" else jnp.where(count > 0, jnp.mean(x), 0)) for name, x in info.items()
        }
        return self.replace(
            returns=self.returns + returns, info={k: x + jnp.float32(terms[k]) for k, x in self.info.items()}
        )


class TrainState(struct.PyTreeNode):
    """All that a run carries from step to step.

    Attributes:
        agent: The agent's own state.
        timestep: Where the envs stand; `timestep.obs` is what the agent sees next.

    Example:
        >>> state = jv.init(jv.QLearning(), jv.make_env("FrozenLake-v1"), jax.random.key(0))
        >>> state.agent.q.shape
        (16, 4)
    """

    agent: Any
    timestep: TimeStep
    elapsed: jax.Array  # [envs]: steps in the running episode
    episode_return: jax.Array  # [envs]: its rewards, unclipped and unscaled
    stream: Count  # the next random key
    sums: MetricSums
    stray: jax.Array | None  # [envs]: the first state index out of range, or 0; None if the env cannot give one

    def key(self, use: int) -> jax.Array:
        """One of this step's keys. They count up, so no step spends time on splitting."""
        count = self.stream + use
        return key_of(count.high, count.low)


def begin(agent: Agent, spec: Spec, key: jax.Array, timestep: TimeStep) -> TrainState:
    """The state of a run whose envs stand at `timestep`."""
    for_agent, for_stream = split(key)
    state = agent.init(for_agent, spec)
    count, zeros = jnp.zeros(agent.num_envs, jnp.int32), jnp.zeros(agent.num_envs, jnp.float32)
    info = dict.fromkeys(agent.info_names(state, spec), jnp.float32(0))
    if taken := info.keys() & {*_OWN_METRICS, *jax.eval_shape(agent.report, state)} - {"updates"}:
        raise InputError(f"There is a metric called {min(taken)!r} already. Give yours another name.")
    return TrainState(
        state,
        timestep,
        count,
        zeros,
        Count(*jax.random.key_data(for_stream)),
        MetricSums(state.clock, jnp.float32(0), zeros, info),
        None if spec.in_range else jnp.zeros_like(count),
    )


def one_step(agent: Agent, env: Env, state: TrainState) -> TrainState:
    now = state.timestep
    action = agent.act(state.agent, state.key(0), now.obs, now.mask)
    after, reward, terminated, truncated, life_lost, _ = outcome = env.step(state.key(1), now, action)
    if env.spec.max_steps is not None and not env.on_host:
        truncated |= state.elapsed + 1 >= env.spec.max_steps
    if env.terminal_limit:
        terminated |= truncated
    if life_lost is not None:
        terminated |= life_lost
    if not isinstance(agent, Tabular):  # a table's few kernels are better fused with the env's
        reward, terminated, truncated = settled((reward, terminated, truncated))
    step = Transition(now.obs, action, reward, after.obs, terminated, truncated, now.mask, after.mask, life_lost)
    agent_state, info = agent.update(state.agent, state.key(2), step)
    episode_return = state.episode_return + reward
    return TrainState(
        agent=agent_state,
        timestep=env.next_timestep(state.key(3), outcome, step.done),
        elapsed=jnp.where(step.done, 0, state.elapsed + 1),
        episode_return=jnp.where(step.done, 0, episode_return),
        stream=state.stream + _KEYS_PER_STEP,
        sums=state.sums.add(jnp.where(step.done, episode_return, 0), info),
        stray=None if state.stray is None else jnp.where(state.stray != 0, state.stray, env.spec.stray_state(step)),
    )


def check_states(env: Env, state: TrainState) -> None:
    """Raise InputError if the env has given a state's index that is out of range. A trace cannot tell."""
    if state.stray is not None and not is_traced(state.stray) and (stray := np.array(state.stray)).any():
        raise InputError(env.stray_message(stray[stray != 0][0]))


def abandon_episodes(agent: Agent, spec: Spec, state: TrainState, timestep: TimeStep) -> TrainState:
    """Go on from new episodes at `timestep`. The unfinished ones count in no metric."""
    if jax.tree.leaves(state.agent.carry):
        carry = jax.tree.map(jnp.copy, agent.initial_carry(state.key(3), spec))
        state = state.replace(agent=state.agent.replace(carry=carry))
    sums = state.sums.replace(steps_before=state.sums.steps_before - state.elapsed.sum(-1, dtype=jnp.float32))
    return state.replace(
        timestep=timestep, elapsed=0 * state.elapsed, episode_return=jnp.zeros_like(state.episode_return), sums=sums
    )


def advance(agent: Agent, env: Env, state: TrainState, steps: jax.Array | int) -> TrainState:
    """Take `steps` steps of every env. The result is the same however a run is cut into calls."""
    is_table = isinstance(agent, Tabular) and not env.on_host
    unroll = 0 if env.on_host or agent.cycle > 1 else 8 if is_table else 1  # 0 waits for the host on every step

    def run(agent: Agent, env: Env, count: Any, state: TrainState) -> TrainState:
        return loop(steps if count is None else count, functools.partial(one_step, agent, env), state, unroll)

    count = None if isinstance(steps, int) else steps
    if is_table and (count is not None or steps >= 16 + state.agent.q.size // 500):  # or its call would cost more
        return in_one_kernel(run, agent, env, count, state, width=agent.num_envs)
    return run(agent, env, count, state)


def take_metrics(agent: Agent, state: TrainState) -> tuple[TrainState, Info]:
    """The metrics since they were last taken, and the state with their sums cleared."""
    clock, sums = state.agent.clock, state.sums
    episodes, running = (clock.episodes - sums.since.episodes).value, state.elapsed.sum(dtype=jnp.float32)
    finished_steps = (clock.steps - sums.since.steps).value + sums.steps_before - running
    count = sums.info.get("updates", (clock.steps - sums.since.steps).value / agent.num_envs)
    metrics = {
        "steps": clock.steps.value,
        "episodes": episodes,
        "episode_return": jnp.where(episodes > 0, sums.returns.sum() / episodes, jnp.nan),
        "episode_length": jnp.where(episodes > 0, finished_steps / episodes, jnp.nan),
        **{name: total / count for name, total in sums.info.items() if name != "updates"},
        **agent.report(state.agent),
    }
    returns, info = jax.tree.map(jnp.zeros_like, (sums.returns, sums.info))
    return state.replace(sums=MetricSums(clock, running, returns, info)), metrics


@jax.jit
def start(agent: Agent, env: Env, key: jax.Array) -> TrainState:
    for_agent, for_env = split(key)
    return begin(agent, env.spec, for_agent, env.reset(for_env, agent.num_envs))


def check_pair(call: str, agent: Agent, env: Env) -> None:
    if not isinstance(agent, Agent) or not isinstance(env, Env):
        raise InputError(f"{call} takes an agent and an environment, as from jv.make_agent and jv.make_env.")


def init(agent: Agent, env: Env, key: jax.Array) -> TrainState:
    """The state of a run before its first step.

    Args:
        agent: Any agent.
        env: A JAX environment, from `make_env`.
        key: A random key, such as `jax.random.key(0)`.

    Example:
        >>> state = jv.init(jv.QLearning(), jv.make_env("FrozenLake-v1"), jax.random.key(0))
    """
    check_pair("init", agent, env)
    if isinstance(key, int):
        raise InputError(f"init takes a random key, such as jax.random.key({key}), not a seed.")
    agent.check(env.spec)
    return start(agent, env, key)


def train_step(agent: Agent, env: Env, state: TrainState, steps: int = 1) -> tuple[TrainState, Info]:
    """Take `steps` steps of each of the agent's envs, in one `lax.scan`, and learn from them.

    Args:
        agent: The one that `state` was made for. Its numbers may differ, and may be traced.
        env: Likewise.
        state: From `init`, or from the last call.
        steps: How many; it may be traced.

    Returns:
        The new state, and as scalars these metrics and any of your own.
        steps: Environment steps so far, as a float; `int(state.agent.clock.steps)` is exact.
        episodes: How many ended in this call.
        episode_return, episode_length: Their means; NaN if none did.
        epsilon: Its present value.
        loss, updates: For a deep agent, this call's mean loss (NaN without an update), and the updates so far.
        clipped: The share of targets outside a `Categorical` value's range.

    Example:
        >>> agent, env = jv.QLearning(), jv.make_env("FrozenLake-v1")
        >>> state, metrics = jv.train_step(agent, env, jv.init(agent, env, jax.random.key(0)), steps=100)
        >>> int(metrics["steps"])
        100
    """
    check_pair("train_step", agent, env)
    if not isinstance(state, TrainState):
        raise InputError(f"state must come from jv.init, or first from jv.train_step, not be a {type(state).__name__}.")
    if state.elapsed.shape != (agent.num_envs,):
        raise InputError(
            f"The state holds envs of shape {state.elapsed.shape}, but num_envs is {agent.num_envs}. Make it with "
            "this agent, and use jax.vmap for several runs."
        )
    if isinstance(steps, jax.core.Tracer):
        return take_metrics(agent, advance(agent, env, state, steps))
    check_count("steps", steps, 0)
    state, metrics = _train_step(agent, env, state, int(steps), fixed_counts(agent, agent.loop_counts))
    check_states(env, state)
    return state, metrics


@functools.partial(jax.jit, static_argnames=("steps", "counts"))
def _train_step(agent: Agent, env: Env, state: TrainState, steps: int, counts: Any) -> tuple[TrainState, Info]:
    return take_metrics(agent, advance(agent.replace(**dict(counts)), env, state, steps))
