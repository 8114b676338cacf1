"""What a forward pass is told about its tokens and its cache."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from pallas_kernels import Kernels


@dataclass(frozen=True)
class CacheLayout:
    """The sizes that caches are allocated by. Pages count tokens, so all layers share page ids."""

    num_pages: int
    page_size: int
    num_slots: int
    """How many sequences can run at once. Each keeps one slot for as long as it runs."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Block:
    """A run of consecutive tokens in each row.

    With `starts=[7, 0]`, `counts=[3, 1]` and a width of 4, row 0 holds positions 7 to 9 and row 1
    holds position 0. The rest is padding, which is computed but never cached.
    """

    tokens: Int[Array, "rows width"]
    starts: Int[Array, " rows"]
    counts: Int[Array, " rows"]
    page_table: Int[Array, "rows max_pages"]
    kernels: Kernels = field(metadata={"static": True})

    @property
    def positions(self) -> Int[Array, "rows width"]:
        return self.starts[:, None] + jnp.arange(self.tokens.shape[1])[None]
