"""Paged attention for NVIDIA GPUs, on Pallas's Triton backend.

A program takes one key head of one row. Its tile holds the queries of every head in that group,
position by position, so the cache is read once for all of them. When that makes too few programs
to fill the GPU, each context is split among several, and a second kernel merges their results.
Both read and write the arrays as the model lays them out, so XLA launches nothing around them.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Bool, Float, Int

from jspec.pallas_kernels.attention.pages import KVPages
from jspec.pallas_kernels.attention.reference import MASKED
from jspec.pallas_kernels.precision import dot
from jspec.pallas_kernels.storage import from_storage

Ref = Any
_MIN_DOT = 16  # Triton's smallest operand side.
_PROGRAMS = 512  # That fill a large GPU.
_LOG2_E = math.log2(math.e)  # Scores are in bits, since a GPU raises 2 to a power in one step.


class Tiling(NamedTuple):
    queries: int
    keys: int
    splits: int
    warps: int
    stages: int


def choose_tiling(heads: int, queries: int, tokens: int, dim: int, itemsize: int) -> Tiling:
    """For `heads` key heads over all rows, each with so many queries and at most `tokens` keys.

    Tiles of 32 KiB of queries and 16 KiB of values fit the smallest shared memory, an L4's.
    """
    keys = min(max(16384 // (_padded(dim) * itemsize), _MIN_DOT), 64)
    tile = min(_padded(queries), max(32768 // (_padded(dim) * itemsize), _MIN_DOT), 128)
    splits = min(_PROGRAMS // (heads * pl.cdiv(queries, tile)), pl.cdiv(tokens, keys), 16)
    return Tiling(tile, keys, max(splits, 1), warps=8 if tile > max(keys, 16) else 4, stages=2)


@functools.partial(jax.jit, static_argnames=("scale", "window", "past", "tiling", "interpret"))
def attend(
    queries: Float[Array, "rows width heads key_dim"],
    latent_queries: Float[Array, "rows width heads value_dim"] | None,
    sinks: Float[Array, " heads"] | None,
    pages: KVPages,
    page_table: Int[Array, "rows max_pages"],
    starts: Int[Array, " rows"],
    counts: Int[Array, " rows"],
    scale: float,
    window: int | None,
    past: bool,
    tiling: Tiling | None,
    interpret: bool,
) -> tuple[Float[Array, "rows width heads value_dim"], Float[Array, "rows width heads"]]:
    rows, width, heads, _ = queries.shape
    _, page_size, kv_heads, value_dim = pages.values.shape
    per_head, tokens = width * heads // kv_heads, page_table.shape[1] * page_size
    tiling = tiling or choose_tiling(
        rows * kv_heads, per_head, tokens, value_dim, queries.dtype.itemsize
    )
    shape = (tiling.splits, rows, width, heads)
    mixed, lse = pl.pallas_call(
        functools.partial(
            _kernel, scale=scale, window=window, past=past, page_size=page_size, tiling=tiling
        ),
        grid=(rows * kv_heads, pl.cdiv(per_head, tiling.queries), tiling.splits),
        out_shape=[
            jax.ShapeDtypeStruct(
                (*shape, value_dim), jnp.float32 if tiling.splits > 1 else queries.dtype
            ),
            jax.ShapeDtypeStruct(shape, jnp.float32),
        ],
        compiler_params=triton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages),
        interpret=interpret,
        name="paged_attention" if latent_queries is None else "latent_attention",
    )(
        [part for part in (queries, latent_queries) if part is not None],
        [] if sinks is None else [sinks],
        *(part.reshape(-1, *part.shape[2:]) for part in pages),
        page_table,
        starts,
        counts,
    )
    if tiling.splits > 1:
        mixed, lse = _merge(mixed, lse, queries.dtype, interpret)
    return mixed.reshape(*shape[1:], value_dim), lse.reshape(shape[1:])


def _padded(size: int) -> int:
    return max(pl.next_power_of_2(size), _MIN_DOT)


def _vectors(
    ref: Ref, index: tuple[Any, ...], real: Bool[Array, " vectors"] | None = None
) -> tuple[Ref, Bool[Array, "vectors dim"] | None]:
    """The vectors of `ref` at `index`, widened to a power of two, and which numbers are there."""
    dims = jnp.arange(_padded(ref.shape[-1]))[None]
    index = tuple(part[:, None] if jnp.ndim(part) else part for part in index)
    view, masks = ref.at[*index, dims], [] if real is None else [real[:, None]]
    if dims.size > ref.shape[-1]:
        masks.append(dims < ref.shape[-1])
    if not masks:
        return view, None
    return view, jnp.broadcast_to(functools.reduce(jnp.logical_and, masks), view.shape)


def _load(
    ref: Ref, index: tuple[Any, ...], real: Bool[Array, " vectors"] | None = None
) -> Float[Array, "vectors dim"]:
    view, mask = _vectors(ref, index, real)
    return from_storage(triton.load(view, mask=mask, other=None if mask is None else 0))


def _kernel(
    queries_refs: list[Ref],
    sinks_refs: list[Ref],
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
    page_size: int,
    tiling: Tiling,
) -> None:
    kv_heads, (_, _, width, heads, dim) = keys_ref.shape[1], mixed_ref.shape
    row, head = lax.div(pl.program_id(0), kv_heads), lax.rem(pl.program_id(0), kv_heads)
    group, first, split = heads // kv_heads, pl.program_id(1) * tiling.queries, pl.program_id(2)
    start, count = starts_ref[row], counts_ref[row]
    members = first + jnp.arange(tiling.queries)
    columns, query_heads = lax.div(members, group), head * group + lax.rem(members, group)
    queries, *latent_queries = (
        _load(ref, (row, columns, query_heads), columns < count) for ref in queries_refs
    )

    # This tile needs positions [oldest, end), and this program takes its share of those steps.
    oldest = jnp.maximum(start + lax.div(first, group) - window + 1, 0) if window else 0
    reach = 0 if past else jnp.minimum(count, lax.div(first + tiling.queries - 1, group) + 1)
    end = jnp.where(first < count * group, jnp.maximum(start + reach, oldest), oldest)
    steps = pl.cdiv(end - oldest, tiling.keys)
    share = pl.cdiv(steps, tiling.splits)
    newest = jnp.minimum(start + columns, end - 1)

    def step(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = carry
        seen = oldest + index * tiling.keys + jnp.arange(tiling.keys)
        held = jnp.minimum(seen, end - 1)  # Never read through a page that the row does not own.
        slots = table_ref[row, lax.div(held, page_size)] * page_size + lax.rem(held, page_size)
        keys, values = (
            _load(ref, (slots, head)).astype(queries.dtype) for ref in (keys_ref, values_ref)
        )
        scores = dot(queries, keys, (1, 1))
        if latent_queries:
            scores += dot(latent_queries[0], values, (1, 1))
        visible = seen[None] <= newest[:, None]
        if window:
            visible &= seen[None] > (start + columns - window)[:, None]
        scores = jnp.where(visible, scores * (scale * _LOG2_E), -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(1))
        weights, decay = jnp.exp2(scores - new_peak[:, None]), jnp.exp2(peak - new_peak)
        update = dot(weights.astype(queries.dtype), values)
        return new_peak, total * decay + weights.sum(1), mixed * decay[:, None] + update

    total = jnp.zeros(tiling.queries, jnp.float32)
    peak, mixed = total + MASKED, jnp.zeros((tiling.queries, _padded(dim)), jnp.float32)
    for sinks_ref in sinks_refs:  # The first split starts as if it had seen the sink.
        peak = jnp.where(split == 0, sinks_ref[query_heads].astype(jnp.float32) * _LOG2_E, peak)
        total = jnp.where(split == 0, 1, total)
    last = jnp.minimum((split + 1) * share, steps)
    peak, total, mixed = lax.fori_loop(split * share, last, step, (peak, total, mixed))

    total = jnp.where(total == 0, 1, total)  # A split with nothing to see keeps its peak, MASKED.
    where, inside = (split, row, columns, query_heads), columns < width
    view, mask = _vectors(mixed_ref, where, inside)
    triton.store(view, (mixed * (1 / total)[:, None]).astype(mixed_ref.dtype), mask=mask)
    triton.store(log_total_ref.at[where], peak / _LOG2_E + jnp.log(total), mask=inside)


def _merge(
    mixed: Float[Array, "splits rows width heads dim"],
    lse: Float[Array, "splits rows width heads"],
    dtype: Any,
    interpret: bool,
) -> tuple[Float[Array, "queries dim"], Float[Array, " queries"]]:
    """Weigh each split by its share of the softmax. A program takes a few queries."""
    splits, count, dim = len(lse), lse[0].size, mixed.shape[-1]
    tile = max(512 // _padded(dim), 1)

    def kernel(parts_ref: Ref, log_totals_ref: Ref, mixed_ref: Ref, log_total_ref: Ref) -> None:
        queries = pl.program_id(0) * tile + jnp.arange(tile)
        inside = queries < count
        logs = [
            triton.load(log_totals_ref.at[split, queries], mask=inside, other=0)
            for split in range(splits)
        ]
        peak = functools.reduce(jnp.maximum, logs)
        weights = [jnp.exp(log - peak) for log in logs]
        total = functools.reduce(jnp.add, weights)
        parts = (w[:, None] * _load(parts_ref, (i, queries), inside) for i, w in enumerate(weights))
        merged = functools.reduce(jnp.add, parts) / total[:, None]
        view, mask = _vectors(mixed_ref, (queries,), inside)
        triton.store(view, merged.astype(dtype), mask=mask)
        triton.store(log_total_ref.at[queries], peak + jnp.log(total), mask=inside)

    return pl.pallas_call(
        kernel,
        grid=(pl.cdiv(count, tile),),
        out_shape=(
            jax.ShapeDtypeStruct((count, dim), dtype),
            jax.ShapeDtypeStruct((count,), jnp.float32),
        ),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=1),
        interpret=interpret,
        name="merge_splits",
    )(mixed.reshape(splits, count, dim), lse.reshape(splits, count))
