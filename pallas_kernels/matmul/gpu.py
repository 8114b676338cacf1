"""Grouped, quantised and plain products for NVIDIA GPUs, on Pallas's Triton backend.

A program multiplies one tile of rows by one band of one expert's outputs. It gathers its rows and
unpacks its weights in registers. A single matrix is a stack of one. When that makes too few
programs to fill the GPU, each may take only a share of the inputs. Their products then have to be
added, which can cost a second launch, so no default does that.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Shaped

from jspec.pallas_kernels.matmul.groups import Groups
from jspec.pallas_kernels.matmul.packed import Matrix, Packed, decode_codes, decode_scales
from jspec.pallas_kernels.precision import dot
from jspec.pallas_kernels.storage import from_storage

Ref = Any
_PROGRAMS = 512  # About four for each core of an H100.
_WIDE = 64  # Hopper takes the left operand from registers, if it has this many rows.


class Tiles(NamedTuple):
    rows: int
    band: int
    """Outputs."""
    depth: int
    """Inputs, in one step of a program's loop."""
    warps: int = 4
    stages: int = 3
    """Steps that are loaded at a time."""
    splits: int = 1


# By the most rows that they suit. All fit the 99 KiB of shared memory that the smallest GPU has.
_TILES = {
    16: [
        Tiles(16, 32, 256),
        Tiles(16, 64, 128, splits=8),
        Tiles(16, 16, 256, warps=2, stages=4),
        Tiles(16, 64, 128, stages=4),
        Tiles(16, 32, 128, stages=4, splits=8),
        Tiles(16, 128, 64, stages=4, splits=8),
    ],
    64: [
        Tiles(32, 32, 128),
        Tiles(64, 64, 64, stages=4, splits=8),
        Tiles(64, 64, 128, stages=2),
        Tiles(64, 128, 64, splits=4),
    ],
    256: [Tiles(64, 64, 64, stages=4), Tiles(128, 64, 64), Tiles(64, 128, 64, splits=2)],
    math.inf: [Tiles(128, 128, 64, warps=8), Tiles(128, 64, 64), Tiles(256, 128, 32, warps=8)],
}


