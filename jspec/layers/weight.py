"""Parameters, declared by shape and axis names."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from pallas_kernels import storage_dtype
from sharding import Axes, named_sharding


class Weight(nnx.Param[Any]):
    """Holds a `jax.ShapeDtypeStruct` until it is loaded. `axes` names its dimensions."""


@dataclass(frozen=True)
class Placement:
    """Where a model's arrays go, and at what precision."""

    mesh: Mesh
    dtype: np.dtype

    @property
    def platform(self) -> str:
        return str(self.mesh.devices.flat[0].platform)

    def array(
        self, shape: tuple[int, ...], axes: Axes, *, indexed: bool = False
    ) -> jax.ShapeDtypeStruct:
        """Describe an array. An `indexed` one is gathered from, and may be held as raw bits."""
        dtype = storage_dtype(self.dtype, self.platform) if indexed else self.dtype
        return jax.ShapeDtypeStruct(shape, dtype, sharding=named_sharding(self.mesh, axes))

    def weight(self, shape: tuple[int, ...], axes: Axes, *, indexed: bool = False) -> Weight:
        return Weight(self.array(shape, axes, indexed=indexed), axes=axes)
