"""Multi-head latent attention, dense or sparse.

One latent per token is cached, for all heads. It is never expanded: each head's key matrix is
absorbed into its query, and its value matrix is applied after the latents are mixed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, Shaped

from jspec.layers.block import AnyBlock, Block, CacheLayout, LayerOutput
from jspec.layers.fusion import Fusion
from jspec.layers.indexer import Indexer
from jspec.layers.linear import Linear
from jspec.layers.norm import RMSNorm
from jspec.layers.rope import Rope
from jspec.layers.weight import Placement
from jspec.pallas_kernels import (
    KVPages,
    Selection,
    batched_einsum,
    latent_attention,
    move_entries,
    sparse_latent_attention,
    write_pages,
)


class LatentCache(NamedTuple):
    pages: KVPages
    """Of one head, whose keys are the rotated part and whose values are the latents.

    Where nothing is rotated, a key is one zero: `write_pages` needs it to mark an overflow.
    """
    index_keys: Shaped[Array, "pages page_size head_dim"] | None


class LatentAttention(nnx.Module):
    """It is sparse if its block brings a selection, or else if it has an `indexer` to make one.

    With `shares`, it hands that selection on. `eps` is that of its two inner norms.
    """

    def __init__(
        self,
        place: Placement,
        *,
        embed: int,
        heads: int,
        query_rank: int | None,
        latent: int,
        plain_dim: int,
        rope_dim: int,
        value_dim: int,
        rope: Rope | None,
        scale: float,
        bias: bool,
        eps: float = 1e-6,
        indexer: Indexer | None = None,
        shares: bool = False,
    ) -> None:
        self.heads = place.share(heads, "heads", "attention heads")  # On this device.
        rank = query_rank or 0
        self.q_a_proj = Linear((rank, embed), (None, "embed"), place, bias=bias) if rank else None
        self.q_a_layernorm = RMSNorm(rank, eps, place) if rank else None
        self.q_b_proj = Linear(
            (heads * (plain_dim + rope_dim), query_rank or embed), ("heads", None), place
        )
        self.kv_a_proj_with_mqa = Linear(
            (latent + rope_dim, embed), (None, "embed"), place, bias=bias
        )
        self.kv_a_layernorm = RMSNorm(latent, eps, place)
        # Never packed: absorbing sums over its outputs, and scales run along its inputs.
        self.w_keys = place.weight((heads * plain_dim, latent), ("heads", None))
        self.w_values = place.weight((heads * value_dim, latent), ("heads", None))
        self.o_proj = Linear((embed, heads * value_dim), ("embed", "heads"), place, bias=bias)
        self.indexer, self.shares = indexer, shares
        index_keys, index_queries = (["indexer.wk"], ["indexer.wq_b"]) if indexer else ([], [])
        self.inputs = Fusion("q_a_proj" if rank else "q_b_proj", "kv_a_proj_with_mqa", *index_keys)
        self.queries = Fusion("q_b_proj", *index_queries) if rank else None
        self.latent, self.plain_dim, self.rope_dim = latent, plain_dim, rope_dim
        self.rope, self.scale, self.place = rope, scale, place
        self.widest = self.heads * (latent + rope_dim)

    def init_cache(self, layout: CacheLayout) -> LatentCache:
        keys, values = (
            self.place.pages((layout.num_pages, layout.page_size, 1, size), (None, None))
            for size in (self.rope_dim or 1, self.latent)
        )
        index_keys = None if self.indexer is None else self.indexer.init_cache(layout)
        return LatentCache(KVPages(keys, values), index_keys)

    @jax.named_scope("latent_attention")
    def __call__(
        self, x: Float[Array, "rows width embed"], block: AnyBlock, cache: LatentCache
    ) -> LayerOutput:
        (pages, index_keys), selection = cache, block.selection
        dtype = self.place.dtype
        queries, latents, *from_input = (y.astype(dtype) for y in self.inputs(self, x))
        if self.queries is not None and self.q_a_layernorm is not None:
            compressed = self.q_a_layernorm(queries)
            queries, *from_query = (y.astype(dtype) for y in self.queries(self, compressed))
            if selection is None and self.indexer is not None and index_keys is not None:
                [asked], [offered] = from_query, from_input
                selection, index_keys = self.indexer(x, asked, offered, block, index_keys)

        latents, keys = jnp.split(latents[:, :, None], [self.latent], -1)
        latents, keys = self.kv_a_layernorm(latents), self._rotate(keys, block)
        new = keys.astype(dtype), latents.astype(dtype)
        queries = queries.reshape(*x.shape[:2], self.heads, -1)
        plain, rotary = jnp.split(queries, [self.plain_dim], -1)
        both = (
            self._rotate(rotary, block).astype(dtype),
            self._by_head("rwhd,hdl->rwhl", plain, self.w_keys.get_value()).astype(dtype),
        )
        mixed, pages = block.mix(self._attend, pages, both, new, selection)
        values = self._by_head("rwhl,hdl->rwhd", mixed, self.w_values.get_value())
        y = self.o_proj(values.reshape(*x.shape[:2], -1), jnp.float32)
        return LayerOutput(y, LatentCache(pages, index_keys), selection if self.shares else None)

    def keep_path(
        self, block: Block, cache: LatentCache, path: Int[Array, "rows steps"]
    ) -> LatentCache:
        where = block.page_table, block.starts, block.counts
        return move_entries(cache, *where, path, block.kernels)

    def _attend(
        self,
        block: Block,
        pages: KVPages,
        both: tuple[Array, Array],
        new: tuple[Array, Array],
        selection: Selection | None,
    ) -> tuple[Array, KVPages]:
        where = block.page_table, block.starts, block.counts
        if selection is not None and block.tokens.size == 1:
            # XLA would write a lone token into two copies of the pages, one for the sparse read.
            new = jax.tree.map(lambda part: jnp.pad(part, ((0, 0), (0, 1), (0, 0), (0, 0))), new)
        pages = write_pages(pages, *new, *where)
        if selection is None:
            mixed = latent_attention(
                *both,
                pages,
                *where,
                scale=self.scale,
                kernels=block.kernels,
                branches=block.branches,
            )
        else:
            mixed = sparse_latent_attention(
                *both, pages, selection, scale=self.scale, kernels=block.kernels
            )
        return mixed, pages

    def _rotate(self, x: Float[Array, "rows width heads rope_dim"], block: AnyBlock) -> Array:
        return jnp.zeros((*x.shape[:3], 1)) if self.rope is None else self.rope(x, block.positions)

    def _by_head(self, subscripts: str, x: Array, weight: Array) -> Array:
        return batched_einsum(subscripts, x, weight.reshape(self.heads, -1, self.latent))
