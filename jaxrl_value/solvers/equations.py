"""Solving (I − γP) x = b, by whichever way suits the shape of P."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxrl_value.backend.sparse import CSR

ALWAYS_FACTOR = 1000  # states up to which even dense LU factors are cheap
MOST_BAND = 30_000_000  # numbers
KRYLOV = 50  # steps before a restart
FAR, MOST_HUBS = 64, 16
_SYMMETRIC = {
    "permc_spec": "MMD_AT_PLUS_A",
    "diag_pivot_thresh": 0,
    "relax": 1,
    "panel_size": 4,
    "options": {"SymmetricMode": True, "Equil": False},
}

Solver = Callable[[np.ndarray], np.ndarray]


class Band(NamedTuple):
    """P as a band about the diagonal, but for the columns and rows of a few hubs, such as a machine's new state."""

    steps: CSR
    row: np.ndarray  # of each entry
    inner: np.ndarray | slice  # the entries in the band
    below: int
    above: int
    columns: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, steps: CSR) -> "Band":
        count, lengths = steps.width, np.diff(steps.indptr)
        row = np.repeat(np.arange(count, dtype=np.int32), lengths)
        reach, columns, rows = steps.indices - row, np.zeros(0, int), np.zeros(0, int)
        inner: np.ndarray | slice = slice(None)
        if (far := abs(reach) > FAR).any():
            long, hub = lengths > 4 * FAR, np.zeros(count, bool)
            short = ~np.repeat(long, lengths) if long.any() else np.True_
            hub[steps.indices[far & short]] = True
            if np.count_nonzero(hub) + np.count_nonzero(long) <= MOST_HUBS:
                columns, rows, inner = np.flatnonzero(hub), np.flatnonzero(long), short & ~hub.take(steps.indices)
        reach = reach[inner]
        return cls(steps, row, inner, -int(reach.min(initial=0)), int(reach.max(initial=0)), columns, rows)

    @property
    def height(self) -> int:
        return 2 * self.above + self.below + 1

    def cost(self) -> float:
        """That of `solver` and one solution, counted in the nonzeros that a sweep reads in the same time."""
        count, hubs = self.steps.width, len(self.columns) + len(self.rows)
        if count * (self.height + hubs) > MOST_BAND:
            return np.inf
        factoring = 100 + self.below * self.above / 8 if self.below and self.above else 20
        return 100_000 + count * (factoring + 4 * self.height + 15 * hubs)

    def is_cheap(self) -> bool:
        """Whether a general sparse solver would take longer."""
        return self.cost() < 500_000 + 300 * (len(self.steps.data) + self.steps.width)

    def solver(self, gamma: float) -> Solver:
        """LAPACK factors the band, and Woodbury's formula adds the hubs."""
        from scipy.linalg import lapack

        (data, indices, _, count), below, above, height = self.steps, self.below, self.above, self.height
        cell = self.row[self.inner] * np.int64(height - 1) + (indices[self.inner] + (above + below))
        packed = np.bincount(cell, data[self.inner], count * height) * -gamma
        packed[above + below :: height] += 1
        banded = _factored(packed.reshape(count, height).T, above, below)
        if isinstance(self.inner, slice):
            return banded
        first, long = len(self.columns), self.steps.take(self.rows).scipy() if len(self.rows) else None
        hubs, outer = first + len(self.rows), np.flatnonzero(~self.inner)
        outer = outer[~np.isin(self.row[outer], self.rows)] if len(self.rows) else outer
        cell = np.searchsorted(self.columns, indices[outer]) * count + self.row[outer]
        inputs = np.bincount(cell, data[outer], hubs * count).astype(float, copy=False).reshape(hubs, count)
        inputs[np.arange(first, hubs), self.rows] = 1
        effects = gamma * banded(inputs.T)

        def read(x: np.ndarray) -> np.ndarray:
            return np.concatenate([x[self.columns], long @ x]) if long is not None else x[self.columns]

        feedback = np.eye(hubs) - read(effects)

        def solve(b: np.ndarray) -> np.ndarray:
            *_, weights, singular = lapack.dgesv(feedback, read(x := banded(b)))
            return np.zeros_like(b) if singular else x + np.einsum("sh,h->s", effects, weights)

        return solve


def _factored(packed: np.ndarray, below: int, above: int) -> Solver:
    """A solver from the transpose of a band, whose columns are diagonally dominant so that no rows change places."""
    from scipy.linalg import lapack

    if not (below and above):  # a triangle is its own factor
        triangle = np.asfortranarray(packed[below:])
        side, singular = "L" if below else "U", not packed[below + above].all()
        return np.zeros_like if singular else lambda b: lapack.dtbtrs(triangle, b, side, "T")[0]
    factors, pivots, singular = lapack.dgbtrf(packed, below, above, overwrite_ab=True)
    return np.zeros_like if singular else lambda b: lapack.dgbtrs(factors, below, above, b, pivots, trans=1)[0]


def factoring_cost(steps: CSR) -> float:
    """Roughly that of general sparse LU factors, from how narrow a band renumbering the states could make."""
    from scipy.sparse import csgraph

    links = steps.scipy()
    links = (links + links.T).tocsr()
    place = np.argsort(csgraph.reverse_cuthill_mckee(links, symmetric_mode=True))
    (linked,) = np.nonzero(np.diff(links.indptr))
    reach = np.maximum(place[linked] - np.minimum.reduceat(place[links.indices], links.indptr[linked]), 0)
    return 500.0 * steps.width + np.square(reach, dtype=float).sum() / 10


class Equations:
    """Makes a solver for one policy after another.

    A narrow band is factored as such. Otherwise, a model that mixes fast has dense LU factors but needs few Krylov
    steps, and one that mixes slowly is the other way round. So a large one gets Krylov steps, until they once cost more
    than factors would. Where the equations are singular in float64, the solution is 0: the values stay, and their
    bound tells.
    """

    def __init__(self) -> None:
        self.restarts: int | None = None

    def of(self, steps: CSR, gamma: float, band: Band | None = None) -> Solver:
        count, band = steps.width, band or Band.of(steps)
        if band.is_cheap():
            return band.solver(gamma)
        from scipy import sparse
        from scipy.sparse import linalg

        matrix = sparse.eye_array(count, format="csr") - gamma * steps.scipy()
        factors: list[Any] = []
        # The transpose needs no pivots. Its best ordering takes quadratic time if a state has very many links.
        has_hub = max(np.diff(steps.indptr).max(), np.bincount(steps.indices, minlength=1).max()) > 4 * FAR
        ordering = {} if has_hub else _SYMMETRIC
        if self.restarts is None:
            affordable = factoring_cost(steps) / KRYLOV / (matrix.nnz + KRYLOV * count) if count > ALWAYS_FACTOR else 0
            self.restarts = int(min(affordable, 50)) if affordable > 3 else 0

        def solve(b: np.ndarray) -> np.ndarray:
            if not (scale := abs(b).max()):
                return b
            if self.restarts:
                from threadpoolctl import threadpool_limits

                with threadpool_limits(1):  # on a busy machine, the threads of short products wait for each other
                    x = linalg.gcrotmk(matrix, b / scale, rtol=1e-7, maxiter=self.restarts, m=KRYLOV)[0]
                if abs(matrix @ x - b / scale).max() < 1e-3:
                    return x * scale
                self.restarts = 0
            try:
                factors[:] = factors or [linalg.splu(matrix.T, **ordering)]
            except RuntimeError:
                return np.zeros_like(b)
            return factors[0].solve(b, "T")

        return solve
