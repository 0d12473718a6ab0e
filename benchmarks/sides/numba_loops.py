"""The four tabular agents as a scalar Numba loop, with a seed on each core. Its virtualenv needs `numba`.

It does our work: ε-greedy with random ties, a time limit and episode returns. Its envs update the table in turn.
"""

import math
import os
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from benchmarks.sides.exchange import load_model
from benchmarks.worker import Settings, Trial, serve

AGENTS = Q_LEARNING, SARSA, EXPECTED_SARSA, DOUBLE = range(4)
NAMES = ("q_learning", "sarsa", "expected_sarsa", "double_q_learning")
inline = numba.njit(inline="always")


@inline
def best(q, state, first, second):
    """A random one of the best actions by the sum of two tables, which may be the same."""
    top, action, ties = -np.inf, 0, 0
    for candidate in range(q.shape[2]):
        value = q[state, first, candidate] + q[state, second, candidate]
        if value > top:
            top, action, ties = value, candidate, 1
        elif value == top:
            ties += 1
            action = candidate if np.random.random() * ties < 1 else action
    return action


def table_env(s: Settings):
    next_state, probability, reward, terminal, start = load_model(s, "start")
    (starts,) = np.nonzero(start)

    @inline
    def reset(model, _):
        return model[4][np.searchsorted(model[5], np.random.random())]

    @inline
    def step(model, _, state, action):
        outcome, point = 0, np.random.random() if model[1].shape[2] > 1 else 0.0
        while outcome + 1 < model[1].shape[2] and model[1][state, action, outcome] <= point:
            outcome += 1
        return model[0][state, action, outcome], model[2][state, action, outcome], model[3][state, action, outcome]

    limits, start_limits = probability.cumsum(-1).astype(np.float32), start[starts].cumsum()[:-1]
    return (
        reset,
        step,
        (next_state, limits, reward.astype(np.float32), terminal, starts, start_limits),
        reward.shape[:2],
    )


def binned_cart_pole(s: Settings):
    bins, edges = s.options["bins"], (2.4, 3.0, 0.21, 3.0)

    @inline
    def index(x):
        cell = 0
        for axis in range(4):
            cell = cell * bins + min(max(int((x[axis] + edges[axis]) * (bins / 2 / edges[axis])), 0), bins - 1)
        return cell

    @inline
    def reset(_, x):
        for axis in range(4):
            x[axis] = 0.1 * np.random.random() - 0.05
        return index(x)

    @inline
    def step(_, x, state, action):
        sine, cosine = math.sin(x[2]), math.cos(x[2])
        push = (20.0 * action - 10 + 0.05 * x[3] ** 2 * sine) / 1.1
        turn = (9.8 * sine - cosine * push) / (0.5 * (4 / 3 - 0.1 * cosine**2 / 1.1))
        x[0], x[1] = x[0] + 0.02 * x[1], x[1] + 0.02 * (push - 0.05 * turn * cosine / 1.1)
        x[2], x[3] = x[2] + 0.02 * x[3], x[3] + 0.02 * turn
        return index(x), 1.0, abs(x[0]) > 2.4 or abs(x[2]) > math.pi / 15

    return reset, step, 0, (bins**4, 2)


def table(s: Settings) -> Trial:
    reset, step, model, (states, actions) = (binned_cart_pole if "bins" in s.options else table_env)(s)
    agent, envs, limit = NAMES.index(s.agent), s.num_envs, s.max_steps
    gamma, alpha, epsilon, last = s.gamma, s.learning_rate, s.epsilon, int(agent == DOUBLE)

    @inline
    def act(q, state):
        return np.random.randint(actions) if np.random.random() < epsilon else best(q, state, 0, last)

    @numba.njit(nogil=True)
    def train(model, seed, steps):
        np.random.seed(seed)
        q, hidden = np.zeros((states, last + 1, actions), np.float32), np.zeros((envs, 4), np.float32)
        at, planned, elapsed = np.zeros(envs, np.int64), np.full(envs, -1), np.zeros(envs, np.int64)
        running, returns, episodes = np.zeros(envs), 0.0, 0
        for env in range(envs):
            at[env] = reset(model, hidden[env])
        for _ in range(steps // envs):
            for env in range(envs):
                state = at[env]
                action = planned[env] if planned[env] >= 0 else act(q, state)
                after, reward, ended = step(model, hidden[env], state, action)
                own = np.random.randint(2) if agent == DOUBLE else 0
                if agent == SARSA:
                    planned[env] = act(q, after)
                    ahead = q[after, 0, planned[env]]
                elif agent == DOUBLE:
                    ahead = q[after, 1 - own, best(q, after, own, own)]
                else:
                    ahead = total = q[after, 0, 0]
                    for other in range(1, actions):
                        ahead, total = max(ahead, q[after, 0, other]), total + q[after, 0, other]
                    if agent == EXPECTED_SARSA:
                        ahead = (1 - epsilon) * ahead + epsilon * total / actions
                q[state, own, action] += alpha * (reward + (0 if ended else gamma * ahead) - q[state, own, action])
                at[env], running[env], elapsed[env] = after, running[env] + reward, elapsed[env] + 1
                if ended or elapsed[env] >= limit:
                    returns, episodes = returns + running[env], episodes + 1
                    at[env], planned[env], running[env], elapsed[env] = reset(model, hidden[env]), -1, 0, 0
        return returns / max(episodes, 1)

    def run(steps: int) -> list[float]:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            return list(pool.map(lambda seed: train(model, seed, steps), range(s.seeds)))

    return Trial(
        s.seeds * s.total_steps, lambda: run(s.total_steps), lambda found: {"scores": found}, lambda: run(envs)
    )


if __name__ == "__main__":
    serve(["numba"], table=table)
