"""The two kernels. A block takes 64 samples of one run through all the layers, and keeps the activations on the chip.

The backward kernel computes the activations again. Each block gives the gradient of its own samples, and XLA sums those
in the optimiser's kernel.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jax.experimental.pallas import mosaic_gpu as plgpu

from benchmarks.fused_mlp.tiles import ALIGNMENT, SIDE, Ref, blocks, product, read, row_sums, write

WIDEST = 128  # of the inputs and of each layer; registers hold a tile of every layer at once
_EPSILON = 1e-6  # that of flax's LayerNorm

Weights = dict[str, Any]  # "kernel" and "bias"; with LayerNorm also "scale" and "shift"


class Layer(NamedTuple):
    """What is fixed about a layer. `dtype` is that of its product's factors, where float32 means TensorFloat-32."""

    width: int
    relu: bool
    dtype: str


class _Activations(NamedTuple):
    inputs: jax.Array
    outputs: jax.Array
    normalized: jax.Array | None
    precision: jax.Array | None  # one over each sample's standard deviation


def _forward(layers: Sequence[Layer], weights: Sequence[Weights], x: jax.Array) -> list[_Activations]:
    """Columns beyond a layer's width have weights of zero, and stay zero."""
    passed = []
    for layer, own in zip(layers, weights, strict=True):
        terms = (product(part, read(own["kernel"], i), (1, 0), layer.dtype) for i, part in enumerate(blocks(x)))
        y, normalized, precision = functools.reduce(operator.add, terms) + read(own["bias"]), None, None
        if "scale" in own:
            mean, square = row_sums(y) / layer.width, row_sums(y * y) / layer.width
            precision = jax.lax.rsqrt(jnp.maximum(square - mean * mean, 0.0) + _EPSILON)
            normalized = (y - mean) * precision
            y = normalized * read(own["scale"]) + read(own["shift"])
        passed.append(_Activations(x, x := jnp.maximum(y, 0.0) if layer.relu else y, normalized, precision))
    return passed


def _forward_kernel(layers: Sequence[Layer], weights: Sequence[Weights], x: Ref, y: Ref) -> None:
    tile = jax.lax.axis_index("tile")
    write(y, _forward(layers, weights, read(x, tile))[-1].outputs, tile)


def _backward_kernel(
    layers: Sequence[Layer], weights: Sequence[Weights], x: Ref, of_y: Ref, gradients: Sequence[Weights], of_x: Ref
) -> None:
    """`of_x` is None if nothing needs it."""
    tile = jax.lax.axis_index("tile")
    passed, cotangent = _forward(layers, weights, read(x, tile)), read(of_y, tile)
    for depth in reversed(range(len(layers))):
        layer, own, seen = layers[depth], weights[depth], passed[depth]
        gradient = {name: ref.at[tile] for name, ref in gradients[depth].items()}
        if layer.relu:
            cotangent = jnp.where(seen.outputs > 0, cotangent, 0.0)
        if "scale" in own:
            write(gradient["shift"], cotangent.sum(0))
            write(gradient["scale"], (cotangent * seen.normalized).sum(0))
            cotangent *= read(own["scale"])
            shared = row_sums(cotangent) + seen.normalized * row_sums(cotangent * seen.normalized)
            cotangent = seen.precision * (cotangent - shared / layer.width)
        write(gradient["bias"], cotangent.sum(0))
        for i, part in enumerate(parts := blocks(seen.inputs)):
            write(gradient["kernel"], product(part, cotangent, (0, 0), layer.dtype), i)
        if depth or of_x is not None:
            columns = [product(cotangent, read(own["kernel"], i), (1, 1), layer.dtype) for i in range(len(parts))]
            cotangent = jnp.concatenate(columns, 1)
    if of_x is not None:
        write(of_x, cotangent, tile)


def _launch(kernel: Any, layers: Sequence[Layer], tiles: int, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> Any:
    """Run `kernel(layers, *inputs, *outputs)` on trees of arrays and of shapes. Under `vmap`, runs join the grid."""
    arrays, wanted = jax.tree.leaves(inputs), jax.tree.leaves(outputs)

    def body(*refs: Ref) -> None:
        kernel(layers, *jax.tree.structure(inputs + outputs).unflatten(refs))

    def spare(like: Any) -> int:
        return -like.shape[-1] % ALIGNMENT

    results = plgpu.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct((*x.shape[:-1], x.shape[-1] + spare(x)), jnp.float32) for x in wanted],
        grid=(tiles,),
        grid_names=("tile",),
        kernel_name=kernel.__name__.strip("_"),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(*(jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, spare(x))]) for x in arrays))
    return jax.tree.structure(outputs).unflatten(
        x[..., : like.shape[-1]] for x, like in zip(results, wanted, strict=True)
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def fused(layers: tuple[Layer, ...], weights: Sequence[Weights], x: jax.Array) -> jax.Array:
    """The last layer's outputs for float32 inputs [batch, features]. Only reverse mode differentiates it."""
    if (widest := max(x.shape[1], *(layer.width for layer in layers))) > WIDEST:
        raise ValueError(f"The fused MLP takes inputs and layers up to {WIDEST} wide, not {widest}.")
    y = jax.ShapeDtypeStruct((len(x), layers[-1].width), jnp.float32)
    return _launch(_forward_kernel, layers, -(-len(x) // SIDE), (weights, x), (y,))[0]


def _fused_and_inputs(layers: tuple[Layer, ...], weights: Any, x: Any) -> Any:
    """The last of what it keeps is `x` again if its cotangent is needed, and else None."""
    weights = custom_vjp_primal_tree_values(weights)
    return fused(layers, weights, x.value), (weights, x.value, x.value if x.perturbed else None)


def _cotangents(layers: tuple[Layer, ...], kept: Any, of_y: jax.Array) -> Any:
    weights, x, like_x = kept
    tiles = -(-len(x) // SIDE)
    shares = jax.tree.map(lambda w: jax.ShapeDtypeStruct((tiles, *w.shape), jnp.float32), weights)
    shares, of_x = _launch(_backward_kernel, layers, tiles, (weights, x, of_y), (shares, like_x))
    return jax.tree.map(lambda share: share.sum(0), shares), of_x


fused.defvjp(_fused_and_inputs, _cotangents, symbolic_zeros=True)
