"""A whole loop as one CPU kernel. The plain form is the loop itself.

XLA's CPU backend runs each operation of a loop as a kernel of its own, for about a microsecond a turn in all. A call
that is marked as small is compiled whole, and a turn then takes tens of nanoseconds. XLA does not check that it can
do so, and ends the process if it cannot. So only programs made of operations that are known to work are marked.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxrl_value.backend.control_flow import when
from jaxrl_value.backend.devices import as_one_kernel, tuned_for_cpu
from jaxrl_value.backend.trees import PyTree, is_key

WIDEST = 2048  # past this, separate kernels are long enough to repay their calls
_UNASKED = (0, 12)  # from this JAX on, XLA compiles such loops whole by itself
_OPERATIONS = """
    abs add and argmax argmin atan2 bitcast_convert_type broadcast_in_dim ceil clamp closed_call concatenate cond
    convert_element_type copy cos cumsum custom_jvp_call custom_vmap_call div dynamic_slice dynamic_update_slice eq
    erf_inv exp expm1 floor gather ge gt integer_pow iota is_finite jit le le_to log log1p logistic lt lt_to max min mul
    ne neg nextafter not optimization_barrier or pad pow random_bits random_fold_in random_seed random_split
    random_unwrap random_wrap reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum rem reshape rev round
    rsqrt scan select_n shift_left shift_right_arithmetic shift_right_logical sign sin slice split sqrt square squeeze
    stack stop_gradient sub tan tanh transpose unstack while xor zeta
"""
_TYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float32 float64 key<fry>"
_KNOWN = frozenset((_OPERATIONS + _TYPES).split())


def in_one_kernel(function: Callable[..., PyTree], *arguments: PyTree, width: int) -> PyTree:
    """`function(*arguments)`, a loop over vectors of `width` numbers that gives its last argument anew.

    Under `vmap`, a loop over scalars is vectorized, and a wider one takes the runs in turn. Gradients are those of the
    plain form.
    """
    if width > WIDEST or not tuned_for_cpu() or jax.__version_info__ >= _UNASKED:
        return function(*arguments)
    leaves, structure = jax.tree.flatten(arguments)

    def flat(*leaves: Any) -> PyTree:
        return function(*jax.tree.unflatten(structure, leaves))

    with as_one_kernel():
        program, like = jax.make_jaxpr(lambda *leaves: flat(*leaves), return_shape=True)(*leaves)
    if not _can_be_one_kernel(program):
        return function(*arguments)
    call = jax.custom_jvp(_batching(program, flat, width))
    call.defjvp(functools.partial(jax.jvp, lambda *leaves: jax.tree.leaves(flat(*leaves))))
    return jax.tree.unflatten(jax.tree.structure(like), call(*leaves))


def _batching(program: ClosedJaxpr, plain: Callable[..., PyTree], width: int) -> Callable[..., list[jax.Array]]:
    """The marked call. `vmap` could put a scatter into it, so what that makes is checked again."""
    call = jax.custom_batching.custom_vmap(lambda *leaves: _marked(program, leaves))

    @call.def_vmap
    def _(size: int, batched: list[bool], *leaves: Any) -> Any:
        axes = [0 if varies else None for varies in batched]
        together = jax.vmap(lambda *leaves: jax.tree.leaves(plain(*leaves)), axes)
        if width > 1 or size < 3:

            def one(own: list[Any]) -> list[jax.Array]:
                alone = _batching(
                    program, plain, width
                )  # not `call`: a cycle would keep JAX's copies of old data alive
                return alone(*(x if mine is None else mine for x, mine in zip(leaves, own, strict=True)))

            found = jax.lax.map(one, [x if varies else None for x, varies in zip(leaves, batched, strict=True)])
            return found, [True] * len(found)
        if size * width <= WIDEST:
            wider = jax.make_jaxpr(jax.vmap(jaxpr_as_fun(program), axes))(*leaves)
            together = _batching(wider, together, size * width) if _can_be_one_kernel(wider) else together
        return together(*leaves), [True] * len(program.out_avals)

    return call


def _can_be_one_kernel(program: Any) -> bool:
    if any(isinstance(constant, jax.core.Tracer) for constant in getattr(program, "consts", ())):
        return False
    for equation in getattr(program, "jaxpr", program).eqns:
        types = {str(x.aval.dtype) for x in (*equation.invars, *equation.outvars) if hasattr(x.aval, "dtype")}
        inner = (part for part in jax.tree.leaves(equation.params) if hasattr(part, "eqns"))
        if not {equation.primitive.name, *types} <= _KNOWN or not all(map(_can_be_one_kernel, inner)):
            return False
    return True


def _marked(program: ClosedJaxpr, leaves: tuple[Any, ...]) -> list[jax.Array]:
    """XLA also ends the process if the call has an argument that it does not read.

    So one result reads them all, and a barrier keeps XLA from putting a constant in the place of any. Large arrays
    that the loop writes are left out: it reads them anyway, and another reader would have them copied.
    """
    from jax.experimental.xla_metadata import set_xla_metadata

    results, arguments = program.jaxpr.outvars, set(map(id, program.jaxpr.invars))
    is_written = [False] * (len(leaves) - len(results))
    is_written += [x.aval.size > 256 and id(x) not in arguments and not hasattr(x, "val") for x in results]

    def kernel(filled: list[Any]) -> tuple[list[jax.Array], Any]:
        unsure = (x for x, written in zip(filled, is_written, strict=True) if x is not None and not written)
        firsts = ((jax.random.key_data(x) if is_key(x) else x).ravel()[0] for x in unsure)
        given = (jnp.zeros_like(old) if x is None else x for x, old in zip(filled, leaves, strict=True))
        return jaxpr_as_fun(program)(*given), sum(x.astype(np.float32) for x in firsts)

    found, reads = jax.jit(kernel)(jax.lax.optimization_barrier([x if np.size(x) else None for x in leaves]))
    return jax.lax.optimization_barrier(
        (found, set_xla_metadata(reads, xla_cpu_small_call="true", inlineable="false"))
    )[0]


def redo_rows(
    chosen: jax.Array, make: Callable[[Any, Any], PyTree], shared: PyTree, given: PyTree, old: PyTree
) -> PyTree:
    """Within one kernel: `old` with each `chosen` row replaced by `make(shared, that row of given)`, a batch of one."""

    def one_run(chosen: jax.Array, shared: PyTree, given: PyTree, old: PyTree) -> PyTree:
        def one(carry: tuple[jax.Array, PyTree]) -> tuple[jax.Array, PyTree]:
            row = jnp.where(carry[0], index, len(index)).min()
            new = make(shared, jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, row, 1), given))
            put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=row, axis=0)
            return carry[0] & (index != row), jax.tree.map(put, carry[1], new)

        if len(chosen) == 1:  # XLA would hoist the work out of the loop
            return when(chosen[0], lambda _: make(shared, given), old)
        index = jnp.arange(len(chosen), dtype=np.int32)
        return jax.lax.while_loop(lambda carry: carry[0].any(), one, (chosen, old))[1]

    return when(
        chosen.any(), functools.partial(jax.custom_batching.sequential_vmap(one_run), chosen, shared, given), old
    )
