"""Running a traced function with every float32 made a float64, and every signed integer an int64.

Even with float64 switched on, JAX takes the mean of booleans and the quotient of int32 in float32. An array that was
made outside the function keeps its 32 bits.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

# These work on the bits of a float32, or hand it to code that expects one.
_BOUND_TO_WIDTH = ("bitcast_convert_type", "pure_callback", "io_callback", "ffi_call", "custom_linear_solve")
# These keep the types of their operands, as those above do.
_KEPT = (*_BOUND_TO_WIDTH, "shift_right_logical", "clz", "population_count", "random_seed", "lu_pivots_to_permutation")
# These give an int32 whatever they get, or take one that picks a branch.
_USE_INT32 = ("top_k", "approx_top_k", "lu", "geqp3", "platform_index", "cond")
FLOAT32_ROUNDOFF = 2.0**-24


class Widened(NamedTuple):
    """A program in 64 bits, and what is left of float32 in it."""

    program: core.ClosedJaxpr
    narrow: bool  # an operation needs its float32, so the floats stay as they were
    # For each constant that float32 has rounded, the programs in which it is off by as much again.
    variants: Callable[[], Iterator[Iterator[core.ClosedJaxpr]]]


def widen(program: core.ClosedJaxpr, most_entries: int) -> Widened:
    """`program` in 64 bits. In a table with up to `most_entries` rounded ones, each counts as a constant."""
    rewriter = _Rewriter()
    jaxpr = rewriter.body(program)
    if rewriter.stuck:
        return Widened(_Rewriter(floats=False).rewrite(program), True, lambda: iter(()))
    inner = rewriter.rounded
    tables = rewriter.rewrite(program.consts)

    @functools.cache
    def vary_inner(index: int) -> core.ClosedJaxpr:
        return core.ClosedJaxpr(_Rewriter(nudged=index).body(program), tables)

    errors = [_as_written(table)[1] if _is_float32(table) else np.zeros(0) for table in program.consts]

    def vary_table(index: int, error: np.ndarray, signs: Iterable[np.ndarray]) -> Iterator[core.ClosedJaxpr]:
        for sign in signs:
            yield core.ClosedJaxpr(jaxpr, [*tables[:index], tables[index] + sign * error, *tables[index + 1 :]])

    def variants() -> Iterator[Iterator[core.ClosedJaxpr]]:
        yield from (iter([vary_inner(index)]) for index in range(inner))
        for index, error in enumerate(errors):
            position, entries = np.arange(error.size).reshape(error.shape), np.flatnonzero(error)
            if len(entries) <= most_entries:
                yield from (vary_table(index, error, [position == entry]) for entry in entries)
            else:  # any two entries move alike in one variant, and apart in another
                bits = range(error.size.bit_length() + 1)
                yield vary_table(index, error, (1 - 2 * (position >> bit & 1) for bit in bits))

    return Widened(core.ClosedJaxpr(jaxpr, tables), False, variants)


class _Rewriter:
    def __init__(self, floats: bool = True, nudged: int | None = None) -> None:
        self.floats, self.nudged = floats, nudged
        self.rounded = 0  # constants so far that lost digits while they were traced
        self.stuck = False  # an operation needs its float32
        self.variable = functools.cache(lambda old: type(old)(self.rewrite(old.aval)))

    def body(self, program: Any) -> core.Jaxpr:
        """A program without the tables that it closes over, in 64 bits."""
        return self._replace(getattr(program, "jaxpr", program), "constvars", "invars", "outvars", "eqns")

    def rewrite(self, part: Any) -> Any:
        """Any part of a program, in 64 bits."""
        if isinstance(part, core.Jaxpr | core.ClosedJaxpr):  # later versions of JAX make these one class
            wide = self.body(part)
            return core.ClosedJaxpr(wide, self.rewrite(part.consts)) if isinstance(part, core.ClosedJaxpr) else wide
        if isinstance(part, core.JaxprEqn):
            return self._equation(part)
        if isinstance(part, core.Var):
            return self.variable(part)
        if isinstance(part, core.Literal) and self._wider(stored := getattr(part.aval, "dtype", None)) is not None:
            return core.Literal(self.rewrite(np.asarray(part.val, stored)), self.rewrite(part.aval))
        if type(part) in (list, tuple, dict):
            return jax.tree.map(self.rewrite, part, is_leaf=lambda item: item is not part)
        dtype = self._wider(part if isinstance(part, np.dtype) else getattr(part, "dtype", None))
        if dtype is None:
            return part
        if isinstance(part, np.dtype):
            return dtype
        if isinstance(part, jax.core.ShapedArray):
            return part.update(dtype=dtype)
        return self._constant(part) if _is_float32(part) else np.asarray(part, dtype)

    def _wider(self, dtype: Any) -> np.dtype | None:
        if isinstance(dtype, np.dtype) and dtype.kind == "i" and dtype.itemsize < 8:
            return np.dtype(np.int64)
        return np.dtype(np.float64) if self.floats and isinstance(dtype, np.dtype) and dtype == np.float32 else None

    def _replace(self, part: Any, *fields: str) -> Any:
        return part.replace(**{field: self.rewrite(getattr(part, field)) for field in fields})

    def _constant(self, constant: Any) -> np.ndarray:
        written, error = _as_written(constant)
        nudge = self.rounded == self.nudged
        self.rounded += bool(error.any())
        return np.asarray(written + nudge * error)

    def _equation(self, old: Any) -> Any:
        name, kept = old.primitive.name, old.primitive.name in _KEPT
        self.stuck |= name in _BOUND_TO_WIDTH and any(_is_float32(part.aval) for part in (*old.invars, *old.outvars))
        new = self._replace(old, "invars", "outvars", *(() if kept else ("params",)))
        if not kept and name not in _USE_INT32:
            return new

        def between_casts(*operands: Any) -> list[Any]:
            narrow = len(operands) if kept else int(name == "cond")
            results = new.primitive.bind(*map(_cast, operands[:narrow], old.invars), *operands[narrow:], **new.params)
            return list(map(_cast, results if new.primitive.multiple_results else [results], new.outvars))

        (call,) = jax.make_jaxpr(jax.jit(between_casts))(*(operand.aval for operand in new.invars)).eqns
        return call.replace(invars=new.invars, outvars=new.outvars)


def _cast(value: Any, variable: Any) -> Any:
    return value if value.dtype == variable.aval.dtype else value.astype(variable.aval.dtype)


def _as_written(constant: Any) -> tuple[np.ndarray, np.ndarray]:
    """The numbers that were rounded to a float32 `constant`, and their errors: 0 where few bits or decimals tell."""
    constant = np.asarray(constant)
    short = np.char.mod("%.4g", constant).astype(np.float64)
    exact, decimal = constant.view(np.uint32) % 2**10 == 0, short.astype(np.float32) == constant
    written = np.where(decimal, short, constant.astype(np.float64))
    return written, np.where(exact | decimal, 0, FLOAT32_ROUNDOFF * written)


def _is_float32(value: Any) -> bool:
    return isinstance(dtype := getattr(value, "dtype", None), np.dtype) and dtype == np.float32
