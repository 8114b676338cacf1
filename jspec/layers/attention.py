"""Grouped-query self-attention over a paged cache."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jspec.layers.block import AnyBlock, Block, CacheLayout, LayerOutput
from jspec.layers.fusion import Fusion
from jspec.layers.linear import Linear
from jspec.layers.norm import RMSNorm
from jspec.layers.rope import Rope
from jspec.layers.weight import Placement
from jspec.pallas_kernels import KVPages, block_attention, paged_attention, write_pages
from jspec.utils.errors import SetupError


class Unpaged(Protocol):
    """Takes the place of pages where attention has to be differentiated."""

    def write(self, keys: Array, values: Array) -> Self: ...

    def attend(
        self, queries: Array, keys: Array, values: Array, scale: float
    ) -> tuple[Array, Self]: ...


class Attention(nnx.Module):
    """If `gated`, each head's query is followed in `q_proj` by a gate for that head's output.

    `inputs` is the width that it reads, where that is not the width that it writes.
    """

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
        inputs: int | None = None,
    ) -> None:
        if heads % kv_heads:
            raise SetupError(
                f"{heads} attention heads cannot share {kv_heads} key heads. Correct config.json."
            )
        place = replace(place, split=place.split.sharing(kv_heads))
        place.share(heads, "heads", "attention heads")
        if place.split.ways() % kv_heads:  # Devices can share one key head, but not several.
            place.share(kv_heads, "heads", "key heads")
        queries, keys, inputs = heads * head_dim, kv_heads * head_dim, inputs or embed
        self.q_proj = Linear(
            (queries * (1 + gated), inputs), ("heads", "embed"), place, bias=qkv_bias
        )
        self.k_proj = Linear((keys, inputs), ("kv_heads", "embed"), place, bias=qkv_bias)
        self.v_proj = Linear((keys, inputs), ("kv_heads", "embed"), place, bias=qkv_bias)
        self.projections = Fusion("q_proj", "k_proj", "v_proj")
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
    def __call__(
        self, x: Float[Array, "rows width inputs"], block: AnyBlock, cache: KVPages | Unpaged
    ) -> LayerOutput:
        projected = (y.astype(self.place.dtype) for y in self._project(x))
        mixed, cache = block.mix(self._mix, cache, *projected)
        return LayerOutput(self.o_proj(mixed, jnp.float32), cache)

    def _project(self, x: Array) -> tuple[Array, ...]:
        return self.projections(self, x)

    def _mix(
        self, block: Block, cache: KVPages | Unpaged, *projected: Array
    ) -> tuple[Array, KVPages | Unpaged]:
        queries, keys, values = (p.reshape(*p.shape[:2], -1, self.head_dim) for p in projected)
        if self.gated:
            queries, gates = queries[:, :, ::2], queries[:, :, 1::2]
        queries = self._placed(queries, self.q_norm, block)
        heads = queries, self._placed(keys, self.k_norm, block), values
        if isinstance(cache, KVPages):
            mixed, cache = self._attend(*heads, block, cache)
        else:
            mixed, cache = cache.attend(*heads, self.scale)
        if self.gated:
            mixed *= jax.nn.sigmoid(gates.astype(jnp.float32))
        return mixed.reshape(*mixed.shape[:2], -1), cache

    def remember(
        self, x: Float[Array, "rows width inputs"], block: Block, cache: KVPages | Unpaged
    ) -> KVPages | Unpaged:
        """Cache the keys and values of `x`, and attend to nothing."""
        new = self._keys_and_values(x, block)
        if isinstance(cache, KVPages):
            return write_pages(cache, *new, *self._where(block))
        return cache.write(*new)

    def _attend(
        self, queries: Array, keys: Array, values: Array, block: Block, pages: KVPages
    ) -> tuple[Array, KVPages]:
        pages = write_pages(pages, keys, values, *self._where(block))
        mixed = paged_attention(
            queries,
            pages,
            *self._where(block),
            scale=self.scale,
            kernels=block.kernels,
            window=self.window,
            sinks=None if self.sinks is None else self.sinks.get_value(),
        )
        return mixed, pages

    def _keys_and_values(self, x: Array, block: Block) -> tuple[Array, Array]:
        keys, values = (
            y.astype(self.place.dtype).reshape(*x.shape[:2], -1, self.head_dim)
            for y in self.projections(self, x)[-2:]
        )
        return self._placed(keys, self.k_norm, block), values

    def _placed(self, heads: Array, norm: RMSNorm | None, block: Block) -> Array:
        heads = heads if norm is None else norm(heads)
        heads = heads if self.rope is None else self.rope(heads, block.positions)
        return heads.astype(self.place.dtype)

    def _where(self, block: Block) -> tuple[Array, Array, Array]:
        table = block.window_table if self.window else None
        return block.page_table if table is None else table, block.starts, block.counts


class BlockAttention(Attention):
    """A block attends to itself and to what was `remember`ed before its start. It is not cached."""

    def __init__(self, place: Placement, *, causal: bool, anchored: bool, **options: Any) -> None:
        super().__init__(place, **options)
        self.projections = Fusion("k_proj", "v_proj")  # `remember` has no use for queries.
        self.causal, self.anchored = causal, anchored

    def _project(self, x: Array) -> tuple[Array, ...]:
        return self.q_proj.partial(x), *self.projections(self, x)

    def _attend(
        self, queries: Array, keys: Array, values: Array, block: Block, pages: KVPages
    ) -> tuple[Array, KVPages]:
        mixed = block_attention(
            queries,
            keys,
            values,
            pages,
            *self._where(block),
            scale=self.scale,
            kernels=block.kernels,
            causal=self.causal,
            window=self.window,
            anchored=self.anchored,
        )
        return mixed, pages
