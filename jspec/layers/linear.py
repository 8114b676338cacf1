"""Weight matrices: multiplied, or looked up by row."""

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jspec.layers.weight import Placement
from pallas_kernels import matmul, take
from sharding import Axes


class Linear(nnx.Module):
    """`shape` and `axes` are in the weight's own order: outputs, then inputs."""

    def __init__(
        self, shape: tuple[int, int], axes: Axes, place: Placement, *, bias: bool = False
    ) -> None:
        self.weight = place.weight(shape, axes)
        self.bias = place.weight(shape[:1], axes[:1]) if bias else None

    def __call__(
        self, x: Float[Array, "*batch inputs"], dtype: DTypeLike | None = None
    ) -> Float[Array, "*batch outputs"]:
        """The result has the weight's dtype, unless `dtype` is given."""
        weight = self.weight.get_value()
        x, dtype = x.astype(weight.dtype), dtype or weight.dtype
        if self.bias is None:
            return matmul(x, weight, dtype)
        y = matmul(x, weight, jnp.float32)
        return (y + jnp.broadcast_to(self.bias.get_value(), y.shape)).astype(dtype)


class Embedding(nnx.Module):
    def __init__(self, shape: tuple[int, int], axes: Axes, place: Placement) -> None:
        self.weight = place.weight(shape, axes, indexed=True)
        self.dtype = place.dtype

    def __call__(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch embed"]:
        """Rows in float32. An id past the table gives the last row."""
        return take(self.weight.get_value(), ids).astype(jnp.float32)

    def attend(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch vocab"]:
        """Use the table as a tied output head."""
        return matmul(x.astype(self.dtype), self.weight.get_value(), jnp.float32)
