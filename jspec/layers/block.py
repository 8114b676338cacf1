"""What a forward pass is told about its tokens and its cache."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from pallas_kernels import Kernels, Selection


@dataclass(frozen=True)
class CacheLayout:
    """The sizes that caches are allocated by. Pages count tokens, so all layers share page ids."""

    num_pages: int
    page_size: int
    num_slots: int
    """How many sequences can run at once. Each keeps one slot for as long as it runs."""
    window_pages: int = 0
    """A second pool, for layers with a sliding window. Without one, they use the first."""
    rewind: int = 0
    """A block may start this many positions before the end of its sequence's last one."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Block:
    """A run of consecutive tokens in each row.

    With `starts=[7, 0]`, `counts=[3, 1]` and a width of 4, row 0 holds positions 7 to 9 and row 1
    holds position 0. The rest is padding, which is computed but never cached. A sequence
    may fill several adjacent rows, in order, all but the last of them completely.
    """

    tokens: Int[Array, "rows width"]
    starts: Int[Array, " rows"]
    counts: Int[Array, " rows"]
    page_table: Int[Array, "rows max_pages"]
    kernels: Kernels = field(metadata={"static": True})
    slots: Int[Array, " rows"] | None = None
    window_table: Int[Array, "rows max_pages"] | None = None
    """The page table for the window pool. Pages behind the window are gone from it."""
    selection: Selection | None = None
    """The positions that sparse attention is to read, if an earlier layer has chosen them."""

    @property
    def positions(self) -> Int[Array, "rows width"]:
        return self.starts[:, None] + jnp.arange(self.tokens.shape[1])[None]

    @property
    def real(self) -> Bool[Array, "rows width"]:
        return jnp.arange(self.tokens.shape[1])[None] < self.counts[:, None]

    @property
    def extent(self) -> tuple[Int[Array, " rows"], Int[Array, " rows"]]:
        """Where each row's sequence starts and ends in this block, over all the rows it fills."""
        assert self.slots is not None
        same = (self.slots[:, None] == self.slots[None]) & (self.counts > 0)[None]
        ends = self.starts + self.counts
        return (
            jnp.where(same, self.starts[None], self.starts[:, None]).min(1),
            jnp.where(same, ends[None], ends[:, None]).max(1),
        )


class Mixed(NamedTuple):
    """What a layer, or the part of it that mixes positions, makes of a block."""

    x: Float[Array, "rows width embed"]
    cache: PyTree
    selection: Selection | None = None
    """For the next layer's block, if that layer shares it."""
