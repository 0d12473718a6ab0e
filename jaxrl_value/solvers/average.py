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

HEAD_START = 64  # rounds of sweeps
MOST_ROUNDS = 10_000  # for the methods that ask for sweeps
ALMOST_ONE = 1 - 1e-11
LONGEST = 1e12  # expected steps to a cut, past which rounding spoils the bias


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
    rounds = 0 if method == "policy_iteration" or (method == "auto" and not has_choice(problem)) else MOST_ROUNDS
    first = follow(problem, problem.choices.top(problem.reward)[1]).steps.whole
    if method == "auto" and Band.of(first).cost() < 1e6 + 600 * first.width:  # equations cost less than sweeps
        rounds = min(rounds, HEAD_START // 8)
    h, done = _relative_sweeps(problem, zeros(problem), method, tol, min(rounds, limit - 1), method == "auto")
    policy, equations, seen = greedy(problem, h)[1], Equations(), set()
    while True:
        chain = _Chain(follow(problem, policy), equations)
        gain, h = chain.gain_and_bias(chain.problem.reward[:, 0]) if chain.is_sound else chain.nearly(equations)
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
    h, bias_bound = h.astype(np.longdouble), np.inf
    if chain.is_sound:
        gains, h = chain.refine(followed, gain, h)
        bias_bound = chain.bias_bound(followed, gains, h, off) + np.finfo(float).eps * abs(h).max()
    middle, bound = _enclose(exact, followed, h, off)
    return Average(middle, bound, h.astype(float), float(bias_bound), policy, done)


def _enclose(problem: Problem, followed: Problem, h: np.ndarray, off: Any) -> tuple[float, float]:
    """Odoni's bounds: the policy gains at least the least change of a backup, and none gains more than the most."""
    low, high = (backup(followed, h) - h).min(), ((top := backup(problem, h)) - h).max()
    slack = rounding(problem, h, top) + off(abs(h).max())
    least, most = (
        followed.reward.min() - (room := rounding(problem, problem.scale) + off(0)),
        problem.reward.max() + room,
    )
    low, high = np.fmax(low - slack, least), np.fmin(high + slack, most)  # no gain lies outside the rewards
    return float((low + high) / 2), float((high - low) / 2 + np.finfo(float).eps * max(-low, high))


def _relative_sweeps(
    problem: Problem, h: np.ndarray, method: str, tol: float, rounds: int, for_policy: bool = False
) -> tuple[np.ndarray, int]:
    """Relative value iteration. Each sweep goes only part of the way, so that a periodic model settles too.

    If they are only `for_policy`, they stop once that does, or when news has had time to cross a square of the states.
    """
    policy, steady = None, 0
    for done in range(rounds):
        before, (top, policy) = policy, greedy(problem, h)
        steady = steady + 1 if before is not None and np.count_nonzero(policy != before) <= len(h) // 5000 else 0
        if (for_policy and (steady > 4 or done > HEAD_START + 4 * len(h) ** 0.5)) or np.ptp(top - h) <= max(
            tol, 2 * rounding(problem, h, top)
        ):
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


def _visits(steps: CSR, equations: Equations) -> np.ndarray:
    """Roughly how often each state is visited in the long run. Sweeps tell if the chain mixes fast."""
    backward, visits = CSR.of(steps.scipy().T.tocsr()), np.ones(steps.width)
    if equations.restarts != 0 and not Band.of(backward).is_cheap():
        for _ in range(100):
            visits, before = backward.add_product(visits, visits.copy()) / 2, visits
        if abs(visits - before).max() < 1e-4 * visits.max():
            return visits
    return equations.of(backward, ALMOST_ONE)(np.ones(steps.width))


class _Chain:
    """One policy's Markov chain, cut at a much visited state of each recurrent class, from which it starts afresh."""

    def __init__(self, problem: Problem, equations: Equations) -> None:
        self.problem, steps = problem, problem.steps.whole
        count, label = steps.width, graph.components(problem, np.ones(problem.reward.shape, bool))
        rows = rows_of(steps)
        own = rows.spread(label)
        (recurrent,) = np.nonzero(~np.isin(label, own[own != label[steps.indices]]))
        visits = _visits(steps, equations)
        recurrent = recurrent[np.argsort(-abs(visits[recurrent]), kind="stable")]
        self.cuts = recurrent[np.unique(label[recurrent], return_index=True)[1]]
        self.kept = np.ones(count, bool)
        self.kept[self.cuts] = False
        self.solve = equations.of(rows.where(self.kept[steps.indices]).matrix(count), 1.0)
        self.time = self.until_cut(np.ones(count))
        self.is_sound = 0.99 < self.time.min() <= self.time.max() < LONGEST

    def nearly(self, equations: Equations) -> tuple[np.ndarray, np.ndarray]:
        """Where some states are left too seldom for float64, the gain and bias under the slightest of discounts."""
        solve, reward = equations.of(self.problem.steps.whole, ALMOST_ONE), self.problem.reward[:, 0]
        gain = (1 - ALMOST_ONE) * solve(reward)[self.cuts].max()
        return np.full(len(reward), gain), solve(reward - gain)

    def until_cut(self, reward: np.ndarray) -> np.ndarray:
        """The expected sum of `reward` up to the next visit to a cut. A second solution may mend the first."""
        total = self.solve(reward)
        residual = reward + ahead(self.problem.steps, total * self.kept)[:, 0] - total
        return total + self.solve(residual) if abs(residual).max() > 1e-13 * abs(total).max() else total

    def gain_and_bias(self, reward: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With one class, the bias is off by a constant, which favours no action."""
        gain = self.long_run(reward)
        h = self.until_cut(reward - gain) * self.kept
        return gain, h - self.long_run(h) if len(self.cuts) > 1 else h

    def long_run(self, reward: np.ndarray) -> np.ndarray:
        """The mean of `reward` over time, from each state."""
        means = np.zeros(len(reward))
        means[self.cuts] = self.until_cut(reward)[self.cuts] / np.maximum(self.time[self.cuts], 1)
        if len(self.cuts) == 1:
            return np.full(len(reward), means[self.cuts[0]])
        return self.until_cut(ahead(self.problem.steps, means)[:, 0])

    def refine(self, exact: Problem, gain: np.ndarray, h: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Both, mended in long double by those of their residual."""
        gain = gain.astype(np.longdouble)
        more_gain, more = self.gain_and_bias((backup(exact, h) - h - gain).astype(float))
        h = h + more
        for _ in range(2 if len(self.cuts) == 1 else 0):
            h = h - self.long_run(h.astype(float))
        return gain + more_gain, h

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
