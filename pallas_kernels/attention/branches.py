"""A block whose tokens form a tree, and what each of them may attend to.

The cache holds the tree's nodes one after another, so a node's place there is not its position:

    place       7   8   9  10  11          anchor - a - c
    token  anchor   a   b   c   d                 \\ b - d
    position    7   8   8   9   9
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

Sight = Int[Array, "rows width fields"]
"""For each query: `shared`, its oldest position in view, then a bit for each node in view."""


class Branches(NamedTuple):
    shared: Int[Array, " rows"]
    """How many positions all paths have in common. The first node's place is the next."""
    ancestors: Bool[Array, "rows width nodes"]
    """The nodes on each token's path, itself included. They come in order. An anchor has none."""

    @property
    def positions(self) -> Int[Array, "rows width"]:
        return self.shared[:, None] - 1 + self.ancestors.sum(-1)

    def places(self, positions: Int[Array, "#rows #width n"]) -> Int[Array, "rows width n"]:
        """Where those positions of each token's path are."""
        shared, steps = self.shared[:, None, None], jnp.arange(self.ancestors.shape[2])
        path = (self.ancestors.cumsum(-1)[:, :, None] <= steps[None, None, :, None]).sum(-1)
        nodes = jnp.take_along_axis(path, (positions - shared).clip(0), -1, mode="clip")
        return jnp.where(positions < shared, positions, shared + nodes)

    def sight(self, window: int | None) -> Sight:
        """With a `window`, a token sees only so many positions, its own included."""
        (rows, width, nodes), seen = self.ancestors.shape, self.ancestors
        oldest = self.positions - window + 1 if window else jnp.zeros((rows, width), jnp.int32)
        if window:
            seen &= lax.cumsum(seen.astype(jnp.int32), 2, reverse=True) <= window
        bits = jnp.pad(seen, ((0, 0), (0, 0), (0, -nodes % 32))).reshape(rows, width, -1, 32)
        words = (bits << jnp.arange(32)[None, None, None]).sum(-1)
        return jnp.dstack([jnp.broadcast_to(self.shared[:, None], oldest.shape), oldest, words])


def sees(
    fields: Sequence[Int[Array, "*tile"]], places: Int[Array, "*tile"]
) -> Bool[Array, "*tile"]:
    """Elementwise, for kernels to share. It holds only for places up to a query's own."""
    shared, oldest, word, *others = fields
    node = places - shared
    for index, other in enumerate(others, 1):
        word = jnp.where(node >= 32 * index, other, word)
    on_path = lax.shift_right_logical(jnp.broadcast_to(word, node.shape), node & 31) & 1
    return ((node < 0) & (places >= oldest)) | ((node >= 0) & (on_path == 1))
