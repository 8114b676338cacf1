"""Attention to entries that are each their own key and value, and that all heads share.

A query may read entries of several kinds. Each kind is attended to alone, and `merged` then gives
what one softmax over them all would have.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jspec.pallas_kernels.attention import attend
from jspec.pallas_kernels.attention.branches import Branches
from jspec.pallas_kernels.attention.pages import KVPages, write_pages
from jspec.pallas_kernels.backend import Kernels
from jspec.pallas_kernels.precision import batched_einsum

FLAG_WIDTH = 16
"""Entries are held as latents. Their keys are only flags: zeros, or NaN where one overflowed."""

Queries = Float[Array, "rows width heads dim"]


class Part(NamedTuple):
    mixed: Float[Array, "rows width heads dim"]
    lse: Float[Array, "rows width heads"]
    """The logarithm of its softmax's denominator."""


def write_shared(
    pages: KVPages,
    entries: Float[Array, "rows width dim"],
    page_table: Int[Array, "rows max_pages"],
    starts: Int[Array, " rows"],
    counts: Int[Array, " rows"],
) -> KVPages:
    entries = entries[:, :, None]
    return write_pages(pages, _flags(entries), entries, page_table, starts, counts)


def attend_to_window(
    queries: Queries,
    pages: KVPages,
    page_table: Int[Array, "rows max_pages"],
    starts: Int[Array, " rows"],
    counts: Int[Array, " rows"],
    *,
    window: int,
    sinks: Float[Array, " heads"],
    kernels: Kernels,
    branches: Branches | None,
) -> Part:
    """As `paged_attention` does."""
    where = pages, page_table, starts, counts
    options = _scale(queries), window, kernels
    return Part(*attend(_flags(queries), queries, *where, *options, sinks=sinks, branches=branches))


def attend_to_places(
    queries: Queries,
    pages: KVPages,
    places: Int[Array, "rows one_or_width most"],
    sizes: Int[Array, "rows one_or_width"],
    counts: Int[Array, " rows"],
    kernels: Kernels,
) -> Part:
    """To the first `sizes` of `places`, which a row's queries share unless each has its own.

    A place is `page * page_size + offset`, so they serve as a table of pages that hold one entry.
    """
    rows, width, heads, _ = queries.shape
    if places.shape[1] > 1:
        counts = (jnp.arange(width)[None] < counts[:, None]).ravel().astype(jnp.int32)
    grouped = queries.reshape(sizes.size, -1, *queries.shape[2:])
    where = pages, places.reshape(sizes.size, -1), sizes.ravel(), counts
    options = _scale(queries), None, kernels
    mixed, lse = attend(_flags(grouped), grouped, *where, *options, past=True, sparse=True)
    return Part(mixed.reshape(queries.shape), lse.reshape(rows, width, heads))


def attend_to_own(
    queries: Queries, entries: Float[Array, "rows n dim"], visible: Bool[Array, "#rows #width n"]
) -> Part:
    """To a few entries that are in no page."""
    scores = batched_einsum("rwhd,rnd->rwhn", queries, entries) * _scale(queries)
    scores = jnp.where(visible[:, :, None], scores, -jnp.inf)
    lse = jax.nn.logsumexp(scores, -1)
    weights = jnp.where(visible[:, :, None], jnp.exp(scores - lse[..., None]), 0)
    values = jnp.where(jnp.isfinite(entries), entries, 0)  # For the queries that do not see them.
    return Part(batched_einsum("rwhn,rnd->rwhd", weights.astype(values.dtype), values), lse)


def merged(*parts: Part) -> Float[Array, "rows width heads dim"]:
    """In float32."""
    shares = jax.nn.softmax(jnp.stack([part.lse for part in parts]), 0)[..., None]
    first, *rest = (share * part.mixed for share, part in zip(shares, parts, strict=True))
    return sum(rest, first)


def _flags(like: Float[Array, "*batch dim"]) -> Float[Array, "*batch flag_width"]:
    return lax.full_like(like, 0, shape=(*like.shape[:-1], FLAG_WIDTH))


def _scale(queries: Queries) -> float:
    return float(queries.shape[-1] ** -0.5)
