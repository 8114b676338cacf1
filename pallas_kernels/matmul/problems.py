"""The products as the tuner sees them: their shapes, their candidates, and inputs to time."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jspec.pallas_kernels.backend import is_interpreted, uses_tpu
from jspec.pallas_kernels.matmul import gpu, reference, tpu
from jspec.pallas_kernels.matmul.groups import Groups
from jspec.pallas_kernels.matmul.packed import Matrix, Packed, codes_per_byte
from jspec.pallas_kernels.storage import to_storage
from jspec.pallas_kernels.tuning import XLA, Problem

Tiles = gpu.Tiles | tpu.Tiles
_FEW_ROWS = 64  # With more, arithmetic starts to count, at which XLA's own product is the best.


class Format(NamedTuple):
    """How a matrix is held. `dtype` is that of its values, or of its scales if it is packed."""

    dtype: str
    kind: str = ""
    group_size: int = 0
    zeros: bool = False
    gains: bool = False

    @classmethod
    def of(cls, weight: Matrix) -> Self:
        if not isinstance(weight, Packed):
            return cls(weight.dtype.name)
        extras = weight.zeros is not None, weight.gains is not None
        return cls(weight.scales.dtype.name, weight.kind, weight.group_size, *extras)

    def __str__(self) -> str:
        packing = f"{self.kind}/{self.group_size}/" if self.kind else ""
        return packing + self.dtype + "+zeros" * self.zeros + "+gains" * self.gains

    def random(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Matrix:
        if not self.kind:
            return to_storage(jax.random.uniform(key, shape, minval=-1), self.dtype)
        (*rows, inputs), keys = shape, jax.random.split(key, 4)
        groups = (*rows, -(-inputs // self.group_size))
        codes = jax.random.bits(keys[0], (*rows, inputs // codes_per_byte(self.kind)), "uint8")
        scales = jax.random.uniform(keys[1], groups, minval=0.25)
        if self.kind == "fp8":
            codes &= 0xFE  # No NaN.
        if self.kind == "mxfp4":
            scales = (124 + 4 * scales).astype(jnp.uint8)  # Exponents.
        return Packed(
            codes=codes.view(jnp.int8) if self.kind == "int8" else codes,
            scales=scales if self.kind == "mxfp4" else to_storage(scales, self.dtype),
            zeros=jax.random.randint(keys[2], groups, -8, 8, jnp.int8) if self.zeros else None,
            gains=jax.random.uniform(keys[3], (*rows, 1)) if self.gains else None,
            kind=self.kind,
            group_size=self.group_size,
        )


@dataclass(frozen=True)
class _Product(Problem[Tiles]):
    dtype: str
    weights: Format
    outputs: int
    inputs: int
    rows: int

    def _tiles(self, tile: int | None = None) -> list[Any]:
        if not uses_tpu(self.kernels):
            return gpu.candidates(self.rows, self.outputs, self.inputs, self.dtype, tile)
        depths = tpu.depths(self.inputs, self.weights.kind, self.weights.group_size)
        return tpu.candidates(tile or self.rows, self.outputs, depths)

    def _random(self, key: PRNGKeyArray, *experts: int) -> tuple[Array, Matrix]:
        first, second = jax.random.split(key)
        x = jax.random.uniform(first, (self.rows, self.inputs), minval=-1).astype(self.dtype)
        return x, self.weights.random(second, (*experts, self.outputs, self.inputs))

    @property
    def _kernel(self) -> Any:
        return tpu if uses_tpu(self.kernels) else gpu


@dataclass(frozen=True)
class Matmul(_Product):
    def candidates(self) -> list[Tiles | None]:
        if self.weights.kind:
            return [*self._tiles(), XLA]
        return [XLA, *self._tiles()] if self.rows <= _FEW_ROWS and self._kernel is gpu else [XLA]

    def example(self, key: PRNGKeyArray) -> tuple[Array, Matrix]:
        return self._random(key)

    def run(self, candidate: Tiles | None, *inputs: Any) -> Float[Array, "rows outputs"]:
        if candidate is XLA:
            return reference.multiply(*inputs)
        return self._kernel.multiply(*inputs, candidate, is_interpreted(self.kernels))


@dataclass(frozen=True)
class GroupedMatmul(_Product):
    """Its `rows` are those of all its tiles, padding included."""

    tile: int

    def candidates(self) -> list[Tiles | None]:
        return self._tiles(self.tile)

    def example(self, key: PRNGKeyArray) -> tuple[Array, Matrix, Groups]:
        """Every tile is half full, and has an expert of its own."""
        tiles, load = self.rows // self.tile, self.tile // 2
        x, weights = self._random(key, tiles)
        members = jnp.arange(tiles * load).reshape(load, tiles).T
        members = jnp.pad(members, ((0, 0), (0, self.tile - load)), constant_values=members.size)
        return x[: tiles * load], weights, Groups(members, jnp.arange(tiles), jnp.int32(tiles))

    def run(
        self, candidate: Tiles | None, *inputs: Any, fan_out: int = 1
    ) -> Float[Array, "rows*fan_out outputs"]:
        x, weights, groups = inputs
        if candidate is XLA:
            return reference.multiply_groups(x, weights, groups, fan_out)
        interpret = is_interpreted(self.kernels)
        return self._kernel.multiply_groups(x, weights, groups, fan_out, candidate, interpret)
