"""A tree of drafts, held as the path from the anchor to each node.

    anchor - 5 - 7        paths     5 .   6 .   5 7
           \\ 6            parents   -1    -1    0

Parents come before their children, and likelier nodes before others, so any first few nodes form a
tree too. No two have the same path. Unused nodes come last, and have empty paths.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jspec.pallas_kernels import Branches


class Tree(NamedTuple):
    paths: Int[Array, "rows nodes depth"]
    """Token ids, padded with -1."""

    @classmethod
    def from_parents(
        cls,
        tokens: Int[Array, "rows given"],
        parents: Int[Array, "#rows given"],
        usable: Bool[Array, "rows given"],
        depths: Int[Array, " rows"],
        shape: tuple[int, int],
    ) -> Self:
        """Of `shape` (nodes, depth). A node is dropped, with all below it, if it is not `usable`,
        is deeper than its row allows, or does not come after its parent."""
        (nodes, depth), index = shape, jnp.arange(tokens.shape[1])[None]
        usable &= (parents >= -1) & (parents < index)
        above = (parents[..., None] == index[None]) | (index[..., None] == index[None])
        for _ in range(depth.bit_length()):  # Each time, it reaches twice as far up.
            above = (above[..., None] & above[:, None]).any(2)
        levels = above.sum(-1)
        usable = (usable[:, None] | ~above).all(-1) & (levels <= depths[:, None])
        at_level = levels[:, None] == jnp.arange(1, depth + 1)[None, :, None]
        paths = jnp.where(above[:, :, None] & at_level[:, None], tokens[:, None, None], -1).max(-1)
        return cls.best(paths, jnp.where(usable, -index, -jnp.inf), nodes)

    @classmethod
    def best(
        cls, paths: Int[Array, "rows given depth"], scores: Float[Array, "rows given"], nodes: int
    ) -> Self:
        """Those with the highest scores, each once. A path must score below its beginnings."""
        missing = max(nodes - scores.shape[1], 0)
        scores, order = lax.top_k(scores, scores.shape[1])
        paths = jnp.take_along_axis(paths, order[..., None], 1)
        same = (paths[:, :, None] == paths[:, None]).all(-1)
        kept = (scores > -jnp.inf) & ~jnp.tril(same, -1).any(-1)
        order = jnp.argsort(~kept, stable=True)[:, :nodes, None]
        paths = jnp.take_along_axis(jnp.where(kept[..., None], paths, -1), order, 1)
        return cls(jnp.pad(paths, ((0, 0), (0, missing), (0, 0)), constant_values=-1))

    @property
    def depths(self) -> Int[Array, "rows nodes"]:
        return (self.paths >= 0).sum(-1)

    @property
    def sizes(self) -> Int[Array, " rows"]:
        return (self.depths > 0).sum(-1)

    @property
    def tokens(self) -> Int[Array, "rows nodes"]:
        """Zero for unused nodes."""
        return jnp.take_along_axis(self.paths, self.depths[..., None] - 1, -1)[..., 0].clip(0)

    @property
    def ancestors(self) -> Bool[Array, "rows nodes nodes"]:
        """Whether node j is on the path to node i, which is on its own."""
        own, other = self.paths[:, :, None], self.paths[:, None]
        return ((own == other) | (other < 0)).all(-1) & (self.depths > 0)[:, None]

    @property
    def parents(self) -> Int[Array, "rows nodes"]:
        """-1 for the anchor's children."""
        index = jnp.arange(self.paths.shape[1])[None, None]
        return jnp.where(jnp.tril(self.ancestors, -1), index, -1).max(-1)

    @property
    def trunk(self) -> Bool[Array, "rows nodes"]:
        """The path of first children: the chain that the drafter would have proposed."""
        parents = self.parents
        return self._throughout(~jnp.tril(parents[:, :, None] == parents[:, None], -1).any(-1))

    def first(self, sizes: Int[Array, " rows"]) -> Self:
        kept = jnp.arange(self.paths.shape[1])[None] < sizes[:, None]
        return self._replace(paths=jnp.where(kept[..., None], self.paths, -1))

    def branches(self, shared: Int[Array, " rows"], *, anchor: bool) -> Branches:
        """For a block of its nodes, with the anchor before them or not."""
        return Branches(shared, jnp.pad(self.ancestors, ((0, 0), (int(anchor), 0), (0, 0))))

    def follow(self, choices: Int[Array, "rows 1+nodes"]) -> Int[Array, "rows 1+depth"]:
        """Descend while a child holds what the target chose after the anchor, or after a node.

        Gives the columns of `choices` that were reached. The last is repeated to fill the row.
        """
        chosen = jnp.take_along_axis(choices, self.parents + 1, 1)
        nodes, depth = self.paths.shape[1:]
        within = self.depths[:, None] <= jnp.arange(depth + 1)[None, :, None]
        reached = self._throughout(chosen == self.tokens)[:, None] & within
        return jnp.where(reached, jnp.arange(1, nodes + 1)[None, None], 0).max(-1)

    def _throughout(self, holds: Bool[Array, "rows nodes"]) -> Bool[Array, "rows nodes"]:
        """The nodes for which it holds along the whole path."""
        return (holds[:, None] | ~self.ancestors).all(-1) & (self.depths > 0)


def pick(array: Array, columns: Int[Array, "rows n"] | None) -> Array:
    """Each row's own columns of `array[rows, width, ...]`. Without any, all of it."""
    return array if columns is None else array[jnp.arange(len(array))[:, None], columns]
