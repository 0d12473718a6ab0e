"""Solving a problem with no discount, on concrete arrays.

The backup is then no contraction, so the error is proved another way. Once the loops that pay nothing are taken out,
values that the backup strictly lowers lie above the solution, and values that it strictly raises lie below it.
"""

import contextlib
import functools
from collections.abc import Callable

import jax
import numpy as np

from jaxrl_value.errors import InputError
from jaxrl_value.mdp.checks import Place
from jaxrl_value.mdp.precision import Roundoff
from jaxrl_value.solvers import graph
from jaxrl_value.solvers.bellman import Estimate, Problem, action_values, backup, follow, greedy, rounding
from jaxrl_value.solvers.iterative import iterate, patience
from jaxrl_value.solvers.policy_iteration import policy_iteration
from jaxrl_value.solvers.ties import make_progress, normalize

_ADVICE = "Use a gamma below 1, or a horizon."


class Episodic:
    """A problem with γ = 1, restated so that every endless run gains or loses reward."""

    def __init__(self, problem: Problem, place: Place) -> None:
        self.original, self.place = problem, place
        self.idle, label = graph.endless(problem, problem.reward == 0)
        members = np.flatnonzero(self.idle.any(1))
        self.members = members[np.argsort(label[members], kind="stable")]
        _, first, sizes = np.unique(label[self.members], return_index=True, return_counts=True)
        self.first, self.sizes = np.repeat(first, sizes), np.repeat(sizes, sizes)
        self.root = np.arange(len(label), dtype=np.int32)  # the state that stands for each one
        self.root[self.members] = self.members[self.first]

        self.problem = self.restate(problem)
        legal = np.isfinite(self.problem.reward)
        ends = graph.can_end(self.problem)
        reaches, safe = graph.way_out(self.problem, legal, ends)
        self.safe: np.ndarray = safe
        if not reaches.all():
            raise InputError(
                f"{place(reaches.argmin())}: with gamma=1 its value is unbounded or never settles, "
                f"because rewards go on and no episode from it ends. {_ADVICE}"
            )
        paying = (self.problem.reward > 0) & ~ends
        # Sweeps cannot tell a cycle that gains from slow progress.
        self.sweeps_help = not (paying.any() and (paying & graph.endless(self.problem, legal)[0]).any())

    def restate(self, problem: Problem) -> Problem:
        """Replace each set of states among which one can idle for free by a binary tree over them.

        All of them have one value: that of their best way out, or 0 for staying. So every step into the set goes to
        the root, a member's idle actions and one new action go to its two children, and a missing child ends.
        """
        if not len(self.members):
            return problem
        next_state, probability, terminal, reward = (
            np.concatenate([table, table[:, :1]], axis=1)
            for table in (self.root[problem.next_state], problem.probability, problem.terminal, problem.reward)
        )
        reward[:, -1] = -np.inf
        member, action = np.nonzero(np.pad(self.idle[self.members], ((0, 0), (0, 1)), constant_values=True))
        child = 2 * (member - self.first[member]) + 1 + (action == self.idle.shape[1])
        missing = child >= self.sizes[member]
        pair = self.members[member], action
        next_state[pair] = self.members[self.first[member] + np.where(missing, 0, child), None]
        probability[pair] = np.arange(probability.shape[2]) == 0
        terminal[pair], reward[pair] = missing[:, None], 0
        return problem._replace(next_state=next_state, probability=probability, terminal=terminal, reward=reward)

    def solve(self, problem: Problem, method: str, max_iterations: int) -> Estimate:
        """The values of the restated problem, or of one like it, down to rounding."""
        settle = functools.partial(self._settle, method=method, max_iterations=max_iterations)
        v, iterations = settle(problem, np.zeros(len(problem.reward)))
        bound = _prove(problem, v, lambda nudged: settle(nudged, v)[0]) if iterations < max_iterations else np.inf
        return Estimate(v, bound, iterations)

    def sensitivity(self, v: np.ndarray, off: Roundoff, method: str, max_iterations: int) -> float:
        """How far `v` may be from the values of any model that is `off` from this one."""
        room = abs(v).max() + self.problem.scale
        noise = self.problem.noise + off.total(self.problem.scale, 2 * room)
        blurred = self.solve(self.problem._replace(noise=noise), method, max_iterations)
        error = blurred.bound + abs(blurred.v[self.root] - v).max()
        return error if error <= room else np.inf

    def _settle(self, problem: Problem, v: np.ndarray, method: str, max_iterations: int) -> tuple[np.ndarray, int]:
        sweeps = 0
        if method != "policy_iteration" and self.sweeps_help:
            budget = patience(problem, method, max_iterations)
            v, _, sweeps = jax.device_get(iterate(problem, v, 0.0, budget))
            if sweeps < budget or budget == max_iterations:
                return v, sweeps
            self.sweeps_help = False
        policy = greedy(problem, v)
        policy = np.where(self._ends_under(follow(problem, policy)), policy, self.safe)
        v, evaluations = policy_iteration(problem, v, policy, max_iterations - sweeps, self._refuse_endless)
        return v, sweeps + evaluations

    @staticmethod
    def _ends_under(chain: Problem) -> np.ndarray:
        return graph.way_out(chain, np.ones(chain.reward.shape, bool), graph.can_end(chain))[0]

    def _refuse_endless(self, chain: Problem) -> None:
        """Improving a policy that ends leads to one that does not only if some cycle gains."""
        ends = self._ends_under(chain)
        if not ends.all():
            raise InputError(
                f"{self.place(ends.argmin())}: with gamma=1 its value is unbounded, "
                f"because it leads to a cycle that gains reward for ever. {_ADVICE}"
            )

    def policy(self, q: np.ndarray, method: str, max_iterations: int) -> np.ndarray:
        """Best actions that also make progress.

        Where rounding could decide what is tied, the values are found again from rewards that have no unit.
        """
        gap, slack = q.max(1, keepdims=True) - q, rounding(self.original, q.max(1))
        if max_iterations > 0 and ((gap > slack) & (gap < 1e5 * slack)).any():
            problem = normalize(self.original)
            with contextlib.suppress(InputError):  # their last bits may make a cycle gain that only broke even
                v, iterations = self._settle(self.restate(problem), np.zeros(len(q)), method, max_iterations)
                if iterations < max_iterations:
                    return make_progress(problem, action_values(problem, v[self.root]), self.idle)[1]
        return make_progress(self.original, q, self.idle)[1]


def _prove(problem: Problem, v: np.ndarray, settle: Callable[[Problem], np.ndarray]) -> float:
    """A bound on the error of `v`, from the solutions with a little more and a little less reward on each step."""
    nudge = 8 * rounding(problem, v) + 1e-150
    bound = 0.0
    for sign in (1, -1):
        try:
            side = settle(problem._replace(reward=problem.reward + sign * nudge))
        except InputError:  # some cycle's gains and losses cancel
            return np.inf
        backed_up = backup(problem, side)
        if not (sign * (side - backed_up)).min() > rounding(problem, side, backed_up):
            return np.inf
        bound = max(bound, abs(side - v).max())
    return bound
