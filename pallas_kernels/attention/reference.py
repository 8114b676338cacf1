"""Paged attention in plain `jnp`: an online softmax over as many pages as the longest row uses."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.pages import KVPages
from pallas_kernels.storage import take

MASKED = -1e30  # Finite, so that a query with nothing to attend to yields no NaN.
_STEP_TOKENS = 64

_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def attend(
    queries: Float[Array, "rows width heads head_dim"],
    pages: KVPages,
    page_table: Int[Array, "rows max_pages"],
    starts: Int[Array, " rows"],
    counts: Int[Array, " rows"],
    scale: float,
) -> Float[Array, "rows width heads head_dim"]:
    rows, width, _, head_dim = queries.shape
    _, page_size, kv_heads, _ = pages.keys.shape
    step_pages = max(1, _STEP_TOKENS // page_size)
    step_tokens = step_pages * page_size
    grouped = queries.astype(jnp.float32).reshape(rows, width, kv_heads, -1, head_dim) * scale
    grouped = grouped.transpose(0, 2, 1, 3, 4)
    positions = (starts[:, None] + jnp.arange(width)[None])[:, None, :, None, None]

    def step(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = carry
        ids = jnp.take(page_table, index * step_pages + jnp.arange(step_pages), 1, mode="clip")
        keys, values = (
            take(part, ids).astype(jnp.float32).reshape(rows, step_tokens, kv_heads, head_dim)
            for part in pages
        )
        scores = _einsum("rhwgd,rthd->rhwgt", grouped, keys)
        seen = index * step_tokens + lax.broadcasted_iota(jnp.int32, scores.shape, 4)
        scores = jnp.where(seen <= positions, scores, MASKED)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = total * decay + weights.sum(-1, keepdims=True)
        return new_peak, total, mixed * decay + _einsum("rhwgt,rthd->rhwgd", weights, values)

    longest = jnp.max(jnp.where(counts > 0, starts + counts, 1))
    zero = jnp.zeros_like(grouped[..., :1])
    _, total, mixed = lax.fori_loop(
        0, -(-longest // step_tokens), step, (zero + MASKED, zero, jnp.zeros_like(grouped))
    )
    return (mixed / total).transpose(0, 2, 1, 3, 4).reshape(queries.shape).astype(queries.dtype)
