"""Moves a tree's accepted path to its positions in the cache.

On a GPU that is one launch for all of a layer's arrays. Each program takes a band of one row's
entries, in order. They only move back, so none is overwritten before it has been read.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Int, PyTree

from jspec.pallas_kernels.attention.pages import locate, read_stored, write_stored
from jspec.pallas_kernels.backend import Kernels, is_addressable, is_interpreted, uses_triton
from jspec.pallas_kernels.masked import Ref, lanes, load, store

_BAND = 512


@functools.partial(jax.jit, static_argnames="kernels")
def move_entries(
    cache: PyTree,
    page_table: Int[Array, "rows max_pages"],
    starts: Int[Array, " rows"],
    counts: Int[Array, " rows"],
    path: Int[Array, "rows steps"],
    kernels: Kernels,
) -> PyTree:
    """In each paged array, place `starts + i` gets the entry at `starts + path[i]`, for the first
    `counts` values of i. A path ascends from zero."""
    arrays, structure = jax.tree.flatten(cache)
    if uses_triton(kernels) and all(map(is_addressable, arrays)):
        flat = [array.reshape(*array.shape[:2], -1) for array in arrays]
        moved = pl.pallas_call(
            _kernel,
            grid=(len(starts), pl.cdiv(max(math.prod(a.shape[2:]) for a in arrays), _BAND)),
            out_shape=[[jax.ShapeDtypeStruct(array.shape, array.dtype) for array in flat]],
            input_output_aliases={index: index for index in range(len(flat))},
            compiler_params=triton.CompilerParams(num_warps=4, num_stages=1),
            interpret=is_interpreted(kernels),
            name="move_entries",
        )(flat, page_table, starts, counts, path)[0]
        return jax.tree.unflatten(
            structure, [new.reshape(a.shape) for new, a in zip(moved, arrays, strict=True)]
        )

    steps = jnp.arange(path.shape[1])[None]
    moves = (steps < counts[:, None]) & (path != steps)

    def move(pages: Array) -> Array:
        source, place = (
            locate(pages, page_table, starts[:, None] + i, moves) for i in (path, steps)
        )
        # Read out whole, or XLA would copy the pages to read them as it writes.
        return write_stored(pages, lax.optimization_barrier(read_stored(pages, *source)), *place)

    return jax.tree.map(move, cache)


def _kernel(
    _aliased: list[Ref],
    table_ref: Ref,
    starts_ref: Ref,
    counts_ref: Ref,
    path_ref: Ref,
    refs: list[Ref],
) -> None:
    row, band = pl.program_id(0), pl.program_id(1) * _BAND + lanes(_BAND)
    start, page_size = starts_ref[row], refs[0].shape[1]

    def entry(place: Array) -> tuple[Array, Array, Array]:
        return table_ref[row, lax.div(place, page_size)], lax.rem(place, page_size), band

    @pl.loop(1, counts_ref[row])
    def _each(step: Array) -> None:
        @pl.when(path_ref[row, step] != step)
        def _() -> None:
            source, place = entry(start + path_ref[row, step]), entry(start + step)
            for ref in refs:
                store(ref, *place, values=load(ref, *source))
