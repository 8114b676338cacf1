"""Where arrays live: the mesh, the table from axis names to its axes, and pipeline stages."""

from sharding.mesh import STAGE, make_mesh
from sharding.split import Axes, Split
from sharding.stages import IDLE, Schedule, schedule_stages

__all__ = ["IDLE", "STAGE", "Axes", "Schedule", "Split", "make_mesh", "schedule_stages"]
