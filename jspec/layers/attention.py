"""Grouped-query self-attention over a paged cache."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jspec.layers.block import AnyBlock, Block, CacheLayout, LayerOutput
from jspec.layers.fusion import Fusion
from jspec.layers.linear import Linear
from jspec.layers.norm import RMSNorm, for_kernels
from jspec.layers.rope import Rope
from jspec.layers.weight import Placement, Weight
from jspec.pallas_kernels import (
    Heads,
    KVPages,
    block_attention,
    cache_heads,
    move_entries,
    paged_attention,
)
from jspec.utils.errors import SetupError


class Unpaged(Protocol):
    """Takes the place of pages where attention has to be differentiated."""

    def write(self, keys: Array, values: Array) -> Self: ...

    def attend(
        self, queries: Array, keys: Array, values: Array, scale: float
    ) -> tuple[Array, Self]: ...


class Attention(nnx.Module):
    """If `gated`, each head's query is followed in `q_proj` by a gate for that head's output.

    `inputs` is the width that it reads, where that is not the width that it writes. With a `cap`,
    scores are soft-capped.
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
        cap: float | None = None,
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
        self.key_scale: Weight | None = None  # For each head of an fp8 cache, if they are stored.
        self.value_scale: Weight | None = None
        self.rope, self.window, self.gated, self.cap = rope, window, gated, cap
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
        projected = self._project(x)
        mixed, cache = block.mix(self._mix, cache, projected)
        if self.value_scale is not None:
            scales = self.value_scale.get_value()
            mixed *= scales.repeat(mixed.shape[2] // len(scales))[None, None, :, None]
        if self.gated:
            mixed *= jax.nn.sigmoid(self._heads.gates(projected).astype(jnp.float32))
        return LayerOutput(self.o_proj(mixed.reshape(*x.shape[:2], -1), jnp.float32), cache)

    def keep_path(self, block: Block, cache: KVPages, path: Int[Array, "rows steps"]) -> KVPages:
        return move_entries(cache, *self._where(block), path, block.kernels)

    def _project(self, x: Float[Array, "rows width inputs"]) -> Float[Array, "rows width outputs"]:
        return self.projections.whole(self, x)

    def _mix(
        self, block: Block, cache: KVPages | Unpaged, projected: Float[Array, "rows width outputs"]
    ) -> tuple[Float[Array, "rows width heads head_dim"], KVPages | Unpaged]:
        if isinstance(cache, KVPages):
            return self._attend(projected, block, cache)
        return cache.attend(*self._heads.split(projected, block.positions), self.scale)

    def _attend(self, projected: Array, block: Block, pages: KVPages) -> tuple[Array, KVPages]:
        where, positions = self._where(block), block.branches and block.positions
        queries, pages = cache_heads(
            self._heads, projected, pages, *where, block.kernels, positions
        )
        return self._read(queries, block, pages), pages

    def _read(
        self, queries: Float[Array, "rows width heads head_dim"], block: Block, pages: KVPages
    ) -> Float[Array, "rows width heads head_dim"]:
        return paged_attention(
            queries,
            pages,
            *self._where(block),
            scale=self.scale,
            kernels=block.kernels,
            window=self.window,
            sinks=None if self.sinks is None else self.sinks.get_value(),
            branches=block.branches,
            cap=self.cap,
        )

    @property
    def _heads(self) -> Heads:
        return Heads(
            kv_heads=self.kv_heads // self.place.split.ways("kv_heads"),
            dim=self.head_dim,
            dtype=np.dtype(self.place.dtype),
            gated=self.gated,
            rope=self.rope,
            query_norm=self.q_norm and for_kernels(self.q_norm),
            key_norm=self.k_norm and for_kernels(self.k_norm),
            key_scale=None if self.key_scale is None else self.key_scale.get_value(),
            value_scale=None if self.value_scale is None else self.value_scale.get_value(),
        )

    def _where(self, block: Block) -> tuple[Array, Array, Array]:
        table = block.window_table if self.window else None
        return block.page_table if table is None else table, block.starts, block.counts


class BlockAttention(Attention):
    """A block attends to itself and to what was `remember`ed before its start. It is not cached."""

    def __init__(self, place: Placement, *, causal: bool, anchored: bool, **options: Any) -> None:
        super().__init__(place, **options)
        self.projections = Fusion("k_proj", "v_proj")  # `remember` has no use for queries.
        self.causal, self.anchored = causal, anchored

    def remember(
        self, x: Float[Array, "rows width inputs"], block: Block, cache: KVPages | Unpaged
    ) -> KVPages | Unpaged:
        """Cache the keys and values of `x`, and attend to nothing."""
        projected = self.projections.whole(self, x)
        if isinstance(cache, KVPages):
            return cache_heads(self._heads, projected, cache, *self._where(block), block.kernels)[1]
        return cache.write(*self._heads.split(projected, block.positions)[1:])

    def _project(self, x: Float[Array, "rows width inputs"]) -> Float[Array, "rows width outputs"]:
        return jnp.concatenate([self.q_proj.partial(x), self.projections.whole(self, x)], -1)

    def _attend(self, projected: Array, block: Block, pages: KVPages) -> tuple[Array, KVPages]:
        mixed = block_attention(
            *self._heads.split(projected, block.positions),
            pages,
            *self._where(block),
            scale=self.scale,
            kernels=block.kernels,
            causal=self.causal,
            window=self.window,
            anchored=self.anchored,
        )
        return mixed, pages
