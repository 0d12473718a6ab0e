"""What one warpgroup of an H100 does with tiles of 64 rows in its registers: read, write and multiply them.

Arrays come and go by the tensor memory accelerator (TMA). It reads zeros beyond an array's edges and writes nothing
there, so no width or batch has to be a multiple of 64. Shared memory is held only for the length of each call.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any
SIDE = 64  # the rows of one `wgmma`
ALIGNMENT = 4  # the TMA takes rows of whole 16 bytes
_SKEW = 8  # spare columns, which put a window's rows in different banks of shared memory
_LAYOUT = plgpu.Layout.WGMMA


def padded(size: int) -> int:
    return -(-size // SIDE) * SIDE


def _window(ref: Ref, tile: Any) -> tuple[Ref, tuple[int, ...], Ref]:
    """A matrix's rows in that `tile`, or a whole vector; the shape that this part has; its shared memory."""
    width, first = padded(ref.shape[-1]), jnp.int32(0)  # Pallas refuses a fixed slice that reaches over the edge
    if len(ref.shape) == 1:
        return ref.at[pl.ds(first, width)], (width,), plgpu.SMEM((width,), jnp.float32)
    part = ref.at[pl.ds(first + tile * SIDE, SIDE), pl.ds(first, width + _SKEW)]
    return part, (SIDE, width), plgpu.SMEM((SIDE, width + _SKEW), jnp.float32)


def read(ref: Ref, tile: Any = 0) -> jax.Array:
    """A tile of a matrix. A vector is repeated in each row of one."""
    part, shape, memory = _window(ref, tile)

    def through(window: Ref, arrived: Ref) -> jax.Array:
        plgpu.copy_gmem_to_smem(part, window, arrived)
        plgpu.barrier_wait(arrived)
        if len(shape) == 1:
            row = plgpu.load(window, layout=_LAYOUT.reduce(0), optimized=False)
            value = plgpu.layout_cast(jax.lax.broadcast_in_dim(row, (SIDE, *shape), (1,)), _LAYOUT)
        else:
            value = plgpu.load(window.at[:, : shape[1]], layout=_LAYOUT, optimized=False)
        plgpu.commit_smem()  # these loads come before whatever the TMA next writes here
        return value

    return pl.run_scoped(through, memory, plgpu.Barrier())


def write(ref: Ref, value: jax.Array, tile: Any = 0) -> None:
    """Set a tile of a matrix, or a whole vector."""
    part, shape, memory = _window(ref, tile)

    def through(window: Ref) -> None:
        window[..., : shape[-1]] = value
        plgpu.commit_smem()
        if len(shape) == 1:  # a store of contiguous memory is not cut off at the edge; `_SKEW` keeps a tile's apart
            plgpu.copy_smem_to_gmem(window.at[: ref.shape[0]], ref)
        else:
            plgpu.copy_smem_to_gmem(window, part)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    pl.run_scoped(through, memory)


def product(left: jax.Array, right: jax.Array, axes: tuple[int, int], dtype: Any) -> jax.Array:
    """The sum of products along an axis of each tile, in float32. The factors are rounded to `dtype`.

    `wgmma` cannot transpose float32, so both are laid in shared memory with the summed axis last.
    """
    layout = plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize)), plgpu.SwizzleTransform(128)
    shapes = [x.shape if axis else x.shape[::-1] for x, axis in zip((left, right), axes, strict=True)]

    def lay_out(*factors: Ref) -> jax.Array:
        for memory, x, axis in zip(factors, (left, right), axes, strict=True):
            x = plgpu.layout_cast(x.astype(dtype), _LAYOUT)
            if axis:
                memory[...] = x
            else:
                memory.transpose((1, 0))[...] = plgpu.layout_cast(x, plgpu.Layout.WGMMA_TRANSPOSED)
        plgpu.commit_smem()

        def multiply(total: Ref) -> jax.Array:
            plgpu.wgmma(total, factors[0], factors[1].transpose((1, 0)))
            return total[...]

        return pl.run_scoped(multiply, plgpu.ACC((shapes[0][0], shapes[1][0]), jnp.float32))

    return pl.run_scoped(lay_out, *(plgpu.SMEM(shape, dtype, transforms=layout) for shape in shapes))


def blocks(x: jax.Array) -> list[jax.Array]:
    """A tile's columns, 64 at a time."""
    return [x[:, start : start + SIDE] for start in range(0, x.shape[1], SIDE)]


def row_sums(x: jax.Array) -> jax.Array:
    """Each row's sum, in all of its columns."""
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(x.sum(1), x.shape, (0,)), _LAYOUT)
