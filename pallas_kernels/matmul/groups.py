"""Sorts tokens by expert into tiles, so that work follows the experts chosen."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from jspec.pallas_kernels.backend import Kernels


class Groups(NamedTuple):
    """Choices are numbered token by token. A tile holds choices of one expert.

    The choices [[2, 0], [2, 5], [2, 0]], in tiles of two, give the experts [0, 2, 2, 5] and the
    members [[1, 5], [0, 2], [4, 6], [3, 6]], where 6 is padding.
    """

    members: Int[Array, "tiles tile"]
    experts: Int[Array, " tiles"]
    used: Int[Array, ""]
    """How many tiles, from the first, hold anything."""


def tiling(shape: tuple[int, ...], held: int, among: int, smallest: int = 16) -> tuple[int, int]:
    """The most tiles that choices of this shape can fill, and their size.

    Tiles are about twice an expert's mean load. A kernel multiplies no fewer than 16 rows.
    """
    size = math.prod(shape)
    tile = min(max(1 << (size // among).bit_length(), smallest), 64)
    return min(size, size // tile + held), tile


def group_by_expert(
    chosen: Int[Array, "tokens choices"], num_experts: int, kernels: Kernels, among: int = 0
) -> Groups:
    """A choice of `num_experts` or more joins no tile. Choices were made `among` so many."""
    size, flat = chosen.size, chosen.ravel()
    smallest = min(len(chosen), 2) if kernels == "reference" else 16
    count, tile = tiling(chosen.shape, num_experts, among or num_experts, smallest)
    tiles = jnp.arange(count)

    loads = jnp.zeros(num_experts, jnp.int32).at[flat].add(1, mode="drop")
    spans = -(-loads // tile)
    ends, tile_ends = jnp.cumsum(loads), jnp.cumsum(spans)
    experts = jnp.minimum((tile_ends[None] <= tiles[:, None]).sum(1), num_experts - 1)
    firsts = (ends - loads - (tile_ends - spans) * tile)[experts] + tiles * tile
    ranks = firsts[:, None] + jnp.arange(tile)[None]
    members = jnp.where(ranks < ends[experts, None], jnp.argsort(flat)[ranks], size)
    return Groups(members, experts, tile_ends[-1])
