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
from jax.experimental.pallas import triton as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.pages import KVPages
from pallas_kernels.attention.reference import MASKED
from pallas_kernels.storage import from_storage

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


def attend(
    queries: Float[Array, "rows width heads head_dim"],
    pages: KVPages,
    page_table: Int[Array, "rows max_pages"],
    starts: Int[Array, " rows"],
    counts: Int[Array, " rows"],
    scale: float,
    interpret: bool,
) -> Float[Array, "rows width heads head_dim"]:
    rows, width, heads, head_dim = queries.shape
    _, page_size, kv_heads, _ = pages.keys.shape
    group = heads // kv_heads
    dim = max(pl.next_power_of_2(head_dim), _MIN_DOT)
    real = width * group
    tiling = choose_tiling(rows * kv_heads, real, dim * queries.dtype.itemsize)
    tiles = pl.cdiv(real, tiling.queries)

    grouped = queries.reshape(rows, width, kv_heads, group, head_dim).swapaxes(1, 2)
    grouped = jnp.pad(
        grouped.reshape(rows * kv_heads, real, head_dim),
        ((0, 0), (0, tiles * tiling.queries - real), (0, dim - head_dim)),
    )
    whole = pl.BlockSpec()
    mixed, log_total = pl.pallas_call(
        functools.partial(_kernel, scale=scale, group=group, page_size=page_size, tiling=tiling),
        grid=(rows * kv_heads, tiles, tiling.splits),
        in_specs=[pl.BlockSpec((None, tiling.queries, dim), lambda h, t, s: (h, t, 0))]
        + [whole] * 5,
        out_specs=[
            pl.BlockSpec((None, None, tiling.queries, dim), lambda h, t, s: (s, h, t, 0)),
            pl.BlockSpec((None, None, tiling.queries), lambda h, t, s: (s, h, t)),
        ],
        out_shape=[
            jax.ShapeDtypeStruct(
                (tiling.splits, *grouped.shape), jnp.float32 if tiling.splits > 1 else queries.dtype
            ),
            jax.ShapeDtypeStruct((tiling.splits, *grouped.shape[:2]), jnp.float32),
        ],
        compiler_params=plgpu.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages),
        interpret=interpret,
        name="paged_attention",
    )(
        grouped,
        *(part.reshape(-1, kv_heads, head_dim) for part in pages),
        page_table,
        starts,
        counts,
    )

    mixed = _merge(mixed[:, :, :real, :head_dim], log_total[:, :, :real, None])
    mixed = mixed.reshape(rows, kv_heads, width, group, head_dim).swapaxes(1, 2)
    return mixed.reshape(queries.shape).astype(queries.dtype)


def _merge(
    mixed: Float[Array, "splits *shape head_dim"], log_total: Float[Array, "splits *shape 1"]
) -> Float[Array, "*shape head_dim"]:
    """Weigh each split by its share of the softmax. Unrolled, XLA makes this a single kernel."""
    if len(mixed) == 1:
        return mixed[0]
    peak = functools.reduce(jnp.maximum, log_total)
    weights = [jnp.exp(split - peak) for split in log_total]
    return sum(map(jnp.multiply, weights, mixed)) / sum(weights, jnp.zeros(()))


def _kernel(
    queries_ref: Ref,
    keys_ref: Ref,
    values_ref: Ref,
    table_ref: Ref,
    starts_ref: Ref,
    counts_ref: Ref,
    mixed_ref: Ref,
    log_total_ref: Ref,
    *,
    scale: float,
    group: int,
    page_size: int,
    tiling: Tiling,
) -> None:
    _, kv_heads, head_dim = keys_ref.shape
    row, head = lax.div(pl.program_id(0), kv_heads), lax.rem(pl.program_id(0), kv_heads)
    queries = queries_ref[...]
    dims = jnp.arange(queries.shape[1])[None]
    precision = lax.Precision.HIGHEST if queries.dtype == jnp.float32 else None
    dot = functools.partial(
        lax.dot_general, precision=precision, preferred_element_type=jnp.float32
    )

    # This tile needs positions [0, end), and this program takes its share of those steps.
    start, count = starts_ref[row], counts_ref[row]
    first = pl.program_id(1) * tiling.queries
    positions = start + lax.div(first + jnp.arange(tiling.queries), group)
    reach = jnp.minimum(count, lax.div(first + tiling.queries - 1, group) + 1)
    end = jnp.where(first < count * group, start + reach, 0)
    steps = pl.cdiv(end, tiling.keys)
    share = pl.cdiv(steps, tiling.splits)
    begin = pl.program_id(2) * share

    def load(ref: Ref, slots: Array) -> Array:
        part = ref.at[slots[:, None], head, dims]
        if dims.size > head_dim:
            mask = jnp.broadcast_to(dims < head_dim, (tiling.keys, dims.size))
            return from_storage(plgpu.load(part, mask=mask, other=0)).astype(queries.dtype)
        return from_storage(plgpu.load(part)).astype(queries.dtype)

    def step(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = carry
        seen = index * tiling.keys + jnp.arange(tiling.keys)
        held = jnp.minimum(seen, end - 1)  # Never read through a page that the row does not own.
        slots = table_ref[row, lax.div(held, page_size)] * page_size + lax.rem(held, page_size)
        scores = dot(queries, load(keys_ref, slots), (((1,), (1,)), ((), ()))) * scale
        scores = jnp.where(seen[None] <= positions[:, None], scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(1))
        weights, decay = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
        update = dot(
            weights.astype(queries.dtype), load(values_ref, slots), (((1,), (0,)), ((), ()))
        )
        return new_peak, total * decay + weights.sum(1), mixed * decay[:, None] + update

    zero = jnp.zeros(tiling.queries, jnp.float32)
    peak, total, mixed = lax.fori_loop(
        begin,
        jnp.minimum(begin + share, steps),
        step,
        (zero + MASKED, zero, jnp.zeros(queries.shape, jnp.float32)),
    )
    total = jnp.where(total == 0, 1, total)  # A split with nothing to see keeps its peak, MASKED.
    mixed_ref[...] = (mixed / total[:, None]).astype(mixed_ref.dtype)
    log_total_ref[...] = peak + jnp.log(total)
