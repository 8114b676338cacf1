"""Grouped-query self-attention over a paged cache."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jspec.errors import SetupError
from jspec.layers.block import Block, CacheLayout, Mixed
from jspec.layers.linear import Linear
from jspec.layers.norm import RMSNorm
from jspec.layers.rope import Rope
from jspec.layers.weight import Placement
from pallas_kernels import KVPages, paged_attention, write_pages


class Attention(nnx.Module):
    """If `gated`, each head's query is followed in `q_proj` by a gate for that head's output."""

    def __init__(
        self,
        place: Placement,
        *,
        embed: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        qkv_bias: bool,
        output_bias: bool,
        rope: Rope | None = None,
        qk_norm: Callable[[int], RMSNorm] | None = None,
        scale: float | None = None,
        window: int | None = None,
        sinks: bool = False,
        gated: bool = False,
    ) -> None:
        if heads % kv_heads:
            raise SetupError(
                f"{heads} attention heads cannot share {kv_heads} key heads. Correct config.json."
            )
        place = replace(place, split=place.split.sharing(kv_heads))
        place.share(heads, "heads", "attention heads")
        if place.split.ways() % kv_heads:  # Devices can share one key head, but not several.
            place.share(kv_heads, "heads", "key heads")
        queries, keys = heads * head_dim, kv_heads * head_dim
        self.q_proj = Linear(
            (queries * (1 + gated), embed), ("heads", "embed"), place, bias=qkv_bias
        )
        self.k_proj = Linear((keys, embed), ("kv_heads", "embed"), place, bias=qkv_bias)
        self.v_proj = Linear((keys, embed), ("kv_heads", "embed"), place, bias=qkv_bias)
        self.o_proj = Linear((embed, queries), ("embed", "heads"), place, bias=output_bias)
        self.q_norm, self.k_norm = (qk_norm(head_dim) if qk_norm else None for _ in "qk")
        self.sinks = place.exact.weight((heads,), ("heads",)) if sinks else None
        self.rope, self.window, self.gated = rope, window, gated
        self.scale = head_dim**-0.5 if scale is None else scale
        self.kv_heads, self.head_dim = kv_heads, head_dim
        self.place = place

    def init_cache(self, layout: CacheLayout) -> KVPages:
        pages = (self.window and layout.window_pages) or layout.num_pages
        shape = (pages, layout.page_size, self.kv_heads, self.head_dim)
        return KVPages(*(self.place.pages(shape, ("kv_heads", "head_dim")) for _ in "kv"))

    @jax.named_scope("attention")
    def __call__(self, x: Float[Array, "rows width embed"], block: Block, cache: KVPages) -> Mixed:
        queries, keys, values = (
            projection(x).reshape(*x.shape[:2], -1, self.head_dim)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.gated:
            queries, gates = queries[:, :, ::2], queries[:, :, 1::2]
        if self.q_norm is not None and self.k_norm is not None:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        if self.rope is not None:
            queries, keys = self.rope(queries, block.positions), self.rope(keys, block.positions)

        table = block.window_table if self.window else None
        where = block.page_table if table is None else table, block.starts, block.counts
        cache = write_pages(cache, keys.astype(values.dtype), values, *where)
        mixed = paged_attention(
            queries.astype(values.dtype),
            cache,
            *where,
            scale=self.scale,
            kernels=block.kernels,
            window=self.window,
            sinks=None if self.sinks is None else self.sinks.get_value(),
        )
        if self.gated:
            mixed *= jax.nn.sigmoid(gates.astype(jnp.float32))
        return Mixed(self.o_proj(mixed.reshape(*x.shape[:2], -1), jnp.float32), cache)
