"""What a JAX function's result is computed from."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.backend.trees import PyTree, is_key


def depends(function: Callable[..., PyTree], varied: PyTree, *others: PyTree) -> bool:
    """Whether `function(varied, *others)` can change with `varied`. Shapes will do as arguments: nothing is run."""
    found: list[bool] = []

    @jax.custom_batching.custom_vmap
    def watch(result: PyTree) -> PyTree:
        return result

    @watch.def_vmap
    def _(size: int, batched: list[Any], result: PyTree) -> tuple[PyTree, Any]:
        found.extend(jax.tree.leaves(batched))
        return result, batched[0]

    def twice(varied: PyTree, others: PyTree) -> PyTree:
        pair = jax.tree.map(lambda x: jnp.stack([x, x]), varied)
        return jax.vmap(lambda x: watch(jax.tree.map(jnp.asarray, function(x, *others))))(pair)

    jax.eval_shape(twice, varied, others)
    return any(found)


def computation(function: Callable[..., PyTree], *arguments: PyTree) -> tuple[Any, ...]:
    """Trace `function` anew. Two tracings give equal values if they compute alike, whatever else they do or print."""
    closed = jax.make_jaxpr(lambda *given: function(*given))(*arguments)
    with jax.ensure_compile_time_eval():
        return tuple(_backwards(closed))


def _backwards(program: Any) -> Iterator[Any]:
    """What leads to a jaxpr's results. Variables are numbered as they are met."""
    jaxpr, needed = getattr(program, "jaxpr", program), dict[int, int]()

    def operands(variables: Any) -> list[Any]:
        return [_contents(x.val) if hasattr(x, "val") else needed.setdefault(id(x), len(needed)) for x in variables]

    yield operands(jaxpr.outvars)
    for equation in reversed(jaxpr.eqns):
        if any(id(var) in needed for var in equation.outvars):
            yield equation.primitive.name, [needed.get(id(var)) for var in equation.outvars], operands(equation.invars)
            for part in jax.tree.leaves(equation.params):
                yield from _backwards(part) if hasattr(part, "eqns") else [re.sub(r" at 0x\w+", "", repr(part))]
    yield [needed.get(id(var)) for var in jaxpr.invars]
    constants = zip(jaxpr.constvars, getattr(program, "consts", ()), strict=False)
    yield {needed[id(var)]: _contents(x) for var, x in constants if id(var) in needed}


def _contents(x: Any) -> Any:
    if isinstance(x, jax.core.Tracer):
        return id(x)
    return np.asarray(jax.random.key_data(x) if is_key(x) else x).tobytes()
