"""Judging trained policies: by greedy episodes, and against the exact solution where the environment has one."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_value.backend.devices import local_devices
from jaxrl_value.backend.layout import Layout
from jaxrl_value.backend.random import key_of
from jaxrl_value.backend.sparse import CSR
from jaxrl_value.envs.base import Env
from jaxrl_value.errors import InputError
from jaxrl_value.experiments.plan import Setting
from jaxrl_value.loop.evaluation import HOST_ENVS, evaluate
from jaxrl_value.mdp.model import MDP
from jaxrl_value.networks.policies import Policy
from jaxrl_value.solvers.graph import state_graph
from jaxrl_value.solvers.problems import prepared
from jaxrl_value.solvers.solution import solve
from jaxrl_value.sweeps.greedy import Player, row

EPISODES = 32
_SOLVING = threading.Lock()
_EXACT_WORK = 3e8  # outcomes × time limit; above this, a score comes from episodes


def _greedy_returns(env: Env, own: Any, episodes: int) -> Any:
    return evaluate(own[0], env, key_of(*own[1]), episodes)


def play(
    policies: Policy, settings: Sequence[Setting], seeds: Sequence[int], episodes: int, salt: int = 0
) -> np.ndarray:
    """Greedy returns [runs, episodes] of a group's policies, each in its own env."""
    keys = np.array([(salt + 1, seed) for seed in seeds], np.uint32)  # training starts from (0, seed)
    envs, width = [setting.env for setting in settings], min(settings[0].agent.num_envs, HOST_ENVS)
    if envs[0].on_host:
        return np.stack(
            [evaluate(row(policies, i), env, key_of(*keys[i]), episodes, width) for i, env in enumerate(envs)]
        )
    envs, size = [setting.traced[1] for setting in settings], min(len(envs), max(2**16 // episodes, 1))
    layout = Layout.of(envs, size, local_devices())
    returns = []
    for rows in (slice(i, i + size) for i in range(0, len(envs), size)):
        own = layout.place((row(policies, rows), keys[rows]))
        played = layout.run(_greedy_returns, layout.numbers(envs[rows]), own, static=(episodes,))
        returns.append(layout.rows(played)[: len(envs[rows])])
    return np.concatenate(returns)


@functools.partial(jax.jit, static_argnums=2)
def q_values(policies: Policy, encoded: Any, traces: str) -> jax.Array:
    """`traces` keeps the program from outliving the data in a user's network; see `Env.traces`."""
    return jax.vmap(lambda policy: policy.values(encoded))(policies)


def _table(policies: Policy, mdp: MDP, traces: str) -> np.ndarray:
    """Q [runs, states, actions]. A network sees the states in pieces, as each is a long one-hot vector."""
    piece = mdp.num_states if hasattr(policies, "table") else max(2**22 // mdp.num_states, 1)
    states = np.arange(mdp.num_states, dtype=np.int32)
    return np.concatenate(
        [q_values(policies, states[i : i + piece], traces) for i in range(0, len(states), piece)], axis=1
    )


def against_exact(policies: Policy, settings: Sequence[Setting]) -> dict[str, np.ndarray]:
    """See `Runs.against_exact`."""
    if policies.has_memory:
        raise InputError("A policy with memory has no table of values to compare. Its scores come from episodes.")
    tables, found = _table(policies, settings[0].env.mdp, settings[0].env.traces), np.empty((4, len(settings)))
    alike: dict[tuple[int, float], list[int]] = {}
    for run, setting in enumerate(settings):
        alike.setdefault((id(setting.env), float(setting.agent.gamma)), []).append(run)
    for (_, gamma), runs in alike.items():
        env = settings[runs[0]].env
        mdp, limit = env.mdp, env.spec.max_steps or 1
        with _SOLVING:  # or each thread would compile the solvers anew
            met, optimum = _reach(mdp, limit)
            is_solved = settings[0].evaluation.q_star and not env.terminal_limit  # Q* has no time
            q_star = _q_star(mdp, gamma) if is_solved else np.full(mdp.legal.shape, np.nan)
        q, cells = np.where(mdp.legal, tables[runs], -np.inf), met[:, None] & mdp.legal
        greedy = np.where(mdp.legal, np.nan_to_num(q, nan=0.0), -np.inf).argmax(-1)
        found[:2, runs] = _returns(mdp, greedy, limit), np.full(len(runs), optimum)
        found[2, runs] = np.abs(q[:, cells] - q_star[cells]).max(1)
        found[3, runs] = np.mean(q[:, met].max(-1) - q_star[met].max(-1), 1)
    return dict(zip(("exact_return", "optimal_return", "q_error", "overestimation"), found, strict=True))


def _returns(mdp: MDP, policies: np.ndarray, limit: int) -> np.ndarray:
    """The expected returns of policies [runs, states] within the limit, many at once as the blocks of one matrix."""
    (problem, places), returns = prepared(mdp), []
    count, share = mdp.num_states, 1 + problem.steps.size // problem.reward.size
    for chunk in np.array_split(policies, min(1 + policies.size * share // 2**20, len(policies))):
        rows = (np.arange(count) * mdp.num_actions + chunk).ravel()
        rows = rows if places is None else np.searchsorted(np.ravel_multi_index(places, mdp.legal.shape), rows)
        onward = problem.steps.whole.take(rows)
        moved = np.repeat(np.arange(0, chunk.size, count, dtype=np.int32), np.diff(onward.indptr[::count]))
        onward = onward._replace(indices=onward.indices + moved, width=chunk.size)
        reward, value = problem.reward.ravel()[rows], np.zeros(chunk.size)
        for _ in range(limit):
            value = onward.add_product(value, reward.copy())
        returns.append(value.reshape(chunk.shape) @ mdp.start)
    return np.concatenate(returns)


@functools.lru_cache(maxsize=4)
def _q_star(mdp: MDP, gamma: float) -> np.ndarray:
    try:
        return np.asarray(solve(mdp, gamma=gamma).q)
    except InputError:  # at γ = 1 it may be unbounded
        return np.full(mdp.legal.shape, np.nan)


@functools.lru_cache(maxsize=4)
def _reach(mdp: MDP, limit: int) -> tuple[np.ndarray, float]:
    """The states in which an episode can have to act, and the best return within the time limit."""
    problem = prepared(mdp).problem
    onward = CSR.of(state_graph(problem, problem.reward > -np.inf))
    met = mdp.start > 0
    frontier = np.flatnonzero(met)
    for _ in range(limit - 1):
        reached = np.unique(onward.take(frontier).indices)
        frontier = reached[~met[reached]]
        met[frontier] = True
        if not frontier.size:
            break
    return met, float(mdp.start @ solve(mdp, gamma=1.0, horizon=limit).v)


def scores(policies: Policy, settings: Sequence[Setting], seeds: Sequence[int], size: int = 0) -> dict[str, np.ndarray]:
    """Each run's "score": its greedy policy's exact return in a small finite model, else its mean over episodes."""
    env, found = settings[0].env, {}
    is_small = env.origin and env.origin.mdp and env.mdp.outcomes.size * (env.spec.max_steps or 1) <= _EXACT_WORK
    if is_small and not policies.has_memory:
        found = against_exact(policies, settings)
        if settings[0].evaluation.episodes is None:
            return {"score": found["exact_return"], **found}
    return Player(settings, seeds, row(policies, 0), size).scores(policies) | found
