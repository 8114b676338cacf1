"""Paged attention for TPUs.

A program takes one tile of one row's queries, for every key head. It copies that row's pages in
steps, each while the step before is multiplied, and during its last step starts on the next
program's first. Scalar memory is too small for a whole page table, so it holds those two rows.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from jspec.pallas_kernels.attention.branches import Sight, sees
from jspec.pallas_kernels.attention.pages import KVPages
from jspec.pallas_kernels.attention.reference import MASKED, soft_cap
from jspec.pallas_kernels.attention.tiles import by_key_head, by_query, by_query_head
from jspec.pallas_kernels.attention.tpu_pages import as_laid_out, is_readable, read_heads
from jspec.pallas_kernels.backend import tpu_call
from jspec.pallas_kernels.precision import dot
from jspec.pallas_kernels.storage import LANES

Ref = Any
_MAX_PAGES = 2**15  # Of a row. Two rows, each buffered twice, then take half of scalar memory.
_STEP_VALUES = 2**18  # Keys' or values' numbers in a step. In float32 they take 1 MiB.


class _Spans(NamedTuple):
    """What each program reads. One more, after the last, reads nothing."""

    first_page: Int[Array, " programs+1"]
    pages: Int[Array, " programs+1"]
    start: Int[Array, " programs+1"]
    """The position of its row's first query."""
    end: Int[Array, " programs+1"]
    """Positions from here on are not seen."""


class Tiling(NamedTuple):
    queries: int
    pages: int
    """In a step."""


