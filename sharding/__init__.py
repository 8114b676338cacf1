"""Where arrays live: the mesh, the table of axis names, pipeline stages, and hosts."""

from sharding.hosts import Channel, join
from sharding.mesh import DATA, STAGE, make_mesh
from sharding.split import Axes, Split
from sharding.stages import IDLE, Schedule, schedule_stages

__all__ = [
    "DATA",
    "IDLE",
    "STAGE",
    "Axes",
    "Channel",
    "Schedule",
    "Split",
    "join",
    "make_mesh",
    "schedule_stages",
]
