"""Arrays name their axes by meaning. A `Sharding` says which of those are divided over the mesh.

Programs run under one `shard_map`, so code sees its own device's part of every array, and layers
communicate only by calling a `Sharding`.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jspec.sharding.mesh import DATA, STAGE

Axes = tuple[str | None, ...]
_WHOLE = (None, "embed", "head_dim", "positions", "pages", "slots", "whole_vocab")


@dataclass(frozen=True)
class Sharding:
    mesh: Mesh | AbstractMesh
    tensor: tuple[str, ...]
    """The mesh axes that one model's layers are divided over."""
    kv_heads: tuple[str, ...]
    """The leading ones of those. Along the others, key heads are copied."""
    whole_experts: bool = False
    """Each device holds some of the experts, and not a slice of them all."""
    pooled: tuple[str, ...] = ()
    """The data axis, if replicas hold different experts and so must pool their tokens."""

    @classmethod
    def over(cls, mesh: Mesh | AbstractMesh, *, whole_experts: bool = False) -> Self:
        tensor = tuple(name for name in mesh.axis_names if name not in (DATA, STAGE))
        return cls(
            mesh, tensor, tensor, whole_experts, (DATA,) * (whole_experts and mesh.shape[DATA] > 1)
        )

    def mesh_axes(self, axis: str | None) -> tuple[str, ...]:
        table: dict[str | None, tuple[str, ...]] = {
            **dict.fromkeys(_WHOLE, ()),
            **dict.fromkeys(("vocab", "heads", "mlp"), self.tensor),
            "kv_heads": self.kv_heads,
            "experts": self.pooled + self.tensor if self.whole_experts else (),
            "expert_mlp": () if self.whole_experts else self.tensor,
        }
        return table[axis]

    def ways(self, axis: str | None = "heads") -> int:
        return math.prod(self.mesh.shape[name] for name in self.mesh_axes(axis))

    def sharding(self, axes: Axes = ()) -> NamedSharding:
        """For an array with these axes. Without axes, a copy on every device."""
        return NamedSharding(self.mesh, PartitionSpec(*(self.mesh_axes(a) or None for a in axes)))

    def narrowed(self, ways: int) -> Self:
        """For a model that is divided fewer ways, and copied to fill the stage."""
        tensor = self._take(ways)
        return replace(self, tensor=tensor, kv_heads=tensor)

    def sharing(self, kv_heads: int) -> Self:
        """For a layer with so many key heads, each beside the query heads that read it."""
        first = self._take(math.gcd(kv_heads, self.ways()))
        rest = tuple(name for name in self.tensor if name not in first)
        return replace(self, tensor=first + rest, kv_heads=first)

    def index(self, axis: str | None = "heads") -> Array | int:
        """Which part of `axis` this device holds."""
        return lax.axis_index(self.mesh_axes(axis)) if self.mesh_axes(axis) else 0

    def sum(self, x: Array) -> Array:
        return lax.psum(x, self.tensor) if self.tensor else x

    def gather(self, x: Array) -> Array:
        """Every device's `x`, end to end along the last axis."""
        return lax.all_gather(x, self.tensor, axis=x.ndim - 1, tiled=True) if self.tensor else x

    def pool(self, x: Array) -> Array:
        """The rows of every replica that shares this one's experts."""
        return lax.all_gather(x, self.pooled, tiled=True) if self.pooled else x

    def unpool(self, x: Array) -> Array:
        """This replica's rows, summed over those replicas."""
        return lax.psum_scatter(x, self.pooled, tiled=True) if self.pooled else x

    def anywhere(self, flag: Array) -> Array:
        """For a branch that all devices must take, or none: one that pools, or passes a stage."""
        coupled = self.pooled or min(self.mesh.shape[STAGE], self.mesh.shape[DATA]) > 1
        return lax.psum(flag.astype(int), DATA) > 0 if coupled else flag

    def _take(self, ways: int) -> tuple[str, ...]:
        taken = []
        for name in self.tensor:
            if ways % self.mesh.shape[name] == 0:
                taken.append(name)
                ways //= self.mesh.shape[name]
        return tuple(taken)
