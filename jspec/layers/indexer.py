"""The indexer of sparse attention: a small scorer that picks the positions worth reading."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Shaped

from jspec.layers.block import AnyBlock, Block, CacheLayout
from jspec.layers.linear import Linear
from jspec.layers.norm import LayerNorm
from jspec.layers.rope import Rope
from jspec.layers.weight import Placement
from jspec.pallas_kernels import (
    Selection,
    matmul,
    pool_groups,
    select_groups,
    select_positions,
    write_entries,
)


class Indexer(nnx.Module):
    """The attention that holds it applies `wq_b` and `wk`, together with its own projections."""

    def __init__(
        self,
        place: Placement,
        *,
        embed: int,
        query_rank: int,
        heads: int,
        head_dim: int,
        limit: int,
        rope: Rope | None,
    ) -> None:
        self.wq_b = Linear((heads * head_dim, query_rank), (None, None), place)
        self.wk = Linear((head_dim, embed), (None, "embed"), place)
        self.k_norm = LayerNorm(head_dim, 1e-6, place)
        self.weights_proj = Linear((heads, embed), (None, "embed"), place.exact, packable=False)
        self.head_dim, self.limit, self.rope, self.place = head_dim, limit, rope, place

    def init_cache(self, layout: CacheLayout) -> Shaped[Array, "pages page_size head_dim"]:
        return self.place.pages((layout.num_pages, layout.page_size, self.head_dim), (None,))

    @jax.named_scope("indexer")
    def __call__(
        self,
        x: Float[Array, "rows width embed"],
        queries: Float[Array, "rows width heads*head_dim"],
        keys: Float[Array, "rows width head_dim"],
        block: AnyBlock,
        cache: Shaped[Array, "pages page_size head_dim"],
    ) -> tuple[Selection, Shaped[Array, "pages page_size head_dim"]]:
        """Only the order of the scores matters, so their constant factors are left out."""
        queries = queries.reshape(*x.shape[:2], -1, self.head_dim)
        queries, entries = self._prepare(x, queries, self.k_norm(keys), block)
        weights = self.weights_proj(x, jnp.float32)
        return block.mix(self._select, cache, queries.astype(self.place.dtype), entries, weights)

    def _prepare(
        self, x: Array, queries: Array, keys: Array, block: AnyBlock
    ) -> tuple[Array, Array]:
        """The queries, and what the cache is to hold."""
        assert self.rope is not None
        positions = block.positions
        return self.rope(queries, positions), self.rope(keys[:, :, None], positions)[:, :, 0]

    def _select(
        self, block: Block, cache: Array, queries: Array, keys: Array, weights: Array
    ) -> tuple[Selection, Array]:
        where = block.page_table, block.starts, block.counts
        cache = write_entries(cache, keys, *where)
        return select_positions(queries, weights, cache, *where, self.limit, block.branches), cache


class PoolingIndexer(Indexer):
    """It selects groups of so many positions, and a query also reads its own unfinished group.

    A group's key is a mean of its positions' keys, weighted in each channel by a learned gate. The
    cache holds each key with its gate, and never in fp8, which is too coarse for a gate.
    """

    def __init__(
        self, place: Placement, *, embed: int, limit: int, group: int, **sizes: Any
    ) -> None:
        super().__init__(place, embed=embed, limit=limit + group, rope=None, **sizes)
        self.index_kpool_compress_gate = place.weight((self.head_dim, embed), (None, "embed"))
        self.index_kpool_compress_ape = place.exact.weight((group, self.head_dim), (None, None))
        self.group, self.groups = group, limit // group

    def init_cache(self, layout: CacheLayout) -> Shaped[Array, "pages page_size 2*head_dim"]:
        shape = layout.num_pages, layout.page_size, 2 * self.head_dim
        return replace(self.place, cache_dtype=None).pages(shape, (None,))

    def _prepare(
        self, x: Array, queries: Array, keys: Array, block: AnyBlock
    ) -> tuple[Array, Array]:
        gates = matmul(x.astype(self.place.dtype), self.index_kpool_compress_gate.get_value())
        return queries, jnp.concatenate([keys, gates], -1)

    def _select(
        self, block: Block, cache: Array, queries: Array, keys: Array, weights: Array
    ) -> tuple[Selection, Array]:
        where, tree = (block.page_table, block.starts, block.counts), block.branches
        cache = pool_groups(cache, keys, where, self.group, self._pool, tree)
        return select_groups(queries, cache, where, self.group, self.groups, tree, weights), cache

    def _pool(
        self, members: Float[Array, "rows width group 2*head_dim"], first: Array
    ) -> Float[Array, "rows width 2*head_dim"]:
        keys, gates = jnp.split(members.astype(jnp.float32), 2, -1)
        shares = jax.nn.softmax(gates + self.index_kpool_compress_ape.get_value()[None, None], 2)
        return jnp.tile((shares * keys).sum(2), 2)
