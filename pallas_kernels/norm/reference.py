"""Normalisation in plain `jnp`."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Norm:
    """Over the last axis, in float32. The gain is `offset + weight`.

    It is an RMS norm, or with a `bias` a layer norm, which takes the mean away first.
    """

    weight: Float[Array, " size"]
    bias: Float[Array, " size"] | None = None
    eps: float = field(metadata={"static": True})
    offset: float = field(default=0, metadata={"static": True})

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        x = x.astype(jnp.float32)
        if self.bias is not None:
            x -= jnp.mean(x, axis=-1, keepdims=True)
        x *= lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.eps)
        x *= jnp.broadcast_to(self.weight.astype(jnp.float32) + self.offset, x.shape)
        return x if self.bias is None else x + jnp.broadcast_to(self.bias, x.shape)