def candidates(
    rows: int, outputs: int, inputs: int, dtype: str, tile: int | None = None
) -> list[Tiles]:
    """For so many rows in all. Those of a stack of experts come in tiles of a given size."""
    wide = dtype == "float32"  # It takes twice the memory, and no matrix instruction.
    suited = min(tile or rows, 64 if wide else rows)
    offered = []
    for tiles in next(table for most, table in _TILES.items() if suited <= most):
        height, depth = tile or tiles.rows, tiles.depth // (2 if wide else 1)
        programs = pl.cdiv(rows, height) * pl.cdiv(outputs, tiles.band)
        splits = min(tiles.splits, _PROGRAMS // programs, inputs // (depth * tiles.stages))
        offered.append(tiles._replace(rows=height, depth=depth, splits=max(splits, 1)))
    return list(dict.fromkeys(offered))


def multiply(
    x: Float[Array, "rows inputs"], weight: Matrix, tiles: Tiles, interpret: bool
) -> Float[Array, "rows outputs"]:
    stack = jax.tree.map(lambda part: part[None], weight)
    return multiply_groups(x, stack, None, 1, tiles, interpret)


@functools.partial(jax.jit, static_argnames=("fan_out", "tiles", "interpret"))
def multiply_groups(
    x: Float[Array, "rows inputs"],
    weights: Matrix,
    groups: Groups | None,
    fan_out: int,
    tiles: Tiles,
    interpret: bool,
) -> Float[Array, "rows*fan_out outputs"]:
    """Without `groups`, every row goes to the first expert."""
    count = pl.cdiv(len(x), tiles.rows) if groups is None else len(groups.members)
    outputs = weights.shape[1]
    products = pl.pallas_call(
        functools.partial(_kernel, fan_out=fan_out, tiles=tiles),
        grid=(count, pl.cdiv(outputs, tiles.band), tiles.splits),
        out_shape=jax.ShapeDtypeStruct((tiles.splits, len(x) * fan_out, outputs), jnp.float32),
        compiler_params=triton.CompilerParams(num_warps=tiles.warps, num_stages=tiles.stages),
        interpret=interpret,
        name="grouped_matmul",
    )(x, weights, groups and groups._replace(used=groups.used[None]))
    return functools.reduce(jnp.add, products)  # Unrolled, it fuses into whatever reads it.


def _kernel(
    x_ref: Ref, weights: Ref, groups: Ref, out_ref: Ref, *, fan_out: int, tiles: Tiles
) -> None:
    tile, split, (splits, size, outputs) = pl.program_id(0), pl.program_id(2), out_ref.shape
    columns = pl.program_id(1) * tiles.band + jnp.arange(tiles.band)
    held, steps = jnp.minimum(columns, outputs - 1), pl.cdiv(x_ref.shape[1], tiles.depth)
    # Unpacked weights are in registers, so they go on the left, and the product is transposed.
    flipped = isinstance(weights, Packed) and tiles.band >= _WIDE
    row_axis, column_axis = (1, 0) if flipped else (0, 1)

    def multiply_tile(members: Array, expert: Array | int) -> None:
        rows = lax.div(jnp.minimum(members, size - 1), fan_out)[:, None]

        def step(index: Array, total: Array) -> Array:
            x = _load(x_ref, (rows,), index, tiles.depth)
            values = _values(weights, (expert, held[:, None]), index, tiles.depth).astype(x.dtype)
            return total + (dot(values, x, (1, 1)) if flipped else dot(x, values, (1, 1)))

        down, across = jnp.expand_dims(members, column_axis), jnp.expand_dims(columns, row_axis)
        real = (down < size) & (across < outputs)
        begin, end = (lax.div(edge * steps, splits) for edge in (split, split + 1))
        total = lax.fori_loop(begin, end, step, jnp.zeros(real.shape, jnp.float32))
        if isinstance(weights, Packed) and weights.gains is not None:
            total *= jnp.expand_dims(weights.gains[expert, held, 0], row_axis)
        triton.store(out_ref.at[split, down, across], total, mask=real)

    if groups is None:
        multiply_tile(tile * tiles.rows + jnp.arange(tiles.rows), 0)
    else:
        in_use = pl.when(tile < groups.used[0])
        in_use(lambda: multiply_tile(groups.members[tile], groups.experts[tile]))


def _load(ref: Ref, rows: tuple[Any, ...], step: Array, depth: int) -> Shaped[Array, "rows depth"]:
    """One step's entries of some rows, and zeros past their end."""
    entries, length = step * depth + jnp.arange(depth)[None], ref.shape[-1]
    part = ref.at[*rows, entries]
    if length % depth == 0:
        return triton.load(part)
    return triton.load(part, mask=jnp.broadcast_to(entries < length, part.shape), other=0)


def _values(
    weights: Ref, rows: tuple[Any, ...], step: Array, depth: int
) -> Float[Array, "band depth"]:
    """One step's weights, gains aside. Each run of inputs loads its scale once."""
    if not isinstance(weights, Packed):
        return from_storage(_load(weights, rows, step, depth))
    codes = _load(weights.codes, rows, step, depth // weights.codes_per_byte)
    band, count = len(codes), weights.scales.shape[2]
    if weights.codes_per_byte == 2:  # Each code gets the low half of a byte of its own.
        codes = lax.concatenate([codes[..., None], (codes >> 4)[..., None]], 2).reshape(band, depth)
    run = depth if count == 1 else math.gcd(weights.group_size, depth)
    starts = step * depth + jnp.arange(depth // run) * run
    groups = jnp.minimum(lax.div(starts, weights.group_size), count - 1)[None]

    def spread(per_run: Array) -> Array:
        return jnp.broadcast_to(per_run[:, :, None], (band, depth // run, run)).reshape(band, depth)

    values = decode_codes(codes, weights.kind)[0]
    if weights.zeros is not None:
        values -= spread(weights.zeros[*rows, groups].astype(jnp.float32))
    return values * spread(decode_scales(weights.scales[*rows, groups], weights.kind))
