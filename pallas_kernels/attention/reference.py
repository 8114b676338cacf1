"""Paged attention in plain `jnp`: an online softmax over as many pages as the longest row uses."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.pallas_kernels.attention.pages import KVPages
from jspec.pallas_kernels.precision import einsum
from jspec.pallas_kernels.storage import take

MASKED = -1e30  # Finite, so that a query with nothing to attend to yields no NaN.
_STEP_TOKENS = 64


def _as_it_is(x: Array) -> Array:
    """On a CPU, XLA would reorder the axes of a product and gather keys one number at a time."""
    return lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda same: same)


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
) -> tuple[Float[Array, "rows width heads value_dim"], Float[Array, "rows width heads"]]:
    rows, width, heads, _ = queries.shape
    _, page_size, kv_heads, value_dim = pages.values.shape
    step_pages = max(1, _STEP_TOKENS // page_size)
    step_tokens = step_pages * page_size
    grouped = [
        (part.astype(jnp.float32) * scale)
        .reshape(rows, width, kv_heads, heads // kv_heads, -1)
        .swapaxes(1, 2)
        for part in (queries, latent_queries)
        if part is not None
    ]
    steps = jnp.arange(width).reshape(1, 1, -1, 1, 1)
    positions = starts.reshape(-1, 1, 1, 1, 1) + steps
    skipped = jnp.maximum(starts - window + 1, 0) // page_size if window else jnp.zeros_like(starts)

    def step(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = carry
        first = skipped + index * step_pages
        wanted = first[:, None] + jnp.arange(step_pages)[None]
        ids = jnp.take_along_axis(page_table, wanted, 1, mode="clip")
        held = [
            take(part, ids).astype(jnp.float32).reshape(rows, step_tokens, kv_heads, -1)
            for part in pages
        ]
        held = [_as_it_is(part.swapaxes(1, 2)) for part in held]
        products = [einsum("rhtd,rhwgd->rhtwg", *pair) for pair in zip(held, grouped, strict=False)]
        scores = jnp.moveaxis(_as_it_is(sum(products[1:], products[0])), 2, -1)
        seen = lax.broadcasted_iota(jnp.int32, scores.shape, 4)
        behind = positions - first.reshape(-1, 1, 1, 1, 1) * page_size - seen
        visible = (behind > steps if past else behind >= 0) & (behind < window if window else True)
        scores = jnp.where(visible, scores, MASKED)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = total * decay + weights.sum(-1, keepdims=True)
        return new_peak, total, mixed * decay + einsum("rhwgt,rhtd->rhwgd", weights, held[1])

    longest = jnp.max(jnp.where(counts > 0, starts + counts - skipped * page_size, 1))
    zero = jnp.zeros_like(grouped[0][..., :1])
    nothing = zero + MASKED, zero, jnp.zeros((*zero.shape[:-1], value_dim), jnp.float32)
    peak, total, mixed = lax.fori_loop(0, -(-longest // step_tokens), step, nothing)
    return (
        (mixed / total).swapaxes(1, 2).reshape(rows, width, heads, value_dim),
        (peak + jnp.log(total)).swapaxes(1, 2).reshape(rows, width, heads),
    )
