"""Attention as the tuner sees it: its shape, its candidates, and inputs to time."""

import re
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jspec.pallas_kernels.attention import gpu, mosaic_gpu, reference, tpu
from jspec.pallas_kernels.attention.branches import Sight
from jspec.pallas_kernels.attention.pages import KVPages, single_tokens
from jspec.pallas_kernels.backend import Kernels, is_interpreted, uses_tpu
from jspec.pallas_kernels.storage import to_storage
from jspec.pallas_kernels.tuning import XLA, Problem, size_class

Tiling = gpu.Tiling | mosaic_gpu.Tiling | tpu.Tiling
_CONTEXT = 1024  # Tokens before the queries, in the rows that are timed.
_POOL = 2**16  # Tokens, over all of those rows. That is far more than any device's cache holds.
_QUERIES = 4096  # Over all rows. More fill a device no better.


@dataclass(frozen=True)
class Attention(Problem[Tiling]):
    dtype: str
    storage: str
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    latent: bool
    page_size: int
    rows: int
    width: int
    context: int
    mosaic: bool
    """Whether the Mosaic GPU kernel can take it."""

    @classmethod
    def of(
        cls,
        kernels: Kernels,
        queries: Float[Array, "rows width heads key_dim"],
        pages: KVPages,
        reach: int,
        latent: bool,
    ) -> Self:
        """No query sees more than `reach` positions."""
        rows, width, heads, key_dim = queries.shape
        _, page_size, kv_heads, value_dim = pages.values.shape
        width = 1 << (width - 1).bit_length()
        on_hopper = kernels.startswith("mosaic_gpu") or (kernels == "pallas" and _is_for_hopper())
        return cls(
            kernels,
            queries.dtype.name,
            pages.keys.dtype.name,
            heads,
            kv_heads,
            key_dim,
            value_dim,
            latent,
            page_size,
            size_class(rows, most=min(max(_QUERIES // width, 1), 256)),
            width,
            size_class(reach, most=_CONTEXT),
            mosaic=on_hopper and not latent and mosaic_gpu.fits(pages, queries.dtype),
        )

    def candidates(self) -> list[Tiling | None]:
        queries = self.width * self.heads // self.kv_heads
        if uses_tpu(self.kernels):
            token_values = self.kv_heads * max(self.key_dim, self.value_dim)
            return [*tpu.candidates(queries, token_values, self.page_size), XLA]
        mosaic = mosaic_gpu.CANDIDATES if self.mosaic else ()
        if mosaic and self.kernels.startswith("mosaic_gpu"):  # It was asked for by name.
            return [*mosaic]
        sizes = self.rows * self.kv_heads, queries, self.value_dim, jnp.dtype(self.dtype).itemsize
        return [*gpu.candidates(*sizes, latent=self.latent), *mosaic, XLA]

    def kind(self, candidate: Tiling | None) -> str:
        return "mosaic_gpu" if isinstance(candidate, mosaic_gpu.Tiling) else super().kind(candidate)

    def example(self, key: PRNGKeyArray) -> tuple[Any, ...]:
        """Rows of half the context to all of it, in shuffled pages."""
        keys, dims = iter(jax.random.split(key, 6)), (self.key_dim, self.value_dim)
        row_pages = -(-(self.context + self.width) // self.page_size)
        pool = min(self.rows * row_pages, max(_POOL // self.page_size, row_pages))

        def random(*shape: int) -> Array:
            return jax.random.normal(next(keys), shape, self.dtype)

        parts = (random(pool, self.page_size, self.kv_heads, dim) for dim in dims)
        pages = KVPages(*(to_storage(part, self.storage) for part in parts))
        queries, latent_queries = (random(self.rows, self.width, self.heads, dim) for dim in dims)
        table = jax.random.permutation(next(keys), self.rows * row_pages) % pool
        starts = jax.random.randint(next(keys), [self.rows], self.context // 2, self.context + 1)
        where = table.reshape(self.rows, -1), starts, jnp.full(self.rows, self.width)
        return queries, latent_queries if self.latent else None, pages, *where

    def run(self, candidate: Tiling | None, *inputs: Any) -> Array:
        scale = (self.key_dim + self.latent * self.value_dim) ** -0.5
        mixed, _ = attend_with(candidate, *inputs, scale=scale, kernels=self.kernels)
        return mixed.astype(self.dtype)


def _is_for_hopper() -> bool:
    """The program that is being traced."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device is not None and re.search(r"\bG?H\d+\b", device.device_kind) is not None


def attend_with(
    tiling: Tiling | None,
    queries: Float[Array, "rows width heads key_dim"],
    latent_queries: Float[Array, "rows width heads value_dim"] | None,
    pages: KVPages,
    page_table: Int[Array, "rows max_pages"],
    starts: Int[Array, " rows"],
    counts: Int[Array, " rows"],
    *,
    scale: float,
    kernels: Kernels,
    window: int | None = None,
    past: bool = False,
    sinks: Float[Array, " heads"] | None = None,
    sight: Sight | None = None,
    cap: float | None = None,
    sparse: bool = False,
) -> tuple[Float[Array, "rows width heads value_dim"], Float[Array, "rows width heads"]]:
    """By the kernel whose tiling this is."""
    pages = single_tokens(pages) if sparse and tiling is not XLA else pages
    arguments = pages, page_table, starts, counts, scale, window, past
    options = is_interpreted(kernels), sight, cap
    if isinstance(tiling, gpu.Tiling):
        return gpu.attend(queries, latent_queries, sinks, *arguments, tiling, *options)
    if isinstance(tiling, mosaic_gpu.Tiling):
        mixed, lse = mosaic_gpu.attend(queries, *arguments, tiling, *options)
    elif isinstance(tiling, tpu.Tiling):
        mixed, lse = tpu.attend(queries, latent_queries, *arguments, tiling, *options)
    else:
        mixed, lse = reference.attend(queries, latent_queries, *arguments, sight, cap, sparse)
    if sinks is None:
        return mixed, lse
    share = jax.nn.sigmoid(lse - sinks[None, None])
    return mixed * share[..., None], jnp.logaddexp(lse, sinks[None, None])
