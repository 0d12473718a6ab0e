"""SciPy's own sparse kernels without its checks and allocations, which cost more than a small product does."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class CSR(NamedTuple):
    """The arrays of a compressed sparse row matrix, whose indices are known to be in range."""

    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    width: int

    @classmethod
    def of(cls, matrix: Any) -> "CSR":
        return cls(matrix.data, matrix.indices, matrix.indptr, matrix.shape[1])

    def scipy(self) -> Any:
        """SciPy's matrix on these very arrays. Its constructor would copy a slice of a longer one."""
        from scipy import sparse

        matrix = sparse.csr_array((len(self.indptr) - 1, self.width), dtype=self.data.dtype)
        matrix.data, matrix.indices, matrix.indptr = self[:3]
        return matrix

    def adder(self) -> Callable[[np.ndarray, np.ndarray], object]:
        """A function of `x` and `out` that does `out += self @ x`, for a contiguous `out` that does not overlap `x`."""
        if product := _kernel("csr_matvec"):
            return functools.partial(product, len(self.indptr) - 1, self.width, self.indptr, self.indices, self.data)
        return lambda x, out: np.add(out, self.scipy() @ x, out)

    def add_product(self, x: np.ndarray, out: np.ndarray) -> np.ndarray:
        self.adder()(x, out)
        return out

    def times(self, x: np.ndarray) -> np.ndarray:
        return self.add_product(x, np.zeros(len(self.indptr) - 1, np.result_type(self.data, x)))

    def take(self, rows: np.ndarray) -> "CSR":
        """A copy of some rows."""
        if not (copy := _kernel("csr_row_index")):
            return CSR.of(self.scipy()[rows])
        indptr = np.zeros(len(rows) + 1, self.indptr.dtype)
        np.cumsum(self.indptr[1:].take(rows) - self.indptr.take(rows), out=indptr[1:])
        indices, data = (
            np.empty(indptr[-1], np.result_type(self.indices, indptr)),
            np.empty(indptr[-1], self.data.dtype),
        )
        copy(len(rows), rows.astype(indices.dtype, copy=False), self.indptr, self.indices, self.data, indices, data)
        return CSR(data, indices, indptr, self.width)


@functools.cache
def _kernel(name: str) -> Any:
    """These are private to SciPy, so the plain form stands in for one that is gone."""
    from scipy import sparse

    return getattr(getattr(sparse, "_sparsetools", None), name, None)
