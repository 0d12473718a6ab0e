"""An engine is the compiled programs that start, advance and finish a group of runs."""

import concurrent.futures
import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.agents.base import Agent
from jaxrl_value.envs.base import Env, View
from jaxrl_value.envs.host import HostEnv
from jaxrl_value.loop import core
from jaxrl_value.parts.control import select
from jaxrl_value.parts.sampling import key_of
from jaxrl_value.parts.transition import PyTree, is_key, shapes
from jaxrl_value.sweeps.plan import LOG_POINTS
from jaxrl_value.sweeps.programs import Layout, grouped

Numbers = tuple[list[Any], list[Any]]
# (the steps in each stretch, how many of the stretches end in a log point) -> (state, metrics [runs, log points])
Advance = Callable[[Sequence[int], int], tuple[core.TrainState, dict[str, np.ndarray]]]


def _start(agent: Agent, env: Env, seed: jax.Array) -> core.TrainState:
    key = key_of(jnp.zeros_like(seed), seed)  # jax.random.key(seed), whatever the default kind of key
    if not env.on_host:
        return core.start(agent, env, key)
    mask = jnp.ones((agent.num_envs, env.num_actions), bool) if env.spec.masked else None
    return core.begin(agent, env.spec, key, View(env.spec.zeros(agent.num_envs), mask, jnp.int32(0)))


def _advance(agent: Agent, env: Env, state: core.TrainState, stretches: jax.Array, points: jax.Array) -> Any:
    """One call passes many log points, as a call costs milliseconds on an accelerator."""

    def stretch(i: jax.Array, carry: Any) -> Any:
        state = core.advance(agent, env, carry[0], stretches[i])
        logged, metrics = core.take_metrics(agent, state)
        table = jax.tree.map(lambda column, value: column.at[i].set(value), carry[1], metrics)
        return state.replace(tally=select(i < points, logged.tally, state.tally)), table

    metrics = jax.eval_shape(core.take_metrics, agent, state)[1]
    table = jax.tree.map(lambda x: jnp.zeros(LOG_POINTS, x.dtype), metrics)
    return jax.lax.fori_loop(np.int32(0), (stretches > 0).sum(dtype=jnp.int32), stretch, (state, table))


def _inherit(agent: Agent, env: Env, own: tuple[core.TrainState, PyTree]) -> core.TrainState:
    state, inheritance = own
    return state.replace(agent=agent.inherit(state.agent, inheritance))


def _finish(agent: Agent, env: Env, state: core.TrainState) -> Any:
    return agent.policy(state.agent), agent.diverged(state.agent)


@functools.lru_cache(maxsize=256)
def state_shapes(structure: Any, leaves: tuple[tuple[Any, Any], ...], x64: bool) -> core.TrainState:
    """The shapes of one run's state, for a program's signature. Nothing is allocated or compiled."""
    agent, env = structure.unflatten([jax.ShapeDtypeStruct(*leaf) for leaf in leaves])
    return jax.eval_shape(_start, agent, env, np.uint32(0))


@functools.lru_cache(maxsize=256)
def policy_shapes(structure: Any, leaves: tuple[tuple[Any, Any], ...], x64: bool) -> PyTree:
    """Likewise, those of one run's policy."""
    agent, env = structure.unflatten([jax.ShapeDtypeStruct(*leaf) for leaf in leaves])
    return jax.eval_shape(_finish, agent, env, state_shapes(structure, leaves, x64))[0]


class Engine:
    """The compiled programs of one layout."""

    def __init__(self, layout: Layout, numbers: Numbers, state: core.TrainState) -> None:
        self.layout = layout
        self.shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((layout.size, *x.shape), x.dtype), state)
        runs, sharding = (layout.size,) * (layout.size > 1), layout.sharding(True)
        placed, seeds = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(runs + x.shape, x.dtype, sharding=sharding), (state, np.uint32(0))
        )
        with concurrent.futures.ThreadPoolExecutor() as pool:  # each compiles while the next is traced
            jobs = [
                pool.submit(grouped(function, layout, donate).lower(*numbers, *arguments).compile)
                for function, donate, arguments in (
                    (_advance, True, (placed, np.zeros(LOG_POINTS, np.int32), np.int32(0))),
                    (_start, False, (seeds,)),
                    (_finish, False, (placed,)),
                )
            ]
        self._advance, self._start, self._finish = (job.result() for job in jobs)
        self.scratch_bytes = getattr(self._advance.memory_analysis(), "temp_size_in_bytes", 0)

    def start(self, numbers: Numbers, seeds: Sequence[int]) -> core.TrainState:
        return self._start(*numbers, self.layout.place(np.array(seeds, np.uint32)))

    def inherit(self, numbers: Numbers, state: core.TrainState, inheritances: Sequence[PyTree]) -> core.TrainState:
        rows = self.layout.place(jax.tree.map(lambda *each: np.stack(each), *inheritances))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated buffers")  # those of the weights that are replaced
            return grouped(_inherit, self.layout, donate=True)(*numbers, (state, rows))

    def finish(self, numbers: Numbers, state: core.TrainState, runs: int) -> tuple[PyTree, np.ndarray]:
        """Each run's policy, and whether it diverged."""
        return jax.tree.map(
            lambda x: x[:runs] if is_key(x) else np.array(x[:runs]), self.layout.rows(self._finish(*numbers, state))
        )

    @contextlib.contextmanager
    def running(self, numbers: Numbers, env: Env, state: core.TrainState) -> Iterator[Advance]:
        """Hold a group's state, which each call moves on in place.

        On the host, new episodes start here, also when a run resumes: those envs' own state cannot be saved.
        """
        with contextlib.ExitStack() as held:
            link = None
            if isinstance(env, HostEnv):
                link = held.enter_context(env.open(len(state.elapsed), int(np.array(state.stream.low)) % 2**30))
                state = core.abandon_episodes(state, jax.tree.map(np.array, link.view))
                state = jax.device_put(state, self.layout.sharding(True))

            def advance(stretches: Sequence[int], points: int) -> tuple[core.TrainState, dict[str, np.ndarray]]:
                nonlocal state
                padded = np.array([*stretches, *[0] * (LOG_POINTS - len(stretches))], np.int32)
                state, metrics = self._advance(*numbers, state, padded, np.int32(points))
                metrics = {
                    name: np.array(x[:, :points]) for name, x in self.layout.rows(jax.device_get(metrics)).items()
                }
                if link:
                    link.check()
                core.check_states(env, state)
                return state, metrics

            yield advance


_ENGINES: dict[Any, Engine] = {}


def engine_for(layout: Layout, numbers: Numbers, state: core.TrainState) -> Engine:
    """The engine for a layout, compiled once per process. `state` holds one run's shapes."""
    key = layout, tuple(jax.tree.leaves(shapes(numbers))), jax.config.jax_enable_x64  # type: ignore[attr-defined]
    engine = _ENGINES.pop(key, None) or Engine(layout, numbers, state)
    _ENGINES[key] = engine
    if len(_ENGINES) > 64:
        del _ENGINES[next(iter(_ENGINES))]
    return engine
