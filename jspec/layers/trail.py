"""What a layer keeps of each sequence's last few positions, to look back from the next ones."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from jspec.layers.block import Block, CacheLayout
from jspec.pallas_kernels import from_storage, to_storage


class Trail(NamedTuple):
    recent: Shaped[Array, "slots ring size"]
    """Position `p` is at `p % ring`, so a block simply overwrites any rejected drafts."""
    pending: Shaped[Array, "rows width size"] | None = None
    """From a tree's pass until its path is known: each row's entries."""

    @staticmethod
    def shape(layout: CacheLayout, reach: int, size: int) -> tuple[int, int, int]:
        """For a round's positions, and the `reach` before them."""
        return layout.num_slots, layout.rewind + 1 + reach, size

    def with_room_for(self, rows: int, width: int) -> Self:
        """For a loop, whose carry has to look the same before a tree's pass as after."""
        shape = rows, width, self.recent.shape[2]
        return self._replace(pending=jnp.zeros(shape, self.recent.dtype))

    def look_back(
        self, block: Block, entries: Shaped[Array, "rows width size"], distances: Sequence[int]
    ) -> tuple[Shaped[Array, "rows width distances size"], "Trail"]:
        """The entries so far before each token, on its own path, and zeros before the text.

        Also gives the trail with the block's entries in it. Of a tree, that takes only the anchor.
        """
        assert block.slots is not None
        (rows, width, _), (firsts, ends) = entries.shape, block.extent
        new, ring = to_storage(entries, self.recent.dtype), self.recent.shape[1]
        if block.branches:
            trail = Trail(self._with(new[:, :1], block, block.starts + 1), new)
        else:
            trail = Trail(self._with(new, block, ends))
        # A round overwrites nothing that it reads, so it reads afterwards. Otherwise XLA may copy
        # every sequence's ring, which only a pass of prefill can afford.
        is_round = block.branches or (not block.is_prefill and width + max(distances) <= ring)
        held = trail.recent if is_round else self.recent

        wanted = block.positions[..., None] - jnp.array(distances)[None, None]
        places = block.branches.places(wanted) if block.branches else wanted
        in_block = (width * jnp.arange(rows) - block.starts)[:, None, None] + places
        found = jnp.where(
            (places >= firsts[:, None, None])[..., None],
            jnp.take(new.reshape(rows * width, -1), in_block, 0, mode="clip"),
            held[block.slots[:, None, None], places % ring],
        )
        return jnp.where((wanted >= 0)[..., None], from_storage(found), 0), trail

    def keep_path(self, block: Block, path: Int[Array, "rows steps"]) -> "Trail":
        assert self.pending is not None
        kept = self.pending[jnp.arange(len(path))[:, None], path]
        return Trail(self._with(kept, block, block.starts + block.counts))

    def _with(
        self, new: Shaped[Array, "rows width size"], block: Block, ends: Int[Array, " rows"]
    ) -> Shaped[Array, "slots ring size"]:
        assert block.slots is not None
        ring, steps = self.recent.shape[1], jnp.arange(new.shape[1])[None]
        positions = block.starts[:, None] + steps
        newest = (steps < block.counts[:, None]) & (positions >= ends[:, None] - ring)
        places = block.slots[:, None], jnp.where(newest, positions % ring, ring)
        return self.recent.at[places].set(new, mode="drop")
