"""mdpsolver on a family of models. Its virtualenv needs `mdpsolver` and `scipy`."""

import sys

import mdpsolver
import numpy as np

from benchmarks.families import build
from benchmarks.sides.exchange import report_values
from benchmarks.worker import Settings, Trial, serve


def family(s: Settings) -> Trial:
    pairs = build(s.family, s.states, s.seed)
    count, model = pairs.P.shape[1], mdpsolver.model()
    firsts = np.searchsorted(pairs.states, np.arange(count + 1)).tolist()

    def by_state(rows: list) -> list[list]:
        return [rows[firsts[state] : firsts[state + 1]] for state in range(count)]

    chances, successors = (
        [row.tolist() for row in np.split(x, pairs.P.indptr[1:-1])] for x in (pairs.P.data, pairs.P.indices)
    )
    model.mdp(s.gamma, by_state(pairs.R.tolist()), tranMatProbs=by_state(chances), tranMatColumns=by_state(successors))
    first_policy, first_values = [0] * count, [0.0] * count  # or it would go on from the last answer

    def run() -> None:
        model.solve(sys.argv[1], s.tol, initPolicy=first_policy, initValueVector=first_values, makeFinalCheck=False)

    return Trial(count, run, lambda _: report_values(s, model.getValueVector()))


if __name__ == "__main__":
    serve(["mdpsolver"], family=family)
