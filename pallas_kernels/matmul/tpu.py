"""Grouped and quantised products for TPUs.

A program multiplies one tile of rows by one block of one expert's matrix, which it unpacks on the
chip. Only the tiles in use are run. A single packed matrix is a stack of one.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from jspec.pallas_kernels.backend import tpu_call
from jspec.pallas_kernels.matmul.groups import Groups
from jspec.pallas_kernels.matmul.packed import Matrix, Packed, codes_per_byte, decode_scales
from jspec.pallas_kernels.precision import dot
from jspec.pallas_kernels.storage import LANES

Ref = Any
_MOST_ROWS, _MOST_DEPTH = 256, 1024  # Larger blocks would not fit the chip's memory, unpacked.


class Tiles(NamedTuple):
    rows: int
    band: int
    """Outputs."""
    depth: int
    """Stored inputs."""


def fits(weights: Matrix, dtype: Any) -> bool:
    """For rows of `dtype`."""
    packing = (weights.kind, weights.group_size) if isinstance(weights, Packed) else ("", 0)
    return dtype != jnp.float16 and bool(depths(weights.shape[-1], *packing))


def depths(inputs: int, kind: str, group_size: int) -> list[int]:
    """A block holds whole lanes, and whole groups of whole sublanes. The deepest comes first."""
    length = inputs // codes_per_byte(kind)
    run = group_size // codes_per_byte(kind) if 0 < group_size < inputs else LANES
    return [d for d in range(_MOST_DEPTH, 0, -LANES) if length % d == d % run == run % 8 == 0]


def candidates(rows: int, outputs: int, depths: list[int]) -> list[Tiles]:
    deep, shallow = depths[0], next((d for d in depths if d <= _MOST_DEPTH // 2), None)
    blocks = [(512, deep), (256, deep), *([(1024, shallow), (512, shallow)] if shallow else [])]
    offered = (Tiles(min(rows, _MOST_ROWS), min(band, outputs), depth) for band, depth in blocks)
    return list(dict.fromkeys(offered))


@functools.partial(jax.jit, static_argnames=("tiles", "interpret"))
def multiply(
    x: Float[Array, "rows inputs"], weight: Packed, tiles: Tiles, interpret: bool
) -> Float[Array, "rows outputs"]:
    count = pl.cdiv(len(x), tiles.rows)
    height = 16 * pl.cdiv(len(x), 16 * count)
    tiled = jnp.pad(x, ((0, count * height - len(x)), (0, 0))).reshape(count, height, -1)
    stack, experts = jax.tree.map(lambda part: part[None], weight), jnp.zeros(count, jnp.int32)
    products = _multiply_tiles(tiled, stack, experts, count, tiles, interpret)
    return products.reshape(count * height, -1)[: len(x)]


@functools.partial(jax.jit, static_argnames=("fan_out", "tiles", "interpret"))
def multiply_groups(
    x: Float[Array, "rows inputs"],
    weights: Matrix,
    groups: Groups,
    fan_out: int,
    tiles: Tiles,
    interpret: bool,
) -> Float[Array, "rows*fan_out outputs"]:
    tiled = jnp.take(x, groups.members // fan_out, axis=0, mode="clip")
    used = jnp.maximum(groups.used, 1)
    products = _multiply_tiles(tiled, weights, groups.experts, used, tiles, interpret)
    members = groups.members.ravel()
    places = jnp.zeros(len(x) * fan_out, jnp.int32)
    places = places.at[members].set(jnp.arange(len(members)), mode="drop")
    return jnp.take(products.reshape(len(members), -1), places, axis=0, mode="clip")


def _multiply_tiles(
    x: Float[Array, "tiles tile inputs"],
    weights: Matrix,
    experts: Int[Array, " tiles"],
    used: Int[Array, ""] | int,
    block: Tiles,
    interpret: bool,
) -> Float[Array, "tiles tile outputs"]:
    (tiles, tile, _), outputs = x.shape, weights.shape[1]
    packed = weights if isinstance(weights, Packed) else None
    stored = weights.codes if isinstance(weights, Packed) else weights
    planes = packed.codes_per_byte if packed else 1
    band, depth = block.band, block.depth
    steps = stored.shape[2] // depth

    def of_tiles(part: Array) -> Array:
        return part if len(part) == 1 else jnp.take(part, experts, axis=0, mode="clip")

    def by_step(per_group: Float[Array, "tiles outputs groups"]) -> Array:
        count, _, groups = per_group.shape
        return per_group.swapaxes(1, 2).reshape(count, 1 if groups == 1 else steps, -1, outputs)

    def per_group_spec(part: Array) -> pl.BlockSpec:
        """A single matrix's serve every tile, and a single group's every step."""
        last_tile, last_step = len(part) - 1, part.shape[1] - 1
        return pl.BlockSpec(
            (None, None, part.shape[2], band),
            lambda t, b, s, _: (jnp.minimum(t, last_tile), jnp.minimum(s, last_step), 0, b),
        )

    # Scales have narrow rows, which XLA lays out in several ways. So it fetches the tiles' own.
    per_group = []
    if packed:
        scales = decode_scales(of_tiles(packed.scales), packed.kind)
        per_group = [by_step(scales if packed.gains is None else scales * of_tiles(packed.gains))]
        if packed.zeros is not None:
            per_group.append(by_step(of_tiles(packed.zeros).astype(jnp.float32)))

    def kernel(
        _experts: Ref, x_ref: Ref, stored_ref: Ref, per_group_refs: Ref, out_ref: Ref
    ) -> None:
        @pl.when(pl.program_id(2) == 0)
        def _() -> None:
            out_ref[...] = jnp.zeros(out_ref.shape, jnp.float32)

        if packed is None:
            out_ref[...] += dot(x_ref[0], stored_ref[...].astype(x.dtype), (1, 1))
            return
        # With outputs along the lanes, a group's scales are one line that its inputs all share.
        scales, *zeros = (ref[...][:, None] for ref in per_group_refs)
        for plane, values in enumerate(_decode(stored_ref[...], packed.kind)):
            values = values.reshape(len(scales), -1, band)
            values = (values - zeros[0] if zeros else values) * scales
            out_ref[...] += dot(x_ref[plane], values.reshape(depth, band).astype(x.dtype))

    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(used, pl.cdiv(outputs, band), steps),
        in_specs=[
            pl.BlockSpec((None, planes, tile, depth), lambda t, b, s, _: (t, 0, 0, s)),
            pl.BlockSpec((None, band, depth), lambda t, b, s, experts: (experts[t], b, s)),
            [per_group_spec(part) for part in per_group],
        ],
        out_specs=pl.BlockSpec((None, tile, band), lambda t, b, s, _: (t, 0, b)),
    )
    result = jax.ShapeDtypeStruct((tiles, tile, outputs), jnp.float32)
    by_plane = jnp.stack([x[..., plane::planes] for plane in range(planes)], 1)
    return tpu_call(
        kernel, grid, result, parallel_axes=0, interpret=interpret, name="grouped_matmul"
    )(experts, by_plane, stored, per_group)


def _decode(codes: Array, kind: str) -> list[Float[Array, "depth band"]]:
    """`decode_codes`, transposed, for a chip that has no float16 and shifts only whole words."""
    if kind == "fp8":
        codes = lax.bitcast_convert_type(codes, jnp.float8_e4m3fn)
    if kind in ("int8", "fp8"):
        return [codes.astype(jnp.float32).T]
    words = codes.astype(jnp.int32).T
    nibbles = words & 15, words >> 4
    if kind == "int4":
        return [(nibble - 8).astype(jnp.float32) for nibble in nibbles]

    def widen_e2m1(nibble: Array) -> Array:
        """Magnitudes 2 to 7 are float32's own pattern from 1.0 up, and 1 stands for 0.5."""
        size = nibble & 7
        bits = jnp.where(size < 2, size * (126 << 23), (size << 22) + (126 << 23))
        return lax.bitcast_convert_type(bits | (nibble >> 3 << 31), jnp.float32)

    return [widen_e2m1(nibble) for nibble in nibbles]
