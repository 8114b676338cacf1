"""Attention that reads only some groups of positions, which an indexer picks by their mean keys."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, Shaped

from jspec.layers.attention import Attention
from jspec.layers.block import AnyBlock, Block, CacheLayout, LayerOutput
from jspec.layers.linear import Linear
from jspec.layers.norm import RMSNorm
from jspec.layers.rope import Rope
from jspec.layers.weight import Placement
from jspec.pallas_kernels import (
    KVPages,
    Selection,
    pool_groups,
    select_groups,
    sparse_attention,
    write_pages,
)

IndexKeys = Shaped[Array, "pages page_size head_dim"]


class MeanIndexer(nnx.Module):
    """It picks `budget` positions in whole groups, and adds the query's own unfinished group."""

    def __init__(
        self,
        place: Placement,
        *,
        embed: int,
        heads: int,
        head_dim: int,
        budget: int,
        group: int,
        rope: Rope,
        norm: Callable[[int], RMSNorm],
    ) -> None:
        self.index_qk_proj = Linear(((heads + 1) * head_dim, embed), (None, "embed"), place)
        self.q_layernorm, self.k_layernorm = norm(head_dim), norm(head_dim)
        self.head_dim, self.group, self.rope = head_dim, group, rope
        self.widest = self.selected = budget + group
        self.place = replace(place, cache_dtype=None)  # Keys are cached before their norm.

    def init_cache(self, layout: CacheLayout) -> IndexKeys:
        return self.place.pages((layout.num_pages, layout.page_size, self.head_dim), (None,))

    @jax.named_scope("indexer")
    def __call__(
        self, x: Float[Array, "rows width embed"], block: AnyBlock, cache: IndexKeys
    ) -> tuple[Selection, IndexKeys]:
        heads = self.index_qk_proj(x).reshape(*x.shape[:2], -1, self.head_dim)
        queries = self.rope(self.q_layernorm(heads[:, :, :-1]), block.positions)
        return block.mix(self._select, cache, queries.astype(self.place.dtype), heads[:, :, -1])

    def _select(
        self, block: Block, cache: IndexKeys, queries: Array, keys: Array
    ) -> tuple[Selection, IndexKeys]:
        where, limit = (block.page_table, block.starts, block.counts), self.selected // self.group
        cache = pool_groups(cache, keys, where, self.group, self._pool, block.branches)
        return select_groups(queries, cache, where, self.group, limit - 1, block.branches), cache

    def _pool(
        self, keys: Float[Array, "rows width group head_dim"], firsts: Int[Array, "rows width"]
    ) -> Float[Array, "rows width head_dim"]:
        mean = keys.astype(jnp.float32).mean(2, keepdims=True)
        return self.rope(self.k_layernorm(mean), firsts)[:, :, 0]


class SparseCache(NamedTuple):
    pages: KVPages
    index_keys: IndexKeys


class SparseAttention(Attention):
    """It takes its block's selection, if that has one. With `shares`, it hands its own on."""

    def __init__(
        self, place: Placement, *, indexer: MeanIndexer, shares: bool, **options: Any
    ) -> None:
        super().__init__(place, **options)
        self.indexer, self.shares = indexer, shares

    def init_cache(self, layout: CacheLayout) -> Any:
        return SparseCache(super().init_cache(layout), self.indexer.init_cache(layout))

    def __call__(
        self, x: Float[Array, "rows width embed"], block: AnyBlock, cache: Any
    ) -> LayerOutput:
        (pages, index_keys), selection = cache, block.selection
        if selection is None:
            selection, index_keys = self.indexer(x, block, index_keys)
        y, pages, _ = super().__call__(x, replace(block, selection=selection), pages)
        return LayerOutput(y, SparseCache(pages, index_keys), selection if self.shares else None)

    def _attend(self, projected: Array, block: Block, pages: KVPages) -> tuple[Array, KVPages]:
        if block.tokens.size > 1 or block.kernels != "reference":
            return super()._attend(projected, block, pages)
        # XLA would write a lone token into two copies of the pages, one for the sparse read.
        queries, *new = self._heads.split(projected, block.positions)
        keys, values = (jnp.pad(part, ((0, 0), (0, 1), (0, 0), (0, 0))) for part in new)
        pages = write_pages(pages, keys, values, *self._where(block))
        return self._read(queries, block, pages), pages

    def _read(
        self, queries: Float[Array, "rows width heads head_dim"], block: Block, pages: KVPages
    ) -> Float[Array, "rows width heads head_dim"]:
        """A row that leaves nothing out is attended to as usual: its queries share each read."""
        assert block.selection is not None
        places, sizes = block.selection
        is_sparse = (block.real & (sizes <= block.positions)).any(1)
        dense = replace(block, counts=jnp.where(is_sparse, 0, block.counts))
        selection = Selection(places, jnp.where(is_sparse[:, None], sizes, 0))
        return jnp.where(
            is_sparse[:, None, None, None],
            sparse_attention(queries, pages, selection, scale=self.scale, kernels=block.kernels),
            super()._read(queries, dense, pages),
        )
