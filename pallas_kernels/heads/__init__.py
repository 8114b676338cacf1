"""All that lies between a layer's projections and its attention."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jspec.pallas_kernels.attention.pages import KVPages, write_pages
from jspec.pallas_kernels.backend import Kernels, is_interpreted, uses_triton
from jspec.pallas_kernels.heads import gpu
from jspec.pallas_kernels.heads.reference import Heads, Rotation
from jspec.pallas_kernels.norm.gpu import Launch
from jspec.pallas_kernels.norm.reference import Norm
from jspec.pallas_kernels.tuning import XLA, Problem, size_class

__all__ = ["Heads", "Rotation", "cache_heads"]

_PAGE = 16  # Of an example. Each of its rows fills one.


def cache_heads(
    heads: Heads,
    projected: Float[Array, "rows width outputs"],
    pages: KVPages,
    page_table: Int[Array, "rows max_pages"],
    starts: Int[Array, " rows"],
    counts: Int[Array, " rows"],
    kernels: Kernels,
    positions: Int[Array, "rows width"] | None = None,
) -> tuple[Float[Array, "rows width heads dim"], KVPages]:
    """Normalise and rotate the heads, give the queries, and `write_pages` the rest.

    Heads are rotated by their places in the cache, unless they have other `positions`.
    """
    inputs = heads, projected, pages, page_table, starts, counts, positions
    if not (uses_triton(kernels) and gpu.fits(heads, pages)):
        return _reference(*inputs)
    rows, width, outputs = projected.shape
    problem = CacheHeads(
        kernels,
        dtype=heads.dtype.name,
        storage=pages.keys.dtype.name,
        heads=heads.count_queries(outputs),
        kv_heads=heads.kv_heads,
        dim=heads.dim,
        pairs=len(heads.rope.frequencies) if isinstance(heads.rope, Rotation) else 0,
        normed=heads.key_norm is not None,
        tokens=size_class(rows * width, 64, 1024),
    )
    return problem.apply(problem.choose(), *inputs)


def _reference(
    heads: Heads,
    projected: Array,
    pages: KVPages,
    page_table: Array,
    starts: Array,
    counts: Array,
    positions: Array | None,
) -> tuple[Array, KVPages]:
    if positions is None:
        positions = starts[:, None] + jnp.arange(projected.shape[1])[None]
    queries, keys, values = heads.split(projected, positions)
    return queries, write_pages(pages, keys, values, page_table, starts, counts)


@dataclass(frozen=True)
class CacheHeads(Problem[Launch]):
    dtype: str
    storage: str
    heads: int
    kv_heads: int
    dim: int
    pairs: int
    normed: bool
    tokens: int

    def candidates(self) -> list[Launch | None]:
        return [Launch(2), XLA, Launch(1), Launch(4)]

    def example(self, key: PRNGKeyArray) -> tuple[Any, ...]:
        (first, second), rows = jax.random.split(key), self.tokens // _PAGE
        norm = Norm(weight=jax.random.normal(first, (self.dim,), self.dtype), eps=1e-6)
        heads = Heads(
            kv_heads=self.kv_heads,
            dim=self.dim,
            dtype=np.dtype(self.dtype),
            rope=Rotation(tuple(0.9**i for i in range(self.pairs))) if self.pairs else None,
            query_norm=norm if self.normed else None,
            key_norm=norm if self.normed else None,
        )
        shape = rows, _PAGE, (self.heads + 2 * self.kv_heads) * self.dim
        empty = jnp.zeros((rows, _PAGE, self.kv_heads, self.dim), self.storage)
        where = jnp.arange(rows)[::-1, None], jnp.zeros(rows, jnp.int32), jnp.full(rows, _PAGE)
        return heads, jax.random.normal(second, shape), KVPages(empty, empty), *where, None

    def run(self, candidate: Launch | None, *inputs: Any) -> tuple[Array, ...]:
        queries, pages = self.apply(candidate, *inputs)
        numbers = {"uint8": jnp.float8_e4m3fn, "uint16": jnp.bfloat16}.get(self.storage)
        return queries, *(part.view(numbers or self.storage) for part in pages)

    def apply(self, candidate: Launch | None, *inputs: Any) -> tuple[Array, KVPages]:
        if candidate is XLA:
            return _reference(*inputs)
        return gpu.cache_heads(*inputs, candidate, is_interpreted(self.kernels))
