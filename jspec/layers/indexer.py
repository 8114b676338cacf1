"""The indexer of sparse attention: a small scorer that picks the positions worth reading."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Shaped

from jspec.layers.block import AnyBlock, Block, CacheLayout
from jspec.layers.linear import Linear
from jspec.layers.norm import LayerNorm
from jspec.layers.rope import Rope
from jspec.layers.weight import Placement
from jspec.pallas_kernels import Selection, select_positions, write_entries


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
        rope: Rope,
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
        queries = self.rope(queries, block.positions).astype(self.place.dtype)
        keys = self.rope(self.k_norm(keys)[:, :, None], block.positions)[:, :, 0]
        return block.mix(self._select, cache, queries, keys, self.weights_proj(x, jnp.float32))

    def _select(
        self, block: Block, cache: Array, queries: Array, keys: Array, weights: Array
    ) -> tuple[Selection, Array]:
        where = block.page_table, block.starts, block.counts
        cache = write_entries(cache, keys, *where)
        return select_positions(queries, weights, cache, *where, self.limit, block.branches), cache
