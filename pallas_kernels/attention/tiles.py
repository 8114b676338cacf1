"""Queries as the TPU and Mosaic GPU kernels take them: by key head, and position by position.

With two query heads to a key head, its queries are (position 0, head 0), (0, 1), (1, 0), and so on.
"""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jspec.pallas_kernels.attention.branches import Sight


def by_key_head(
    queries: Float[Array, "rows width heads dim"], kv_heads: int, tile: int
) -> Float[Array, "rows kv_heads queries dim"]:
    """Padded with zeros to whole tiles."""
    rows, width, _, dim = queries.shape
    grouped = queries.reshape(rows, width, kv_heads, -1, dim).swapaxes(1, 2)
    grouped = grouped.reshape(rows, kv_heads, -1, dim)
    return jnp.pad(grouped, ((0, 0), (0, 0), (0, -grouped.shape[2] % tile), (0, 0)))


def by_query(sight: Sight, group: int, tile: int) -> Int[Array, "rows queries fields"]:
    """It is the same for every key head."""
    return by_key_head(sight[:, :, None].repeat(group, 2), 1, tile)[:, 0]


def by_query_head(
    results: Float[Array, "rows kv_heads queries dim"], width: int, heads: int
) -> Float[Array, "rows width heads dim"]:
    rows, kv_heads, _, dim = results.shape
    results = results[:, :, : width * heads // kv_heads].reshape(rows, kv_heads, width, -1, dim)
    return results.swapaxes(1, 2).reshape(rows, width, heads, dim)


def merge_splits(
    mixed: Float[Array, "splits *shape value_dim"], lse: Float[Array, "splits *shape 1"]
) -> tuple[Float[Array, "*shape value_dim"], Float[Array, "*shape 1"]]:
    """Weigh each split by its share of the softmax. Unrolled, XLA makes this a single kernel."""
    if len(mixed) == 1:
        return mixed[0], lse[0]
    peak = functools.reduce(jnp.maximum, lse)
    weights = [jnp.exp(split - peak) for split in lse]
    total = sum(weights, jnp.zeros(()))
    return sum(map(jnp.multiply, weights, mixed)) / total, peak + jnp.log(total)
