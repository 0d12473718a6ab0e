"""Judging trained policies: by greedy episodes, and against the exact solution where the environment has one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_value.agents.base import Agent
from jaxrl_value.envs.base import Env
from jaxrl_value.errors import InputError
from jaxrl_value.loop.evaluation import evaluate
from jaxrl_value.models import MDP, evaluate_policy, solve
from jaxrl_value.parts.devices import local_devices
from jaxrl_value.parts.policies import Policy
from jaxrl_value.parts.sampling import key_of
from jaxrl_value.sweeps.plan import Setting
from jaxrl_value.sweeps.programs import Layout, grouped

EPISODES = 32
_EXACT_WORK = 3e8  # outcomes × time limit; above this, a score comes from episodes


def row(policies: Policy, i: int | slice) -> Policy:
    return jax.tree.map(lambda x: x[i], policies)


@functools.cache
def _player(episodes: int) -> Callable[..., jax.Array]:
    def greedy_returns(agent: Agent, env: Env, own: Any) -> jax.Array:
        return evaluate(own[0], env, key_of(*own[1]), episodes)

    return greedy_returns


def play(policies: Policy, envs: Sequence[Env], seeds: Sequence[int], episodes: int, salt: int = 0) -> np.ndarray:
    """Greedy returns [runs, episodes] of a group's policies, each in its own env."""
    keys = np.array([(salt + 1, seed) for seed in seeds], np.uint32)  # training starts from (0, seed)
    if envs[0].on_host:
        return np.stack([evaluate(row(policies, i), env, key_of(*keys[i]), episodes) for i, env in enumerate(envs)])
    nobody = Agent()
    size = min(len(envs), max(2**16 // episodes, 1))
    layout = Layout.of([(nobody, env) for env in {id(env): env for env in envs}.values()], size, local_devices())
    returns = []
    for rows in (slice(i, i + size) for i in range(0, len(envs), size)):
        own = layout.place((row(policies, rows), keys[rows]))
        played = grouped(_player(episodes), layout)(*layout.numbers([(nobody, env) for env in envs[rows]]), own)
        returns.append(layout.rows(played)[: len(envs[rows])])
    return np.concatenate(returns)


@jax.jit
def q_values(policies: Policy, encoded: Any) -> jax.Array:
    return jax.vmap(lambda policy: policy.values(encoded))(policies)


def _table(policies: Policy, mdp: MDP) -> np.ndarray:
    """Q [runs, states, actions]. A network sees the states in pieces, as each is a long one-hot vector."""
    piece = mdp.num_states if hasattr(policies, "table") else max(2**22 // mdp.num_states, 1)
    states = np.arange(mdp.num_states, dtype=np.int32)
    return np.concatenate([q_values(policies, states[i : i + piece]) for i in range(0, len(states), piece)], axis=1)


def against_exact(policies: Policy, settings: Sequence[Setting]) -> dict[str, np.ndarray]:
    """See `Runs.against_exact`."""
    tables, rows = _table(policies, settings[0].env.mdp), []
    truths: dict[int, Any] = {}
    for q, setting in zip(tables, settings, strict=True):
        mdp, limit = setting.env.mdp, setting.env.spec.max_steps
        if id(setting) not in truths:
            truths[id(setting)] = _truth(mdp, setting.agent.gamma, limit), {}
        (q_star, met, optimum), returns = truths[id(setting)]
        q_star = np.full_like(q_star, np.nan) if setting.env.terminal_limit else q_star  # it would depend on the time
        q = np.where(mdp.legal, q, -np.inf)
        greedy = np.where(mdp.legal, np.nan_to_num(q, nan=0.0), -np.inf).argmax(1)
        if greedy.tobytes() not in returns:
            returns[greedy.tobytes()] = mdp.start @ evaluate_policy(mdp, greedy, gamma=1.0, horizon=limit).v
        cells = met[:, None] & mdp.legal
        error, excess = np.abs(q[cells] - q_star[cells]).max(), np.mean(q[met].max(1) - q_star[met].max(1))
        rows.append((returns[greedy.tobytes()], optimum, error, excess))
    return dict(zip(("exact_return", "optimal_return", "q_error", "overestimation"), np.array(rows).T, strict=True))


def _truth(mdp: MDP, gamma: float, limit: int | None) -> tuple[np.ndarray, np.ndarray, float]:
    """Q*, the states in which an episode can have to act, and the best return within the time limit."""
    try:
        q_star = np.asarray(solve(mdp, gamma=float(gamma)).q)
    except InputError:  # at γ = 1 it may be unbounded
        q_star = np.full(mdp.legal.shape, np.nan)
    goes_on = (mdp.probability > 0) & ~mdp.terminal & mdp.legal[..., None]
    met = mdp.start > 0
    frontier = np.flatnonzero(met)
    for _ in range((limit or mdp.num_states) - 1):
        reached = np.unique(mdp.next_state[frontier][goes_on[frontier]])
        frontier = reached[~met[reached]]
        met[frontier] = True
        if not frontier.size:
            break
    return q_star, met, float(mdp.start @ solve(mdp, gamma=1.0, horizon=limit).v)


def scores(policies: Policy, settings: Sequence[Setting], seeds: Sequence[int]) -> dict[str, np.ndarray]:
    """Each run's "score": its greedy policy's exact return in a small finite model, else its mean over episodes."""
    env = settings[0].env
    if env.origin and env.origin.mdp and env.mdp.next_state.size * (env.spec.max_steps or 1) <= _EXACT_WORK:
        exact = against_exact(policies, settings)
        return {"score": exact["exact_return"], **exact}
    return {"score": play(policies, [setting.env for setting in settings], seeds, EPISODES).mean(1, dtype=np.float64)}
