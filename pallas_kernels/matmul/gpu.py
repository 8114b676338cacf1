"""Grouped and quantised products for NVIDIA GPUs, on Pallas's Triton backend.

A program multiplies one tile of rows by one band of one expert's outputs. It gathers its rows and
unpacks its weights in registers. A single packed matrix is a stack of one. When that makes too few
programs to fill the GPU, each takes only a share of the inputs, and their products are added.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float

from jspec.pallas_kernels.matmul.groups import Groups
from jspec.pallas_kernels.matmul.packed import Matrix, Packed, decode_codes, decode_scales
from jspec.pallas_kernels.precision import dot
from jspec.pallas_kernels.storage import from_storage

Ref = Any
_PROGRAMS = 512  # About four for each core of an H100.
_MIN_STEPS = 3  # Of a program's loop, which loads that far ahead.


def multiply(
    x: Float[Array, "rows inputs"], weight: Packed, interpret: bool
) -> Float[Array, "rows outputs"]:
    tile = min(max(pl.next_power_of_2(len(x)), 16), 64)
    tiles = pl.cdiv(len(x), tile)
    members = jnp.arange(tiles * tile).reshape(tiles, tile)
    groups = Groups(members, jnp.zeros(tiles, jnp.int32), jnp.int32(tiles))
    return multiply_groups(x, jax.tree.map(lambda part: part[None], weight), groups, 1, interpret)


@functools.partial(jax.jit, static_argnames=("fan_out", "interpret"))
def multiply_groups(
    x: Float[Array, "rows inputs"], weights: Matrix, groups: Groups, fan_out: int, interpret: bool
) -> Float[Array, "rows*fan_out outputs"]:
    (tiles, tile), outputs = groups.members.shape, weights.shape[1]
    planes = weights.codes_per_byte if isinstance(weights, Packed) else 1
    band = 32 if tiles * outputs < 2**14 else 64  # Narrower, if there would be few programs.
    depth = (256 if tile == 16 else 128) // x.dtype.itemsize
    bands, steps = pl.cdiv(outputs, band), pl.cdiv(x.shape[1] // planes, depth)
    splits = max(min(_PROGRAMS // (tiles * bands), steps // _MIN_STEPS, 8), 1)
    products = pl.pallas_call(
        functools.partial(_kernel, fan_out=fan_out, band=band, depth=depth),
        grid=(tiles, bands, splits),
        out_shape=jax.ShapeDtypeStruct((splits, len(x) * fan_out, outputs), jnp.float32),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=3),
        interpret=interpret,
        name="grouped_matmul",
    )(
        x.reshape(len(x), -1, planes).swapaxes(1, 2),
        weights,
        groups._replace(used=groups.used[None]),
    )
    return functools.reduce(jnp.add, products)  # Unrolled, it fuses into whatever reads it.


def _kernel(
    x_ref: Ref, weights: Ref, groups: Ref, out_ref: Ref, *, fan_out: int, band: int, depth: int
) -> None:
    tile, (splits, size, outputs), length = pl.program_id(0), out_ref.shape, x_ref.shape[2]
    split, steps = pl.program_id(2), pl.cdiv(length, depth)
    columns = pl.program_id(1) * band + jnp.arange(band)

    def load(ref: Ref, *leading: Array | int, start: Array) -> Array:
        """The next `depth` entries of some rows, and zeros past their end."""
        inputs = start + jnp.arange(depth)[None]
        part = ref.at[*leading, inputs]
        if length % depth == 0:
            return triton.load(part)
        return triton.load(part, mask=jnp.broadcast_to(inputs < length, part.shape), other=0)

    @pl.when(tile < groups.used[0])
    def _() -> None:
        members, expert = groups.members[tile], groups.experts[tile]
        rows = lax.div(jnp.minimum(members, size - 1), fan_out)[:, None]
        held = jnp.minimum(columns, outputs - 1)[:, None]

        def step(index: Array, total: Array) -> Array:
            start = index * depth
            if isinstance(weights, Packed):
                codes = load(weights.codes, expert, held, start=start)
                planes = _unpack(codes, weights, expert, held, start)
            else:
                planes = [from_storage(load(weights, expert, held, start=start))]
            for plane, values in enumerate(planes):
                x = load(x_ref, rows, plane, start=start)
                total += dot(x, values.astype(x.dtype), (1, 1))
            return total

        total = jnp.zeros((len(members), band), jnp.float32)
        begin, end = (lax.div(edge * steps, splits) for edge in (split, split + 1))
        total = lax.fori_loop(begin, end, step, total)
        if isinstance(weights, Packed) and weights.gains is not None:
            total *= weights.gains[expert, held.reshape(band), 0][None]
        real = (members < size)[:, None] & (columns < outputs)[None]
        triton.store(out_ref.at[split, members[:, None], columns[None]], total, mask=real)


def _unpack(codes: Array, weights: Ref, expert: Array, rows: Array, start: Array) -> list[Array]:
    """A tile of codes as values, gains aside. Each run of bytes loads its scale once."""
    band, depth = codes.shape
    count, group = weights.scales.shape[2], weights.group_size // weights.codes_per_byte
    run = depth if count == 1 else math.gcd(group, depth)
    groups = jnp.minimum(lax.div(start + jnp.arange(depth // run) * run, group), count - 1)[None]

    def spread(per_run: Array) -> Array:
        return jnp.broadcast_to(per_run[:, :, None], (band, depth // run, run)).reshape(band, depth)

    planes = decode_codes(codes, weights.kind)
    if weights.zeros is not None:
        zeros = spread(weights.zeros[expert, rows, groups].astype(jnp.float32))
        planes = [plane - zeros for plane in planes]
    scales = spread(decode_scales(weights.scales[expert, rows, groups], weights.kind))
    return [plane * scales for plane in planes]
