"""Paged attention for NVIDIA GPUs, on Pallas's Triton backend.

A program takes one key head of one row. Its tile holds the queries of every head in that group,
position by position, so the cache is read once for all of them. When that makes too few programs
to fill the GPU, each context is split among several, whose results are merged afterwards.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from jspec.pallas_kernels.attention.pages import KVPages
from jspec.pallas_kernels.attention.reference import MASKED
from jspec.pallas_kernels.attention.tiles import by_key_head, by_query_head, merge_splits
from jspec.pallas_kernels.precision import dot
from jspec.pallas_kernels.storage import from_storage, pad_to

Ref = Any
_MIN_DOT = 16  # Triton's smallest operand side.


class Tiling(NamedTuple):
    queries: int
    keys: int
    splits: int
    warps: int
    stages: int


def choose_tiling(heads: int, queries: int, row_bytes: int) -> Tiling:
    """For `heads` key heads over all rows, each with `queries` queries of `row_bytes` bytes."""
    limit = min(max(16384 // row_bytes, _MIN_DOT), 64)  # Tiles of 16 KiB fit any shared memory.
    tile = min(max(pl.next_power_of_2(queries), _MIN_DOT), limit)
    programs = heads * pl.cdiv(queries, tile)
    return Tiling(tile, limit, splits=min(max(512 // programs, 1), 16), warps=4, stages=2)


@functools.partial(jax.jit, static_argnames=("scale", "window", "past", "interpret"))
def attend(
    queries: Float[Array, "rows width heads key_dim"],
    latent_queries: Float[Array, "rows width heads value_dim"] | None,
    pages: KVPages,
    page_table: Int[Array, "rows max_pages"],
    starts: Int[Array, " rows"],
    counts: Int[Array, " rows"],
    scale: float,
    window: int | None,
    past: bool,
    interpret: bool,
) -> tuple[Float[Array, "rows width heads value_dim"], Float[Array, "rows width heads"]]:
    rows, width, heads, _ = queries.shape
    _, page_size, kv_heads, value_dim = pages.values.shape
    group = heads // kv_heads
    real, dim = width * group, _padded(value_dim)
    tiling = choose_tiling(rows * kv_heads, real, dim * queries.dtype.itemsize)
    tiles = pl.cdiv(real, tiling.queries)

    grouped = [
        pad_to(by_key_head(part, kv_heads, tiling.queries), _padded(part.shape[-1]))
        for part in (queries, latent_queries)
        if part is not None
    ]
    grouped = [part.reshape(rows * kv_heads, *part.shape[2:]) for part in grouped]
    tile_specs = [
        pl.BlockSpec((None, tiling.queries, part.shape[2]), lambda h, t, s: (h, t, 0))
        for part in grouped
    ]
    shape = (tiling.splits, *grouped[0].shape[:2])
    mixed, lse = pl.pallas_call(
        functools.partial(
            _kernel,
            scale=scale,
            window=window,
            past=past,
            group=group,
            page_size=page_size,
            tiling=tiling,
        ),
        grid=(rows * kv_heads, tiles, tiling.splits),
        in_specs=[tile_specs] + [pl.BlockSpec()] * 5,
        out_specs=[
            pl.BlockSpec((None, None, tiling.queries, dim), lambda h, t, s: (s, h, t, 0)),
            pl.BlockSpec((None, None, tiling.queries), lambda h, t, s: (s, h, t)),
        ],
        out_shape=[
            jax.ShapeDtypeStruct(
                (*shape, dim), jnp.float32 if tiling.splits > 1 else queries.dtype
            ),
            jax.ShapeDtypeStruct(shape, jnp.float32),
        ],
        compiler_params=triton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages),
        interpret=interpret,
        name="paged_attention" if latent_queries is None else "latent_attention",
    )(grouped, *(part.reshape(-1, *part.shape[2:]) for part in pages), page_table, starts, counts)

    mixed, lse = (
        by_query_head(part.reshape(rows, kv_heads, real, -1), width, heads)
        for part in merge_splits(mixed[:, :, :real, :value_dim], lse[:, :, :real, None])
    )
    return mixed, lse[..., 0]


def _padded(size: int) -> int:
    return max(pl.next_power_of_2(size), _MIN_DOT)


def _kernel(
    queries_refs: list[Ref],
    keys_ref: Ref,
    values_ref: Ref,
    table_ref: Ref,
    starts_ref: Ref,
    counts_ref: Ref,
    mixed_ref: Ref,
    log_total_ref: Ref,
    *,
    scale: float,
    window: int | None,
    past: bool,
    group: int,
    page_size: int,
    tiling: Tiling,
) -> None:
    kv_heads = keys_ref.shape[1]
    row, head = lax.div(pl.program_id(0), kv_heads), lax.rem(pl.program_id(0), kv_heads)
    queries, *latent_queries = (ref[...] for ref in queries_refs)

    # This tile needs positions [oldest, end), and this program takes its share of those steps.
    start, count = starts_ref[row], counts_ref[row]
    first = pl.program_id(1) * tiling.queries
    positions = start + lax.div(first + jnp.arange(tiling.queries), group)
    oldest = jnp.maximum(start + lax.div(first, group) - window + 1, 0) if window else 0
    reach = 0 if past else jnp.minimum(count, lax.div(first + tiling.queries - 1, group) + 1)
    end = jnp.where(first < count * group, jnp.maximum(start + reach, oldest), oldest)
    steps = pl.cdiv(end - oldest, tiling.keys)
    share = pl.cdiv(steps, tiling.splits)
    begin = pl.program_id(2) * share

    def load(ref: Ref, slots: Array) -> Array:
        dims = jnp.arange(_padded(ref.shape[2]))[None]
        part = ref.at[slots[:, None], head, dims]
        if dims.size > ref.shape[2]:
            mask = jnp.broadcast_to(dims < ref.shape[2], (tiling.keys, dims.size))
            return from_storage(triton.load(part, mask=mask, other=0)).astype(queries.dtype)
        return from_storage(triton.load(part)).astype(queries.dtype)

    def step(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = carry
        seen = oldest + index * tiling.keys + jnp.arange(tiling.keys)
        held = jnp.minimum(seen, end - 1)  # Never read through a page that the row does not own.
        slots = table_ref[row, lax.div(held, page_size)] * page_size + lax.rem(held, page_size)
        scores, values = dot(queries, load(keys_ref, slots), (1, 1)), load(values_ref, slots)
        if latent_queries:
            scores += dot(latent_queries[0], values, (1, 1))
        behind = positions[:, None] - seen[None]
        visible = (behind >= 0) & (behind < window) if window else behind >= 0
        if past:
            visible &= (seen < start)[None]
        scores = jnp.where(visible, scores * scale, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(1))
        weights, decay = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
        update = dot(weights.astype(queries.dtype), values)
        return new_peak, total * decay + weights.sum(1), mixed * decay[:, None] + update

    zero = jnp.zeros(tiling.queries, jnp.float32)
    peak, total, mixed = lax.fori_loop(
        begin,
        jnp.minimum(begin + share, steps),
        step,
        (zero + MASKED, zero, jnp.zeros(mixed_ref.shape, jnp.float32)),
    )
    total = jnp.where(total == 0, 1, total)  # A split with nothing to see keeps its peak, MASKED.
    mixed_ref[...] = (mixed / total[:, None]).astype(mixed_ref.dtype)
    log_total_ref[...] = peak + jnp.log(total)
