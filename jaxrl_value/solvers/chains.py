"""The Markov chain of one policy after another, kept ready to sweep."""

import functools
from collections.abc import Callable

import numpy as np

from jaxrl_value.backend.sparse import CSR
from jaxrl_value.solvers.bellman import Problem, backup, follow, has_choice
from jaxrl_value.solvers.matrix import Matrix

FEWEST_AMENDED = 20_000  # states, below which copying all of their rows again costs less than a second product
AMENDED_SHARE = 1 / 24

Step = Callable[[np.ndarray, np.ndarray], object]  # backs its first argument up into its second


class Chain:
    """`problem` under `policy`. If few actions differ from those of an `earlier` chain, it copies only their rows."""

    def __init__(self, problem: Problem, policy: np.ndarray, earlier: "Chain | None") -> None:
        self.problem, self.policy = problem, policy
        self.base: tuple[np.ndarray, Step]  # the last policy whose rows were all copied
        self.size: int  # its nonzeros
        if earlier and isinstance(problem.steps, Matrix) and len(policy) >= FEWEST_AMENDED:
            self.base, self.size = earlier.base, earlier.size
            states = np.flatnonzero(policy != self.base[0])
            if len(states) < AMENDED_SHARE * len(policy):
                self.step = _amended(self.base[1], problem, policy, states)
                return
        self.step, self.size = _step(self.followed), self.followed.steps.size
        self.base = policy, self.step

    @functools.cached_property
    def followed(self) -> Problem:
        return follow(self.problem, self.policy) if has_choice(self.problem) else self.problem

    @property
    def rows(self) -> CSR:
        return self.followed.steps.whole

    def sweep(self, v: np.ndarray, times: int) -> tuple[np.ndarray, np.ndarray]:
        """Back `v` up a number of times, and give the last two values."""
        before, v, step = np.empty_like(v), v.copy(), self.step
        for _ in range(times):
            step(v, before)
            before, v = v, before
        return before, v


def _step(chain: Problem) -> Step:
    if isinstance(chain.steps, Matrix):
        return chain.steps.affine(chain.reward[:, 0], chain.gamma)
    return lambda v, out: np.copyto(out, backup(chain, v))


def _amended(step: Step, problem: Problem, policy: np.ndarray, states: np.ndarray) -> Step:
    """`step`, but for some `states`, which follow `policy`."""
    choices = problem.choices.rows(problem.reward, policy)[states]
    rows, reward = problem.steps.whole.take(choices), problem.reward.ravel()[choices]
    rows.data[...] *= problem.gamma

    def amended(v: np.ndarray, out: np.ndarray) -> None:
        step(v, out)
        out[states] = rows.add_product(v, reward.copy())

    return amended
