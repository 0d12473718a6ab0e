"""The compiled program that starts, advances and finishes a group of runs."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.agents.base import Agent
from jaxrl_value.backend.compiler import scratch_bytes
from jaxrl_value.backend.control_flow import fixed_counts, select
from jaxrl_value.backend.devices import Mode
from jaxrl_value.backend.layout import Layout, Numbers
from jaxrl_value.backend.random import key_of
from jaxrl_value.backend.trees import PyTree, is_key
from jaxrl_value.envs.base import Env, TimeStep
from jaxrl_value.envs.host import HostEnv
from jaxrl_value.experiments.identity import has_own_parts
from jaxrl_value.experiments.plan import LOG_POINTS, Setting
from jaxrl_value.loop import core
from jaxrl_value.networks.policies import Policy

# (the steps in each stretch, how many of the stretches end in a log point) -> (state, metrics [runs, log points])
Advance = Callable[[Sequence[int], int], tuple[core.TrainState, dict[str, np.ndarray]]]
Pair = tuple[Agent, Env]


def _start(setting: Pair, seed: jax.Array) -> core.TrainState:
    agent, env = setting
    key = key_of(jnp.zeros_like(seed), seed)  # jax.random.key(seed), whatever the default kind of key
    if not env.on_host:
        return core.start(agent, env, key)
    mask = jnp.ones((agent.num_envs, env.num_actions), bool) if env.spec.masked else None
    return core.begin(agent, env.spec, key, TimeStep(env.spec.zeros(agent.num_envs), mask, jnp.int32(0)))


def _advance(setting: Pair, state: core.TrainState, stretches: jax.Array, points: jax.Array, counts: Any) -> Any:
    """One call passes many log points, as a call costs milliseconds on an accelerator."""
    agent, env = setting[0].replace(**dict(counts)), setting[1]

    def stretch(i: jax.Array, carry: Any) -> Any:
        state = core.advance(agent, env, carry[0], stretches[i])
        logged, metrics = core.take_metrics(agent, state)
        table = jax.tree.map(lambda column, value: column.at[i].set(value), carry[1], metrics)
        return state.replace(sums=select(i < points, logged.sums, state.sums)), table

    metrics = jax.eval_shape(core.take_metrics, agent, state)[1]
    table = jax.tree.map(lambda x: jnp.zeros(LOG_POINTS, x.dtype), metrics)
    return jax.lax.fori_loop(np.int32(0), (stretches > 0).sum(dtype=jnp.int32), stretch, (state, table))


def _inherit(setting: Pair, own: tuple[core.TrainState, PyTree]) -> core.TrainState:
    state, inheritance = own
    return state.replace(agent=setting[0].inherit(state.agent, inheritance))


def _finish(setting: Pair, state: core.TrainState) -> Any:
    return setting[0].policy(state.agent), setting[0].diverged(state.agent)


def shapes_of(setting: Setting) -> tuple[core.TrainState, Policy]:
    """Those of one run's state and policy. Nothing is allocated or compiled."""
    return _shapes(*setting.signature, Mode.now())


@functools.lru_cache(maxsize=256)
def _shapes(structure: Any, leaves: tuple[tuple[Any, Any], ...], mode: Mode) -> tuple[core.TrainState, Policy]:
    setting = structure.unflatten([jax.ShapeDtypeStruct(*leaf) for leaf in leaves])
    state = jax.eval_shape(_start, setting, np.uint32(0))
    return state, jax.eval_shape(_finish, setting, state)[0]


class Program:
    """For groups of these settings, which share a signature."""

    def __init__(self, settings: Sequence[Setting], layout: Layout) -> None:
        self.layout, (state, self.policy_shapes) = layout, shapes_of(settings[0])
        self.shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((layout.size, *x.shape), x.dtype), state)
        numbers, (placed, seeds) = layout.numbers([settings[0].traced]), layout.placed_like((state, np.uint32(0)))
        counts, *others = {fixed_counts(setting.agent, setting.agent.loop_counts) for setting in settings}
        stretches = np.zeros(LOG_POINTS, np.int32), np.int32(0)
        jobs = (  # each compiles while the next is traced
            layout.compiled(_advance, numbers, placed, *stretches, static=(() if others else counts,), donate=True),
            layout.compiled(_start, numbers, seeds, in_turn=has_own_parts(settings[0].agent), brief=True),
            layout.compiled(_finish, numbers, placed, brief=True),
        )
        self._advance, self._start, self._finish = (job.result() for job in jobs)
        self.scratch_bytes = scratch_bytes(self._advance)

    def start(self, numbers: Numbers, seeds: Sequence[int]) -> core.TrainState:
        return self._start(numbers, self.layout.place(np.array(seeds, np.uint32)))

    def inherit(self, numbers: Numbers, state: core.TrainState, inheritances: Sequence[PyTree]) -> core.TrainState:
        rows = self.layout.place(jax.tree.map(lambda *each: np.stack(each), *inheritances))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated buffers")  # those of the weights that are replaced
            return self.layout.run(_inherit, numbers, (state, rows), donate=True, brief=True)

    def finish(self, numbers: Numbers, state: core.TrainState, runs: int) -> tuple[PyTree, np.ndarray]:
        """Each run's policy, and whether it diverged."""
        return jax.tree.map(
            lambda x: x[:runs] if is_key(x) else np.array(x[:runs]), self.layout.rows(self._finish(numbers, state))
        )

    @contextlib.contextmanager
    def running(self, numbers: Numbers, setting: Setting, state: core.TrainState) -> Iterator[Advance]:
        """Hold a group's state, which each call moves on in place.

        On the host, new episodes start here, also when a run resumes: those envs' own state cannot be saved.
        """
        with contextlib.ExitStack() as held:
            link, env = None, setting.env
            if isinstance(env, HostEnv):
                link = held.enter_context(env.open(len(state.elapsed), int(np.array(state.stream.low)) % 2**30))
                state = core.abandon_episodes(setting.agent, env.spec, state, jax.tree.map(np.array, link.timestep))
                state = jax.device_put(state, self.layout.sharding(True))

            def advance(stretches: Sequence[int], points: int) -> tuple[core.TrainState, dict[str, np.ndarray]]:
                nonlocal state
                padded = np.array([*stretches, *[0] * (LOG_POINTS - len(stretches))], np.int32)
                state, metrics = self._advance(numbers, state, padded, np.int32(points))
                metrics = {
                    name: np.array(x[:, :points]) for name, x in self.layout.rows(jax.device_get(metrics)).items()
                }
                if link:
                    link.check()
                core.check_states(env, state)
                return state, metrics

            yield advance
