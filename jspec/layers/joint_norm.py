"""Attention that normalises all its queries as one vector, and all its keys as another."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jspec.layers.attention import Attention
from jspec.layers.weight import Placement, Weight


class _Gain(nnx.Module):
    def __init__(self, weight: Weight) -> None:
        self.weight = weight


class JointNormAttention(Attention):
    """Devices hold different heads, so they exchange two sums of squares for each token."""

    renamed = {"query_gain": "q_norm", "key_gain": "k_norm"}
    """For the `renamed` of a model that has it."""

    def __init__(self, place: Placement, *, heads: int, eps: float, **options: Any) -> None:
        super().__init__(place, heads=heads, **options)
        self.query_gain = _Gain(self.place.weight((heads * self.head_dim,), ("heads",)))
        self.key_gain = _Gain(self.place.weight((self.kv_heads * self.head_dim,), ("kv_heads",)))
        self.eps = eps

    def _project(self, x: Float[Array, "rows width inputs"]) -> Float[Array, "rows width outputs"]:
        (queries, keys, values), split = self.projections(self, x), self.place.split
        # Every key head is on equally many devices, so the mean of their means is the whole mean.
        squares = jnp.stack([jnp.mean(y * y, -1, keepdims=True) for y in (queries, keys)])
        sizes = lax.rsqrt(split.sum(squares) / split.ways() + self.eps)
        queries *= sizes[0] * self.query_gain.weight.get_value()[None, None]
        keys *= sizes[1] * self.key_gain.weight.get_value()[None, None]
        return jnp.concatenate([queries, keys, values], -1)
