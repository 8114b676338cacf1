"""Causal attention over a paged cache, for a block of queries per row."""

from jaxtyping import Array, Float, Int

from pallas_kernels.attention import gpu, reference
from pallas_kernels.attention.pages import KVPages, write_pages
from pallas_kernels.backend import Kernels

__all__ = ["KVPages", "paged_attention", "write_pages"]


def paged_attention(
    queries: Float[Array, "rows width heads head_dim"],
    pages: KVPages,
    page_table: Int[Array, "rows max_pages"],
    starts: Int[Array, " rows"],
    counts: Int[Array, " rows"],
    *,
    scale: float,
    kernels: Kernels,
) -> Float[Array, "rows width heads head_dim"]:
    """Query `i` of a row stands at position `starts + i`, and attends to positions up to its own.

    The first `counts` queries of a row are real, and their keys are in `pages` already. The
    results for the others mean nothing. Query head `h` reads key head `h // (heads // kv_heads)`.
    Scores, softmax and sums are in float32.
    """
    if kernels == "reference":
        return reference.attend(queries, pages, page_table, starts, counts, scale)
    return gpu.attend(queries, pages, page_table, starts, counts, scale, kernels == "interpret")
