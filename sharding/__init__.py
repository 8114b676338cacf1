"""Where arrays live: the mesh, and the table from axis names to its axes."""

from sharding.axes import Axes, named_sharding
from sharding.mesh import make_mesh

__all__ = ["Axes", "make_mesh", "named_sharding"]
