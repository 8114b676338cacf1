"""From a layer's projections to its queries, keys and values, in plain `jnp`."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

_STATIC = {"static": True}


@dataclass(frozen=True)
class Rotation:
    """Rotates a head's first 2n dimensions, in the pairs (i, i + n), where n counts `frequencies`.

    `interleaved` pairs are (2i, 2i + 1). They come out as halves too, which no score can tell.
    """

    frequencies: tuple[float, ...]
    gain: float = 1.0
    interleaved: bool = False

    def __call__(
        self, x: Float[Array, "rows width heads head_dim"], positions: Int[Array, "rows width"]
    ) -> Float[Array, "rows width heads head_dim"]:
        angles = positions[:, :, None, None] * np.array([[[self.frequencies]]], np.float32)
        cos, sin = jnp.cos(angles) * self.gain, jnp.sin(angles) * self.gain
        x, rest = jnp.split(x.astype(jnp.float32), [2 * len(self.frequencies)], axis=-1)
        first, second = (x[..., ::2], x[..., 1::2]) if self.interleaved else jnp.split(x, 2, -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Heads:
    """How to read projections that hold all queries, if any, then all keys, then all values.

    If `gated`, each head's query is followed by a gate, which is skipped.
    """

    kv_heads: int = field(metadata=_STATIC)
    dim: int = field(metadata=_STATIC)
    dtype: np.dtype = field(metadata=_STATIC)
    gated: bool = field(default=False, metadata=_STATIC)
    rope: Callable[[Array, Array], Array] | None = field(default=None, metadata=_STATIC)
    query_norm: Callable[[Array], Array] | None = None
    key_norm: Callable[[Array], Array] | None = None
    key_scale: Float[Array, " kv_heads"] | None = None
    """Keys are divided by it, and queries multiplied, which leaves the scores as they were."""
    value_scale: Float[Array, " kv_heads"] | None = None
    """Values are divided by it."""

    def count_queries(self, outputs: int) -> int:
        return (outputs // self.dim - 2 * self.kv_heads) // (1 + self.gated)

    def split(
        self, projected: Float[Array, "rows width outputs"], positions: Int[Array, "rows width"]
    ) -> tuple[Float[Array, "rows width heads dim"], Array, Array]:
        """Queries, keys and values."""
        queries, keys, values = self._parts(projected)
        queries = self._placed(queries[:, :, :: 1 + self.gated], self.query_norm, positions)
        keys = self._placed(keys, self.key_norm, positions)
        if self.key_scale is not None:
            scales = self.key_scale[None, None, :, None]
            queries *= scales.repeat(queries.shape[2] // self.kv_heads, 2)
            keys /= scales
        if self.value_scale is not None:
            values /= self.value_scale[None, None, :, None]
        return queries.astype(self.dtype), keys.astype(self.dtype), values.astype(self.dtype)

    def gates(
        self, projected: Float[Array, "rows width outputs"]
    ) -> Float[Array, "rows width heads dim"]:
        return self._parts(projected)[0][:, :, 1::2]

    def _parts(self, projected: Array) -> list[Array]:
        outputs, keys = projected.shape[-1], self.kv_heads * self.dim
        return [
            part.astype(self.dtype).reshape(*part.shape[:2], part.shape[2] // self.dim, self.dim)
            for part in jnp.split(projected, [outputs - 2 * keys, outputs - keys], -1)
        ]

    def _placed(self, x: Array, norm: Callable[[Array], Array] | None, positions: Array) -> Array:
        x = x if norm is None else norm(x)
        return x if self.rope is None else self.rope(x, positions)
