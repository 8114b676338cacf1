"""Arrays name their axes by meaning. This table says which of those are split over the mesh."""

from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sharding.mesh import TENSOR

Axes = tuple[str | None, ...]

_MESH_AXIS: dict[str | None, str | None] = {
    "vocab": TENSOR,
    "heads": TENSOR,
    "kv_heads": TENSOR,
    "mlp": TENSOR,
    "experts": None,
    "embed": None,
    "head_dim": None,
    "positions": None,
    "pages": None,
    "slots": None,
    None: None,
}


def named_sharding(mesh: Mesh, axes: Axes = ()) -> NamedSharding:
    """The sharding of an array with these axes. Without axes, a copy on every device."""
    return NamedSharding(mesh, PartitionSpec(*(_MESH_AXIS[axis] for axis in axes)))
