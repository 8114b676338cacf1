"""Sparse attention's indexer: the positions that each query will read."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from jspec.pallas_kernels.attention.branches import Branches, sees
from jspec.pallas_kernels.precision import batched_einsum
from jspec.pallas_kernels.storage import take

QUERIES_AT_ONCE = 512  # Each has a score for every index head and position of a step.


class Selection(NamedTuple):
    places: Int[Array, "rows width limit"]
    """As `page * page_size + offset`. Layers share page ids, so they can share a selection."""
    sizes: Int[Array, "rows width"]
    """How many places, from the first, are selected. Zero for padding."""


def select_positions(
    queries: Float[Array, "rows width heads dim"],
    head_weights: Float[Array, "rows width heads"],
    keys: Shaped[Array, "pages page_size dim"],
    page_table: Int[Array, "rows max_pages"],
    starts: Int[Array, " rows"],
    counts: Int[Array, " rows"],
    limit: int,
    branches: Branches | None = None,
) -> Selection:
    """The `limit` positions up to each query's own with the highest sum of weight * relu(q . k).

    The context is scored a step at a time, keeping the best so far, so cost follows its length.
    """
    width, page_size = queries.shape[1], keys.shape[1]
    step_pages = -(-limit // page_size)
    step_tokens = step_pages * page_size
    steps = jnp.arange(width)[None]
    places, first = starts[:, None] + steps, jnp.arange(limit)[None, None]
    positions = branches.positions if branches else places
    sizes = jnp.where(steps < counts[:, None], jnp.minimum(positions + 1, limit), 0)

    def select(row: tuple[Array, ...]) -> Array:
        queries, head_weights, table, places, length, first, sight = row

        def step(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            ids = jnp.take(table, index * step_pages + jnp.arange(step_pages), mode="clip")
            held = take(keys, ids).reshape(step_tokens, -1)[:, : queries.shape[-1]]
            scores = jax.nn.relu(batched_einsum("whd,td->wht", queries, held.astype(queries.dtype)))
            scores = (scores * head_weights[..., None]).sum(1)
            seen = index * step_tokens + lax.broadcasted_iota(jnp.int32, scores.shape, 1)
            visible = seen <= places[:, None]
            if sight is not None:
                visible &= sees(jnp.unstack(sight[:, None], axis=-1), seen)
            scores = jnp.where(visible, scores, -jnp.inf)
            scores, kept = lax.top_k(jnp.concatenate([best[0], scores], 1), limit)
            return scores, jnp.take_along_axis(jnp.concatenate([best[1], seen], 1), kept, 1)

        # A context within the limit is selected whole, with no scoring.
        needed = jnp.where(length > limit, -(-length // step_tokens), 0)
        _, chosen = lax.fori_loop(0, needed, step, (jnp.full(first.shape, -jnp.inf), first))
        return jnp.take(table, chosen // page_size, mode="clip") * page_size + chosen % page_size

    first = branches.places(first) if branches else jnp.broadcast_to(first, (*places.shape, limit))
    lengths, sight = jnp.where(counts > 0, starts + counts, 0), branches and branches.sight(None)
    rows = queries, head_weights, page_table, places, lengths, first, sight
    batch = min(max(QUERIES_AT_ONCE // width, 1), len(starts))
    return Selection(lax.map(select, rows, batch_size=batch), sizes)
