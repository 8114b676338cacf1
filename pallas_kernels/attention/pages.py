"""One layer's paged keys and values."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.storage import to_storage


class KVPages(NamedTuple):
    """Position `p` of a row is at `[page_table[row, p // page_size], p % page_size]`.

    Values are always finite. Attention gives a masked position zero weight, and zero times a NaN
    left by a rejected draft, or by the page's last owner, would be NaN.
    """

    keys: Shaped[Array, "pages page_size kv_heads head_dim"]
    values: Shaped[Array, "pages page_size kv_heads head_dim"]


def write_pages(
    pages: KVPages,
    keys: Float[Array, "rows width kv_heads head_dim"],
    values: Float[Array, "rows width kv_heads head_dim"],
    page_table: Int[Array, "rows max_pages"],
    starts: Int[Array, " rows"],
    counts: Int[Array, " rows"],
) -> KVPages:
    """Store each row's first `counts` keys and values, from position `starts` on."""
    num_pages, page_size = pages.keys.shape[:2]
    steps = jnp.arange(keys.shape[1])[None]
    index, offset = jnp.divmod(starts[:, None] + steps, page_size)
    page = jnp.take_along_axis(page_table, index, axis=1, mode="clip")
    page = jnp.where(steps < counts[:, None], page, num_pages)  # Out of range, so dropped.

    # A value that overflowed poisons its key instead: only queries that attend to it will see it.
    finite = jnp.isfinite(values)
    keys, values = jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)
    return KVPages(
        pages.keys.at[page, offset].set(to_storage(keys, pages.keys.dtype), mode="drop"),
        pages.values.at[page, offset].set(to_storage(values, pages.values.dtype), mode="drop"),
    )
