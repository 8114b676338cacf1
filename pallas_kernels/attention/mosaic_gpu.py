"""Paged attention for Hopper GPUs, on Pallas's Mosaic GPU backend.

Work is divided as in `gpu`: a program takes one tile of one key head's queries, and one split of
the context. The copy engine brings pages into a ring of buffers, ahead of the tensor cores.
"""

import functools
import inspect
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from jspec.pallas_kernels.attention.branches import Sight, sees
from jspec.pallas_kernels.attention.pages import KVPages
from jspec.pallas_kernels.attention.reference import MASKED, soft_cap
from jspec.pallas_kernels.attention.tiles import by_key_head, by_query, by_query_head, merge_splits

Ref = Any
_TILE = 64  # Queries in a program, and keys in a step. `wgmma` multiplies no fewer rows.


class Tiling(NamedTuple):
    stages: int
    programs: int
    """Contexts are split until there are about so many."""


# With two stages and heads of 128, two programs fit in each of an H100's 132 cores.
CANDIDATES = Tiling(2, 264), Tiling(3, 132), Tiling(2, 528)


def fits(pages: KVPages, dtype: Any) -> bool:
    """For queries of `dtype`. A copy brings a multiple of 8 tokens, and of 128 bytes of each."""
    _, page_size, _, dim = pages.keys.shape
    same = pages.keys.shape == pages.values.shape and pages.keys.dtype == dtype
    return same and dtype != jnp.float32 and page_size % 8 == 0 and dim in (64, 128, 256)


