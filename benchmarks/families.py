"""Families of finite models, as a sparse row and a reward for each legal state and action. Every side builds them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, stats


class Pairs(NamedTuple):
    P: sparse.csr_matrix
    R: np.ndarray
    states: np.ndarray
    actions: np.ndarray


def _pairs(next_state: np.ndarray, probability: np.ndarray, reward: np.ndarray) -> Pairs:
    """From [S, A, K] successors, their probabilities, and [S, A] rewards of which -inf bars an action."""
    states, actions = np.nonzero(reward > -np.inf)
    count, _, width = next_state.shape
    chances = np.broadcast_to(probability, next_state.shape)[states, actions].ravel()
    offsets = np.arange(len(states) + 1) * width
    matrix = sparse.csr_matrix((chances, next_state[states, actions].ravel(), offsets), (len(states), count))
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return Pairs(matrix, reward[states, actions], states, actions)


def _width(count: int) -> int:
    """Fewer actions and outcomes for more states, so that the largest models fit in memory."""
    return 10 if count < 300_000 else 5


def random(count: int, rng: np.random.Generator) -> Pairs:
    shape = count, _width(count), _width(count)
    chances = rng.dirichlet(np.ones(shape[2]), shape[:2])
    return _pairs(rng.integers(count, size=shape, dtype=np.int32), chances, rng.random(shape[:2]))


def inventory(count: int, rng: np.random.Generator) -> Pairs:
    """A stock with binomial demand, lost sales, and a fixed cost of ordering."""
    orders, demands = (30, 40) if count < 10_000 else (15, 20) if count < 300_000 else (5, 6)
    order = np.arange(orders, dtype=np.int32) * 2
    shelf = np.arange(count, dtype=np.int32)[:, None] + order
    chances = stats.binom.pmf(np.arange(demands), demands - 1, rng.uniform(0.3, 0.6))
    sold = np.minimum(shelf[..., None], np.arange(demands, dtype=np.int32))
    reward = rng.uniform(4, 6) * sold @ chances - 2 * order - rng.uniform(2, 8) * (order > 0) - 20 * shelf / count
    return _pairs(np.minimum(shelf[..., None] - sold, count - 1), chances, np.where(shelf < count, reward, -np.inf))


def queue(count: int, rng: np.random.Generator) -> Pairs:
    """Two queues in tandem. Each server works slowly for nothing, or quickly at a cost."""
    side = math.isqrt(count)
    first, second = np.divmod(here := np.arange(side * side, dtype=np.int32), side)
    arrives, passes = here + side * (first < side - 1), here + (1 - side) * ((first > 0) & (second < side - 1))
    targets = np.stack([arrives, passes, here - (second > 0), here], -1)
    quick = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    rates = np.column_stack([np.full(4, rng.uniform(0.2, 0.28)), 0.2 + 0.15 * quick])
    reward = -(first + 2 * second)[:, None] / side - rng.uniform(0.05, 0.3) * quick.sum(1)
    return _pairs(np.repeat(targets[:, None], 4, 1), np.column_stack([rates, 1 - rates.sum(1)]), reward)


def grid(count: int, rng: np.random.Generator) -> Pairs:
    """A slippery square with patches of mud, in which each step costs until a goal is reached."""
    side = math.isqrt(count)
    row, column = np.divmod(np.arange(side * side, dtype=np.int32)[:, None], side)
    moved = np.clip(row + np.array([-1, 0, 1, 0]), 0, side - 1) * side + np.clip(
        column + np.array([0, 1, 0, -1]), 0, side - 1
    )
    targets, slip = moved[:, (np.arange(4)[:, None] + [-1, 0, 1]) % 4], rng.uniform(0.1, 0.3)
    reward, goal = np.repeat(-1.0 - 2 * (rng.random((side * side, 1)) < 0.1), 4, 1), rng.integers(side * side)
    targets[goal], reward[goal] = goal, 0
    return _pairs(targets, np.array([slip / 2, 1 - slip, slip / 2]), reward)


def replacement(count: int, rng: np.random.Generator) -> Pairs:
    """Rust's bus engine, which wears by up to four steps a period, until it is replaced."""
    age = np.arange(count, dtype=np.int32)[:, None] * np.array([1, 0], np.int32)
    reward = -age / math.sqrt(count) - [0, rng.uniform(5, 15)]
    return _pairs(np.minimum(age[..., None] + np.arange(5, dtype=np.int32), count - 1), rng.dirichlet([5] * 5), reward)


def dense_row(count: int, rng: np.random.Generator) -> Pairs:
    """A machine that ages or is renewed. Renewing the oldest can lead to any age."""
    age = np.arange(count, dtype=np.int32)
    reward = np.column_stack([1 - age / count, np.full(count, -rng.uniform(3, 7))])
    pairs = _pairs(np.column_stack([np.minimum(age + 1, count - 1), 0 * age])[..., None], 1.0, reward)
    return pairs._replace(P=sparse.vstack([pairs.P[:-1], sparse.csr_matrix(np.full(count, 1 / count))], format="csr"))


FAMILIES: dict[str, Callable[[int, np.random.Generator], Pairs]] = {
    family.__name__: family for family in (random, inventory, queue, grid, replacement, dense_row)
}


ORDERS, DEMAND = 10, stats.binom.pmf(np.arange(100), 99, 0.4)


def shop(xp: Any, count: int, stock: Any, order: Any, demand: Any) -> tuple[Any, Any]:
    """The next stock and the reward of a model that is too large to store, in the array library `xp`."""
    shelf = xp.minimum(stock + 10 * order, count - 1)
    sold = xp.minimum(shelf, demand)
    return shelf - sold, 5.0 * sold - 20.0 * order - 3.0 * (order > 0) - shelf * (20 / count)


def build(family: str, count: int, seed: int) -> Pairs:
    return FAMILIES[family](count, np.random.default_rng(seed))
