"""mdpax's value iteration, on its own Forest problem and on our shop. Its virtualenv needs `mdpax`."""

from typing import Any

import jax
import jax.numpy as jnp
from mdpax.core.problem import Problem
from mdpax.problems.forest import Forest
from mdpax.solvers.value_iteration import ValueIteration

from benchmarks.families import DEMAND, ORDERS, shop
from benchmarks.sides.exchange import report_values
from benchmarks.worker import Settings, Trial, serve


class Shop(Problem):
    name = "shop"

    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__()

    def _construct_state_space(self) -> jax.Array:
        return jnp.arange(self.count, dtype=jnp.int32)[:, None]

    def _construct_action_space(self) -> jax.Array:
        return jnp.arange(ORDERS, dtype=jnp.int32)[:, None]

    def _construct_random_event_space(self) -> jax.Array:
        return jnp.arange(len(DEMAND), dtype=jnp.int32)[:, None]

    def state_to_index(self, state: jax.Array) -> jax.Array:
        return state[0]

    def random_event_probability(self, state: jax.Array, action: jax.Array, random_event: jax.Array) -> jax.Array:
        return jnp.asarray(DEMAND)[random_event[0]]

    def transition(self, state: jax.Array, action: jax.Array, random_event: jax.Array) -> tuple[Any, Any]:
        following, reward = shop(jnp, self.count, state[0], action[0], random_event[0])
        return following[None], reward


def solve(s: Settings) -> Trial:
    return _trial(s, Forest(S=s.options["num_states"]))


def computed(s: Settings) -> Trial:
    return _trial(s, Shop(s.states))


def _trial(s: Settings, problem: Problem) -> Trial:
    solver = ValueIteration(
        problem,
        gamma=s.gamma,
        epsilon=s.tol,
        convergence_test="max_diff",  # the default, "span", bounds the policy's loss but not the values' error
        verbose=0,
    )

    def run(sweeps: int) -> jax.Array:
        solver.values = jnp.zeros_like(solver.values)  # or it would go on from the last answer
        return jax.block_until_ready(solver.solve(sweeps)).values

    return Trial(problem.n_states, lambda: run(100_000), lambda values: report_values(s, values), lambda: run(1))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)  # as mdpax would, but before the problem is built
    serve(["mdpax", "jax"], solve=solve, computed=computed)
