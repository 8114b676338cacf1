"""Keeps the target's states as rounds compute them, for a drafter that learns from them.

The tape is a few clips. The host points each at a stretch of one sequence.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

from jspec.drafters import Observation
from jspec.pallas_kernels import to_storage

IDLE = -1


class TapeLayout(NamedTuple):
    clips: int
    length: int
    states: int
    """Of each position: the drafter's taps, and then the last hidden state."""
    embed: int
    dtype: np.dtype


class Tape(NamedTuple):
    states: Shaped[Array, "clips length states embed"]
    slots: Int[Array, " clips"]
    """The sequence that each clip records, or `IDLE`."""
    starts: Int[Array, " clips"]
    """The position in that sequence at which it begins."""

    @classmethod
    def empty(cls, layout: TapeLayout) -> Self:
        idle = jnp.full(layout.clips, IDLE, jnp.int32)
        return cls(jnp.zeros(layout[:-1], layout.dtype), idle, jnp.zeros_like(idle))

    def record(self, seen: Observation) -> Self:
        matches, length = seen.slots[:, None] == self.slots[None], self.states.shape[1]
        clips = matches.argmax(1)[:, None]
        offsets = seen.block.positions - self.starts[clips]
        wanted = matches.any(1)[:, None] & seen.block.real & (offsets >= 0)
        new = to_storage(jnp.stack([*seen.taps, seen.hidden], 2), self.states.dtype)
        places = self.states.at[clips, jnp.where(wanted, offsets, length)]
        return self._replace(states=places.set(new, mode="drop"))
