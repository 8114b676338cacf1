"""Parameters, declared by shape and axis names."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from jspec.pallas_kernels import Kernels, storage_dtype, storage_width
from jspec.sharding import Axes, Sharding
from jspec.utils.errors import SetupError


class Indivisible(SetupError):
    """The mesh cannot divide some part of a model."""


class Weight(nnx.Param[Any]):
    """Holds a `jax.ShapeDtypeStruct` until it is loaded. `axes` names its dimensions.

    One that is `packable` may hold a `Packed` instead, as the checkpoint has it. `stored_shape` is
    its shape before any padding for the mesh. One that a `Fusion` has joined lists its `members`.
    """


@dataclass(frozen=True)
class Placement:
    """Where a model's arrays go, at what precision, and what multiplies them."""

    split: Sharding
    platform: str
    dtype: np.dtype
    kernels: Kernels = "reference"
    cache_dtype: np.dtype | None = None
    """Of paged caches, if it is not `dtype`."""

    @property
    def exact(self) -> Self:
        """For the few arrays that stay in float32."""
        return replace(self, dtype=np.dtype(np.float32))

    def share(self, count: int, axis: str | None, what: str) -> int:
        """How many of them each device has."""
        if count % (ways := self.split.ways(axis)):
            raise Indivisible(f"{count} {what} cannot be divided among {ways} devices.")
        return count // ways

    def array(
        self, shape: tuple[int, ...], axes: Axes, *, indexed: bool = False
    ) -> jax.ShapeDtypeStruct:
        """Describe an array. An `indexed` one is gathered from, and may be held as raw bits."""
        for size, axis in zip(shape, axes, strict=True):
            self.share(size, axis, "experts" if axis == "experts" else "hidden units")
        dtype = storage_dtype(self.dtype, self.platform) if indexed else self.dtype
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.split.sharding(axes))

    def weight(
        self, shape: tuple[int, ...], axes: Axes, *, indexed: bool = False, packable: bool = False
    ) -> Weight:
        padding = -shape[0] % self.split.ways("vocab") if axes[0] == "vocab" else 0
        array = self.array((shape[0] + padding, *shape[1:]), axes, indexed=indexed)
        return Weight(array, axes=axes, packable=packable, stored_shape=shape, members=())

    def zeros(self, shape: tuple[int, ...], axes: Axes) -> Array:
        """This device's part of some state that is read and written by index."""
        like = self.array(shape, axes, indexed=True)
        return jnp.zeros(like.sharding.shard_shape(shape), like.dtype)

    def pages(self, shape: tuple[int, ...], entry_axes: Axes) -> Array:
        """An empty cache of `[pages, page_size, *entry]`."""
        place = self if self.cache_dtype is None else replace(self, dtype=self.cache_dtype)
        shape = (*shape[:-1], storage_width(shape[-1], self.platform))
        return place.zeros(shape, ("pages", None, *entry_axes))
