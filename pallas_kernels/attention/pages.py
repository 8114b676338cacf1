"""One layer's paged keys and values."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from jspec.pallas_kernels.attention.tpu_pages import is_interleaved
from jspec.pallas_kernels.storage import pad_to, to_storage


class KVPages(NamedTuple):
    """Position `p` of a row is at `[page_table[row, p // page_size], p % page_size]`.

    Values are always finite. Attention gives a masked position zero weight, and zero times a NaN
    left by a rejected draft, or by the page's last owner, would be NaN.

    The last axis may be wider than a key or a value, as `storage_width` says. The rest is zero.
    """

    keys: Shaped[Array, "pages page_size kv_heads key_dim"]
    values: Shaped[Array, "pages page_size kv_heads value_dim"]


def single_tokens(pages: KVPages) -> KVPages:
    """As pages of one token, whose ids are `page * page_size + offset`."""
    return KVPages(*(part.reshape(-1, 1, *part.shape[2:]) for part in pages))


def write_pages(
    pages: KVPages,
    keys: Float[Array, "rows width kv_heads key_dim"],
    values: Float[Array, "rows width kv_heads value_dim"],
    page_table: Int[Array, "rows max_pages"],
    starts: Int[Array, " rows"],
    counts: Int[Array, " rows"],
) -> KVPages:
    """Store each row's first `counts` keys and values, from position `starts` on."""
    # A value that overflowed poisons its key instead: only queries that attend to it will see it.
    finite = jnp.isfinite(values)
    poisoned = ~finite if keys.shape == values.shape else ~finite.all(-1, keepdims=True)
    where = page_table, starts, counts
    return KVPages(
        write_entries(pages.keys, jnp.where(poisoned, jnp.nan, keys), *where),
        write_entries(pages.values, jnp.where(finite, values, 0), *where),
    )


def write_entries(
    pages: Shaped[Array, "pages page_size *entry"],
    entries: Float[Array, "rows width *entry"],
    page_table: Int[Array, "rows max_pages"],
    starts: Int[Array, " rows"],
    counts: Int[Array, " rows"],
) -> Shaped[Array, "pages page_size *entry"]:
    steps = jnp.arange(entries.shape[1])[None]
    where = locate(pages, page_table, starts[:, None] + steps, steps < counts[:, None])
    return write_stored(pages, to_storage(pad_to(entries, pages.shape[-1]), pages.dtype), *where)


def locate(
    pages: Shaped[Array, "pages page_size *entry"],
    page_table: Int[Array, "rows max_pages"],
    places: Int[Array, "rows width"],
    wanted: Bool[Array, "rows width"],
) -> tuple[Int[Array, "rows width"], Int[Array, "rows width"]]:
    """Their pages and offsets. One that is not `wanted` gets a page past the end."""
    index, offset = jnp.divmod(places, pages.shape[1])
    page = jnp.take_along_axis(page_table, index, axis=1, mode="clip")
    return jnp.where(wanted, page, len(pages)), offset


def read_stored(
    pages: Shaped[Array, "pages page_size *entry"],
    page: Int[Array, "rows width"],
    offset: Int[Array, "rows width"],
) -> Shaped[Array, "rows width *entry"]:
    return _as_held(
        pages,
        lambda pages: pages[page, offset],
        lambda pages: pages.swapaxes(1, 2)[_each_head(pages, page, offset)],
    )


def write_stored(
    pages: Shaped[Array, "pages page_size *entry"],
    stored: Shaped[Array, "rows width *entry"],
    page: Int[Array, "rows width"],
    offset: Int[Array, "rows width"],
) -> Shaped[Array, "pages page_size *entry"]:
    def by_head(pages: Array) -> Array:
        where = _each_head(pages, page, offset)
        return pages.swapaxes(1, 2).at[where].set(stored, mode="drop").swapaxes(1, 2)

    return _as_held(pages, lambda pages: pages.at[page, offset].set(stored, mode="drop"), by_head)


def _as_held(
    pages: Array, by_token: Callable[[Array], Array], by_head: Callable[[Array], Array]
) -> Array:
    """A TPU would reorder the whole cache to bring a token's heads together."""
    if pages.ndim == 3 or is_interleaved(pages):
        return by_token(pages)
    return lax.platform_dependent(pages, tpu=by_head, default=by_token)


def _each_head(pages: Array, page: Array, offset: Array) -> tuple[Array, Array, Array]:
    return page[..., None], jnp.arange(pages.shape[2])[None, None], offset[..., None]
