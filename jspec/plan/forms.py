"""Whether a program is compiled whole or in pieces, and the host memory that this takes.

A whole program launches once, and pieces once for each layer. An accelerator always gains by the
whole. A CPU gains only where layers are small, and XLA keeps the code of each in the memory that
the weights and the cache also need.
"""

from typing import NamedTuple

import jax

from jspec.models import Model
from jspec.plan.hardware import PROCESS_BYTES
from jspec.plan.plan import Plan

_MOST_SHALLOW = 4  # Layers. So few compile as soon together as in pieces.
# With so many, compiling whole takes a CPU under twice as long, so pieces first would be a detour.
_MOST_DIRECT = 32
# A CPU launches a layer in about 0.1 ms, a thirtieth of what it takes to read so many bytes.
_HEAVY_LAYER = 2**26
_LIGHT_LAYER = 2**25
_FREE_TOKENS = 3  # With more, arithmetic takes it longer than reading does.
_LAYER_BYTES = 2**22  # Of a whole program that was read from the compile cache. A new one has half.
_MOST_WHOLE_BYTES = 2**30


class RoundSize(NamedTuple):
    rows: int
    width: int
    """The tokens of each row that the target scores."""
    draft_passes: int
    draft_width: int


class Forms:
    """Hosts that ask the same questions in the same order get the same answers."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._on_cpu = plan, plan.hardware.platform == "cpu"
        drafter = plan.drafting.module
        self._draft_layers = drafter.num_layers if isinstance(drafter, Model) else 0
        self.is_deep = max(plan.target.num_layers, self._draft_layers) > _MOST_SHALLOW
        self._room = 0
        if self._on_cpu and self.is_deep:
            local_devices = max(plan.config.num_devices // jax.process_count(), 1)
            spare = (plan.memory.budget - plan.memory.total) * local_devices
            self._room = min(max(spare, 0), _MOST_WHOLE_BYTES)
        self.process_bytes = PROCESS_BYTES + self._room if self._on_cpu else 0
        """The most that the process itself takes of the devices' memory."""

    def gains_whole(self, size: RoundSize, prefills: bool) -> bool:
        return not self._on_cpu or (not prefills and self._work_per_launch(size) < _HEAVY_LAYER)

    def is_soon_whole(self, size: RoundSize) -> bool:
        """A larger batch has less to gain, and passes through several sizes as it ends."""
        is_small = size.rows == 1 and self._layers(size) <= _MOST_DIRECT
        return self._on_cpu and is_small and self._work_per_launch(size) < _LIGHT_LAYER

    def reserve(self, size: RoundSize) -> bool:
        """Set memory aside for a whole program, if there is any left."""
        needed = self._layers(size) * _LAYER_BYTES if self._on_cpu else 0
        if needed > self._room:
            return False
        self._room -= needed
        return True

    def _layers(self, size: RoundSize) -> int:
        return self._plan.target.num_layers + self._draft_layers * (size.draft_passes > 0)

    def _work_per_launch(self, size: RoundSize) -> float:
        """As the bytes that a CPU reads in the same time."""
        parts, passes = self._plan.memory.parts, size.draft_passes * (self._draft_layers > 0)
        work = parts["target weights"] * max(size.rows * size.width / _FREE_TOKENS, 1)
        drafting = parts["drafter weights"] * max(size.rows * size.draft_width / _FREE_TOKENS, 1)
        launches = self._plan.target.num_layers + passes * self._draft_layers
        return (work + passes * drafting) / launches
