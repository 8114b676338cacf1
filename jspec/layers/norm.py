"""Normalisation over the last axis, computed and returned in float32."""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jspec.layers.weight import Placement
from jspec.pallas_kernels import Norm


class RMSNorm(nnx.Module):
    """The gain is `offset + weight`: some families store it less one."""

    def __init__(self, size: int, eps: float, place: Placement, offset: float = 0) -> None:
        self.weight = place.weight((size,), (None,))
        self.eps, self.offset = eps, offset

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        return self.as_norm()(x)

    def as_norm(self) -> Norm:
        return Norm(weight=self.weight.get_value(), eps=self.eps, offset=self.offset)


class LayerNorm(RMSNorm):
    def __init__(self, size: int, eps: float, place: Placement) -> None:
        super().__init__(size, eps, place)
        self.bias = place.weight((size,), (None,))

    def as_norm(self) -> Norm:
        return replace(super().as_norm(), bias=self.bias.get_value())


def for_kernels(norm: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """The `Norm` that kernels can take, unless an architecture has computed its own."""
    if isinstance(norm, RMSNorm) and type(norm).__call__ is RMSNorm.__call__:
        return norm.as_norm()
    return norm


def unit_rms(x: Float[Array, "*batch size"], eps: float) -> Float[Array, "*batch size"]:
    """An RMS norm that has no gain."""
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps)
