"""Running a traced function with every float32 made a float64.

Even with float64 switched on, JAX takes the mean of booleans and the quotient of int32 in float32.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax.extend import core

# These work on the bits of a float32, or hand it to code that expects one.
_BOUND_TO_WIDTH = ("bitcast_convert_type", "pure_callback", "io_callback", "ffi_call")


def widen(program: core.ClosedJaxpr) -> tuple[core.ClosedJaxpr, bool]:
    """`program` in float64, and whether float32 has still left its mark on the results."""
    rewriter = _Rewriter()
    wide = rewriter.rewrite(program)
    return (program, True) if rewriter.stuck else (wide, rewriter.rounded)


class _Rewriter:
    def __init__(self) -> None:
        self.rounded = False  # a constant lost digits while it was traced
        self.stuck = False  # an operation needs its float32
        self.variable = functools.cache(lambda old: type(old)(self.rewrite(old.aval)))

    def rewrite(self, part: Any) -> Any:
        """Any part of a program, in float64."""
        if isinstance(part, core.Jaxpr | core.ClosedJaxpr):  # later versions of JAX make these one class
            wide = self._replace(getattr(part, "jaxpr", part), "constvars", "invars", "outvars", "eqns")
            return core.ClosedJaxpr(wide, self.rewrite(part.consts)) if isinstance(part, core.ClosedJaxpr) else wide
        if isinstance(part, core.JaxprEqn):
            narrow = any(_is_float32(variable.aval) for variable in (*part.invars, *part.outvars))
            self.stuck |= narrow and part.primitive.name in _BOUND_TO_WIDTH
            return self._replace(part, "invars", "outvars", "params")
        if isinstance(part, core.Var):
            return self.variable(part)
        if isinstance(part, core.Literal) and _is_float32(part.aval):
            return core.Literal(self._as_written(np.asarray(part.val, np.float32)), self.rewrite(part.aval))
        if type(part) in (list, tuple, dict):
            return jax.tree.map(self.rewrite, part, is_leaf=lambda item: item is not part)
        if isinstance(part, np.dtype) and part == np.float32:
            return np.dtype(np.float64)
        if _is_float32(part):
            abstract = isinstance(part, jax.core.ShapedArray)
            return part.update(dtype=np.dtype(np.float64)) if abstract else np.asarray(part, np.float64)
        return part

    def _replace(self, part: Any, *fields: str) -> Any:
        return part.replace(**{field: self.rewrite(getattr(part, field)) for field in fields})

    def _as_written(self, constant: np.ndarray) -> np.ndarray:
        """The number that was rounded to `constant`, if it has so few bits or decimals as to be plain."""
        short = np.char.mod("%.4g", constant).astype(np.float64)
        exact, decimal = constant.view(np.uint32) % 2**10 == 0, short.astype(np.float32) == constant
        self.rounded |= not (exact | decimal).all()
        return np.where(decimal, short, constant.astype(np.float64))


def _is_float32(value: Any) -> bool:
    return isinstance(dtype := getattr(value, "dtype", None), np.dtype) and dtype == np.float32
