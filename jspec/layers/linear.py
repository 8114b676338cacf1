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
        self,
        shape: tuple[int, int],
        axes: Axes,
        place: Placement,
        *,
        bias: bool = False,
        packable: bool = True,
    ) -> None:
        self.weight = place.weight(shape, axes, packable=packable)
        self.bias = place.weight(shape[:1], axes[:1]) if bias else None
        self.place = place

    def __call__(
        self, x: Float[Array, "*batch inputs"], dtype: DTypeLike | None = None
    ) -> Float[Array, "*batch outputs"]:
        """The result has the model's dtype, unless `dtype` is given."""
        y = matmul(x.astype(self.place.dtype), self.weight.get_value(), self.place.kernels)
        if self.bias is not None:
            y += jnp.broadcast_to(self.bias.get_value(), y.shape)
        return y.astype(dtype or self.place.dtype)


class Embedding(nnx.Module):
    def __init__(self, shape: tuple[int, int], axes: Axes, place: Placement) -> None:
        self.weight = place.weight(shape, axes, indexed=True)
        self.dtype = place.dtype

    def __call__(self, ids: Int[Array, "*batch"]) -> Float[Array, "*batch embed"]:
        """Rows in float32. An id past the table gives the last row."""
        return take(self.weight.get_value(), ids).astype(jnp.float32)

    def attend(self, x: Float[Array, "*batch embed"]) -> Float[Array, "*batch vocab"]:
        """Use the table as a tied output head."""
        return matmul(x.astype(self.dtype), self.weight.get_value())
