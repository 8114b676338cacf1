"""Attention over a paged cache, for a block of queries per row."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jspec.pallas_kernels.attention import mosaic_gpu, tpu
from jspec.pallas_kernels.attention.branches import Branches
from jspec.pallas_kernels.attention.groups import pool_groups, select_groups
from jspec.pallas_kernels.attention.moves import move_entries
from jspec.pallas_kernels.attention.pages import KVPages, single_tokens, write_entries, write_pages
from jspec.pallas_kernels.attention.problem import Attention, Tiling, attend_with
from jspec.pallas_kernels.attention.reference import soft_cap
from jspec.pallas_kernels.attention.selection import Selection, select_positions
from jspec.pallas_kernels.backend import Kernels, is_addressable, uses_tpu, uses_triton
from jspec.pallas_kernels.precision import einsum
from jspec.pallas_kernels.storage import pad_to
from jspec.pallas_kernels.tuning import XLA

__all__ = [
    "Branches",
    "KVPages",
    "Selection",
    "attend",
    "attention_kernel",
    "block_attention",
    "latent_attention",
    "move_entries",
    "paged_attention",
    "pool_groups",
    "select_groups",
    "select_positions",
    "soft_cap",
    "sparse_attention",
    "sparse_latent_attention",
    "write_entries",
    "write_pages",
]


def paged_attention(
    queries: Float[Array, "rows width heads head_dim"],
    pages: KVPages,
    page_table: Int[Array, "rows max_pages"],
    starts: Int[Array, " rows"],
    counts: Int[Array, " rows"],
    *,
    scale: float,
    kernels: Kernels,
    window: int | None = None,
    sinks: Float[Array, " heads"] | None = None,
    branches: Branches | None = None,
    cap: float | None = None,
) -> Float[Array, "rows width heads head_dim"]:
    """Query `i` of a row stands at position `starts + i`, and attends to positions up to its own.

    The first `counts` queries of a row are real, and their keys are in `pages` already. The
    results for the others mean nothing. Query head `h` reads key head `h // (heads // kv_heads)`.
    Scores, softmax and sums are in float32.

    With a `window`, a query sees only that many positions, its own included. A head's sink is one
    more score in the softmax, whose value is zero. With `branches`, a query sees only its own path.
    With a `cap`, a scaled score becomes `cap * tanh(score / cap)`.
    """
    where = pages, page_table, starts, counts
    mixed, _ = attend(
        queries, None, *where, scale, window, kernels, sinks=sinks, branches=branches, cap=cap
    )
    return mixed.astype(queries.dtype)


def block_attention(
    queries: Float[Array, "rows width heads head_dim"],
    keys: Float[Array, "rows width kv_heads head_dim"],
    values: Float[Array, "rows width kv_heads head_dim"],
    pages: KVPages,
    page_table: Int[Array, "rows max_pages"],
    starts: Int[Array, " rows"],
    counts: Int[Array, " rows"],
    *,
    scale: float,
    kernels: Kernels,
    causal: bool,
    window: int | None = None,
    anchored: bool = False,
) -> Float[Array, "rows width heads head_dim"]:
    """A whole block attends to the pages before `starts`, and to itself. It takes no pages.

    A `window` limits the distance from query to key. An `anchored` one instead gives every query
    the same `window` positions before the block.
    """
    rows, width, heads, size = queries.shape
    grouped = queries.reshape(rows, width, keys.shape[2], -1, size)
    where = pages, page_table, starts
    if window and anchored:  # All queries stand at `starts`, as further heads.
        stacked = grouped.swapaxes(1, 2).reshape(rows, 1, -1, size)
        parts = attend(
            stacked, None, *where, jnp.minimum(counts, 1), scale, window + 1, kernels, past=True
        )
        mixed, lse = (
            part.reshape(rows, keys.shape[2], width, grouped.shape[3], -1).swapaxes(1, 2)
            for part in parts
        )
    else:
        parts = attend(queries, None, *where, counts, scale, window, kernels, past=True)
        mixed, lse = (part.reshape(*grouped.shape[:-1], -1) for part in parts)

    scores = einsum("rwhgd,rthd->rwhgt", grouped.astype(jnp.float32), keys.astype(jnp.float32))
    behind = np.subtract.outer(np.arange(width), np.arange(width))[None, :, None, None]
    reach = width if anchored or not window else window
    scores = jnp.where((behind < reach) & (behind > (-1 if causal else -reach)), scores, -jnp.inf)
    # The pages count as one more key, whose score is their total and whose value is their mix.
    weights = jax.nn.softmax(jnp.concatenate([lse, scores * scale], -1))
    own = einsum("rwhgt,rthd->rwhgd", weights[..., 1:], values.astype(jnp.float32))
    return (weights[..., :1] * mixed + own).reshape(rows, width, heads, size).astype(queries.dtype)


def latent_attention(
    rope_queries: Float[Array, "rows width heads rope_dim"],
    latent_queries: Float[Array, "rows width heads latent"],
    pages: KVPages,
    page_table: Int[Array, "rows max_pages"],
    starts: Int[Array, " rows"],
    counts: Int[Array, " rows"],
    *,
    scale: float,
    kernels: Kernels,
    branches: Branches | None = None,
) -> Float[Array, "rows width heads latent"]:
    """`paged_attention` where each value, a latent, is also the greater part of its own key."""
    where = pages, page_table, starts, counts
    mixed, _ = attend(rope_queries, latent_queries, *where, scale, None, kernels, branches=branches)
    return mixed.astype(latent_queries.dtype)


def sparse_latent_attention(
    rope_queries: Float[Array, "rows width heads rope_dim"],
    latent_queries: Float[Array, "rows width heads latent"],
    pages: KVPages,
    selection: Selection,
    *,
    scale: float,
    kernels: Kernels,
) -> Float[Array, "rows width heads latent"]:
    """Each query reads only the positions selected for it."""
    return _attend_selected(rope_queries, latent_queries, pages, selection, scale, kernels)


def sparse_attention(
    queries: Float[Array, "rows width heads head_dim"],
    pages: KVPages,
    selection: Selection,
    *,
    scale: float,
    kernels: Kernels,
) -> Float[Array, "rows width heads head_dim"]:
    """The same for keys and values."""
    return _attend_selected(queries, None, pages, selection, scale, kernels)


def _attend_selected(
    queries: Array,
    latent_queries: Array | None,
    pages: KVPages,
    selection: Selection,
    scale: float,
    kernels: Kernels,
) -> Float[Array, "rows width heads value_dim"]:
    """It is ordinary attention with a row for each query, and the selection as the page table."""
    sizes, both = selection.sizes.ravel(), (queries, latent_queries)
    by_query, latents = jax.tree.map(lambda part: part.reshape(-1, 1, *part.shape[2:]), both)
    where = selection.places.reshape(len(sizes), -1), (sizes - 1).clip(0), sizes.clip(max=1)
    mixed, _ = attend(by_query, latents, pages, *where, scale, None, kernels, sparse=True)
    return mixed.reshape(*queries.shape[:3], -1).astype(queries.dtype)


def attention_kernel(
    pages: KVPages, dtype: DTypeLike, max_pages: int, kernels: Kernels
) -> Literal["tpu", "mosaic_gpu", "triton", "reference"]:
    """What attends to these pages, for queries of `dtype` and rows of `max_pages` pages."""
    if uses_tpu(kernels) and tpu.fits(pages, dtype, max_pages):
        return "tpu"
    if kernels.startswith("mosaic_gpu") and mosaic_gpu.fits(pages, dtype):
        return "mosaic_gpu"
    return "triton" if uses_triton(kernels) and all(map(is_addressable, pages)) else "reference"


def attend(
    queries: Array,
    latent_queries: Array | None,
    pages: KVPages,
    page_table: Array,
    starts: Array,
    counts: Array,
    scale: float,
    window: int | None,
    kernels: Kernels,
    *,
    past: bool = False,
    sinks: Array | None = None,
    branches: Branches | None = None,
    cap: float | None = None,
    sparse: bool = False,
) -> tuple[Float[Array, "rows width heads value_dim"], Float[Array, "rows width heads"]]:
    """The mixed values, and the logarithm of the softmax's denominator.

    With `past`, only positions before `starts` are seen. If `sparse`, the table lists single
    tokens, as a `Selection` does.
    """
    value_dim = (queries if latent_queries is None else latent_queries).shape[-1]
    queries = pad_to(queries, pages.keys.shape[-1])
    if latent_queries is not None:
        latent_queries = pad_to(latent_queries, pages.values.shape[-1])
    tiling: Tiling | None = XLA
    listed = single_tokens(pages) if sparse else pages
    if attention_kernel(listed, queries.dtype, page_table.shape[1], kernels) != "reference":
        longest = page_table.shape[1] * listed.keys.shape[1]
        reach, latent = min(window or longest, longest), latent_queries is not None
        tiling = Attention.of(kernels, queries, listed, reach, latent).choose()
    arrays = queries, latent_queries, pages, page_table, starts, counts
    sight = branches and branches.sight(window)
    mixed, lse = attend_with(
        tiling,
        *arrays,
        scale=scale,
        kernels=kernels,
        window=window,
        past=past,
        sinks=sinks,
        sight=sight,
        cap=cap,
        sparse=sparse,
    )
    return mixed[..., :value_dim], lse
