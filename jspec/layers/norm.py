"""Normalisation over the last axis, computed and returned in float32."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jspec.layers.weight import Placement


class RMSNorm(nnx.Module):
    """The gain is `offset + weight`: some families store it less one."""

    def __init__(self, size: int, eps: float, place: Placement, offset: float = 0) -> None:
        self.weight = place.weight((size,), (None,))
        self.eps, self.offset = eps, offset

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        x = x.astype(jnp.float32)
        x = x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.eps)
        gain = self.weight.get_value().astype(jnp.float32) + self.offset
        return x * jnp.broadcast_to(gain, x.shape)


class LayerNorm(RMSNorm):
    def __init__(self, size: int, eps: float, place: Placement) -> None:
        super().__init__(size, eps, place)
        self.bias = place.weight((size,), (None,))

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        x = x.astype(jnp.float32)
        centred = x - jnp.mean(x, axis=-1, keepdims=True)
        return super().__call__(centred) + jnp.broadcast_to(self.bias.get_value(), x.shape)
