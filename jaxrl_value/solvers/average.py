"""The long-run reward per step, by Howard's policy iteration for models with any number of recurrent classes.

Nothing here iterates towards a limit that a periodic chain lacks: gains and biases come from linear equations.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxrl_value.backend.sparse import CSR
from jaxrl_value.errors import InputError
from jaxrl_value.mdp.checks import Place
from jaxrl_value.solvers import graph
from jaxrl_value.solvers.bellman import (
    Problem,
    action_values,
    ahead,
    backup,
    follow,
    greedy,
    has_choice,
    rounding,
    zeros,
)
from jaxrl_value.solvers.equations import Band, Equations
from jaxrl_value.solvers.matrix import Matrix, rows_of

HEAD_START = 64  # rounds of sweeps before "auto" solves equations
MOST_ROUNDS = 10_000  # for the methods that ask for sweeps
ALMOST_ONE = 1 - 1e-9


class Average(NamedTuple):
    gain: float
    bound: float
    bias: np.ndarray
    bias_bound: float
    policy: np.ndarray
    iterations: int


def solve_average(
    problem: Problem, precise: Callable[[], Problem], method: str, tol: float, limit: int, off: Any, place: Place
) -> Average:
    """`precise` gives the problem in long double. `off(size)` is how far rounded inputs move a backup of that size."""
    if not isinstance(problem.steps, Matrix):
        return _by_sweeps_alone(problem, method, tol, limit, off, place)
    rounds = {"auto": HEAD_START * has_choice(problem), "policy_iteration": 0}.get(method, MOST_ROUNDS)
    h, done = _relative_sweeps(problem, zeros(problem), method, tol, min(rounds, limit - 1))
    policy, equations, seen = greedy(problem, h)[1], Equations(), set()
    while True:
        chain = _Chain(follow(problem, policy), equations)
        gain, h = chain.gain_and_bias(chain.problem.reward[:, 0])
        seen.add(hash(policy.tobytes()))
        better, done = _improve(problem, policy, gain, h), done + 1
        if (settled := hash(better.tobytes()) in seen) or done >= limit:
            break
        policy = better
    if settled and np.ptp(gain) > max(tol, 1e-9 * abs(gain).max()):
        raise InputError(
            f"The average reward depends on the start: {place(gain.argmin())} gains {gain.min():.9g} a step, and "
            f"{place(gain.argmax())} gains {gain.max():.9g}. Solve each closed class alone, or use a discount."
        )
    exact = precise()
    followed = follow(exact, policy)
    gains, h = chain.refine(followed, gain, h)
    gain, bound = _enclose(exact, followed, h, off)
    bias_bound = chain.bias_bound(followed, gains, h, off) + np.finfo(float).eps * abs(h).max()
    return Average(gain, bound, h.astype(float), float(bias_bound), policy, done)


def _enclose(problem: Problem, followed: Problem, h: np.ndarray, off: Any) -> tuple[float, float]:
    """Odoni's bounds: the policy gains at least the least change of a backup, and none gains more than the most."""
    low, high = (backup(followed, h) - h).min(), ((top := backup(problem, h)) - h).max()
    slack = rounding(problem, h, top) + off(abs(h).max()) + np.finfo(float).eps * max(-low, high)
    return float((low + high) / 2), float((high - low) / 2 + slack)


def _relative_sweeps(problem: Problem, h: np.ndarray, method: str, tol: float, rounds: int) -> tuple[np.ndarray, int]:
    """Relative value iteration. Each sweep goes only part of the way, so that a periodic model settles too."""
    for done in range(rounds):
        top, policy = greedy(problem, h)
        if np.ptp(top - h) <= max(tol, 2 * rounding(problem, h, top)):
            return h, done + 1
        h = h + 0.8 * (top - h)
        if method != "value_iteration" and has_choice(problem):
            chain = follow(problem, policy)
            for _ in range(16):
                h = h + 0.8 * (backup(chain, h) - h)
        h -= h.mean()
    return h, rounds


def _by_sweeps_alone(problem: Problem, method: str, tol: float, limit: int, off: Any, place: Place) -> Average:
    """For a model that is too large for equations. The gain has its bound, and the bias has none."""
    h, done, span = zeros(problem), 0, np.inf
    while True:
        h, rounds = _relative_sweeps(problem, h, method, tol, min(HEAD_START, limit - done))
        top, policy = greedy(problem, h)
        done, before, span = done + rounds, span, np.ptp(top - h)
        if rounds < HEAD_START or span > (1 - 1e-6) * before:
            break
    chain = follow(problem, policy) if has_choice(problem) else problem
    gain, bound = _enclose(problem, chain, h, off)
    mean = chain._replace(reward=h[:, None])  # the bias has a long-run mean of 0
    w = _relative_sweeps(mean, zeros(problem), method, tol, min(17 * done, MOST_ROUNDS))[0]
    return Average(gain, bound, h - _enclose(mean, mean, w, off)[0], np.inf, policy, done)


