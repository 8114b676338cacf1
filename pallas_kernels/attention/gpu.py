"""Paged attention for NVIDIA GPUs, on Pallas's Triton backend.

A program takes one key head of one row. Its tile holds the queries of every head in that group,
position by position, so the cache is read once for all of them. When that makes too few programs
to fill the GPU, each context is split among several, and a second kernel merges their results.
Both read and write the arrays as the model lays them out, so XLA launches nothing around them.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Bool, Float, Int

from jspec.pallas_kernels.attention.branches import Sight, sees
from jspec.pallas_kernels.attention.pages import KVPages
from jspec.pallas_kernels.attention.reference import MASKED, soft_cap
from jspec.pallas_kernels.precision import dot
from jspec.pallas_kernels.storage import from_storage

Ref = Any
_MIN_DOT = 16  # Triton's smallest operand side.
_LOG2_E = math.log2(math.e)  # Scores are in bits, since a GPU raises 2 to a power in one step.


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    programs: int
    """Contexts are split until there are about so many programs, but at most `splits` ways."""
    splits: int = 16
    stages: int = 2


def candidates(heads: int, queries: int, dim: int, itemsize: int, *, latent: bool) -> list[Tiling]:
    """For `heads` key heads over all rows, each with so many queries, and values of `dim`.

    The first fits the smallest shared memory, an L4's, and all fit an A100's.
    """
    size = _padded(dim) * itemsize
    # A latent is both key and value, which leaves its queries more room.
    most = 64 if latent and itemsize == 2 and size <= 1024 else min(32768 // size, 128)
    tile, keys = min(_padded(queries), max(most, _MIN_DOT)), min(max(16384 // size, _MIN_DOT), 64)
    warps = 8 if tile * _padded(dim) > 8192 else 4
    first = Tiling(tile, keys, warps, programs=min(16384 // tile, 512))
    tiles = [first._replace(stages=3), first._replace(keys=2 * keys)]
    if tile > 32:
        tiles.append(first._replace(queries=tile // 2, warps=4))
    if keys > _MIN_DOT:
        tiles.append(first._replace(keys=keys // 2, stages=4))
    if tile == 128 < queries:
        tiles.append(first._replace(queries=256, keys=keys // 2, warps=16))
    programs = heads * pl.cdiv(queries, tile)
    shares = [first._replace(programs=first.programs * n // 16, splits=n) for n in (16, 8, 32, 1)]
    # Of those that come to the same number of splits, only the first is kept.
    distinct = {_splits(share, programs): share for share in reversed(shares)}
    shares = [share for share in shares[1:] if share in distinct.values()]
    return [first, *filter(None, itertools.chain(*itertools.zip_longest(shares, tiles)))]


def _splits(tiling: Tiling, programs: int) -> int:
    return min(max(tiling.programs // programs, 1), tiling.splits)


@functools.partial(
    jax.jit, static_argnames=("scale", "window", "past", "tiling", "interpret", "cap")
)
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
    tiling: Tiling,
    interpret: bool,
    sight: Sight | None = None,
    cap: float | None = None,
) -> tuple[Float[Array, "rows width heads value_dim"], Float[Array, "rows width heads"]]:
    rows, width, heads, _ = queries.shape
    _, page_size, kv_heads, value_dim = pages.values.shape
    tiles = pl.cdiv(width * heads // kv_heads, tiling.queries)
    most_steps = pl.cdiv(page_table.shape[1] * page_size, tiling.keys)
    tiling = tiling._replace(splits=min(_splits(tiling, rows * kv_heads * tiles), most_steps))
    shape = (tiling.splits, rows, width, heads)
    mixed, lse = pl.pallas_call(
        functools.partial(
            _kernel,
            scale=scale,
            cap=cap,
            window=window,
            past=past,
            page_size=page_size,
            tiling=tiling,
        ),
        grid=(rows * kv_heads, tiles, tiling.splits),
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
        sight,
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
    sight_ref: Ref | None,
    mixed_ref: Ref,
    log_total_ref: Ref,
    *,
    scale: float,
    cap: float | None,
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

    least, fields = start + lax.div(first, group), []  # No query stands before `least`.
    if sight_ref is not None:
        least, own = sight_ref[row, 0, 0] - 1, jnp.minimum(columns, width - 1)
        fields = [sight_ref[row, own, field][:, None] for field in range(sight_ref.shape[2])]

    # This tile needs positions [oldest, end), and this program takes its share of those steps.
    oldest = jnp.maximum(least - window + 1, 0) if window else 0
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
        if fields:
            visible &= sees(fields, seen[None])
        elif window:
            visible &= seen[None] > (start + columns - window)[:, None]
        scores = soft_cap(scores, cap and cap / scale)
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