def candidates(queries: int, token_values: int, page_size: int) -> list[Tiling]:
    """For so many queries to each key head, and so many numbers in a token's keys or values."""
    sixteens = min(pl.cdiv(queries, 16), max(_STEP_VALUES // 32 // token_values, 1), 16)
    tile, pages = 16 * sixteens, max(min(_STEP_VALUES // token_values, 512) // page_size, 1)
    tilings = [Tiling(tile, pages), Tiling(tile, pl.cdiv(pages, 2)), Tiling(tile, 2 * pages)]
    return list(dict.fromkeys([*tilings, Tiling(16 * pl.cdiv(sixteens, 2), pages)]))


def fits(pages: KVPages, dtype: Any, max_pages: int) -> bool:
    """For queries of `dtype`, and rows of `max_pages` pages."""
    return (
        dtype != jnp.float16
        and max_pages <= _MAX_PAGES
        and all(is_readable(part) and math.prod(part.shape[1:]) <= _STEP_VALUES for part in pages)
    )


@functools.partial(
    jax.jit, static_argnames=("scale", "window", "past", "tiling", "interpret", "cap")
)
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
    tiling: Tiling,
    interpret: bool,
    sight: Sight | None = None,
    cap: float | None = None,
) -> tuple[Float[Array, "rows width heads value_dim"], Float[Array, "rows width heads"]]:
    rows, width, heads, _ = queries.shape
    _, page_size, kv_heads, value_dim = pages.values.shape
    group, step_pages = heads // kv_heads, tiling.pages
    tile = min(16 * pl.cdiv(width * group, 16), tiling.queries)
    tiles = pl.cdiv(width * group, tile)

    first = jnp.arange(tiles)[None] * tile
    start, count = jnp.broadcast_to(starts[:, None], (rows, tiles)), counts[:, None]
    least = start + first // group if sight is None else sight[:, :1, 0].repeat(tiles, 1) - 1
    oldest = jnp.maximum(least - window + 1, 0) if window else 0 * start
    end = start if past else start + jnp.minimum(count, (first + tile - 1) // group + 1)
    needed = (first < count * group) & (oldest < end)
    held = jnp.where(needed, pl.cdiv(end, page_size) - oldest // page_size, 0)
    spans = _Spans(*(jnp.pad(x.ravel(), (0, 1)) for x in (oldest // page_size, held, start, end)))

    def tile_of(dim: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, kv_heads, tile, dim), lambda p, _: (lax.div(p, tiles), 0, lax.rem(p, tiles), 0)
        )

    def sight_of(fields: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, tile, fields), lambda p, _: (lax.div(p, tiles), lax.rem(p, tiles), 0)
        )

    def table_of(ahead: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, 1, page_table.shape[1]),
            lambda p, _: (jnp.minimum(lax.div(p + ahead, tiles), rows - 1), 0, 0),
            memory_space=pltpu.SMEM,
        )

    grouped = [by_key_head(q, kv_heads, tile) for q in (queries, latent_queries) if q is not None]
    sights = [] if sight is None else [by_query(sight, group, tile)]
    views = [as_laid_out(part) for part in pages]
    lines = [step_pages * math.prod(v.shape[1:]) * v.dtype.itemsize // (4 * LANES) for v in views]
    shape = grouped[0].shape[:3]
    mixed, lse = tpu_call(
        functools.partial(
            _kernel,
            scale=scale,
            cap=cap,
            window=window,
            group=group,
            tiles=tiles,
            page_size=page_size,
        ),
        pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(rows * tiles,),
            in_specs=[
                [tile_of(part.shape[3]) for part in grouped],
                [sight_of(part.shape[2]) for part in sights],
                [table_of(0), table_of(1)],
                [pl.BlockSpec(memory_space=pl.ANY)] * 2,
            ],
            out_specs=[tile_of(value_dim), tile_of(1)],
            scratch_shapes=[
                [pltpu.VMEM((2, step_pages, *view.shape[1:]), view.dtype) for view in views],
                [pltpu.VMEM((count, LANES), jnp.uint32) for count in lines],
                [pltpu.VMEM((kv_heads, tile, dim), jnp.float32) for dim in (1, 1, value_dim)],
                pltpu.SemaphoreType.DMA((2,)),
                pltpu.SMEM((1,), jnp.int32),
            ],
        ),
        [
            jax.ShapeDtypeStruct((*shape, value_dim), queries.dtype),
            jax.ShapeDtypeStruct((*shape, 1), jnp.float32),
        ],
        parallel_axes=0,
        interpret=interpret,
        name="paged_attention" if latent_queries is None else "latent_attention",
    )(spans, grouped, sights, [page_table[:, None]] * 2, views)
    return by_query_head(mixed, width, heads), by_query_head(lse, width, heads)[..., 0]


def _kernel(
    spans: Ref,
    queries_refs: list[Ref],
    sight_refs: list[Ref],
    table_refs: list[Ref],
    pages_refs: list[Ref],
    mixed_ref: Ref,
    log_total_ref: Ref,
    buffers: list[Ref],
    words_refs: list[Ref],
    running_refs: list[Ref],
    arrived: Ref,
    slot_ref: Ref,
    *,
    scale: float,
    cap: float | None,
    window: int | None,
    group: int,
    tiles: int,
    page_size: int,
) -> None:
    program, (kv_heads, tile) = pl.program_id(0), mixed_ref.shape[:2]
    peak_ref, total_ref, sum_ref = running_refs
    dtype, step_pages = queries_refs[0].dtype, buffers[0].shape[1]
    tokens, steps = step_pages * page_size, pl.cdiv(spans.pages[program], step_pages)

    def copy(ahead: int, step: Array | int, slot: Array | int, *, wait: bool = False) -> None:
        """Start on, or wait for, a step of this program or of the one `ahead`."""
        done = step * step_pages

        @pl.loop(0, jnp.minimum(spans.pages[program + ahead] - done, step_pages))
        def _(index: Array) -> None:
            page = table_refs[ahead][0, spans.first_page[program + ahead] + done + index]
            for source, buffer in zip(pages_refs, buffers, strict=True):
                dma = pltpu.make_async_copy(
                    source.at[page], buffer.at[slot, index], arrived.at[slot]
                )
                (dma.wait if wait else dma.start)()

    @pl.when(program == 0)
    def _() -> None:
        # A short step leaves part of its buffer as it was. That gets no weight, but must be finite.
        buffers[1][...] = jnp.zeros(buffers[1].shape, buffers[1].dtype)
        slot_ref[0] = 0
        copy(0, 0, 0)

    first_slot = slot_ref[0]
    slot_ref[0] = lax.rem(first_slot + steps, 2)
    pl.when(steps == 0)(lambda: copy(1, 0, first_slot))
    for ref, value in zip(running_refs, (MASKED, 0, 0), strict=True):
        ref[...] = jnp.full(ref.shape, value, jnp.float32)
    queries = lax.rem(program, tiles) * tile + lax.broadcasted_iota(jnp.int32, (tile, 1), 0)
    positions = spans.start[program] + lax.div(queries, group)
    fields = [ref[:, i : i + 1] for ref in sight_refs for i in range(ref.shape[1])]

    @pl.loop(0, steps)
    def _(step: Array) -> None:
        slot = lax.rem(first_slot + step, 2)
        pl.when(step + 1 < steps)(lambda: copy(0, step + 1, 1 - slot))
        pl.when(step + 1 == steps)(lambda: copy(1, 0, 1 - slot))
        copy(0, step, slot, wait=True)

        seen = lax.broadcasted_iota(jnp.int32, (tile, tokens), 1)
        seen += spans.first_page[program] * page_size + step * tokens
        visible = (seen <= positions) & (seen < spans.end[program])
        if fields:
            visible &= sees(fields, seen)
        elif window:
            visible &= positions - seen < window
        held = (
            [head.astype(dtype) for head in read_heads(buffer.at[slot], words, kv_heads, tokens)]
            for buffer, words in zip(buffers, words_refs, strict=True)
        )
        for head, (keys, values) in enumerate(zip(*held, strict=True)):
            scores = dot(queries_refs[0][head], keys, (1, 1))
            if len(queries_refs) > 1:
                scores += dot(queries_refs[1][head], values, (1, 1))
            scores = soft_cap(scores, cap and cap / scale)
            scores = jnp.where(visible, scores * scale, -jnp.inf)
            peak = jnp.maximum(peak_ref[head], scores.max(1, keepdims=True))
            weights, decay = jnp.exp(scores - peak), jnp.exp(peak_ref[head] - peak)
            peak_ref[head] = peak
            total_ref[head] = total_ref[head] * decay + weights.sum(1, keepdims=True)
            sum_ref[head] = sum_ref[head] * decay + dot(weights.astype(dtype), values)

    total = jnp.where(total_ref[...] == 0, 1, total_ref[...])  # With nothing to see, MASKED stays.
    mixed_ref[...] = (sum_ref[...] / total).astype(dtype)
    log_total_ref[...] = peak_ref[...] + jnp.log(total)
