"""Paged attention in plain `jnp`: an online softmax over a list of the pages in use.

An item of that list is one row's next few pages. With rows of 3, 0 and 2 items, taken two at a
time, the turns take rows (0, 0), (0, 2) and (2,). So a short or empty row never waits for a long
one, and neither the pool's size nor the longest possible context costs anything.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.pallas_kernels.attention.branches import Sight, sees
from jspec.pallas_kernels.attention.pages import KVPages, single_tokens
from jspec.pallas_kernels.precision import einsum
from jspec.pallas_kernels.storage import take

MASKED = -1e30  # Finite, so that a query with nothing to attend to yields no NaN.


def soft_cap(x: Float[Array, "*shape"], cap: float | None) -> Float[Array, "*shape"]:
    """Bent smoothly so as to stay within `cap` of zero, if there is one."""
    return cap * jnp.tanh(x * (1 / cap)) if cap else x


def _as_it_is(x: Array) -> Array:
    """On a CPU, XLA would reorder the axes of a product and gather keys one number at a time."""
    return lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda same: same)


@functools.partial(jax.jit, static_argnames=("scale", "window", "past", "cap", "sparse"))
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
    sight: Sight | None = None,
    cap: float | None = None,
    sparse: bool = False,
) -> tuple[Float[Array, "rows width heads value_dim"], Float[Array, "rows width heads"]]:
    """One item at a time stays in a CPU's cache. An accelerator needs many to fill a launch."""
    rows, width = queries.shape[:2]
    arrays = queries, latent_queries, pages, page_table, starts, counts, sight
    in_turns = functools.partial(
        attend_in_turns, scale=scale, window=window, past=past, cap=cap, sparse=sparse
    )
    many = max(min(rows, 64, 1024 // width), 8)
    return lax.platform_dependent(
        *arrays,
        cpu=functools.partial(in_turns, items=1, tokens=64),
        default=functools.partial(in_turns, items=many, tokens=128),
    )


def attend_in_turns(
    queries: Float[Array, "rows width heads key_dim"],
    latent_queries: Float[Array, "rows width heads value_dim"] | None,
    pages: KVPages,
    page_table: Int[Array, "rows max_pages"],
    starts: Int[Array, " rows"],
    counts: Int[Array, " rows"],
    sight: Sight | None = None,
    *,
    scale: float,
    window: int | None,
    past: bool,
    items: int,
    tokens: int,
    cap: float | None = None,
    sparse: bool = False,
) -> tuple[Float[Array, "rows width heads value_dim"], Float[Array, "rows width heads"]]:
    """A turn takes so many `items`, each of the whole pages that hold about `tokens`."""
    rows, width, heads, _ = queries.shape
    page_size, (kv_heads, value_dim) = (
        1 if sparse else pages.values.shape[1],
        pages.values.shape[2:],
    )
    item_pages = max(tokens // page_size, 1)
    tokens = item_pages * page_size
    least = starts if sight is None else sight[:, 0, 0] - 1  # No query stands before this.
    skipped = jnp.maximum(least - window + 1, 0) // page_size if window else jnp.zeros_like(starts)
    lengths = (starts if past else starts + counts) - skipped * page_size
    sizes = jnp.where(counts > 0, lax.div(lengths + tokens - 1, tokens), 0)
    ends = jnp.cumsum(sizes)
    columns = jnp.arange(width).reshape(1, 1, -1, 1, 1)

    def turn(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        item = index * items + jnp.arange(items)
        # Items past the list's end belong to a row past the last, and are dropped.
        row = (item[:, None] >= ends[None]).sum(1) if rows * items > 1 else jnp.zeros_like(item)

        def own(by_row: Array) -> Array:
            if items == 1:
                return lax.dynamic_slice_in_dim(by_row, row[0], 1, allow_negative_indices=False)
            return jnp.take(by_row, row, 0, mode="clip")

        def put(by_row: Array, new: Array) -> Array:
            if items == 1:
                return lax.dynamic_update_slice_in_dim(
                    by_row, new, row[0], 0, allow_negative_indices=False
                )
            return by_row.at[row].set(new, mode="drop")

        def over_row(reduce: Callable[..., Array], nothing: float, by_item: Array) -> Array:
            """Selecting, unlike a product with zero, keeps one row's NaN out of the others."""
            if items == 1:
                return by_item
            same = (row[:, None] == row[None]).reshape(items, items, 1, 1, 1, 1)
            return reduce(jnp.where(same, by_item[None], nothing), 1)

        first = own(skipped) + (item - own(ends - sizes)) * item_pages
        wanted = first[:, None] + jnp.arange(item_pages)[None]
        ids = page_table.at[row[:, None], wanted].get(mode="clip")
        held = [
            take(part, ids).astype(jnp.float32).reshape(items, tokens, kv_heads, -1)
            # If they were reshaped outside the loop, XLA would copy them for it.
            for part in (single_tokens(pages) if sparse else pages)
        ]
        held = [_as_it_is(part.swapaxes(1, 2)) for part in held]
        grouped = [
            (own(part).astype(jnp.float32) * scale)
            .reshape(items, width, kv_heads, heads // kv_heads, -1)
            .swapaxes(1, 2)
            for part in (queries, latent_queries)
            if part is not None
        ]
        products = [einsum("ihtd,ihwgd->ihtwg", *pair) for pair in zip(held, grouped, strict=False)]
        scores = jnp.moveaxis(_as_it_is(sum(products[1:], products[0])), 2, -1)
        seen = lax.broadcasted_iota(jnp.int32, scores.shape, 4)
        behind = (own(starts) - first * page_size).reshape(-1, 1, 1, 1, 1) + columns - seen
        visible = behind > columns if past else behind >= 0
        if sight is not None:
            fields = jnp.unstack(own(sight)[:, None, :, None, None], axis=-1)
            visible &= sees(fields, seen + (first * page_size).reshape(-1, 1, 1, 1, 1))
        elif window:
            visible &= behind < window
        scores = jnp.where(visible, soft_cap(scores, cap), -jnp.inf)

        peak, total, mixed = map(own, carry)
        new_peak = jnp.maximum(peak, over_row(jnp.max, MASKED, scores.max(-1, keepdims=True)))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = total * decay + over_row(jnp.sum, 0, weights.sum(-1, keepdims=True))
        mixed = mixed * decay + over_row(jnp.sum, 0, einsum("ihwgt,ihtd->ihwgd", weights, held[1]))
        return tuple(map(put, carry, (new_peak, total, mixed)))

    zero = jnp.zeros((rows, kv_heads, width, heads // kv_heads, 1), jnp.float32)
    nothing = zero + MASKED, zero, jnp.zeros((*zero.shape[:-1], value_dim), jnp.float32)
    peak, total, mixed = lax.fori_loop(0, lax.div(ends[-1] + items - 1, items), turn, nothing)
    total = jnp.where(total == 0, 1, total)
    return (
        (mixed / total).swapaxes(1, 2).reshape(rows, width, heads, value_dim),
        (peak + jnp.log(total)).swapaxes(1, 2).reshape(rows, width, heads),
    )
