"""Engines take a group of runs through the loop: whole stretches in one compiled call, or step by step on the host."""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.agents.base import Agent
from jaxrl_value.envs.base import Env, Outcome, View
from jaxrl_value.envs.host import Episodes, HostEnv
from jaxrl_value.loop import core
from jaxrl_value.parts.control import select
from jaxrl_value.parts.transition import PyTree
from jaxrl_value.sweeps.programs import Layout, grouped, shapes

Numbers = tuple[list[Any], list[Any]]
# (state, steps, whether to take the metrics) -> (state, metrics)
Advance = Callable[[core.TrainState, int, bool], tuple[core.TrainState, dict[str, jax.Array]]]


def _start(agent: Agent, env: Env, seed: jax.Array) -> core.TrainState:
    key = jax.random.wrap_key_data(jnp.stack([jnp.zeros_like(seed), seed]), impl="threefry2x32")  # key(seed)
    if not env.on_host:
        return core.start(agent, env, key)
    mask = jnp.ones((agent.num_envs, env.num_actions), bool) if env.spec.masked else None
    return core.begin(agent, env.spec, key, View(env.spec.zeros(agent.num_envs), mask, None))


def _advance(agent: Agent, env: Env, state: core.TrainState, steps: jax.Array, log: jax.Array) -> Any:
    state = state if env.on_host else core.advance(agent, env, state, steps)
    logged, metrics = core.take_metrics(agent, state)
    return state.replace(tally=select(log, logged.tally, state.tally)), metrics


def _finish(agent: Agent, env: Env, state: core.TrainState) -> Any:
    return agent.policy(state.agent), agent.diverged(state.agent)


def _host_step(agent: Agent, env: Env, state: core.TrainState, action: jax.Array, outcome: Outcome, view: View) -> Any:
    state = core.learn(agent, state, action, outcome, view)
    return state, core.act(agent, state)


def _host_act(agent: Agent, env: Env, state: core.TrainState, view: View) -> Any:
    state = state.replace(view=view, elapsed=jnp.zeros_like(state.elapsed), gained=jnp.zeros_like(state.gained))
    return state, core.act(agent, state)


@functools.lru_cache(maxsize=256)
def state_shapes(structure: Any, leaves: tuple[tuple[Any, Any], ...], x64: bool) -> core.TrainState:
    """The shapes of one run's state, for a program's signature. Nothing is allocated or compiled."""
    agent, env = structure.unflatten([jax.ShapeDtypeStruct(*leaf) for leaf in leaves])
    return jax.eval_shape(_start, agent, env, np.uint32(0))


class Engine:
    """The compiled programs of one layout."""

    def __init__(self, layout: Layout, numbers: Numbers, state: core.TrainState) -> None:
        self.layout = layout
        rows = layout.sharding(True)
        self.shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((layout.size, *x.shape), x.dtype, sharding=rows), state
        )
        seeds = jax.ShapeDtypeStruct((layout.size,), np.uint32, sharding=rows)
        with concurrent.futures.ThreadPoolExecutor() as pool:  # each compiles while the next is traced
            jobs = [
                pool.submit(grouped(function, layout, donate).lower(*numbers, *arguments).compile)
                for function, donate, arguments in (
                    (_advance, True, (self.shapes, np.int32(0), np.True_)),
                    (_start, False, (seeds,)),
                    (_finish, False, (self.shapes,)),
                )
            ]
        self._advance, self._start, self._finish = (job.result() for job in jobs)
        self.scratch_bytes = getattr(self._advance.memory_analysis(), "temp_size_in_bytes", 0)

    def start(self, numbers: Numbers, seeds: Sequence[int]) -> core.TrainState:
        return self._start(*numbers, self.layout.place(np.array(seeds, np.uint32)))

    def finish(self, numbers: Numbers, state: core.TrainState) -> tuple[PyTree, np.ndarray]:
        """Each run's policy, and whether it diverged."""
        return jax.tree.map(np.array, self._finish(*numbers, state))

    @contextlib.contextmanager
    def running(self, numbers: Numbers, env: Env, state: core.TrainState) -> Iterator[Advance]:
        yield lambda state, steps, log: self._advance(*numbers, state, np.int32(steps), np.bool_(log))


class HostEngine(Engine):
    """One run at a time. Each step is one compiled call that learns from the last action and chooses the next."""

    def __init__(self, layout: Layout, numbers: Numbers, state: core.TrainState) -> None:
        super().__init__(layout, numbers, state)
        structure, view = jax.tree.structure(state), shapes(state.view)
        flags, actions = (jax.ShapeDtypeStruct(state.elapsed.shape, dtype) for dtype in (bool, np.int32))
        outcome = Outcome(view, shapes(state.gained), flags, flags)  # type: ignore[arg-type]

        def compile_flat(function: Callable[..., Any], *example: Any) -> Any:
            """On lists of arrays, as comparing the state's structure would cost more than a small step does."""

            def flat(shared: list[Any], leaves: list[Any], *inputs: Any) -> Any:
                state, action = function(
                    *layout.setting(shared, []), structure.unflatten(x[0] for x in leaves), *inputs
                )
                return [x[None] for x in jax.tree.leaves(state)], action

            jitted = jax.jit(flat, donate_argnums=1, compiler_options=dict(layout.options))
            return jitted.lower(numbers[0], jax.tree.leaves(self.shapes), *example).compile()

        self._act, self._step = compile_flat(_host_act, view), compile_flat(_host_step, actions, outcome, view)

    @contextlib.contextmanager
    def running(self, numbers: Numbers, env: Env, state: core.TrainState) -> Iterator[Advance]:
        """The envs start new episodes, also when a run resumes: their own state cannot be saved."""
        assert isinstance(env, HostEnv)
        seed = int(np.asarray(state.stream.low)[0]) % 2**30
        action = None

        def advance(state: core.TrainState, steps: int, log: bool) -> Any:
            nonlocal action
            leaves, structure = jax.tree.flatten(state)
            if action is None:
                leaves, action = self._act(numbers[0], leaves, episodes.view)
            for _ in range(steps):
                outcome = episodes.step(np.asarray(action))
                leaves, action = self._step(numbers[0], leaves, action, outcome, episodes.view)
            return self._advance(*numbers, structure.unflatten(leaves), np.int32(0), np.bool_(log))

        with contextlib.closing(Episodes(env, state.elapsed.shape[1], seed)) as episodes:
            yield advance


_ENGINES: dict[Any, Engine] = {}


def engine_for(layout: Layout, numbers: Numbers, state: core.TrainState, on_host: bool) -> Engine:
    """The engine for a layout, compiled once per process. `state` holds one run's shapes."""
    key = layout, tuple(jax.tree.leaves(shapes(numbers))), jax.config.jax_enable_x64  # type: ignore[attr-defined]
    engine = _ENGINES.pop(key, None) or (HostEngine if on_host else Engine)(layout, numbers, state)
    _ENGINES[key] = engine
    if len(_ENGINES) > 64:
        del _ENGINES[next(iter(_ENGINES))]
    return engine
