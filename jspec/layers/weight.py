"""Parameters, declared by shape and axis names."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array

from pallas_kernels import Kernels, storage_dtype
from sharding import Axes, named_sharding


class Weight(nnx.Param[Any]):
    """Holds a `jax.ShapeDtypeStruct` until it is loaded. `axes` names its dimensions.

    One that is `packable` may hold a `Packed` instead, as the checkpoint has it.
    """


@dataclass(frozen=True)
class Placement:
    """Where a model's arrays go, at what precision, and what multiplies them."""

    mesh: Mesh
    dtype: np.dtype
    kernels: Kernels = "reference"
    cache_dtype: np.dtype | None = None
    """Of paged caches, if it is not `dtype`."""

    @property
    def platform(self) -> str:
        return str(self.mesh.devices.flat[0].platform)

    @property
    def exact(self) -> Self:
        """For the few arrays that stay in float32."""
        return replace(self, dtype=np.dtype(np.float32))

    def array(
        self, shape: tuple[int, ...], axes: Axes, *, indexed: bool = False
    ) -> jax.ShapeDtypeStruct:
        """Describe an array. An `indexed` one is gathered from, and may be held as raw bits."""
        dtype = storage_dtype(self.dtype, self.platform) if indexed else self.dtype
        return jax.ShapeDtypeStruct(shape, dtype, sharding=named_sharding(self.mesh, axes))

    def weight(
        self, shape: tuple[int, ...], axes: Axes, *, indexed: bool = False, packable: bool = False
    ) -> Weight:
        return Weight(self.array(shape, axes, indexed=indexed), axes=axes, packable=packable)

    def zeros(self, shape: tuple[int, ...], axes: Axes) -> Array:
        """State that is read and written by index."""
        like = self.array(shape, axes, indexed=True)
        return jnp.zeros(shape, like.dtype, device=like.sharding)

    def pages(self, shape: tuple[int, ...], entry_axes: Axes) -> Array:
        """An empty cache of `[pages, page_size, *entry]`."""
        place = self if self.cache_dtype is None else replace(self, dtype=self.cache_dtype)
        return place.zeros(shape, ("pages", None, *entry_axes))
