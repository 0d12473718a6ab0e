"""Modified policy iteration's inner step on the host: following a policy for as long as pays, or solving for it.

Costs are counted in the nonzeros that a sweep reads in the same time.
"""

import math

import numpy as np

from jaxrl_value.solvers.bellman import Problem, enclose, has_choice
from jaxrl_value.solvers.chains import Chain
from jaxrl_value.solvers.equations import Band, Equations, Solver, factoring_cost

CALL = 12_000  # of one backup in Python, whatever its size
ROUND = 120_000  # likewise, of finding a policy and setting it up
LEAST_BAND = 100  # for each state, of the narrowest equations
PATIENCE = 0.6  # the cost of following a policy, over that of finding it
RENT = 3  # the most that equations may cost, over what has been spent since the last
SLOW = 2_000  # sweeps of one policy, past which any equations are cheaper


def backup_cost(problem: Problem) -> float:
    return CALL + problem.steps.size + 2 * problem.reward.size


class Evaluation:
    """Follows one greedy policy after another, each for about as long as finding the next one takes.

    Equations give a policy's values at once, but nobody knows how many policies are to come. So they are solved only
    when a good part of their cost has been spent in other ways since the last time.
    """

    def __init__(self, problem: Problem, tol: float, freely: bool) -> None:
        self.problem, self.tol, self.freely = problem, tol, freely
        self.chain: Chain | None = None
        self.equations, self.solved = Equations(), False
        self.bound, self.is_lost = np.inf, False  # whether many actions change, and the error hardly falls
        self.general_price = 0.0  # one policy's is taken for that of all
        self.changed, self.settling = np.inf, True  # whether fewer and fewer actions change
        self.stays, self.usual, self.spent, self.price = 0, 4, 0.0, 0.0

    def run(self, v: np.ndarray, policy: np.ndarray, bound: float) -> tuple[np.ndarray, float]:
        """Values nearer to those of `policy`, and what they cost."""
        problem, choice = self.problem, has_choice(self.problem)
        changed = len(v) if self.chain is None else int(np.count_nonzero(policy != self.chain.policy))
        chain = self.chain = self.chain if self.chain and not changed else Chain(problem, policy, self.chain)
        self.stays = self.stays + 1 if 2000 * changed < len(v) else 0
        cost = CALL / 4 + chain.size + len(v)
        setting_up = ROUND + problem.reward.size + 3 * chain.size + 20 * len(v)
        improving = setting_up + backup_cost(problem)
        self.spent += improving if changed < len(v) else -improving * choice  # the first policy is a poor one
        self.settling, self.changed = changed < max(0.75 * self.changed, len(v) / 100), changed
        self.is_lost, self.bound = 10 * changed > len(v) and bound > 0.7 * self.bound and not self.solved, bound
        budget = PATIENCE * improving / cost * 2 ** min(self.stays, 10)
        target = max(self.tol / 2, bound * min(0.1, 0.1 * changed / len(v)) * choice)
        done, times, last = 0, int(budget if self.usual > budget / 2 else self.usual), bound
        while True:
            before, v = chain.sweep(v, times)
            error, done = enclose(problem, before, v), done + times
            self.spent += times * cost
            if error.bound <= target or error.stalled:
                self.usual = max(done // 2, 4)
                return v, setting_up + done * cost
            rate = min(math.log(error.bound / last) / times, math.log(problem.discounts[1]) - 1e-300)
            last, self.usual = error.bound, done
            if self.freely and (solve := self._solver(chain, math.log(self.tol / last) / rate * cost, cost)):
                self.usual = 4 if self.price < RENT * improving else done
                return before + solve(v - before), 0.0
            if done > 0.7 * budget:
                return v, setting_up + done * cost
            times = int(min(math.log(target / last) / rate, budget - done, 8 * done)) + 1

    def _solver(self, chain: Chain, sweeping: float, cost: float) -> Solver | None:
        """A solver of the chain's equations, if it is due and costs much less than the `sweeping` that is left."""
        earned = self.spent * (RENT + self.stays if self.settling else 1 / RENT)
        affordable = min(earned, sweeping / (3 if self.stays < 2 else 1.5))
        if affordable < max(self.price, LEAST_BAND * len(chain.policy)):
            return None
        band = Band.of(chain.rows)
        if not band.is_cheap() and affordable < (least := 2000 * len(chain.policy)):  # not even worth a price
            self.price = least
            return None
        if not band.is_cheap():
            self.general_price = self.general_price or factoring_cost(chain.rows)
        self.price = min(band.cost() if band.is_cheap() else self.general_price, SLOW * cost)
        if affordable < self.price:
            return None
        self.solved, self.is_lost = True, False
        self.spent = 0.0 if band.is_cheap() else -self.price / 2  # a dear one must be earned again
        return self.equations.of(chain.rows, self.problem.gamma, band)
