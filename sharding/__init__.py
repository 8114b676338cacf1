"""Where arrays live: the mesh, the table of axis names, pipeline stages, and hosts."""

from jspec.sharding.hosts import Channel, join
from jspec.sharding.mesh import DATA, STAGE, make_mesh
from jspec.sharding.split import Axes, Sharding
from jspec.sharding.stages import IDLE, Schedule, schedule_stages

__all__ = [
    "DATA",
    "IDLE",
    "STAGE",
    "Axes",
    "Channel",
    "Schedule",
    "Sharding",
    "join",
    "make_mesh",
    "schedule_stages",
]