def _improve(problem: Problem, policy: np.ndarray, gain: np.ndarray, h: np.ndarray) -> np.ndarray:
    """Choices that lead to more gain, or else to as much and more bias. A tie keeps its choice."""
    choices, q = problem.choices, action_values(problem, h)
    if np.ptp(gain) > (slack := 1e-11 * abs(gain).max() + 1e-14 * problem.scale):
        reached = np.where(q > -np.inf, ahead(problem.steps, gain), -np.inf)
        top, first = choices.top(reached)
        if (rises := top > choices.pick(reached, policy) + slack).any():
            return np.where(rises, first, policy).astype(policy.dtype)
        q = np.where(reached >= choices.spread(top) - slack, q, -np.inf)
    top, first = choices.top(q)
    return np.where(top > choices.pick(q, policy) + 4 * rounding(problem, h, top), first, policy).astype(policy.dtype)


def _visits(steps: CSR) -> np.ndarray:
    """Roughly how often each state is visited in the long run, from equations if those are cheap."""
    backward, visits = CSR.of(steps.scipy().T.tocsr()), np.ones(steps.width)
    if (band := Band.of(backward)).is_cheap():
        return band.solver(ALMOST_ONE)(visits)
    for _ in range(100):
        visits = backward.add_product(visits, visits.copy()) / 2
    return visits


class _Chain:
    """One policy's Markov chain, cut at a much visited state of each recurrent class, from which it starts afresh."""

    def __init__(self, problem: Problem, equations: Equations) -> None:
        self.problem, steps = problem, problem.steps.whole
        count, label = steps.width, graph.components(problem, np.ones(problem.reward.shape, bool))
        rows = rows_of(steps)
        own = rows.spread(label)
        (recurrent,) = np.nonzero(~np.isin(label, own[own != label[steps.indices]]))
        visits = _visits(steps)
        recurrent = recurrent[np.argsort(-abs(visits[recurrent]), kind="stable")]
        self.cuts = recurrent[np.unique(label[recurrent], return_index=True)[1]]
        self.kept = np.ones(count, bool)
        self.kept[self.cuts] = False
        self.solve = equations.of(rows.where(self.kept[steps.indices]).matrix(count), 1.0)
        self.time = self.until_cut(np.ones(count))

    def until_cut(self, reward: np.ndarray) -> np.ndarray:
        """The expected sum of `reward` up to the next visit to a cut. The second solution mends the first."""
        total = self.solve(reward)
        return total + self.solve(reward + ahead(self.problem.steps, total * self.kept)[:, 0] - total)

    def gain_and_bias(self, reward: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        gain = self.long_run(reward)
        h = self.until_cut(reward - gain) * self.kept
        return gain, h - self.long_run(h)

    def long_run(self, reward: np.ndarray) -> np.ndarray:
        """The mean of `reward` over time, from each state."""
        means = np.zeros(len(reward))
        means[self.cuts] = self.until_cut(reward)[self.cuts] / np.maximum(self.time[self.cuts], 1)
        if len(self.cuts) == 1:
            return np.full(len(reward), means[self.cuts[0]])
        return self.until_cut(ahead(self.problem.steps, means)[:, 0])

    def refine(self, exact: Problem, gain: np.ndarray, h: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Both in long double, mended by those of their residual."""
        gain, h = gain.astype(np.longdouble), h.astype(np.longdouble)
        more_gain, more = self.gain_and_bias((backup(exact, h) - h - gain).astype(float))
        return gain + more_gain, h + more

    def bias_bound(self, exact: Problem, gain: np.ndarray, h: np.ndarray, off: Any) -> float:
        """A residual of ε moves the bias by at most 4ε for each step to a cut, and its long-run mean should be 0."""
        idle = exact._replace(reward=np.zeros_like(exact.reward), noise=0)

        def drift(values: np.ndarray, onward: np.ndarray, reward: Any) -> tuple[np.ndarray, float]:
            slack = rounding(idle, values, onward) + off(abs(values).max(), 0)
            return reward + backup(idle, onward) - values, slack

        time = self.time.astype(np.longdouble)
        change, slack = drift(time, time * self.kept, 0)
        if not (least := -change.max() - slack) > 0 or time.min() < 0:
            return np.inf
        residual = abs(backup(exact, h) - h - gain.mean()).max() + rounding(exact, h, gain) + off(abs(h).max())
        w = (self.until_cut(h.astype(float)) * self.kept).astype(np.longdouble)
        change, slack = drift(w, w, h)
        return 4 * residual * time.max() / least + abs(change).max() + slack
