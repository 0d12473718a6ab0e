"""mdpax's value iteration on its own Forest problem. Its virtualenv needs `mdpax`."""

import jax
import jax.numpy as jnp
from mdpax.problems.forest import Forest
from mdpax.solvers.value_iteration import ValueIteration

from benchmarks.sides.exchange import report_values
from benchmarks.worker import Settings, Trial, serve


def solve(s: Settings) -> Trial:
    states = s.options["num_states"]
    solver = ValueIteration(
        Forest(S=states),
        gamma=s.gamma,
        epsilon=s.tol,
        convergence_test="max_diff",  # the default, "span", bounds the policy's loss but not the values' error
        verbose=0,
    )

    def run(sweeps: int) -> jax.Array:
        solver.values = jnp.zeros_like(solver.values)  # or it would go on from the last answer
        return jax.block_until_ready(solver.solve(sweeps)).values

    return Trial(states, lambda: run(100_000), lambda values: report_values(s, values), lambda: run(2))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)  # as mdpax would, but before the problem is built
    serve(["mdpax", "jax"], solve=solve)
