"""Transitions as a sparse matrix on the host, which sweeps on every core with nothing to compile."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxrl_value.backend import threads
from jaxrl_value.backend.sparse import CSR
from jaxrl_value.mdp.outcomes import Outcomes, Quantity, Rows
from jaxrl_value.solvers.choices import Choices, Even, Uneven

FEWEST_SHARED = 500_000  # nonzeros, below which waking a thread costs more than it saves
BLOCK = 2**16  # rows, whose results stay in the cache


class Block(NamedTuple):
    """The rows of some consecutive states."""

    states: slice
    choices: Choices
    part: slice  # of the first axis of a table that has an entry for each choice
    matrix: CSR


class Matrix:
    """P(s' | s, a) for the outcomes that do not end, with a row for each choice. Tables by choice have `shape`."""

    def __init__(self, blocks: list[Block], shape: tuple[int, ...]) -> None:
        self.blocks, self.shape = blocks, shape
        self.size = sum(len(block.matrix.data) for block in blocks)

    @classmethod
    def of(cls, matrix: CSR, choices: Choices, shape: tuple[int, ...]) -> "Matrix":
        """`matrix`, cut into blocks of about equal work."""
        data, indices, indptr, states = matrix
        blocks = [Block(slice(None), choices, slice(None), matrix)]
        if len(data) >= FEWEST_SHARED:
            first, cores, blocks = choices.offsets(np.broadcast_to(0, shape)), threads.count(), []
            work, count = indptr[first] + 2.0 * first, cores * -(-len(indptr) // (cores * BLOCK))
            cuts = np.unique(np.searchsorted(work, np.linspace(0, work[-1], count + 1)))
            for low, high in itertools.pairwise(cuts.tolist()):
                offsets, bounds = indptr[first[low] : first[high] + 1], first[low : high + 1]
                entries, own = slice(offsets[0], offsets[-1]), slice(low, high)
                rows = CSR(data[entries], indices[entries], offsets - offsets[0], states)
                if isinstance(choices, Even):
                    blocks.append(Block(own, choices, own, rows))
                else:
                    blocks.append(Block(own, Uneven(bounds - bounds[0]), slice(bounds[0], bounds[-1]), rows))
        cut = cls(blocks, shape)
        cut.whole = matrix
        return cut

    @functools.cached_property
    def whole(self) -> CSR:
        """All the rows. They may share a model's memory, so nothing may sort or change them in place."""
        if len(self.blocks) == 1:
            return self.blocks[0].matrix
        data, indices, indptr, width = zip(*(block.matrix for block in self.blocks), strict=True)
        offsets = np.concatenate([indptr[0][:1], *map(np.diff, indptr)]).cumsum(dtype=indptr[0].dtype)
        return CSR(np.concatenate(data), np.concatenate(indices), offsets, width[0])

    def map(self, function: Callable[[Block], Any]) -> list[Any]:
        shared = self.size >= FEWEST_SHARED
        return threads.map_in_threads(function, self.blocks) if shared else list(map(function, self.blocks))

    def gather(self, function: Callable[[Block], Any]) -> Any:
        """The results of every block, which are arrays or tuples of them, joined."""
        if len(self.blocks) == 1:
            return function(self.blocks[0])
        parts = self.map(function)
        return (
            tuple(map(np.concatenate, zip(*parts, strict=True))) if type(parts[0]) is tuple else np.concatenate(parts)
        )

    def ahead(self, v: np.ndarray) -> np.ndarray:
        return self.gather(lambda block: block.matrix.times(v)).reshape(self.shape)

    def expect(self, quantity: Quantity, *tables: np.ndarray) -> np.ndarray:
        """As for a model's outcomes, of which `quantity` sees only the successors."""

        def one(block: Block) -> np.ndarray:
            rows = rows_of(block.matrix)
            own = (rows.spread(np.broadcast_to(table, self.shape)[block.part].ravel()) for table in tables)
            return rows.total(block.matrix.data * quantity(rows.columns, *own))

        return self.gather(one).reshape(self.shape)

    def follow(self, policy: np.ndarray) -> "Matrix":
        """The rows of one choice in each state."""
        table = np.broadcast_to(0, self.shape)

        def one(block: Block) -> Block:
            rows = block.choices.rows(table[block.part], policy[block.states])
            return Block(block.states, Even(), block.states, block.matrix.take(rows))

        return Matrix(self.map(one), (len(policy), 1))

    def affine(self, offset: np.ndarray, factor: float) -> Callable[[np.ndarray, np.ndarray], object]:
        """With one choice in each state: a function of `v` and `out` that sets `out = offset + factor * self @ v`."""

        def of_block(block: Block) -> Callable[[np.ndarray, np.ndarray], None]:
            add, first = block.matrix._replace(data=factor * block.matrix.data).adder(), offset[block.states]

            def run(v: np.ndarray, out: np.ndarray) -> None:
                out[...] = first
                add(v, out)

            return run

        runs = self.map(of_block)
        if len(runs) == 1:
            return runs[0]
        by_start = {block.states.start: run for block, run in zip(self.blocks, runs, strict=True)}
        return lambda v, out: self.map(lambda block: by_start[block.states.start](v, out[block.states]))


def rows_of(matrix: CSR) -> Rows:
    """A matrix's entries as outcomes. The rows have no pairs."""
    return Rows(matrix.indptr[1:], matrix.indptr, Outcomes(matrix.indices, matrix.data, None, None))
