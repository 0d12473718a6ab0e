"""Solving a problem with no discount, on concrete arrays.

The backup is then no contraction, so the error is proved another way. Once the loops that pay nothing are taken out,
values that the backup strictly lowers lie above the solution, and values that it strictly raises lie below it.
"""

import contextlib
import functools
from collections.abc import Callable

import numpy as np

from jaxrl_value.backend.sparse import CSR
from jaxrl_value.errors import InputError
from jaxrl_value.mdp.checks import Place
from jaxrl_value.mdp.precision import Roundoff
from jaxrl_value.solvers import graph
from jaxrl_value.solvers.bellman import (
    Estimate,
    Problem,
    action_values,
    backup,
    follow,
    greedy,
    has_choice,
    rounding,
    zeros,
)
from jaxrl_value.solvers.choices import Uneven, states_of
from jaxrl_value.solvers.discounted import by_values
from jaxrl_value.solvers.equations import Band, factoring_cost
from jaxrl_value.solvers.matrix import Matrix
from jaxrl_value.solvers.policy_iteration import policy_iteration
from jaxrl_value.solvers.ties import make_progress, normalize

SMALL = 1000  # states up to which "auto" solves equations from the start
_ADVICE = "Use a gamma below 1, or a horizon."


class Episodic:
    """A problem with γ = 1, restated so that every endless run gains or loses reward."""

    def __init__(self, problem: Problem, place: Place) -> None:
        self.original, self.place = problem, place
        self.idle, label = graph.endless(problem, problem.reward == 0)
        members = np.flatnonzero(problem.choices.count(self.idle))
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
        the root, a member's idle actions give way to two that go to its children, and a missing child ends.
        """
        if not len(self.members):
            return problem
        from scipy import sparse

        kept = np.flatnonzero(~self.idle & np.isfinite(problem.reward))
        steps, count = problem.steps.whole.take(kept), len(self.root)
        steps = steps._replace(indices=self.root[steps.indices]).scipy()
        member = np.repeat(np.arange(len(self.members)), 2)
        child = 2 * (member - self.first[member]) + 1 + np.arange(len(member)) % 2
        missing = child >= self.sizes[member]
        (present,) = np.nonzero(~missing)
        links = np.ones(len(present), steps.dtype), (present, self.members[(self.first[member] + child)[present]])
        state = np.concatenate([states_of(problem.choices, self.idle)[kept], self.members[member]])
        order = np.argsort(state, kind="stable")
        choices = Uneven(np.searchsorted(state[order], np.arange(count + 1)))
        steps = sparse.vstack([steps, sparse.csr_array(links, (len(member), count))], format="csr")[order]
        reward = np.concatenate([problem.reward.ravel()[kept], np.zeros(len(member))])[order]
        ending = np.concatenate([0.0 * kept if problem.ending is None else problem.ending.ravel()[kept], missing])[
            order
        ]
        steps, discounts = (
            Matrix.of(CSR.of(steps), choices, reward.shape),
            (np.float64(0), 1 + np.float64(problem.unit)),
        )
        return problem._replace(steps=steps, choices=choices, reward=reward, ending=ending, discounts=discounts)

    def solve(self, problem: Problem, method: str, max_iterations: int) -> Estimate:
        """The values of the restated problem, or of one like it, down to rounding."""
        settle = functools.partial(self._settle, method=method, max_iterations=max_iterations)
        v, iterations = settle(problem, zeros(problem))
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
        budget = min(max_iterations, self._patience) if method == "auto" else max_iterations
        if method != "policy_iteration" and self.sweeps_help and budget:
            v, _, sweeps = by_values(problem, v, 0.0, budget)
            if sweeps < budget or budget == max_iterations:
                return v, sweeps
            self.sweeps_help = False
        policy = greedy(problem, v)[1] if v.any() else self.safe
        policy = np.where(self._ends_under(follow(problem, policy)), policy, self.safe)
        v, evaluations = policy_iteration(problem, v, policy, max_iterations - sweeps, self._refuse_endless)
        return v, sweeps + evaluations

    @functools.cached_property
    def _patience(self) -> int:
        """The sweeps that cost as much as policy iteration may, if they are more than a few."""
        if len(self.root) <= SMALL:
            return 0
        steps, evaluations = follow(self.problem, self.safe).steps.whole, 10 if has_choice(self.problem) else 2
        cost = Band.of(steps).cost()
        cost = cost if cost < 1000 * len(self.root) else min(cost, factoring_cost(steps))
        sweeps = evaluations * cost / (self.problem.steps.size + 4 * self.problem.reward.size)
        return int(min(sweeps, 10_000)) if cost > 600 * len(self.root) else 0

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
        top = self.original.choices.best(q)
        gap, slack = self.original.choices.spread(top) - q, rounding(self.original, top)
        if max_iterations > 0 and ((gap > slack) & (gap < 1e5 * slack)).any():
            problem = normalize(self.original)
            with contextlib.suppress(InputError):  # their last bits may make a cycle gain that only broke even
                v, iterations = self._settle(self.restate(problem), zeros(problem), method, max_iterations)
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