@functools.partial(
    jax.jit, static_argnames=("scale", "window", "past", "tiling", "interpret", "cap")
)
def attend(
    queries: Float[Array, "rows width heads dim"],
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
) -> tuple[Float[Array, "rows width heads dim"], Float[Array, "rows width heads"]]:
    from jax.experimental.pallas import mosaic_gpu as plgpu  # A tenth of jspec's time to import.

    rows, width, heads, dim = queries.shape
    _, page_size, kv_heads, _ = pages.keys.shape
    group, grouped = heads // kv_heads, by_key_head(queries, kv_heads, _TILE)
    tiles = grouped.shape[2] // _TILE
    longest = pl.cdiv(page_table.shape[1] * page_size, 4 * _TILE)
    splits = max(min(tiling.programs // (rows * kv_heads * tiles), longest, 16), 1)

    def shared(*shape: int) -> Any:
        swizzled = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
        return plgpu.SMEM((*shape, _TILE, dim), queries.dtype, transforms=swizzled)

    copies = 2 * _TILE // math.gcd(page_size, _TILE)
    shape = (splits, *grouped.shape[:3])
    with jax.named_scope("mosaic_paged_attention"):
        mixed, lse = plgpu.kernel(
            functools.partial(
                _kernel,
                scale=scale,
                cap=cap,
                window=window,
                past=past,
                group=group,
                page_size=page_size,
            ),
            out_type=[
                jax.ShapeDtypeStruct((*shape, dim), jnp.float32 if splits > 1 else queries.dtype),
                jax.ShapeDtypeStruct(shape, jnp.float32),
            ],
            scratch_types=[
                shared(),
                shared(tiling.stages),
                shared(tiling.stages),
                plgpu.Barrier(),
                plgpu.Barrier(num_arrivals=copies, num_barriers=tiling.stages),
            ],
            grid=(rows, tiles, splits * kv_heads),
            grid_names=("row", "tile", "part"),
            interpret=_interpreter() if interpret else None,
        )(
            grouped,
            *(part.reshape(-1, kv_heads, dim) for part in pages),
            page_table,
            starts,
            counts,
            [] if sight is None else [by_query(sight, group, _TILE).swapaxes(1, 2)],
        )

    real = width * group
    mixed, lse = merge_splits(mixed[:, :, :, :real], lse[:, :, :, :real, None])
    return by_query_head(mixed, width, heads), by_query_head(lse, width, heads)[..., 0]


def _interpreter() -> Any:
    """It can run this kernel from jax 0.12.1 on, and has no public name."""
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams()


def _kernel(
    queries_ref: Ref,
    keys_ref: Ref,
    values_ref: Ref,
    table_ref: Ref,
    starts_ref: Ref,
    counts_ref: Ref,
    sight_refs: list[Ref],
    mixed_ref: Ref,
    log_total_ref: Ref,
    queries: Ref,
    keys: Ref,
    values: Ref,
    queries_arrived: Ref,
    arrived: Ref,
    *,
    scale: float,
    cap: float | None,
    window: int | None,
    past: bool,
    group: int,
    page_size: int,
) -> None:
    from jax.experimental.pallas import mosaic_gpu as plgpu

    (splits, _, kv_heads, _, dim), stages = mixed_ref.shape, keys.shape[0]
    row, first, part = lax.axis_index("row"), lax.axis_index("tile") * _TILE, lax.axis_index("part")
    split, head = lax.div(part, kv_heads), lax.rem(part, kv_heads)
    piece = math.gcd(page_size, _TILE)  # Tokens in a copy, all from one page.

    # This tile needs positions [oldest, end), and this program takes its share of those steps.
    start, count = starts_ref[row], counts_ref[row]
    least = sight_refs[0][row, 0, 0] - 1 if sight_refs else start + lax.div(first, group)
    oldest = jnp.maximum(least - window + 1, 0) if window else 0 * start
    end = start if past else start + jnp.minimum(count, lax.div(first + _TILE - 1, group) + 1)
    needed = (first < count * group) & (oldest < end)
    oldest -= lax.rem(oldest, piece)
    all_steps = jnp.where(needed, lax.div(end - oldest + _TILE - 1, _TILE), 0)
    share = lax.div(all_steps + splits - 1, splits)
    begin, steps = oldest + split * share * _TILE, jnp.minimum(share, all_steps - split * share)

    def fetch(step: Array | int, stage: Array | int) -> None:
        @pl.when(step < steps)
        def _() -> None:
            last = end - 1 - lax.rem(end - 1, piece)  # Never read a page that the row does not own.
            for offset in range(0, _TILE, piece):
                held = jnp.minimum(begin + step * _TILE + offset, last)
                page = table_ref[row, lax.div(held, page_size)]
                slots = pl.ds(page * page_size + lax.rem(held, page_size), piece)
                for source, buffer in (keys_ref, keys), (values_ref, values):
                    destination = buffer.at[stage, pl.ds(offset, piece)]
                    plgpu.copy_gmem_to_smem(source.at[slots, head], destination, arrived.at[stage])

    tile = row, head, pl.ds(first, _TILE)
    plgpu.copy_gmem_to_smem(queries_ref.at[tile], queries, queries_arrived)
    for stage in range(stages):
        fetch(stage, stage)
    plgpu.barrier_wait(queries_arrived)

    def across(per_query: Array, size: int) -> Array:
        return lax.broadcast_in_dim(per_query, (_TILE, size), [0])

    def iota(axis: int) -> Array:
        return plgpu.layout_cast(
            lax.broadcasted_iota(jnp.int32, (_TILE, _TILE), axis), plgpu.Layout.WGMMA
        )

    by_row = plgpu.Layout.WGMMA.reduce(1)
    whole = [()] * ("idx" in inspect.signature(plgpu.load).parameters)  # jax 0.12 takes no index.
    fields = [
        plgpu.load(ref.at[row, field, pl.ds(first, _TILE)], *whole, layout=by_row, optimized=False)
        for ref in sight_refs
        for field in range(ref.shape[1])
    ]

    def step(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = carry
        stage = lax.rem(index, stages)
        plgpu.barrier_wait(arrived.at[stage])

        def score(accumulator: Ref) -> Array:
            plgpu.wgmma(accumulator, queries, keys.at[stage].transpose((1, 0)))
            return accumulator[...]

        scores = pl.run_scoped(score, plgpu.WGMMAAccumulatorRef((_TILE, _TILE), jnp.float32))
        # Query q stands at start + q // group. Multiplying through saves the division.
        seen = iota(1) + (begin + index * _TILE - start)
        behind = iota(0) + first - seen * group
        visible = (behind >= 0) & (seen < end - start)
        if fields:
            visible &= sees([across(field, _TILE) for field in fields], seen + start)
        elif window:
            visible &= behind < window * group
        scores = soft_cap(scores, cap and cap / scale)
        scores = jnp.where(visible, scores * scale, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(1))
        weights, decay = jnp.exp(scores - across(new_peak, _TILE)), jnp.exp(peak - new_peak)

        def mix(accumulator: Ref) -> None:
            plgpu.wgmma(accumulator, weights.astype(queries.dtype), values.at[stage])

        mixed = pl.run_state(mix)(plgpu.WGMMAAccumulatorRef.init(mixed * across(decay, dim)))
        fetch(index + stages, stage)  # Both products have finished with this stage.
        return new_peak, total * decay + weights.sum(1), mixed

    def per_query(value: float) -> Array:
        return plgpu.layout_cast(jnp.full(_TILE, value, jnp.float32), by_row)

    nothing = plgpu.layout_cast(jnp.zeros((_TILE, dim), jnp.float32), plgpu.Layout.WGMMA)
    peak, total, mixed = lax.fori_loop(0, steps, step, (per_query(MASKED), per_query(0), nothing))
    total = jnp.maximum(total, 1)  # Its peak alone weighs 1, so this changes only an empty sum.
    mixed_ref[split, *tile] = (mixed / across(total, dim)).astype(mixed_ref.dtype)
    log_total_ref[split, *tile] = peak + jnp.log(total)
